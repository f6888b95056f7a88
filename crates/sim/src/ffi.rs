//! The C boundary of both simulated libraries.
//!
//! An export takes its parameter types from its function-pointer type in `gpufrac-driver`, so it
//! can't disagree with NVIDIA's headers. Its pointers arrive as [`Ptr`], which carries the
//! caller's promise that they are valid, and lets the body be safe code.

use std::ffi::{CStr, c_char};
use std::fmt;

/// A pointer from the calling program: null, or valid for what its function's manual says.
#[repr(transparent)]
pub struct Ptr<T>(*mut T);

/// A pointer that had to be given was null.
#[derive(Debug)]
pub struct Null;

impl<T> Ptr<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    /// # Safety
    /// `raw` must be null, or valid for every read and write made through the result.
    pub unsafe fn new(raw: *const T) -> Self {
        Self(raw.cast_mut())
    }

    /// A handle. Its target has no size, so any address will do.
    pub fn opaque(raw: *mut T) -> Self {
        const { assert!(size_of::<T>() == 0) };
        Self(raw)
    }

    pub fn raw(self) -> *mut T {
        self.0
    }

    pub fn address(self) -> u64 {
        self.0 as u64
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Fails early for an output that will be written only after something has been created.
    pub fn required(self) -> Result<Self, Null> {
        if self.is_null() { Err(Null) } else { Ok(self) }
    }

    /// For a `void *` whose type another argument decides.
    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    /// The element at `index` of an array.
    pub fn at(self, index: usize) -> Self {
        if self.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }

    pub fn write(self, value: T) -> Result<(), Null> {
        // SAFETY: not null, so valid by the promise made to `new`.
        unsafe { self.required()?.0.write_unaligned(value) };
        Ok(())
    }

    /// Writes an output that the caller may leave out.
    pub fn offer(self, value: T) {
        self.write(value).ok();
    }

    pub fn write_all(self, values: impl IntoIterator<Item = T>) -> Result<(), Null> {
        values.into_iter().enumerate().try_for_each(|(index, value)| self.at(index).write(value))
    }
}

impl<T: Copy> Ptr<T> {
    pub fn read(self) -> Result<T, Null> {
        // SAFETY: not null, so valid by the promise made to `new`.
        Ok(unsafe { self.required()?.0.read_unaligned() })
    }

    pub fn read_all(self, count: usize) -> Result<Vec<T>, Null> {
        (0..count).map(|index| self.at(index).read()).collect()
    }
}

impl<T> Ptr<*mut T> {
    /// Reads a pointer that the caller has stored. Its promise covers that one too.
    pub fn follow(self) -> Result<Ptr<T>, Null> {
        self.read().map(Ptr)
    }
}

impl Ptr<c_char> {
    pub fn text(self) -> Result<String, Null> {
        // SAFETY: not null, so a C string by the promise made to `new`.
        Ok(unsafe { CStr::from_ptr(self.required()?.0) }.to_string_lossy().into_owned())
    }

    /// Writes as much of `text` as fits in `capacity` bytes with its terminator.
    pub fn write_text(self, text: &str, capacity: usize) -> Result<(), Null> {
        let bytes = text.bytes().take(capacity.saturating_sub(1)).chain([0]);
        self.cast::<u8>().write_all(bytes.take(capacity))
    }
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> PartialEq for Ptr<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Ptr<T> {}

impl<T> fmt::Debug for Ptr<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

// SAFETY: the drivers' manuals let any thread use what a caller has passed.
unsafe impl<T> Send for Ptr<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Ptr<T> {}

/// A C argument, and the form in which an export's body gets it.
pub trait Argument {
    type Checked;

    /// # Safety
    /// A pointer must meet the terms of [`Ptr::new`].
    unsafe fn accept(self) -> Self::Checked;
}

impl<T> Argument for *mut T {
    type Checked = Ptr<T>;
    unsafe fn accept(self) -> Ptr<T> {
        Ptr(self)
    }
}

impl<T> Argument for *const T {
    type Checked = Ptr<T>;
    unsafe fn accept(self) -> Ptr<T> {
        Ptr(self.cast_mut())
    }
}

macro_rules! plain_arguments {
    ($($plain:ty),*) => {$(
        impl Argument for $plain {
            type Checked = Self;
            #[inline]
            unsafe fn accept(self) -> Self {
                self
            }
        }
    )*};
}
plain_arguments!(u8, u16, u32, u64, usize, i32, f32);
plain_arguments!(gpufrac_driver::cuda::CUipcMemHandle, gpufrac_driver::cuda::CUmemLocation);

impl<F> Argument for Option<F> {
    type Checked = Self;
    unsafe fn accept(self) -> Self {
        self
    }
}

/// The type of a C function's parameter number `N`.
pub trait Parameter<const N: usize> {
    type Type;
}

macro_rules! parameters {
    ([$($n:literal $seen:ident)*]) => {};
    ([$($n:literal $seen:ident)*] $next_n:literal $next:ident $($rest:tt)*) => {
        parameters!(@each [$($seen)* $next] $($n $seen)* $next_n $next);
        parameters!([$($n $seen)* $next_n $next] $($rest)*);
    };
    (@each $all:tt $($n:literal $one:ident)*) => { $(parameters!(@one $all $n $one);)* };
    (@one [$($all:ident)*] $n:literal $one:ident) => {
        impl<R, $($all),*> Parameter<$n> for unsafe extern "C" fn($($all),*) -> R {
            type Type = $one;
        }
    };
}
parameters!([] 0 A 1 B 2 C 3 D 4 E 5 F 6 G 7 H 8 I 9 J 10 K);

/// Defines exported C functions, and a function `export` that finds their addresses by name.
///
/// Each line is `name | other_name(parameters) => body;`. The calling crate supplies `functions`,
/// the module of signatures, and `enter`, which runs a body under its export's name.
#[macro_export]
#[allow(clippy::crate_in_macro_def, reason = "these names belong to the calling crate")]
macro_rules! exports {
    ($($($name:ident)|+ ($($parameters:tt)*) => $body:expr;)*) => {
        $($crate::exports!(@names [$($name)+] [$($parameters)*] $body);)*

        #[allow(dead_code)]
        pub(crate) fn export(name: &str) -> Option<*mut ::std::ffi::c_void> {
            match name {
                $($(stringify!($name) => Some($name as *mut ::std::ffi::c_void),)+)*
                _ => None,
            }
        }
    };
    (@names [$($name:ident)+] $parameters:tt $body:expr) => {
        $($crate::exports!(@number $name [] $parameters [0 1 2 3 4 5 6 7 8 9 10] $body);)+
    };
    (
        @number $name:ident [$($done:tt)*] [$next:ident $(, $rest:ident)*] [$n:tt $($ns:tt)*]
        $body:expr
    ) => {
        $crate::exports!(@number $name [$($done)* $next $n] [$($rest),*] [$($ns)*] $body);
    };
    (@number $name:ident [$($parameter:ident $n:tt)*] [] $ns:tt $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            $($parameter: <crate::functions::$name as $crate::ffi::Parameter<$n>>::Type),*
        ) -> u32 {
            const _: crate::functions::$name = $name;
            $(
                // SAFETY: the C caller passes what NVIDIA's manual for this function asks for.
                let $parameter = unsafe { $crate::ffi::Argument::accept($parameter) };
            )*
            // The name also makes each export's code differ, so that no two share an address.
            crate::enter(stringify!($name), || Ok($body?))
        }
    };
}
