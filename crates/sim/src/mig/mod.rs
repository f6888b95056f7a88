//! MIG: each GPU's mode, its GPU instances and their compute instances.
//!
//! A compute instance has time of its own, and shares the memory of its GPU instance. All of this
//! is read without the machine's lock: an instance exists once its serial number is stored.

mod change;

pub use change::Refused;

use crate::sync::Word;
use crate::{MAX_GPUS, MAX_PARTS, Machine, Model, Profile};

const MEMORY_SLICES: usize = 8;

#[repr(C)]
pub(crate) struct StoredMig {
    last_serial: Word,
    gpus: [StoredGpu; MAX_GPUS],
}

#[repr(C)]
struct StoredGpu {
    current: Word,
    pending: Word,
    /// By first memory slice.
    instances: [StoredInstance; MEMORY_SLICES],
    /// By MIG device number.
    parts: [StoredPart; MAX_PARTS],
}

#[repr(C)]
struct StoredInstance {
    serial: Word,
    id: Word,
    profile_id: Word,
}

#[repr(C)]
struct StoredPart {
    serial: Word,
    id: Word,
    parent_start: Word,
    start: Word,
    width: Word,
}

/// Whether MIG is on, and whether it will be after the next reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    pub current: bool,
    pub pending: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuInstance {
    pub gpu: usize,
    /// Never used again on this machine, unlike `id`.
    pub serial: u64,
    pub id: u32,
    pub profile: &'static Profile,
    /// Its first memory slice.
    pub start: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ComputeInstance {
    pub parent: GpuInstance,
    pub serial: u64,
    pub id: u32,
    /// Among its GPU's MIG devices.
    pub number: usize,
    /// Its first compute slice, within its parent.
    pub start: u32,
    pub width: u32,
}

impl GpuInstance {
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.profile.memory_mib) << 20
    }
}

impl ComputeInstance {
    pub fn device(self) -> usize {
        MAX_GPUS + self.parent.gpu * MAX_PARTS + self.number
    }

    pub fn name(self) -> String {
        self.parent.profile.part_name(self.width)
    }
}

impl StoredMig {
    /// A pending mode takes effect. Otherwise only Ampere remembers that MIG was on.
    pub fn reboot(&self, model: &Model) {
        for StoredGpu { current, pending, instances, parts } in &self.gpus {
            parts.iter().for_each(|part| part.serial.set(0));
            instances.iter().for_each(|instance| instance.serial.set(0));
            if current.get() == pending.get() && model.compute_capability.0 > 8 {
                pending.set(0);
            }
            current.set(pending.get());
        }
    }
}

impl Machine {
    fn stored(&self, gpu: usize) -> &StoredGpu {
        &self.shared().mig.gpus[gpu]
    }

    pub fn mig_mode(&self, gpu: usize) -> Mode {
        let stored = self.stored(gpu);
        Mode { current: stored.current.get() != 0, pending: stored.pending.get() != 0 }
    }

    fn gpu_instance(&self, gpu: usize, start: u32) -> Option<GpuInstance> {
        let stored = self.stored(gpu).instances.get(start as usize)?;
        let serial = Some(stored.serial.get()).filter(|serial| *serial > 0)?;
        let profiles = self.spec().model.profiles;
        let profile = profiles.iter().find(|profile| profile.id == stored.profile_id.small())?;
        Some(GpuInstance { gpu, serial, id: stored.id.small(), profile, start })
    }

    pub fn gpu_instances(&self, gpu: usize) -> impl Iterator<Item = GpuInstance> {
        (0..).take(MEMORY_SLICES).filter_map(move |start| self.gpu_instance(gpu, start))
    }

    fn compute_instance(&self, gpu: usize, number: usize) -> Option<ComputeInstance> {
        let StoredPart { serial, id, parent_start, start, width } = &self.stored(gpu).parts[number];
        Some(ComputeInstance {
            serial: Some(serial.get()).filter(|serial| *serial > 0)?,
            parent: self.gpu_instance(gpu, parent_start.small())?,
            id: id.small(),
            number,
            start: start.small(),
            width: width.small(),
        })
    }

    pub fn compute_instances(&self, gpu: usize) -> impl Iterator<Item = ComputeInstance> {
        (0..MAX_PARTS).filter_map(move |number| self.compute_instance(gpu, number))
    }

    pub fn parts_of(&self, parent: GpuInstance) -> impl Iterator<Item = ComputeInstance> {
        self.compute_instances(parent.gpu).filter(move |part| part.parent == parent)
    }

    /// The GPU instance that a device is in, if it is a MIG device that still exists.
    fn parent_of(&self, device: usize) -> Option<GpuInstance> {
        let nth = device.checked_sub(MAX_GPUS)?;
        Some(self.compute_instance(nth / MAX_PARTS, nth % MAX_PARTS)?.parent)
    }

    /// Whether two devices are the same, or in the same GPU instance.
    pub fn share_memory(&self, device: usize, other: usize) -> bool {
        device == other
            || self.parent_of(device).is_some_and(|it| Some(it) == self.parent_of(other))
    }

    /// Of the memory that a device allocates from.
    pub(crate) fn total_and_used_bytes(&self, device: usize) -> (u64, u64) {
        let accounting = &self.shared().accounting;
        if device < MAX_GPUS {
            return (self.spec().memory_bytes, accounting.used_bytes(device));
        }
        self.parent_of(device).map_or((0, 0), |parent| {
            let used = self.parts_of(parent).map(|part| accounting.used_bytes(part.device()));
            (parent.memory_bytes(), used.sum())
        })
    }
}
