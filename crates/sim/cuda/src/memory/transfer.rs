//! Copies and memsets, once their addresses have been checked.
//!
//! The time is spent on a copy engine, in stream order. The data moves at once: kernels never
//! touch it, so only a host step queued earlier could tell, and then it waits for that step.

use crate::host::{HostStep, Worker};
use crate::prelude::*;
use gpufrac_sim::client::CopyEngine;

/// What a copy costs whatever its size.
const SET_UP_NS: u64 = 1_500;

/// One end of a transfer.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub address: u64,
    pub row_pitch: u64,
    pub slice_pitch: u64,
    pub place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Device,
    Pinned,
    /// Host memory that the driver doesn't know.
    Pageable,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Memory(Side),
    /// A value and its size in bytes.
    Fill(u32, usize),
}

#[derive(Clone)]
pub struct Transfer {
    pub(super) to: Side,
    pub(super) from: Source,
    /// Bytes in a row, rows in a slice, and slices.
    pub(super) extent: [u64; 3],
}

impl Side {
    fn row(&self, y: u64, z: u64) -> u64 {
        self.address + y * self.row_pitch + z * self.slice_pitch
    }

    /// From the first byte of an extent to its last.
    pub fn span(&self, [width, height, depth]: [u64; 3]) -> u64 {
        let rows = self.row_pitch.saturating_mul(height.saturating_sub(1));
        let slices = self.slice_pitch.saturating_mul(depth.saturating_sub(1));
        width.saturating_add(rows).saturating_add(slices)
    }
}

impl Transfer {
    pub fn is_fill(&self) -> bool {
        matches!(self.from, Source::Fill(..))
    }

    fn bytes(&self) -> u64 {
        self.extent.into_iter().fold(1, u64::saturating_mul)
    }

    /// Where it reads and writes.
    pub(super) fn places(&self) -> (Place, Place) {
        match self.from {
            Source::Memory(from) => (from.place, self.to.place),
            Source::Fill(..) => (Place::Device, self.to.place),
        }
    }

    fn command(&self) -> Command {
        let timing = client().timing();
        let (engine, bytes_per_second) = match self.places() {
            (Place::Device, Place::Device) => {
                (CopyEngine::OnDevice, timing.device_copy_bytes_per_second)
            }
            (_, Place::Device) => (CopyEngine::ToDevice, timing.copy_bytes_per_second),
            _ => (CopyEngine::ToHost, timing.copy_bytes_per_second),
        };
        let ns = u128::from(self.bytes()) * 1_000_000_000 / u128::from(bytes_per_second);
        Command::Copy {
            engine,
            ns: u64::try_from(ns).unwrap_or(u64::MAX).saturating_add(SET_UP_NS),
        }
    }

    pub fn move_data(&self) {
        let [width, height, depth] = self.extent;
        let Ok(width @ 1..) = usize::try_from(width) else { return };
        if self.bytes() > spec().max_moved_bytes {
            return;
        }
        for (y, z) in (0..depth).flat_map(|z| (0..height).map(move |y| (y, z))) {
            let to = self.to.row(y, z) as *mut u8;
            match self.from {
                // SAFETY: both ranges were checked when the transfer was described, or are the
                // program's own memory. The program must keep them until the copy has run.
                Source::Memory(from) => unsafe { to.copy_from(from.row(y, z) as *const u8, width) },
                Source::Fill(value, size) => {
                    // SAFETY: as above.
                    let row = unsafe { std::slice::from_raw_parts_mut(to, width) };
                    row.chunks_exact_mut(size)
                        .for_each(|to| to.copy_from_slice(&value.to_le_bytes()[..size]));
                }
            }
        }
    }
}

impl Locked {
    pub fn submit_transfer(&mut self, stream: StreamId, transfer: &Transfer) -> Result {
        let from = if let Source::Memory(from) = transfer.from { Some(from) } else { None };
        for side in from.into_iter().chain([transfer.to]) {
            if let Some((heap, ..)) = self.managed_block(side.address) {
                heap.touch(side.address, side.span(transfer.extent));
            }
        }
        self.submit(stream, transfer.command())?;
        if self.has_host_steps() {
            return self.submit_host_step(stream, HostStep::Move(transfer.clone()));
        }
        transfer.move_data();
        Ok(())
    }

    pub(super) fn has_host_steps(&self) -> bool {
        let streams = self.streams.iter().map(|(_, stream)| stream).chain(&self.draining);
        streams.filter_map(|stream| stream.worker.as_ref()).any(Worker::is_busy)
    }
}
