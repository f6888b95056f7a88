//! The machine's file, and the lock that brings it up to the present.

use crate::accounting::Accounting;
use crate::checkpoint::Checkpoints;
use crate::engine::Engine;
use crate::fault::Faults;
use crate::mig::StoredMig;
use crate::spec::StoredSpec;
use crate::sync::{Futex, Guard, RobustMutex, Word};
use crate::{Fault, MAX_GPUS, Spec, Utilisation, clock, sweep};
use memmap2::{Advice, MmapRaw};
use std::ffi::{CStr, OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fmt};

/// Tells the simulated libraries where their machine is.
pub const DIR_VARIABLE: &str = "GPUFRAC_SIM_DIR";
/// Tells the shim where to find the simulated host's `proc/meminfo`.
pub const SYSROOT_VARIABLE: &str = "GPUFRAC_SYSROOT";
/// The file that Cargo builds for `libcuda.so.1`.
pub const CUDA_LIBRARY: &str = "libgpufrac_sim_cuda.so";
/// The file that Cargo builds for `libnvidia-ml.so.1`.
pub const NVML_LIBRARY: &str = "libgpufrac_sim_nvml.so";

const FILE_NAME: &str = "machine";
const MAGIC: u64 = u64::from_le_bytes(*b"gpusim06");

#[repr(C)]
pub(crate) struct Shared {
    magic: Word,
    pub spec: StoredSpec,
    pub faults: Faults,
    mutex: RobustMutex,
    pub futex: Futex,
    pub next_patrol_ns: Word,
    pub patrol_cursor: Word,
    /// When a query last looked for dead processes in a crowd.
    pub swept_at_ns: Word,
    denies_privileges: Word,
    lost: [Word; MAX_GPUS],
    /// Zero for the default.
    pub power_limits_mw: [Word; MAX_GPUS],
    pub mig: StoredMig,
    pub checkpoints: Checkpoints,
    pub accounting: Accounting,
    pub engine: Engine,
}

/// A handle on a simulated machine. Holding one doesn't make a process a user of its GPUs.
pub struct Machine {
    dir: PathBuf,
    pub(crate) path: PathBuf,
    spec: Spec,
    mapping: MmapRaw,
}

/// The folder of the file that holds this code, as the loader named it.
fn library_dir() -> Option<PathBuf> {
    // SAFETY: null pointers are valid there, and the name that it gives lasts while we are loaded.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(library_dir as *const _, &raw mut info);
        CStr::from_ptr(info.dli_fname.as_ref()?)
    };
    Some(Path::new(OsStr::from_bytes(name.to_bytes())).parent()?.into())
}

impl Machine {
    /// Makes a machine in `dir`, which is created if need be. Fails if one is already there.
    pub fn create(dir: &Path, spec: &Spec) -> io::Result<Self> {
        static DRAFTS: AtomicU64 = AtomicU64::new(0);
        spec.check().map_err(|why| io::Error::new(ErrorKind::InvalidInput, why))?;
        sweep::create_lock_files(dir, spec)?;
        let serial = DRAFTS.fetch_add(1, Ordering::Relaxed);
        let draft = dir.join(format!(".draft-{}-{serial}-{}", std::process::id(), clock::now_ns()));
        let published =
            Self::write(&draft, spec).and_then(|()| fs::hard_link(&draft, dir.join(FILE_NAME)));
        let removed = fs::remove_file(&draft);
        published.and(removed)?;
        let machine = Self::open(dir)?;
        machine.frozen(|| machine.publish_host_memory())?;
        Ok(machine)
    }

    fn write(path: &Path, spec: &Spec) -> io::Result<()> {
        let file = File::create_new(path)?;
        file.set_len(size_of::<Shared>() as u64)?;
        let mapping = map(&file)?;
        let shared = view(&mapping);
        // SAFETY: nobody else knows of the file yet.
        unsafe { shared.mutex.init() };
        shared.spec.store(spec);
        shared.magic.set(MAGIC);
        Ok(())
    }

    pub fn open(dir: &Path) -> io::Result<Self> {
        let dir = std::path::absolute(dir)?;
        let path = dir.join(FILE_NAME);
        let mapping = map(&File::options().read(true).write(true).open(&path)?)?;
        let spec = view(&mapping).spec.load();
        if view(&mapping).magic.get() != MAGIC || spec.check().is_err() {
            return Err(not_a_machine());
        }
        clock::read_namespace_offset();
        Ok(Self { dir, path, spec, mapping })
    }

    /// Opens the machine that [`DIR_VARIABLE`] names, or else the one whose folder the calling library
    /// was loaded from. A real driver needs no variable either.
    pub fn from_env() -> io::Result<Self> {
        let unset = || io::Error::new(ErrorKind::NotFound, format!("{DIR_VARIABLE} is not set"));
        let beside = || library_dir().filter(|dir| dir.join(FILE_NAME).exists());
        Self::open(&env::var_os(DIR_VARIABLE).map(PathBuf::from).or_else(beside).ok_or_else(unset)?)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// What the machine was created with.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Links the libraries in `libs_dir` into the machine's folder, under NVIDIA's names.
    pub fn install(&self, libs_dir: &Path) -> io::Result<()> {
        for (built, stem) in [(CUDA_LIBRARY, "libcuda"), (NVML_LIBRARY, "libnvidia-ml")] {
            let built = libs_dir.join(built);
            let target = built.canonicalize().map_err(|error| {
                io::Error::new(error.kind(), format!("{}: {error}", built.display()))
            })?;
            for link in ["so.1", "so"].map(|suffix| self.dir.join(format!("{stem}.{suffix}"))) {
                if link.read_link().is_ok_and(|old| old != target) {
                    fs::remove_file(&link)?;
                }
                match std::os::unix::fs::symlink(&target, &link) {
                    Err(_) if link.read_link().is_ok_and(|old| old == target) => {}
                    linked => linked?,
                }
            }
        }
        Ok(())
    }

    /// The variables that put a program on this machine.
    pub fn env(&self) -> Vec<(OsString, OsString)> {
        let mut search_path = self.dir.clone().into_os_string();
        if let Some(rest) = env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
            search_path.push(":");
            search_path.push(rest);
        }
        vec![
            (DIR_VARIABLE.into(), self.dir.clone().into()),
            (SYSROOT_VARIABLE.into(), self.dir.clone().into()),
            ("LD_LIBRARY_PATH".into(), search_path),
        ]
    }

    /// # Panics
    /// If 32 [`Fault::Calls`] are already pending.
    pub fn inject(&self, fault: Fault) {
        let _guard = self.lock();
        self.shared().faults.add(&fault);
    }

    pub fn clear_faults(&self) {
        let _guard = self.lock();
        self.shared().faults.clear();
    }

    /// Whether an injected fault has yet to strike.
    pub fn has_faults(&self) -> bool {
        self.shared().faults.is_armed()
    }

    /// Whether this process is root here, which the owner of the machine's file is too.
    pub fn is_privileged(&self) -> bool {
        // SAFETY: it takes nothing and can't fail.
        let user = unsafe { libc::geteuid() };
        self.shared().denies_privileges.get() == 0
            && (user == 0 || fs::metadata(&self.path).is_ok_and(|file| file.uid() == user))
    }

    /// While this is on, NVML treats every process as an ordinary user's.
    pub fn deny_privileges(&self, is_denied: bool) {
        self.shared().denies_privileges.set(is_denied.into());
    }

    /// While this is on, NVML answers for the GPU as for one that has fallen off the bus.
    pub fn set_lost(&self, gpu: usize, is_lost: bool) {
        self.shared().lost[gpu].set(is_lost.into());
    }

    pub fn is_lost(&self, gpu: usize) -> bool {
        self.shared().lost[gpu].get() != 0
    }

    /// Loses what a reboot loses: MIG instances and power limits. End the machine's processes first.
    pub fn reboot(&self) {
        let _guard = self.lock_swept();
        self.shared().power_limits_mw.iter().for_each(|limit| limit.set(0));
        self.shared().mig.reboot(self.spec.model);
    }

    /// The code that this call of `export` has to fail with, if a fault applies to it.
    #[inline]
    pub fn injected_failure(&self, export: &str) -> Option<u32> {
        let faults = &self.shared().faults;
        faults.is_armed().then(|| self.frozen(|| faults.take(export)))?
    }

    /// Changes what NVML's utilisation queries give, under running programs too.
    pub fn set_nvml_utilisation(&self, nvml_utilisation: Utilisation) {
        self.shared().spec.store(&Spec { nvml_utilisation, ..self.spec.clone() });
    }

    /// Runs `action` while no process is inside the simulator's critical section.
    ///
    /// A process stopped in there would hold up the rest. So send `SIGSTOP` from `action`, and
    /// wait in it until the process has stopped. `action` must not call the machine.
    pub fn frozen<T>(&self, action: impl FnOnce() -> T) -> T {
        let _guard = self.lock();
        action()
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        view(&self.mapping)
    }

    /// Takes the lock and advances to the present.
    pub(crate) fn lock(&self) -> Guard<'_> {
        let shared = self.shared();
        let guard = shared.mutex.lock();
        if guard.inherited {
            shared.accounting.rebuild();
            shared.engine.rebuild(&self.spec.timing);
            self.publish_host_memory().ok();
            shared.futex.wake_all();
        }
        shared.engine.advance(clock::now_ns(), &self.spec.timing);
        guard
    }

    /// Takes the lock and clears away everything that dead processes have left.
    pub(crate) fn lock_swept(&self) -> Guard<'_> {
        let guard = self.lock();
        self.sweep(None);
        guard
    }

    /// A new open file, for the locks that show which exports are held: one byte for each.
    pub(crate) fn reopen(&self) -> io::Result<File> {
        File::open(&self.path)
    }

    /// Where the contents of memory that several mappings share are kept.
    pub fn contents_path(&self, contents_id: u64) -> PathBuf {
        self.dir.join(format!("contents-{contents_id:x}"))
    }
}

impl fmt::Debug for Machine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Machine").field("dir", &self.dir).finish_non_exhaustive()
    }
}

fn not_a_machine() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "not a simulated machine of this version")
}

fn map(file: &File) -> io::Result<MmapRaw> {
    if file.metadata()?.len() != size_of::<Shared>() as u64 {
        return Err(not_a_machine());
    }
    let mapping = MmapRaw::map_raw(file)?;
    // Reading ahead would fill the page cache with the file's holes.
    mapping.advise(Advice::Random)?;
    Ok(mapping)
}

#[inline]
fn view(mapping: &MmapRaw) -> &Shared {
    // SAFETY: `map` checked the size, a mapping is page-aligned, and `Shared` has only atomics
    // and a mutex, which others may change and for which any bytes are valid.
    unsafe { &*mapping.as_ptr().cast() }
}
