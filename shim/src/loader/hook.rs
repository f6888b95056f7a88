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
    pub ours: fn() -> *mut c_void,
}

/// Where a hook sends the program's call.
pub struct Target {
    pub real: Real,
    /// What `cuGetProcAddress` gave in place of the export, as it does under a profiler.
    wrapper: AtomicPtr<c_void>,
}

/// The function that one call goes on to.
#[derive(Clone, Copy)]
struct Route {
    address: *mut c_void,
    /// Set if `address` is this target's wrapper.
    wrapped: Option<&'static Target>,
    /// The wrapper has come back to us for the driver's function, and the call is counted already.
    is_reentry: bool,
}

impl Route {
    #[inline(always)]
    fn follow(self, next: impl Fn(*mut c_void) -> u32) -> u32 {
        match self.wrapped {
            None => next(self.address),
            Some(target) => target.within_wrapper(move || next(self.address)),
        }
    }
}

thread_local! {
    /// The target whose wrapper this thread is in.
    static WRAPPING: Cell<*const Target> = const { Cell::new(null()) };
}

impl Target {
    pub const fn new(real: Real) -> Self {
        Self { real, wrapper: AtomicPtr::new(null_mut()) }
    }

    pub(super) fn set_wrapper(&self, wrapper: *mut c_void) {
        self.wrapper.store(wrapper, Release);
    }

    /// The driver's function, if calls go straight there.
    #[inline(always)]
    pub fn direct(&self) -> Option<*mut c_void> {
        self.real.address().ok().filter(|_| self.wrapper.load(Acquire).is_null())
    }

    #[inline(always)]
    fn route(&'static self) -> Status<Route> {
        match self.direct() {
            Some(address) => Ok(Route { address, wrapped: None, is_reentry: false }),
            None => self.unusual_route(),
        }
    }

    #[cold]
    fn unusual_route(&'static self) -> Status<Route> {
        let (wrapper, is_reentry) = (self.wrapper.load(Acquire), WRAPPING.get() == self);
        if !wrapper.is_null() && !is_reentry {
            return Ok(Route { address: wrapper, wrapped: Some(self), is_reentry });
        }
        self.real.library.search();
        Ok(Route { address: self.real.address()?, wrapped: None, is_reentry })
    }

    /// The whole of an export, but for a launch's usual path. `next` calls an address with its arguments.
    #[inline(never)]
    pub fn dispatch(
        &'static self,
        per_thread: bool,
        next: &dyn Fn(*mut c_void) -> u32,
        hook: &dyn Fn(SharedCall) -> Status,
    ) -> u32 {
        guard(|| {
            let route = self.route()?;
            let call = Call { forward: &(|| route.follow(next)) as &dyn Fn() -> u32, per_thread };
            if route.is_reentry { call.pass() } else { hook(call) }
        })
    }

    #[cold]
    #[inline(never)]
    fn within_wrapper(&'static self, call: impl FnOnce() -> u32) -> u32 {
        let outer = WRAPPING.replace(self);
        let code = call();
        WRAPPING.set(outer);
        code
    }
}

/// The call that the program made, ready to be passed on.
#[derive(Clone, Copy)]
pub struct Call<Forward> {
    pub forward: Forward,
    pub per_thread: bool,
}

type SharedCall<'a> = Call<&'a dyn Fn() -> u32>;

impl<Forward: Fn() -> u32> Call<Forward> {
    /// Calls the driver with the program's own arguments.
    #[inline(always)]
    pub fn pass(&self) -> Status {
        status((self.forward)())
    }

    /// `stream` as any export would read it: 0 means something else to the per-thread twins.
    #[inline(always)]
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

/// The hook of `cuLaunchKernel` and its kin is compiled into the export. The others share their
/// code, which costs each call a few nanoseconds and keeps the library small.
pub const fn is_launch(export: &str) -> bool {
    matches!(export.as_bytes(), [b'c', b'u', b'L', b'a', b'u', b'n', b'c', b'h', b'K', ..])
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
        $(hooks!(@group $library [$($name)+] [$($name)+] $parameters $parameters $call $body);)+

        pub static HOOKS: &[$crate::loader::hook::Hook] = &[$($($crate::loader::hook::Hook {
            target: &$name::TARGET,
            ours: || ($name as gpufrac_driver::$library::functions::$name) as *mut std::ffi::c_void,
        },)+)+];
    };
    (@group $library:ident [$first:ident $($_rest:ident)*] [$($name:ident)+]
        ($($parameter:ident: $type:ty),* $(,)?) $parameters:tt $call:ident $body:expr) => {
        #[allow(unsafe_op_in_unsafe_fn, unused_variables, clippy::too_many_arguments)]
        impl $first::Group {
            #[inline(always)]
            unsafe fn hook($call: $crate::loader::hook::Call<impl Fn() -> u32 + Copy>, $($parameter: $type),*) -> $crate::Status {
                $body
            }

            #[inline(always)]
            unsafe fn forward(address: *mut std::ffi::c_void, $($parameter: $type),*) -> u32 {
                type Function = gpufrac_driver::$library::functions::$first;
                std::mem::transmute::<*mut std::ffi::c_void, Function>(address)($($parameter),*)
            }

            /// One copy for all the group's exports.
            #[inline(never)]
            unsafe fn dispatch($($parameter: $type,)* target: &'static $crate::loader::hook::Target, per_thread: bool) -> u32 {
                let next = |address| Self::forward(address, $($parameter),*);
                target.dispatch(per_thread, &next, &|call| Self::hook(call, $($parameter),*))
            }
        }

        $(hooks!(@export $library $first $name $parameters);)+
    };
    (@export $library:ident $first:ident $name:ident ($($parameter:ident: $type:ty),* $(,)?)) => {
        #[allow(non_snake_case, dead_code)]
        mod $name {
            use $crate::loader::real::{Real, libraries};
            pub struct Group;
            pub static TARGET: $crate::loader::hook::Target = $crate::loader::hook::Target::new(
                Real::new(&libraries::$library, concat!(stringify!($name), "\0")),
            );
        }

        #[unsafe(no_mangle)]
        #[allow(unsafe_op_in_unsafe_fn)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
            use $crate::loader::hook::{Call, guard, is_launch, is_per_thread};
            let per_thread = const { is_per_thread(stringify!($name)) };
            if const { is_launch(stringify!($name)) } && let Some(address) = $name::TARGET.direct() {
                let forward = move || $first::Group::forward(address, $($parameter),*);
                guard(move || $first::Group::hook(Call { forward, per_thread }, $($parameter),*))
            } else {
                $first::Group::dispatch($($parameter,)* &$name::TARGET, per_thread)
            }
        }
    };
}
