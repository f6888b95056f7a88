//! The checkpoint API for the calling process, and the blocking of its other calls meanwhile.

use crate::driver::{complain, initialised};
use crate::prelude::*;
use crate::thread;
use gpufrac_sim::ProcessState;
use gpufrac_sim::client::{Checkpointer, Failure};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, Once, OnceLock, mpsc};

/// CUDA 12.8, which came with driver 570.
const SINCE_VERSION: i32 = 12080;

/// The machine's word on whether calls block, copied here so that a launch pays one load.
static BLOCKING: AtomicBool = AtomicBool::new(false);
/// How a checkpoint fails, once the process has used what can't be saved. `None` is a hang.
static DOOM: OnceLock<Option<Failure>> = OnceLock::new();

/// The calls that go on in a locked process, unless the machine has `lock_blocks_every_call`.
#[inline(always)]
pub fn is_local_query(export: &str) -> bool {
    matches!(
        export,
        "cuCtxGetApiVersion"
            | "cuCtxGetCurrent"
            | "cuCtxGetDevice"
            | "cuCtxGetDevice_v2"
            | "cuCtxGetFlags"
            | "cuCtxGetId"
            | "cuCtxPopCurrent"
            | "cuCtxPopCurrent_v2"
            | "cuCtxPushCurrent"
            | "cuCtxPushCurrent_v2"
            | "cuCtxSetCurrent"
            | "cuDeviceCanAccessPeer"
            | "cuDeviceComputeCapability"
            | "cuDeviceGet"
            | "cuDeviceGetAttribute"
            | "cuDeviceGetByPCIBusId"
            | "cuDeviceGetCount"
            | "cuDeviceGetName"
            | "cuDeviceGetPCIBusId"
            | "cuDeviceGetUuid"
            | "cuDeviceGetUuid_v2"
            | "cuDevicePrimaryCtxGetState"
            | "cuDeviceTotalMem"
            | "cuDeviceTotalMem_v2"
            | "cuThreadExchangeStreamCaptureMode"
    )
}

/// Remembers a successful call after which the process can't be checkpointed.
#[inline(always)]
pub fn note_success(export: &str) {
    let doom = match export {
        "cuMemAllocManaged" => Some(Failure::NotSupported),
        "cuMemExportToShareableHandle"
        | "cuMemImportFromShareableHandle"
        | "cuMemPoolExportToShareableHandle"
        | "cuMemPoolImportFromShareableHandle" => Some(Failure::OperatingSystem),
        "cuIpcGetMemHandle" | "cuIpcOpenMemHandle" | "cuIpcOpenMemHandle_v2" => None,
        _ => return,
    };
    DOOM.get_or_init(|| doom);
}

#[inline]
pub fn is_blocking() -> bool {
    BLOCKING.load(Relaxed)
}

/// Returns once the process is unlocked.
#[cold]
pub fn block() {
    // A forked child has a copy of the flag, and a callback is work that the lock waits for.
    if initialised().is_ok() && !thread::is_in_callback() {
        client().checkpointer().block_cuda_call();
    }
}

fn process(pid: i32) -> Result<Checkpointer<'static>> {
    static EXPLAINED: Once = Once::new();
    require(spec().driver_version >= SINCE_VERSION, NOT_SUPPORTED)?;
    require(pid > 0, INVALID_VALUE)?;
    if pid.unsigned_abs() != std::process::id() {
        EXPLAINED.call_once(|| complain("checkpointing another process isn't simulated"));
        return Err(NOT_SUPPORTED);
    }
    Ok(client().checkpointer())
}

/// Each kind of arguments is optional, and is eight words of which most are reserved.
fn words<T>(arguments: Ptr<T>) -> [u64; 8] {
    const { assert!(size_of::<T>() == size_of::<[u64; 8]>()) };
    arguments.cast().read().unwrap_or_default()
}

fn check_reserved(words: &[u64]) -> Result {
    require(words.iter().all(|&word| word == 0), INVALID_VALUE)
}

/// While one step is under way, the process is in no state for another.
fn step(
    process: Checkpointer,
    action: impl FnOnce(&Checkpointer) -> std::result::Result<(), Failure>,
) -> Result {
    static STEP: Mutex<()> = Mutex::new(());
    let _alone = STEP.try_lock().map_err(|_| ILLEGAL_STATE)?;
    let outcome = action(&process);
    BLOCKING.store(process.state() != ProcessState::Running, Relaxed);
    outcome.map_err(|failure| Error(failure as CUresult))
}

fn lock_process(process: Checkpointer, arguments: Ptr<CUcheckpointLockArgs>) -> Result {
    let [timeout_ms, reserved @ ..] = words(arguments);
    check_reserved(&reserved)?;
    check_reserved(&[timeout_ms >> 32])?;
    let calls_have_returned = || {
        // Whoever has the driver's state after this thread sees the flag.
        BLOCKING.store(true, Relaxed);
        lock().is_ok_and(|driver| driver.waiting_calls == 0)
    };
    let timeout_ns = (timeout_ms > 0).then_some(timeout_ms * 1_000_000);
    step(process, |process| process.lock(timeout_ns, calls_have_returned))
}

fn checkpoint(process: Checkpointer, arguments: Ptr<CUcheckpointCheckpointArgs>) -> Result {
    check_reserved(&words(arguments))?;
    step(process, |process| match DOOM.get() {
        Some(&doom) => process.fail_checkpoint(doom),
        None => process.checkpoint(),
    })
}

fn restore(process: Checkpointer, arguments: Ptr<CUcheckpointRestoreArgs>) -> Result {
    let [_gpu_pairs, pair_count, reserved @ ..] = words(arguments);
    check_reserved(&reserved)?;
    check_reserved(&[pair_count >> 32])?;
    require(pair_count == 0, NOT_SUPPORTED)?;
    step(process, |process| process.restore())
}

fn unlock_process(process: Checkpointer, arguments: Ptr<CUcheckpointUnlockArgs>) -> Result {
    check_reserved(&words(arguments))?;
    step(process, |process| process.unlock())
}

/// A thread that does nothing, and is started when first asked for.
fn restore_thread_id() -> Result<i32> {
    static ID: OnceLock<Result<i32>> = OnceLock::new();
    *ID.get_or_init(|| {
        let (sender, id) = mpsc::channel();
        std::thread::Builder::new().name("cuda-restore".into()).spawn(move || {
            // SAFETY: it takes nothing and can't fail.
            sender.send(unsafe { libc::syscall(libc::SYS_gettid) }).ok();
            loop {
                std::thread::park();
            }
        })?;
        Ok(id.recv().map_err(|_| OPERATING_SYSTEM)?.try_into()?)
    })
}

exports! {
    cuCheckpointProcessGetState(pid, out) => out.write(process(pid)?.state() as CUprocessState);
    cuCheckpointProcessGetRestoreThreadId(pid, out) => {
        process(pid)?;
        out.required()?.write(restore_thread_id()?)
    };
    cuCheckpointProcessLock(pid, arguments) => lock_process(process(pid)?, arguments);
    cuCheckpointProcessCheckpoint(pid, arguments) => checkpoint(process(pid)?, arguments);
    cuCheckpointProcessRestore(pid, arguments) => restore(process(pid)?, arguments);
    cuCheckpointProcessUnlock(pid, arguments) => unlock_process(process(pid)?, arguments);
}
