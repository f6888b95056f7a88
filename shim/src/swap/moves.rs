//! One swap-out, and one swap-in.

use super::{host_memory, measure};
use crate::driver::checkpoint;
use crate::gpu::Gpu;
use crate::{Status, companion, gate};
use gpufrac_driver::cuda::*;
use gpufrac_policy::Bytes;
use gpufrac_policy::swap::{Obstacle, RESTORE_MARGIN, Residence};
use gpufrac_table::{SwapRequest, now_ms, now_ns};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

const DRAIN_POLL: Duration = Duration::from_micros(200);
/// How long the scheduler is given to see its work end, and so to bill it and give up the lease.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);

/// What the swapper needs of the rest of the shim. It calls each only while the driver is unlocked.
pub struct Services {
    pub has_work: Box<dyn Fn() -> bool + Send>,
    pub is_capturing: Box<dyn Fn() -> bool + Send>,
    /// Brings the charge up to date. Fails if earlier work has faulted.
    pub settle_memory: Box<dyn Fn() -> Status + Send>,
    pub sysroot: PathBuf,
}

/// Why a process is still resident.
pub enum Stayed {
    Because(Obstacle),
    /// For a reason that will have passed in a moment.
    ForNow,
}

fn set_residence(gpu: &Gpu, residence: Residence) {
    gpu.member.update_swap_status(|status| status.residence = residence);
}

/// `timeout` is for its calls and its work to finish. With `only_if_idle`, a new call stops it for as
/// long as that costs nothing.
pub fn swap_out(
    gpu: &Gpu,
    services: &Services,
    timeout: Duration,
    only_if_idle: bool,
) -> Result<(), Stayed> {
    set_residence(gpu, Residence::SwappingOut);
    let outcome = check_machine(gpu, services)
        .and_then(|()| lock(gpu, services, Instant::now() + timeout, only_if_idle))
        .and_then(|()| checkpoint(gpu));
    match outcome {
        Ok(()) => set_residence(gpu, Residence::SwappedOut),
        Err(Stayed::Because(Obstacle::Lost)) => set_residence(gpu, Residence::Resident),
        Err(_) => {
            gate::open();
            gpu.wake_helper();
            set_residence(gpu, Residence::Resident);
        }
    }
    outcome
}

/// What only the other GPUs' tables and the host can say against it.
fn check_machine(gpu: &Gpu, services: &Services) -> Result<(), Stayed> {
    let (own, key) = (gpu.member.with_card(|_, own| own), gpu.member.declaration().key);
    // What others are about to take of the host's memory.
    let mut leaving = Bytes(0);
    for uuid in gpu.folder.gpus().unwrap_or_default() {
        let snapshot = gpu.folder.snapshot(uuid, None, &Default::default(), None);
        let processes = snapshot.iter().flat_map(|it| &it.tenants).flat_map(|it| &it.processes);
        for other in processes.filter(|it| (uuid, it.member) != (gpu.uuid, own)) {
            // A kernel that spins for a rank that is out never ends, so its process can't make way.
            // Two jobs could each be left with one rank in.
            if uuid != gpu.uuid && other.key == key {
                return Err(Stayed::Because(Obstacle::SeveralGpus));
            }
            if other.is_responsive && other.swap.residence == Residence::SwappingOut {
                leaving = leaving.saturating_add(other.held);
            }
        }
    }
    match host_memory::available(&services.sysroot) {
        available if available < gpu.member.held() => Err(Stayed::Because(Obstacle::HostMemory)),
        available if available < gpu.member.held().saturating_add(leaving) => Err(Stayed::ForNow),
        _ => Ok(()),
    }
}

fn lock(
    gpu: &Gpu,
    services: &Services,
    deadline: Instant,
    only_if_idle: bool,
) -> Result<(), Stayed> {
    let check_time =
        |obstacle| (Instant::now() < deadline).then_some(()).ok_or(Stayed::Because(obstacle));
    let is_recalled = || only_if_idle && gate::recalled_at().is_some();
    loop {
        gate::close();
        while !gate::is_drained() && !gate::is_exiting() {
            check_time(Obstacle::UnfinishedWork)?;
            sleep(DRAIN_POLL);
        }
        if !(services.is_capturing)() {
            break;
        }
        gate::open();
        check_time(Obstacle::Capturing)?;
        sleep(10 * DRAIN_POLL);
    }
    let since = Instant::now();
    while !gate::is_exiting() && (services.has_work)() && since.elapsed() < SETTLE_TIMEOUT {
        sleep(5 * DRAIN_POLL);
    }
    // No call is inside now, so nothing can change either answer.
    let exiting = gate::is_exiting().then_some(Obstacle::Exiting);
    gate::pinned().or(exiting).map_or(Ok(()), |obstacle| Err(Stayed::Because(obstacle)))?;
    // The restore has to find room for all that the process holds, so the charge has to be exact.
    (services.settle_memory)().map_err(|_| Stayed::Because(Obstacle::DriverError))?;
    companion::ask(|| gpu.nvml()?.total_and_free_bytes())
        .ok_or(Stayed::Because(Obstacle::NoCompanion))?;
    match checkpoint::lock(deadline.saturating_duration_since(Instant::now())) {
        Err(CUDA_ERROR_NOT_READY) => Err(Stayed::Because(Obstacle::UnfinishedWork)),
        Err(_) => Err(Stayed::Because(Obstacle::DriverError)),
        Ok(()) if is_recalled() => unlock(gpu).and(Err(Stayed::ForNow)),
        Ok(()) => Ok(()),
    }
}

fn checkpoint(gpu: &Gpu) -> Result<(), Stayed> {
    gate::mark_away();
    let began_ns = now_ns();
    if let Err(error) = checkpoint::checkpoint() {
        match checkpoint::state() {
            Ok(CU_PROCESS_STATE_CHECKPOINTED) => {}
            Ok(CU_PROCESS_STATE_RUNNING) => return Err(Stayed::Because(Obstacle::DriverError)),
            Ok(CU_PROCESS_STATE_LOCKED) => {
                return unlock(gpu).and(Err(Stayed::Because(Obstacle::DriverError)));
            }
            _ => return Err(lose(gpu, "checkpoint", error)),
        }
    }
    record(gpu, SwapRequest::Out, began_ns);
    Ok(())
}

fn unlock(gpu: &Gpu) -> Result<(), Stayed> {
    checkpoint::unlock().map_err(|error| lose(gpu, "unlock", error))
}

/// Only once the plan has given this process its room.
pub fn swap_in(gpu: &Gpu) -> Result<(), Stayed> {
    // The room is taken first, and the card is measured last: after that only an unmanaged process
    // can take the room, and the restore follows at once.
    let has_room = gpu.member.try_move(Residence::SwappingIn)
        && companion::ask(|| measure::unmanaged(gpu, gpu.nvml()?))
            .is_some_and(|free| free >= gpu.member.held().saturating_add(RESTORE_MARGIN))
        && gpu.member.try_move(Residence::SwappingIn);
    let began_ns = now_ns();
    let outcome = match has_room.then(checkpoint::restore) {
        None => Err(Stayed::ForNow),
        Some(Ok(())) => Ok(()),
        Some(Err(error)) => match checkpoint::state() {
            Ok(CU_PROCESS_STATE_LOCKED) => Ok(()),
            Ok(CU_PROCESS_STATE_CHECKPOINTED) => Err(Stayed::Because(Obstacle::DriverError)),
            _ => Err(lose(gpu, "restore", error)),
        },
    };
    outcome.inspect_err(|_| set_residence(gpu, Residence::SwappedOut))?;
    unlock(gpu).inspect_err(|_| set_residence(gpu, Residence::Resident))?;
    record(gpu, SwapRequest::In, began_ns);
    Ok(())
}

fn record(gpu: &Gpu, way: SwapRequest, began_ns: u64) {
    let (held, took_ns) = (gpu.member.held(), now_ns() - began_ns);
    let took = took_ns / 1_000_000;
    gpu.member.count_swap(way, took_ns);
    gpu.member.note_swap_speed(|speed| match way {
        SwapRequest::Out => speed.note_out(held, took),
        SwapRequest::In => speed.note_in(held, took),
    });
    let way = if way == SwapRequest::Out { "out of" } else { "into" };
    log!(
        Info,
        "{} ms: process {} has swapped {held} {way} {} in {took} ms",
        now_ms(),
        std::process::id(),
        gpu.id
    );
}

/// The driver would block every call for ever, so from now on they get an error instead.
pub fn lose(gpu: &Gpu, step: &str, error: CUresult) -> Stayed {
    let cause = match error {
        CUDA_ERROR_OUT_OF_MEMORY => ", as when a process outside gpufrac takes the room meanwhile",
        _ => "",
    };
    log!(
        Error,
        "tenant {} has lost its memory on {}: the driver's {step} failed with error {error}{cause}; restart it",
        gpu.member.roster_snapshot().tenant().name,
        gpu.id,
    );
    gate::mark_lost();
    Stayed::Because(Obstacle::Lost)
}
