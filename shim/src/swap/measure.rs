//! How much of the card is held by processes that the table doesn't know.
//!
//! That is what the card has lost, less what the table's processes really have on it. A charge can
//! run ahead of the driver, so NVML's figure for a process counts where it is the smaller. Every
//! doubt makes the result larger, which can delay a restore but never spoil one.

use crate::driver::nvml::{Device, ProcessInfo};
use crate::gpu::Gpu;
use gpufrac_policy::Bytes;
use gpufrac_policy::swap::{Process, Residence};

/// The most that a context takes beyond NVML's figure for its process.
const UNREPORTED: Bytes = Bytes::mib(32);
/// Readings that are taken in the hope of one during which the card stands still.
const ATTEMPTS: usize = 3;

/// Measures it, and records it for every plan and claim. Returns the card's free memory, or `None`
/// if NVML won't say. While a neighbour is moving there is no telling, so the last figure stands.
pub fn unmanaged(gpu: &Gpu, device: Device) -> Option<Bytes> {
    let mut best = None;
    for _ in 0..ATTEMPTS {
        let (free_before, before) = (device.total_and_free_bytes()?.1, explained(gpu, &[]));
        let listed = device.processes().unwrap_or_default();
        let (after, free_after) = (explained(gpu, &listed), device.total_and_free_bytes()?.1);
        let free = Bytes(free_before.min(free_after));
        let Some((before, after)) = before.zip(after) else { return Some(free) };
        best = Some((free, before.min(after)));
        if free_before == free_after {
            break;
        }
    }
    let (free, explained) = best?;
    gpu.member.note_unmanaged(gpu.card.saturating_sub(free).saturating_sub(explained));
    Some(free)
}

/// What the table's processes are sure to have on the card. `None` while another is moving.
fn explained(gpu: &Gpu, listed: &[ProcessInfo]) -> Option<Bytes> {
    let of = |process: &Process| {
        let pid = gpu.member.pid_of(process.member);
        let figure = listed.iter().find(|it| Some(it.pid) == pid).and_then(|it| it.bytes);
        match (figure, process.status.residence) {
            (_, Residence::SwappedOut) => Bytes(0),
            (Some(figure), _) => process.held.min(Bytes(figure).saturating_add(UNREPORTED)),
            (None, Residence::Resident | Residence::OnTrial) => process.held,
            // It has been stopped half-way, or is this process, which is about to come in.
            (None, _) => Bytes(0),
        }
    };
    gpu.member.with_card(|card, own| {
        let is_still = card.processes.iter().all(|it| it.member == own || !it.is_moving());
        is_still.then(|| card.processes.iter().map(of).sum())
    })
}
