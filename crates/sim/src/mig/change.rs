//! Changing the mode, and creating and destroying instances, by the driver's rules.

use super::{ComputeInstance, GpuInstance};
use crate::liveness::{self, Hold};
use crate::{MAX_PARTS, Machine, Profile};
use gpufrac_driver::nvml::*;
use std::io;

/// Each is the NVML error of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Refused {
    InvalidArgument = NVML_ERROR_INVALID_ARGUMENT,
    NotSupported = NVML_ERROR_NOT_SUPPORTED,
    ResetRequired = NVML_ERROR_RESET_REQUIRED,
    InUse = NVML_ERROR_IN_USE,
    InsufficientResources = NVML_ERROR_INSUFFICIENT_RESOURCES,
}

impl Refused {
    pub(crate) fn unless(self, is_fine: bool) -> Result<(), Self> {
        if is_fine { Ok(()) } else { Err(self) }
    }
}

/// The starts among `starts` at which `size` slices avoid all that are `taken`.
fn free_starts(starts: &[u32], size: u32, taken: impl Iterator<Item = (u32, u32)>) -> Vec<u32> {
    let mask = |start: u32, size: u32| ((1 << size) - 1) << start;
    let taken = taken.fold(0u32, |taken, (start, size)| taken | mask(start, size));
    starts.iter().copied().filter(|start| taken & mask(*start, size) == 0).collect()
}

/// The start that was asked for, or else the driver's choice: the highest that is free.
fn choose(asked: Option<u32>, possible: &[u32], free: &[u32]) -> Result<u32, Refused> {
    Refused::InvalidArgument.unless(asked.is_none_or(|start| possible.contains(&start)))?;
    let start = free.iter().rfind(|start| asked.is_none_or(|asked| asked == **start));
    start.copied().ok_or(Refused::InsufficientResources)
}

fn lowest_unused(from: u32, used: impl Iterator<Item = u32>) -> u32 {
    let used: Vec<_> = used.collect();
    (from..u32::MAX).find(|id| !used.contains(id)).unwrap_or(from)
}

impl Machine {
    /// NVML's hold on a GPU, which keeps its mode from changing.
    pub fn attach(&self, gpu: usize) -> io::Result<Hold> {
        let file = self.open_attached(gpu)?;
        liveness::lock(&file, 0)?;
        Hold::new(file)
    }

    /// Needs the lock, and a sweep.
    fn is_idle(&self, device: usize) -> bool {
        let accounting = &self.shared().accounting;
        accounting.used_bytes(device) == 0
            && accounting
                .living_on(device)
                .all(|slot| !accounting.processes[slot].accounts[device].holds_any())
    }

    /// The mode becomes pending in any case. The error says why it didn't become current.
    pub fn set_mig_mode(&self, gpu: usize, is_on: bool) -> Result<(), Refused> {
        let _guard = self.lock_swept();
        self.stored(gpu).pending.set(is_on.into());
        if self.mig_mode(gpu).current == is_on {
            return Ok(());
        }
        let is_detached = self.open_attached(gpu).is_ok_and(|file| !liveness::is_held(&file, 0));
        Refused::InUse.unless(is_detached && self.is_idle(gpu))?;
        Refused::InUse.unless(self.gpu_instances(gpu).next().is_none())?;
        Refused::ResetRequired.unless(!self.spec().mig_needs_reset)?;
        self.stored(gpu).current.set(is_on.into());
        Ok(())
    }

    /// Where one more instance of the profile could start, and how many more there can be.
    pub fn room_for(&self, gpu: usize, profile: &Profile) -> (Vec<u32>, usize) {
        let taken = self.gpu_instances(gpu).map(|it| (it.start, it.profile.memory_slices));
        let mut starts = free_starts(profile.starts, profile.memory_slices, taken);
        let existing = self.gpu_instances(gpu).filter(|it| it.profile == profile).count();
        let more = starts.len().min(profile.max_instances as usize - existing);
        starts.retain(|_| more > 0);
        (starts, more)
    }

    pub fn room_in(&self, parent: GpuInstance, width: u32) -> Vec<u32> {
        let taken = self.parts_of(parent).map(|part| (part.start, part.width));
        free_starts(parent.profile.part_starts(width), width, taken)
    }

    fn next_serial(&self) -> u64 {
        self.shared().mig.last_serial.add(1);
        self.shared().mig.last_serial.get()
    }

    pub fn create_gpu_instance(
        &self,
        gpu: usize,
        profile: &'static Profile,
        start: Option<u32>,
    ) -> Result<GpuInstance, Refused> {
        let _guard = self.lock();
        Refused::NotSupported.unless(self.mig_mode(gpu).current)?;
        let start = choose(start, profile.starts, &self.room_for(gpu, profile).0)?;
        let (id, serial) =
            (lowest_unused(1, self.gpu_instances(gpu).map(|it| it.id)), self.next_serial());
        let stored = &self.stored(gpu).instances[start as usize];
        stored.id.set(id.into());
        stored.profile_id.set(profile.id.into());
        stored.serial.set(serial);
        Ok(GpuInstance { gpu, serial, id, profile, start })
    }

    pub fn destroy_gpu_instance(&self, instance: GpuInstance) -> Result<(), Refused> {
        let _guard = self.lock();
        Refused::InvalidArgument
            .unless(self.gpu_instances(instance.gpu).any(|it| it == instance))?;
        Refused::InUse.unless(self.parts_of(instance).next().is_none())?;
        self.stored(instance.gpu).instances[instance.start as usize].serial.set(0);
        Ok(())
    }

    pub fn create_compute_instance(
        &self,
        parent: GpuInstance,
        width: u32,
        start: Option<u32>,
    ) -> Result<ComputeInstance, Refused> {
        let _guard = self.lock();
        Refused::InvalidArgument.unless(self.gpu_instances(parent.gpu).any(|it| it == parent))?;
        let start = choose(start, parent.profile.part_starts(width), &self.room_in(parent, width))?;
        let number = (0..MAX_PARTS).find(|&it| self.compute_instance(parent.gpu, it).is_none());
        let number = number.ok_or(Refused::InsufficientResources)?;
        let (id, serial) =
            (lowest_unused(0, self.parts_of(parent).map(|it| it.id)), self.next_serial());
        let stored = &self.stored(parent.gpu).parts[number];
        stored.id.set(id.into());
        stored.parent_start.set(parent.start.into());
        stored.start.set(start.into());
        stored.width.set(width.into());
        stored.serial.set(serial);
        Ok(ComputeInstance { parent, serial, id, number, start, width })
    }

    pub fn destroy_compute_instance(&self, part: ComputeInstance) -> Result<(), Refused> {
        let _guard = self.lock_swept();
        Refused::InvalidArgument.unless(self.parts_of(part.parent).any(|it| it == part))?;
        Refused::InUse.unless(self.is_idle(part.device()))?;
        self.stored(part.parent.gpu).parts[part.number].serial.set(0);
        Ok(())
    }
}
