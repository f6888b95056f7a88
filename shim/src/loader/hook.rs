//! One list of hooks gives the exports, their real functions, and the table that lookups search.

use super::real::{Real, status};
use crate::Status;
use gpufrac_driver::cuda::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUDA_ERROR_UNKNOWN, CUstream};
use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

pub struct Hook {
    pub target: &'static Target,
    /// The address of our export of the same name.
    pub ours: *mut c_void,
}

// SAFETY: the address is a function's.
unsafe impl Sync for Hook {}

/// Where a hook sends the program's call.
pub struct Target {
    pub real: Real,
    /// What `cuGetProcAddress` gave in place of the export, as it does under a profiler.
    wrapper: AtomicPtr<c_void>,
    per_thread: bool,
}

thread_local! {
    /// The target whose wrapper this thread is in.
    static WRAPPING: Cell<*const Target> = const { Cell::new(null()) };
}

impl Target {
    pub const fn new(real: Real) -> Self {
        let per_thread = is_per_thread(real.name.to_bytes());
        Self { real, wrapper: AtomicPtr::new(null_mut()), per_thread }
    }

    pub(super) fn set_wrapper(&self, wrapper: *mut c_void) {
        self.wrapper.store(wrapper, Release);
    }

    /// The driver's function, if calls go straight there.
    #[inline(always)]
    pub fn direct(&self) -> Option<*mut c_void> {
        self.real.address().ok().filter(|_| self.wrapper.load(Acquire).is_null())
    }

    /// The whole of an export, but for a launch's usual path.
    #[inline(never)]
    pub fn dispatch(&'static self, arguments: &dyn Arguments) -> u32 {
        guard(|| match self.direct() {
            Some(address) => Call { arguments, target: self, address, is_wrapper: false }.hook(),
            None => self.dispatch_unusually(arguments),
        })
    }

    #[cold]
    #[inline(never)]
    fn dispatch_unusually(&'static self, arguments: &dyn Arguments) -> Status {
        // A wrapper comes back to us for the driver's function, and that call is counted already.
        let (wrapper, is_reentry) = (self.wrapper.load(Acquire), WRAPPING.get() == self);
        if !wrapper.is_null() && !is_reentry {
            return Call { arguments, target: self, address: wrapper, is_wrapper: true }.hook();
        }
        self.real.library.search();
        let address = self.real.address()?;
        let call = Call { arguments, target: self, address, is_wrapper: false };
        if is_reentry { call.pass() } else { call.hook() }
    }
}

/// What the program passed to one of a group of exports that share a signature and a hook.
pub trait Arguments {
    /// # Safety
    /// `address` is a function with the group's signature.
    unsafe fn forward(&self, address: *mut c_void) -> u32;

    /// # Safety
    /// `call` holds these arguments.
    unsafe fn hook(&self, call: &Call) -> Status;
}

/// The call that the program made, ready to be passed on. It is one type whatever the export, so
/// that a function which takes it is compiled once.
pub struct Call<'a> {
    arguments: &'a dyn Arguments,
    target: &'static Target,
    /// The target's function, or its wrapper.
    address: *mut c_void,
    is_wrapper: bool,
}

impl Call<'_> {
    #[inline(always)]
    fn hook(&self) -> Status {
        // SAFETY: they are this call's.
        unsafe { self.arguments.hook(self) }
    }

    /// Calls the driver with the program's own arguments.
    #[inline]
    pub fn pass(&self) -> Status {
        if self.is_wrapper { self.pass_to_wrapper() } else { self.forward() }
    }

    #[inline(always)]
    fn forward(&self) -> Status {
        // SAFETY: the address was found for the export that took these arguments.
        status(unsafe { self.arguments.forward(self.address) })
    }

    #[cold]
    #[inline(never)]
    fn pass_to_wrapper(&self) -> Status {
        let outer = WRAPPING.replace(self.target);
        let status = self.forward();
        WRAPPING.set(outer);
        status
    }

    #[inline(always)]
    pub fn stream(&self, stream: CUstream) -> CUstream {
        meant_by(stream, self.target.per_thread)
    }
}

/// A [`Call`] on the usual path of an `#[inline]` hook, where its arguments stay in registers.
#[derive(Clone, Copy)]
pub struct DirectCall<Forward> {
    pub forward: Forward,
    pub per_thread: bool,
}

impl<Forward: Fn() -> u32> DirectCall<Forward> {
    #[inline(always)]
    pub fn pass(&self) -> Status {
        status((self.forward)())
    }

    #[inline(always)]
    pub fn stream(&self, stream: CUstream) -> CUstream {
        meant_by(stream, self.per_thread)
    }
}

/// `stream` as any export would read it: 0 means something else to the per-thread twins.
#[inline(always)]
fn meant_by(stream: CUstream, per_thread: bool) -> CUstream {
    match (stream.is_null(), per_thread) {
        (false, _) => stream,
        (true, false) => CU_STREAM_LEGACY,
        (true, true) => CU_STREAM_PER_THREAD,
    }
}

pub const fn is_per_thread(export: &[u8]) -> bool {
    matches!(export, [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's'])
}

/// Turns a hook's result, or its panic, into a status code. CUDA and NVML agree on "unknown".
#[inline(always)]
pub fn guard(hook: impl FnOnce() -> Status) -> u32 {
    catch_unwind(AssertUnwindSafe(hook)).unwrap_or(Err(CUDA_ERROR_UNKNOWN)).err().unwrap_or(0)
}

/// Declares exports, and lists them in a `HOOKS` slice.
///
/// ```text
/// hooks! {
///     cuda::[cuStreamQuery, cuStreamQuery_ptsz](stream: CUstream)
///         => |call| query(call, call.stream(stream));
/// }
/// ```
///
/// Each signature is checked against NVIDIA's header. The expression gives a [`Status`]. It may call
/// unsafe functions whose only demand is that the program kept the driver's contract.
///
/// A hook marked `#[inline]` is also compiled into each of its exports, with a [`DirectCall`]. That
/// saves a few nanoseconds a call, and makes the library larger.
macro_rules! hooks {
    ($(
        $(#[$inline:ident])? $library:ident::[$($name:ident),+ $(,)?] $parameters:tt
            => |$call:ident| $body:expr;
    )+) => {
        $(hooks!(@group [$($inline)?] $library [$($name)+] [$($name)+] $parameters $parameters $call $body);)+

        pub static HOOKS: &[$crate::loader::hook::Hook] = &[$($($crate::loader::hook::Hook {
            target: &$name::TARGET,
            ours: ($name as gpufrac_driver::$library::functions::$name) as *mut std::ffi::c_void,
        },)+)+];
    };
    (@group $inline:tt $library:ident [$first:ident $($_rest:ident)*] [$($name:ident)+]
        ($($parameter:ident: $type:ty),* $(,)?) $parameters:tt $call:ident $body:expr) => {
        #[allow(unsafe_op_in_unsafe_fn, unused_variables)]
        impl $crate::loader::hook::Arguments for $first::Group<($($type,)*)> {
            #[inline(always)]
            unsafe fn forward(&self, address: *mut std::ffi::c_void) -> u32 {
                type Function = gpufrac_driver::$library::functions::$first;
                let Self(($($parameter,)*)) = *self;
                std::mem::transmute::<*mut std::ffi::c_void, Function>(address)($($parameter),*)
            }

            unsafe fn hook(&self, $call: &$crate::loader::hook::Call) -> $crate::Status {
                let Self(($($parameter,)*)) = *self;
                $body
            }
        }

        $(hooks!(@export $inline $library $first $name $parameters $call $body);)+
    };
    (@export $inline:tt $library:ident $first:ident $name:ident
        ($($parameter:ident: $type:ty),* $(,)?) $call:ident $body:expr) => {
        #[allow(non_snake_case, dead_code)]
        mod $name {
            use $crate::loader::real::{Real, libraries};
            pub struct Group<Tuple>(pub Tuple);
            pub static TARGET: $crate::loader::hook::Target = $crate::loader::hook::Target::new(
                Real::new(&libraries::$library, concat!(stringify!($name), "\0")),
            );
        }

        #[unsafe(no_mangle)]
        #[allow(unsafe_op_in_unsafe_fn)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
            hooks!(@direct $inline $name ($first::Group(($($parameter,)*))) $call $body);
            $name::TARGET.dispatch(&$first::Group(($($parameter,)*)))
        }
    };
    (@direct [] $($_unused:tt)*) => {};
    (@direct [inline] $name:ident ($arguments:expr) $call:ident $body:expr) => {
        if let Some(address) = $name::TARGET.direct() {
            use $crate::loader::hook::{Arguments, DirectCall, guard, is_per_thread};
            let per_thread = const { is_per_thread(stringify!($name).as_bytes()) };
            let $call = DirectCall { forward: move || $arguments.forward(address), per_thread };
            return guard(move || $body);
        }
    };
}
