//! Noting a refusal and saying who holds the card's memory, when the driver refuses what the quota
//! allows.

use super::calls;
use super::gpu::{Charge, GpuMemory};
use crate::driver::current_device;
use crate::driver::nvml::Device;
use crate::swap::shortfall::{self, Need};
use gpufrac_driver::cuda::*;
use gpufrac_policy::{Bytes, TenantName};
use gpufrac_table::{ProcessSnapshot, Refusal, RefusalCause, TenantSnapshot};
use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;

/// The largest holders are named, and the rest are summed.
const MAX_NAMED: usize = 4;
/// The most by which the driver rounds a request up.
const ROUNDING_BYTES: u64 = 32 << 20;

/// The driver gave `error` for a call that `claim` was to pay for.
#[cold]
pub fn report(claim: &Charge, error: CUresult) {
    note(claim.gpu(), error, claim.bytes(), Some(claim.bytes()).filter(|&it| it > 0));
}

/// Likewise for a call whose need only the driver knows. `claimed_bytes` were claimed as a guess.
#[cold]
pub fn report_unsized(gpu: &GpuMemory, claimed_bytes: u64, error: CUresult) {
    note(gpu, error, claimed_bytes, None);
}

fn note(gpu: &GpuMemory, error: CUresult, claimed_bytes: u64, request_bytes: Option<u64>) {
    gpu.member.retract_peak(Bytes(claimed_bytes));
    if error != CUDA_ERROR_OUT_OF_MEMORY {
        return;
    }
    let is_swappable = gpu.member.roster_snapshot().tenant().limits.is_swappable();
    let used_bytes = (gpu.nvml.device().and_then(Device::used_bytes))
        .or_else(|| calls::card_used_bytes().filter(|_| current_device() == Ok(gpu.device)))
        .unwrap_or_else(|| gpu.member.held_by_all().0.saturating_sub(claimed_bytes));
    let free_bytes = gpu.card.0.saturating_sub(used_bytes);
    let room_bytes = gpu.member.used_and_free().1.0.saturating_add(claimed_bytes);
    // The driver has other reasons to say so, such as a pool's own limit or the host's memory.
    let is_full = free_bytes < room_bytes
        && request_bytes.is_none_or(|bytes| free_bytes < bytes.saturating_add(ROUNDING_BYTES));
    if !is_full || (is_swappable && shortfall::defer(gpu.gpu, Need::AtLeast(gpu.member.held()))) {
        return;
    }
    let used = gpu.member.used_and_free().0.saturating_sub(Bytes(claimed_bytes));
    gpu.member.note_refusal(Refusal {
        cause: RefusalCause::Card,
        requested: Bytes(request_bytes.unwrap_or(0)),
        used,
        limit: used.saturating_add(Bytes(free_bytes)),
    });
    if !gpu.is_left_alone() && !gpu.has_reported_full_card.swap(true, Relaxed) {
        log!(
            Warn,
            "tenant {} was refused {} on {}: its quota has room, but the card has only {} free; {}",
            gpu.member.roster_snapshot().tenant().name,
            request_bytes.map_or("memory".into(), |bytes| Bytes(bytes).to_string()),
            gpu.id,
            Bytes(free_bytes),
            describe(holders(gpu, claimed_bytes, used_bytes)),
        );
    }
}

/// Each as the start of a clause, such as "tenant chat holds", and its bytes.
fn holders(gpu: &GpuMemory, claimed_bytes: u64, used_bytes: u64) -> Vec<(String, u64)> {
    let grants = gpu.folder.grants().ok().flatten().unwrap_or_default();
    let snapshot = gpu.folder.snapshot(gpu.uuid, Some(gpu.card), &grants, None);
    let mut tenants = snapshot.map(|it| it.tenants).unwrap_or_default();
    for process in tenants.iter_mut().flat_map(|tenant| &mut tenant.processes) {
        if process.shares_pid_namespace && process.pid == std::process::id() {
            process.held = process.held.saturating_sub(Bytes(claimed_bytes));
        }
    }
    let held =
        |it: &TenantSnapshot| it.processes.iter().map(|it| it.swap.on_card(it.held)).sum::<Bytes>();
    let mut holders: Vec<_> =
        tenants.iter().map(|it| (format!("tenant {} holds", it.tenant.name), held(it).0)).collect();
    let members: Vec<_> = tenants.iter().flat_map(|it| &it.processes).collect();
    let unexplained = Bytes(used_bytes).saturating_sub(tenants.iter().map(held).sum()).0;
    holders.extend(unmanaged(gpu, &members).unwrap_or_else(|| {
        let sum = ("processes outside gpufrac hold".into(), unexplained);
        Vec::from_iter((unexplained > ROUNDING_BYTES).then_some(sum))
    }));
    holders
}

/// `None` unless NVML's list can be matched with the table's `members`. In a container it can't.
fn unmanaged(gpu: &GpuMemory, members: &[&ProcessSnapshot]) -> Option<Vec<(String, u64)>> {
    let mut listed = gpu.nvml.device()?.processes()?;
    for member in members.iter().filter(|member| member.swap.on_card(member.held).0 > 0) {
        let index =
            listed.iter().position(|it| member.shares_pid_namespace && it.pid == member.pid);
        listed.swap_remove(index?);
    }
    let name = |pid| match std::fs::read_to_string(format!("/proc/{pid}/comm")) {
        Ok(command) => {
            format!("process {pid} ({}) outside gpufrac holds", TenantName::lossy(&command))
        }
        Err(_) => format!("process {pid} outside gpufrac holds"),
    };
    let named: Option<Vec<_>> = listed.iter().map(|it| Some((name(it.pid), it.bytes?))).collect();
    // NVML may leave out the processes of other containers.
    named.filter(|named| !named.is_empty())
}

fn describe(mut holders: Vec<(String, u64)>) -> String {
    holders.retain(|&(_, bytes)| bytes > 0);
    holders.sort_unstable_by_key(|&(_, bytes)| Reverse(bytes));
    let rest = holders.split_off(holders.len().min(MAX_NAMED));
    let mut parts: Vec<_> =
        holders.iter().map(|(name, bytes)| format!("{name} {}", Bytes(*bytes))).collect();
    if !rest.is_empty() {
        let bytes: Bytes = rest.iter().map(|&(_, bytes)| Bytes(bytes)).sum();
        let verb = if rest.len() == 1 { "holds" } else { "hold" };
        parts.push(format!("and {} more {verb} {bytes}", rest.len()));
    }
    if parts.is_empty() { "`nvidia-smi` shows who holds it".into() } else { parts.join(", ") }
}
