//! One list of hooks gives the exports, their real functions, and the table that lookups search.

use crate::driver::real::{Real, status};
use crate::gate::{self, Entry, Kind};
use crate::swap::shortfall::Attempts;
use crate::{Pass, Status};
use gpufrac_driver::cuda::*;
use std::cell::Cell;
use std::ffi::c_void;
use std::mem::offset_of;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

pub struct Hook {
    pub target: &'static Target,
    /// The address of our export of the same name.
    pub ours: *mut c_void,
}

// SAFETY: the address is a function's.
unsafe impl Sync for Hook {}

/// What a lookup needs to know of the hooks.
pub trait HookList {
    fn all() -> impl Iterator<Item = &'static Hook>;
    /// Whether this process has limits, so that a way round the hooks is worth a warning.
    fn has_limits() -> bool;
}

/// Where a hook sends the program's call.
pub struct Target {
    pub real: Real,
    /// What `cuGetProcAddress` gave in place of the export, as it does under a profiler.
    wrapper: AtomicPtr<c_void>,
    per_thread: bool,
    kind: OnceLock<Kind>,
}

/// One call of the program's with its hook, for the slow paths. As two `dyn Fn`s, the exports' copies of
/// those would add 150 KiB to the library.
trait Hooked {
    fn forward(&self, address: *mut c_void) -> u32;
    fn hook(&self, call: Call) -> Status;
}

impl<F: Fn(*mut c_void) -> u32, H: Fn(Call) -> Status> Hooked for (F, H) {
    fn forward(&self, address: *mut c_void) -> u32 {
        self.0(address)
    }

    fn hook(&self, call: Call) -> Status {
        self.1(call)
    }
}

thread_local! {
    /// The target whose wrapper this thread is in.
    static WRAPPING: Cell<*const Target> = const { Cell::new(null()) };
}

impl Target {
    /// Where in a target the address is that [`Self::direct`] gives.
    pub const ADDRESS_OFFSET: usize = offset_of!(Self, real) + Real::ADDRESS_OFFSET;

    pub const fn new(real: Real) -> Self {
        let per_thread = is_per_thread(real.name.to_bytes());
        Self { real, wrapper: AtomicPtr::new(null_mut()), per_thread, kind: OnceLock::new() }
    }

    pub(super) fn set_wrapper(&self, wrapper: *mut c_void) {
        self.wrapper.store(wrapper, Release);
    }

    /// The driver's function, if it has been found and calls go straight there.
    #[inline(always)]
    pub fn direct(&self) -> Option<*mut c_void> {
        self.real.known().filter(|_| self.wrapper.load(Acquire).is_null())
    }

    /// Runs `hook`, and turns its result or its panic into a status code. `forward` calls the
    /// function at an address with the program's arguments.
    #[inline(always)]
    pub fn dispatch(
        &'static self,
        is_launch: bool,
        forward: impl Fn(*mut c_void) -> u32 + Copy,
        hook: impl Fn(Call) -> Status + Copy,
    ) -> u32 {
        let run = || {
            let plainly =
                |address| hook(Call { pass: &move || status(forward(address)), target: self });
            let inside = (is_launch && !gate::is_absent()).then(gate::Launch::begin).flatten();
            let first =
                self.direct().filter(|_| inside.is_some() || gate::is_absent()).map(plainly);
            drop(inside);
            match first {
                Some(status) if status != Err(CUDA_ERROR_OUT_OF_MEMORY) => status,
                first => self.attempt_until_done(&(forward, hook), first),
            }
        };
        // CUDA and NVML agree on "unknown".
        catch_unwind(AssertUnwindSafe(run)).unwrap_or(Err(CUDA_ERROR_UNKNOWN)).err().unwrap_or(0)
    }

    /// A hook that has found no room on the card is run again, once there is some.
    #[inline(never)]
    fn attempt_until_done(&'static self, call: &dyn Hooked, first: Option<Status>) -> Status {
        let mut attempts = None;
        let mut status = first.unwrap_or_else(|| self.attempt(call));
        while status == Err(CUDA_ERROR_OUT_OF_MEMORY) && Attempts::wait(&mut attempts) {
            status = self.attempt(call);
        }
        status
    }

    fn attempt(&'static self, call: &dyn Hooked) -> Status {
        if !gate::is_present() {
            return self.follow_route(call, None);
        }
        let kind = *self.kind.get_or_init(|| Kind::of(&self.real.name.to_string_lossy()));
        let entry = gate::enter(kind);
        let outcome = entry.answer().map_or_else(|| self.follow_route(call, Some(&entry)), status);
        entry.leave(outcome.err().unwrap_or(CUDA_SUCCESS));
        outcome
    }

    fn follow_route(&'static self, call: &dyn Hooked, entry: Option<&Entry>) -> Status {
        let direct = self.direct().map(|address| (address, Route::Direct));
        let (address, route) = direct.map_or_else(|| self.find_route(), Ok)?;
        let forward =
            || call.forward(entry.map_or(address, |it| it.route(self.real.name, address)));
        let pass = || match route {
            Route::ToWrapper => self.pass_to_wrapper(&forward),
            Route::Direct | Route::FromWrapper => status(forward()),
        };
        if route == Route::FromWrapper {
            pass()
        } else {
            call.hook(Call { pass: &pass, target: self })
        }
    }

    #[cold]
    #[inline(never)]
    fn pass_to_wrapper(&'static self, forward: &dyn Fn() -> u32) -> Status {
        let outer = WRAPPING.replace(self);
        let code = forward();
        WRAPPING.set(outer);
        status(code)
    }

    #[cold]
    #[inline(never)]
    fn find_route(&'static self) -> Status<(*mut c_void, Route)> {
        let (wrapper, is_reentry) = (self.wrapper.load(Acquire), WRAPPING.get() == self);
        if !wrapper.is_null() && !is_reentry {
            return Ok((wrapper, Route::ToWrapper));
        }
        self.real.library.search();
        Ok((self.real.address()?, if is_reentry { Route::FromWrapper } else { Route::Direct }))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Direct,
    ToWrapper,
    /// A wrapper has come back to us for the driver's function, so the hook has run already.
    FromWrapper,
}

/// The call that the program made, ready to be passed on.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// Calls the driver with the program's own arguments.
    pub pass: Pass<'a>,
    target: &'static Target,
}

impl Call<'_> {
    #[inline(always)]
    pub fn pass(&self) -> Status {
        (self.pass)()
    }

    /// `stream` as any export would read it: 0 means something else to the per-thread twins.
    #[inline(always)]
    pub fn stream(&self, stream: CUstream) -> CUstream {
        match (stream.is_null(), self.target.per_thread) {
            (false, _) => stream,
            (true, false) => CU_STREAM_LEGACY,
            (true, true) => CU_STREAM_PER_THREAD,
        }
    }
}

const fn is_per_thread(export: &[u8]) -> bool {
    matches!(export, [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's'])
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
/// `shortcut test` may follow the parameters. When the test is true the export skips the hook and
/// jumps to the driver, with no argument copied. A test is cheapest if it calls nothing. It isn't
/// always tried, and the hook may yet run after it, so the hook has to manage either way. Only a launch
/// has a shortcut, and it gets the quick way through the gate too.
macro_rules! hooks {
    ($(
        $library:ident::[$($name:ident),+ $(,)?] $parameters:tt
            $(shortcut $test:expr)? => |$call:ident| $body:expr;
    )+) => {
        $(hooks!(@group $library [$($name)+] $parameters [$($test)?] $call $body);)+

        pub static HOOKS: &[$crate::loader::hook::Hook] = &[$($($crate::loader::hook::Hook {
            target: &$name::TARGET,
            ours: ($name as gpufrac_driver::$library::functions::$name) as *mut std::ffi::c_void,
        },)+)+];
    };
    (@group $library:ident [$($name:ident)+] $parameters:tt $shortcut:tt $call:ident $body:expr) => {
        $(hooks!(@export $library $name $parameters $shortcut $call $body);)+
    };
    (@export $library:ident $name:ident ($($parameter:ident: $type:ty),* $(,)?) $shortcut:tt
        $call:ident $body:expr) => {
        #[allow(non_snake_case)]
        mod $name {
            use $crate::driver::{library::libraries, real::Real};
            pub static TARGET: $crate::loader::hook::Target = $crate::loader::hook::Target::new(
                Real::new(&libraries::$library, concat!(stringify!($name), "\0")),
            );
        }

        #[unsafe(no_mangle)]
        #[allow(unsafe_op_in_unsafe_fn, clippy::too_many_arguments)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
            type Function = gpufrac_driver::$library::functions::$name;
            #[inline(always)]
            unsafe fn forward(address: *mut std::ffi::c_void, $($parameter: $type),*) -> u32 {
                std::mem::transmute::<*mut std::ffi::c_void, Function>(address)($($parameter),*)
            }
            hooks!(@shortcut $shortcut $name ($($parameter: $type),*) {
                let forward = move |address| forward(address, $($parameter),*);
                $name::TARGET.dispatch(hooks!(@is_launch $shortcut), forward, move |$call| $body)
            })
        }
    };
    (@is_launch []) => { false };
    (@is_launch [$test:expr]) => { true };
    (@shortcut [] $name:ident $parameters:tt $hook:block) => { $hook };
    (@shortcut [$test:expr] $name:ident ($($parameter:ident: $type:ty),*) $hook:block) => {{
        // It is reached by the same jump as the driver, so the arguments on the stack stay unread.
        #[inline(never)]
        unsafe extern "C" fn hooked($($parameter: $type),*) -> u32 $hook

        // The gate has to see the call return, so this one can't jump.
        #[unsafe(naked)]
        unsafe extern "C" fn gated() {
            launch_trampoline!($name::TARGET, $crate::loader::hook::Target::ADDRESS_OFFSET)
        }

        let test = std::panic::AssertUnwindSafe(move || $test);
        let direct = $name::TARGET.direct().filter(|_| std::panic::catch_unwind(test).unwrap_or(false));
        // Every branch ends in the one call below. With a second call, the compiler makes only one a jump.
        let address = match direct {
            Some(direct) if $crate::gate::is_absent() => direct,
            Some(_) if $crate::gate::Launch::begin().map(std::mem::forget).is_some() => gated as *mut std::ffi::c_void,
            _ => hooked as *mut std::ffi::c_void,
        };
        forward(address, $($parameter),*)
    }};
}
