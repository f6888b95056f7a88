//! Everything that the shim knows about this process. A forked child starts afresh.

mod helper;
mod tenancy;
mod view;

pub use view::TenantView;

use crate::compute::Compute;
use crate::gpu::Gpu;
use crate::memory::{self, Memory};
use crate::{Status, gate, swap};
use gpufrac_driver::cuda::*;
use gpufrac_settings::Settings;
use helper::{Duties, Helper};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::time::Instant;
use tenancy::Tenancy;

pub struct Session {
    pub tenancy: Tenancy,
    pub memory: Memory,
    pub compute: Compute,
    pub gpu_time_rates: view::GpuTimeRates,
    helper: Helper,
}

/// Not a `OnceLock`: a fork could leave that held, and a child has to be able to empty this.
/// It is null, [`INERT`], [`REFUSED`] or a leaked session, so that a hook needs one load.
static START: AtomicPtr<Session> = AtomicPtr::new(null_mut());
/// Nothing asks for a limit.
const INERT: *mut Session = without_provenance_mut(1);
/// A setting is bad. That never means unlimited.
const REFUSED: *mut Session = without_provenance_mut(2);

impl Session {
    /// `None` if the shim is inert. The first call reads the settings.
    #[inline(always)]
    pub fn get() -> Status<Option<&'static Self>> {
        Self::running().map_or_else(Self::start_once, |session| Ok(Some(session)))
    }

    /// The session if there is one already. Starts nothing.
    #[inline(always)]
    pub fn running() -> Option<&'static Self> {
        let start = START.load(Acquire);
        // SAFETY: any other value is a leaked session.
        (start > REFUSED).then(|| unsafe { &*start })
    }

    #[cold]
    fn start_once() -> Status<Option<&'static Self>> {
        if START.load(Acquire).is_null() {
            start();
        }
        if START.load(Acquire) == REFUSED {
            Err(CUDA_ERROR_INVALID_VALUE)
        } else {
            Ok(Self::running())
        }
    }

    fn new(settings: Settings) -> Self {
        Self {
            tenancy: Tenancy::new(settings),
            memory: Memory::new(Self::join),
            compute: Compute::default(),
            gpu_time_rates: Default::default(),
            helper: Helper::default(),
        }
    }

    /// Joins the GPU's table if need be. Fails if this tenant may not use it.
    #[cold]
    #[inline(never)]
    pub fn join(device: CUdevice) -> Status<&'static Gpu> {
        let session = Self::running().ok_or(CUDA_ERROR_NOT_INITIALIZED)?;
        let Self { tenancy, memory, compute, helper, .. } = session;
        let gpu = tenancy.join(device, &helper.thread)?;
        helper.start(session, stop_threads);
        gpu.swap.joined.call_once(|| {
            let services = swap::Services {
                has_work: Box::new(|| compute.has_work()),
                is_capturing: Box::new(|| compute.is_capturing()),
                settle_memory: Box::new(|| memory::settle(memory, memory.on(gpu))),
                sysroot: tenancy.settings.sysroot().into(),
            };
            swap::join(gpu, services);
        });
        memory.on(gpu);
        gpu.note_call();
        Ok(gpu)
    }
}

impl Duties for Session {
    fn upkeep(&self) {
        self.tenancy.upkeep();
    }

    fn tick(&self, is_asleep: bool) -> Option<Instant> {
        let tick = || {
            let next_sample = memory::tick(&self.memory).filter(|_| !is_asleep);
            next_sample.into_iter().chain(self.compute.tick()).min()
        };
        gate::if_open(tick).flatten()
    }

    fn expect_call(&self) {
        memory::expect_call(&self.memory);
    }

    fn prepare_to_sleep(&self) -> bool {
        let may_sleep = self.compute.is_idle() && self.tenancy.start_watches();
        if may_sleep {
            memory::mark_stale(&self.memory);
        }
        may_sleep
    }
}

/// Threads may race here. Reading settings changes nothing, so the losers' work is just dropped.
#[inline(never)]
fn start() {
    extern "C" fn forget_in_child() {
        START.store(null_mut(), Relaxed);
    }
    static WATCHES_FORKS: AtomicBool = AtomicBool::new(false);
    if !WATCHES_FORKS.swap(true, AcqRel) {
        // SAFETY: the handler is one atomic store, and this library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) };
    }
    let start = match gpufrac_settings::settings_in_force() {
        Ok(settings) if settings.is_active() => {
            crate::log::set_level(settings.log());
            Box::into_raw(Box::new(Session::new(settings)))
        }
        Ok(_) => INERT,
        Err(problem) => {
            log_once!(Error, "{problem}");
            REFUSED
        }
    };
    _ = START.compare_exchange(null_mut(), start, AcqRel, Acquire);
}

extern "C" fn stop_threads() {
    if let Some(Session { tenancy, helper, .. }) = Session::running() {
        tenancy.gpus.iter().for_each(swap::before_exit);
        helper.stop();
    }
}
