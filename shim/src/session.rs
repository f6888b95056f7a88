//! Everything that the shim knows about this process. A forked child starts afresh.

use crate::gpu::Gpus;
use crate::helper::Helper;
use crate::loader::real::libraries;
use crate::{Status, compute, memory};
use gpufrac_driver::cuda::CUDA_ERROR_INVALID_VALUE;
use gpufrac_policy::settings::Settings;
use gpufrac_policy::{Declaration, Limits, TenantKey, TenantName};
use gpufrac_table::Folder;
use std::ffi::c_uint;
use std::hash::{BuildHasher, RandomState};
use std::ptr::null_mut;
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

enum Start {
    Active(&'static Session),
    /// Nothing asks for a limit.
    Inert,
    /// A setting is bad. That never means unlimited.
    Refused,
}

/// Not a `OnceLock`: a fork could leave that held, and a child has to be able to empty this.
static START: AtomicPtr<Start> = AtomicPtr::new(null_mut());

impl Session {
    /// `None` if the shim is inert. The first call reads the settings.
    #[inline(always)]
    pub fn get() -> Status<Option<&'static Self>> {
        // SAFETY: `START` is null or a leaked `Start`.
        match unsafe { START.load(Acquire).as_ref() }.unwrap_or_else(start) {
            Start::Active(session) => Ok(Some(session)),
            Start::Inert => Ok(None),
            Start::Refused => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }

    /// The session if there is one already. Starts nothing.
    #[inline]
    pub fn running() -> Option<&'static Self> {
        // SAFETY: `START` is null or a leaked `Start`.
        match unsafe { START.load(Acquire).as_ref() } {
            Some(Start::Active(session)) => Some(session),
            _ => None,
        }
    }

    fn new(settings: Settings) -> Self {
        Self {
            folder: Folder::locate(settings.dir()),
            identity: identity(&settings),
            settings,
            gpus: Gpus::default(),
            helper: Helper::default(),
            memory: memory::Memory::default(),
            compute: compute::Compute::default(),
        }
    }
}

/// Threads may race here. Reading settings changes nothing, so the losers' work is just dropped.
#[cold]
fn start() -> &'static Start {
    extern "C" fn forget_in_child() {
        START.store(null_mut(), Relaxed);
    }
    static WATCHES_FORKS: AtomicBool = AtomicBool::new(false);
    if !WATCHES_FORKS.swap(true, AcqRel) {
        // SAFETY: the handler is one atomic store, and this library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) };
    }
    let start = match gpufrac_table::settings_in_force() {
        Ok(settings) if settings.is_active() => {
            crate::log::set_level(settings.log());
            Start::Active(Box::leak(Box::new(Session::new(settings))))
        }
        Ok(_) => Start::Inert,
        Err(problem) => {
            log_once!(Error, "{problem}");
            Start::Refused
        }
    };
    let ours = Box::into_raw(Box::new(start));
    let first = START.compare_exchange(null_mut(), ours, AcqRel, Acquire).err().unwrap_or(ours);
    // SAFETY: whichever it is, it was leaked.
    unsafe { &*first }
}

fn identity(settings: &Settings) -> Declaration {
    // SAFETY: `geteuid` takes nothing and can't fail.
    let (owner_uid, pid) = (unsafe { libc::geteuid() }, std::process::id());
    let (key, name) = gpufrac_table::declared_tenant(settings).unwrap_or_else(|| {
        let command = std::fs::read_to_string("/proc/self/comm").unwrap_or_default();
        // Random, since PIDs repeat between containers and over time.
        let key = TenantKey(RandomState::new().hash_one((pid, std::time::Instant::now())));
        (key, TenantName::lossy(&format!("{}-{pid}", command.trim())))
    });
    let (is_named, limits) = (settings.tenant().is_some(), Limits::default());
    Declaration {
        key,
        name,
        is_named,
        owner_uid,
        pid,
        limits,
        is_present: false,
        is_under_mps: false,
    }
}
