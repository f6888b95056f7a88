//! One list of hooks gives the exports, their real functions, and the table that lookups search.

use super::real::{Real, status};
use crate::Status;
use gpufrac_driver::cuda::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUDA_ERROR_UNKNOWN, CUstream};
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub struct Hook {
    pub real: &'static Real,
    /// The address of our export of the same name.
    pub ours: fn() -> *mut c_void,
}

/// The call that the program made, ready to be passed on.
#[derive(Clone, Copy)]
pub struct Call<Forward> {
    pub forward: Forward,
    pub per_thread: bool,
}

impl<Forward: Fn() -> u32> Call<Forward> {
    /// Calls the driver with the program's own arguments.
    #[inline]
    pub fn pass(&self) -> Status {
        status((self.forward)())
    }

    /// `stream` as any export would read it: 0 means something else to the per-thread twins.
    #[inline]
    pub fn stream(&self, stream: CUstream) -> CUstream {
        match (stream.is_null(), self.per_thread) {
            (false, _) => stream,
            (true, false) => CU_STREAM_LEGACY,
            (true, true) => CU_STREAM_PER_THREAD,
        }
    }
}

pub const fn is_per_thread(export: &str) -> bool {
    matches!(
        export.as_bytes(),
        [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's']
    )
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
///     cuda::[cuMemFreeAsync, cuMemFreeAsync_ptsz](pointer: CUdeviceptr, stream: CUstream)
///         => |call| free(pointer, call.stream(stream), || call.pass());
/// }
/// ```
///
/// Each signature is checked against NVIDIA's header. The expression gives a [`Status`]. It may call
/// unsafe functions whose only demand is that the program kept the driver's contract.
macro_rules! hooks {
    ($($library:ident::[$($name:ident),+ $(,)?] $parameters:tt => |$call:ident| $body:expr;)+) => {
        $($(hooks!(@export $library $name $parameters $call $body);)+)+

        pub static HOOKS: &[$crate::loader::hook::Hook] = &[$($($crate::loader::hook::Hook {
            real: &$name::REAL,
            ours: || ($name as gpufrac_driver::$library::functions::$name) as *mut std::ffi::c_void,
        },)+)+];
    };
    (@export $library:ident $name:ident ($($parameter:ident: $type:ty),* $(,)?) $call:ident $body:expr) => {
        #[allow(non_snake_case)]
        mod $name {
            use $crate::loader::real::{Real, libraries};
            pub static REAL: Real = Real::new(&libraries::$library, concat!(stringify!($name), "\0"));
        }

        #[unsafe(no_mangle)]
        #[allow(unsafe_op_in_unsafe_fn)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
            $crate::loader::hook::guard(move || {
                type Function = gpufrac_driver::$library::functions::$name;
                let real = std::mem::transmute::<*mut std::ffi::c_void, Function>($name::REAL.address()?);
                let $call = $crate::loader::hook::Call {
                    forward: move || real($($parameter),*),
                    per_thread: const { $crate::loader::hook::is_per_thread(stringify!($name)) },
                };
                $body
            })
        }
    };
}
