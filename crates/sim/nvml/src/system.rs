//! Starting and stopping NVML, and what it says about the driver.

use crate::prelude::*;
use gpufrac_sim::client::Hold;
use gpufrac_sim::{Machine, Spec};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

const UNINITIALIZED: Error = Error(NVML_ERROR_UNINITIALIZED);

/// Calls of `nvmlInit` that no `nvmlShutdown` has matched.
static USERS: AtomicU32 = AtomicU32::new(0);

/// The GPUs that this process has open, by its PID and their index. A forked child inherits the
/// entries but not the mappings behind them, so it must not drop them.
fn attached() -> MutexGuard<'static, BTreeMap<(u32, usize), Hold>> {
    static ATTACHED: Mutex<BTreeMap<(u32, usize), Hold>> = Mutex::new(BTreeMap::new());
    ATTACHED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn attach(gpu: usize) -> Result {
    if let std::collections::btree_map::Entry::Vacant(entry) =
        attached().entry((std::process::id(), gpu))
    {
        entry.insert(machine()?.attach(gpu).or(Err(Error(NVML_ERROR_OPERATING_SYSTEM)))?);
    }
    Ok(())
}

/// Runs `action` without this process's hold on the GPU, unless it has started NVML more than once.
pub fn detached<T>(gpu: usize, action: impl FnOnce() -> T) -> Result<T> {
    if USERS.load(SeqCst) == 1 {
        attached().remove(&(std::process::id(), gpu));
    }
    let outcome = action();
    attach(gpu).map(|()| outcome)
}

pub fn open() -> Option<&'static Machine> {
    static MACHINE: OnceLock<Machine> = OnceLock::new();
    MACHINE
        .get()
        .or_else(|| Machine::from_env().ok().map(|machine| MACHINE.get_or_init(|| machine)))
}

pub fn machine() -> Result<&'static Machine> {
    open().filter(|_| USERS.load(SeqCst) > 0).ok_or(UNINITIALIZED)
}

/// Calls one of our exports as the loader binds it, which is to a preloaded library's if there is one.
/// NVIDIA's library starts that way: each form of `nvmlInit` calls the next.
macro_rules! call_export {
    ($name:ident $arguments:tt) => {{
        // SAFETY: the name is a C string, and an export of that name has the header's signature.
        let status = unsafe {
            let name = concat!(stringify!($name), "\0").as_ptr().cast();
            let bound = libc::dlsym(libc::RTLD_DEFAULT, name);
            std::mem::transmute::<*mut c_void, Option<functions::$name>>(bound).unwrap_or($name) $arguments
        };
        require(status == NVML_SUCCESS, Error(status))
    }};
}

fn init_v1() -> Result {
    call_export!(nvmlInit_v2())
}

fn init_v2() -> Result {
    call_export!(nvmlInitWithFlags(0))
}

fn init() -> Result {
    installed()?;
    // NVIDIA's library does this too, so a preloaded shim is entered again while NVML starts.
    // SAFETY: both names are C strings, and the symbol isn't used.
    unsafe {
        let cuda = libc::dlopen(gpufrac_driver::cuda::LIBRARY.as_ptr(), libc::RTLD_NOW);
        if !cuda.is_null() {
            libc::dlsym(cuda, c"cuDriverGetVersion".as_ptr());
        }
    }
    USERS.fetch_add(1, SeqCst);
    Ok(())
}

/// The header both allows a surplus call and lists this error for it. The tests of NVIDIA's Python
/// bindings expect the error.
fn shut_down() -> Result {
    let users = USERS.fetch_update(SeqCst, SeqCst, |users| users.checked_sub(1));
    if users.map_err(|_| UNINITIALIZED)? == 1 {
        attached().retain(|(pid, _), _| *pid != std::process::id());
    }
    Ok(())
}

/// For the queries that work before `nvmlInit`.
fn installed() -> Result<&'static Spec> {
    open().map(Machine::spec).ok_or(Error(NVML_ERROR_DRIVER_NOT_LOADED))
}

fn library_version() -> Result<String> {
    let spec = installed()?;
    Ok(format!("{}.{}", spec.driver_version / 1000, card::driver_release(spec)))
}

fn get_process_name(pid: u32, out: Ptr<c_char>, capacity: u32) -> Result {
    machine()?;
    require(capacity > 0 && !out.is_null(), INVALID_ARGUMENT)?;
    let command = std::fs::read(format!("/proc/{pid}/cmdline")).map_err(|_| NOT_FOUND)?;
    let name = CStr::from_bytes_until_nul(&command).map_err(|_| NOT_FOUND)?;
    Ok(out.write_text(&name.to_string_lossy(), capacity as usize)?)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(result: nvmlReturn_t) -> *const c_char {
    const _: functions::nvmlErrorString = nvmlErrorString;
    open().inspect(|machine| machine.block_nvml_call());
    let text = match result {
        NVML_SUCCESS => c"Success",
        NVML_ERROR_UNINITIALIZED => c"Uninitialized",
        NVML_ERROR_INVALID_ARGUMENT => c"Invalid Argument",
        NVML_ERROR_NOT_SUPPORTED => c"Not Supported",
        NVML_ERROR_NO_PERMISSION => c"Insufficient Permissions",
        NVML_ERROR_NOT_FOUND => c"Not Found",
        NVML_ERROR_INSUFFICIENT_SIZE => c"Insufficient Size",
        NVML_ERROR_DRIVER_NOT_LOADED => c"Driver Not Loaded",
        NVML_ERROR_TIMEOUT => c"Timeout",
        NVML_ERROR_FUNCTION_NOT_FOUND => c"Function Not Found",
        NVML_ERROR_GPU_IS_LOST => c"GPU is lost",
        NVML_ERROR_RESET_REQUIRED => c"GPU requires reset",
        NVML_ERROR_OPERATING_SYSTEM => c"Blocked by the operating system",
        NVML_ERROR_IN_USE => c"In use by another client",
        NVML_ERROR_INSUFFICIENT_RESOURCES => c"Insufficient Resources",
        NVML_ERROR_ARGUMENT_VERSION_MISMATCH => c"Argument version mismatch",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

exports! {
    nvmlInit() => init_v1();
    nvmlInit_v2() => init_v2();
    nvmlInitWithFlags(_flags) => init();
    nvmlShutdown() => shut_down();
    nvmlSystemGetDriverVersion(out, capacity) =>
        write_text(out, capacity, card::driver_release(machine()?.spec()));
    nvmlSystemGetNVMLVersion(out, capacity) => write_text(out, capacity, &library_version()?);
    nvmlSystemGetCudaDriverVersion | nvmlSystemGetCudaDriverVersion_v2(out) =>
        out.write(installed()?.driver_version);
    nvmlSystemGetProcessName(pid, out, capacity) => get_process_name(pid, out, capacity);
}
