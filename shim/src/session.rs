//! Everything that the shim knows about this process. A forked child starts afresh.

use crate::gpu::Gpus;
use crate::helper::Helper;
use crate::loader::real::libraries;
use crate::{Status, compute, memory};
use gpufrac_driver::cuda::CUDA_ERROR_INVALID_VALUE;
use gpufrac_policy::{Declaration, GpuUuid};
use gpufrac_settings::Settings;
use gpufrac_table::Folder;
use std::ffi::c_uint;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};

hooks! {
    cuda::[cuInit](flags: c_uint) => |call| {
        let session = Session::get()?;
        call.pass()?;
        libraries::cuda.settle();
        session.map_or(Ok(()), Session::check_table)
    };
}

/// The loader runs this before the program's `main`, so that children find their tenant even if
/// their parent never uses CUDA.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        _ = std::panic::catch_unwind(gpufrac_settings::hand_down);
    }
    on_load
};

pub struct Session {
    pub settings: Settings,
    pub folder: Folder,
    /// Who this process is. Its limits differ by GPU, and are left empty here.
    pub identity: Declaration,
    pub gpus: Gpus,
    pub helper: Helper,
    pub memory: memory::Memory,
    pub compute: compute::Compute,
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

    /// Where the tenants of `gpu` meet. No choice of folder leads past the machine's grants on it.
    pub fn folder_of(&self, gpu: GpuUuid) -> Folder {
        let machines = self.settings.granting_dir.as_deref().map(|dir| Folder::locate(Some(dir)));
        let is_granted = |folder: &Folder| {
            folder
                .grants()
                .ok()
                .flatten()
                .is_some_and(|grants| grants.on(gpu).iter().next().is_some())
        };
        machines.filter(is_granted).unwrap_or_else(|| self.folder.clone())
    }

    fn new(settings: Settings) -> Self {
        Self {
            folder: Folder::locate(settings.dir()),
            identity: gpufrac_settings::identify(&settings),
            settings,
            gpus: Gpus::default(),
            helper: Helper::default(),
            memory: memory::Memory::default(),
            compute: compute::Compute::default(),
        }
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
