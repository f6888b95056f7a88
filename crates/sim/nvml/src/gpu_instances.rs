//! GPU instances and their profiles.

use crate::device::{self, Device};
use crate::mig::{capable, enabled};
use crate::prelude::*;
use crate::system::machine;
use gpufrac_sim::Profile;
use gpufrac_sim::mig::GpuInstance;

pub type Instance = Ptr<nvmlGpuInstance_st>;

pub fn handle(instance: GpuInstance) -> nvmlGpuInstance_t {
    numbered(0x5400_0000_0000, instance.serial)
}

pub fn instance(of: Instance) -> Result<GpuInstance> {
    let machine = machine()?;
    let mut all = (0..machine.spec().gpus).flat_map(|gpu| machine.gpu_instances(gpu));
    let found = all.find(|instance| handle(*instance) == of.raw()).ok_or(INVALID_ARGUMENT)?;
    require_privileges().map(|()| found)
}

fn profile_info(device: Device, index: u32) -> Result<nvmlGpuInstanceProfileInfo_t> {
    capable(device)?;
    require(index < NVML_GPU_INSTANCE_PROFILE_COUNT, INVALID_ARGUMENT)?;
    let mut profiles = machine()?.spec().model.profiles.iter();
    let profile = profiles.find(|profile| profile.index == index).ok_or(NOT_SUPPORTED)?;
    Ok(nvmlGpuInstanceProfileInfo_t {
        id: profile.id,
        sliceCount: profile.compute_slices,
        instanceCount: profile.max_instances,
        multiprocessorCount: profile.multiprocessors,
        memorySizeMB: profile.memory_mib.into(),
        ..Default::default()
    })
}

/// Every function that takes a profile's id is for root only.
fn with_id(id: u32, missing: Error) -> Result<&'static Profile> {
    require_privileges()?;
    machine()?.spec().model.profiles.iter().find(|profile| profile.id == id).ok_or(missing)
}

fn get_placements(
    device: Device,
    id: u32,
    out: Ptr<nvmlGpuInstancePlacement_t>,
    count: Ptr<u32>,
) -> Result {
    capable(device)?;
    let Profile { starts, memory_slices: size, .. } = *with_id(id, NOT_SUPPORTED)?;
    if out.is_null() {
        return Ok(count.write(starts.len().try_into()?)?);
    }
    let placements = starts.iter().map(|&start| nvmlGpuInstancePlacement_t { start, size });
    write_counted(out, count, placements.collect())
}

fn create(
    device: Device,
    id: u32,
    at: Option<nvmlGpuInstancePlacement_t>,
) -> Result<nvmlGpuInstance_t> {
    let (gpu, profile) = (enabled(device)?, with_id(id, INVALID_ARGUMENT)?);
    require(at.is_none_or(|at| at.size == profile.memory_slices), INVALID_ARGUMENT)?;
    Ok(handle(machine()?.create_gpu_instance(gpu, profile, at.map(|at| at.start))?))
}

fn of_profile(device: Device, id: u32) -> Result<Vec<nvmlGpuInstance_t>> {
    let (gpu, profile) = (enabled(device)?, with_id(id, INVALID_ARGUMENT)?);
    Ok(machine()?.gpu_instances(gpu).filter(|it| it.profile == profile).map(handle).collect())
}

fn by_id(device: Device, id: u32) -> Result<nvmlGpuInstance_t> {
    let gpu = enabled(device)?;
    require_privileges()?;
    machine()?.gpu_instances(gpu).find(|it| it.id == id).map(handle).ok_or(NOT_FOUND)
}

fn info(GpuInstance { gpu, id, profile, start, .. }: GpuInstance) -> nvmlGpuInstanceInfo_t {
    let placement = nvmlGpuInstancePlacement_t { start, size: profile.memory_slices };
    let device = device::handle(Card::whole(gpu));
    nvmlGpuInstanceInfo_t { device, id, profileId: profile.id, placement }
}

exports! {
    nvmlDeviceGetGpuInstanceProfileInfo(device, index, out) =>
        out.write(profile_info(device, index)?);
    nvmlDeviceGetGpuInstancePossiblePlacements_v2(device, id, out, count) =>
        get_placements(device, id, out, count);
    nvmlDeviceGetGpuInstanceRemainingCapacity(device, id, out) => {
        let (_, more) = machine()?.room_for(enabled(device)?, with_id(id, NOT_SUPPORTED)?);
        out.write(more.try_into()?)
    };
    nvmlDeviceCreateGpuInstance(device, id, out) =>
        out.required()?.write(create(device, id, None)?);
    nvmlDeviceCreateGpuInstanceWithPlacement(device, id, at, out) =>
        out.required()?.write(create(device, id, Some(at.read()?))?);
    nvmlGpuInstanceDestroy(of) => machine()?.destroy_gpu_instance(instance(of)?);
    nvmlDeviceGetGpuInstances(device, id, out, count) =>
        write_counted(out.required()?, count, of_profile(device, id)?);
    nvmlDeviceGetGpuInstanceById(device, id, out) => out.write(by_id(device, id)?);
    nvmlGpuInstanceGetInfo(of, out) => out.write(info(instance(of)?));
}
