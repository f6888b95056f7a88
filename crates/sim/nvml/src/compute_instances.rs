//! Compute instances and their profiles.

use crate::gpu_instances::{Instance, instance};
use crate::prelude::*;
use crate::system::machine;
use crate::{device, gpu_instances};
use gpufrac_sim::mig::{ComputeInstance, GpuInstance};

/// The slices of each profile, by its index, which is its id too.
const WIDTHS: [u32; 5] = [1, 2, 3, 4, 7];

fn handle(part: ComputeInstance) -> nvmlComputeInstance_t {
    numbered(0x5500_0000_0000, part.serial)
}

fn part(of: Ptr<nvmlComputeInstance_st>) -> Result<ComputeInstance> {
    let machine = machine()?;
    let mut all = machine.cards().filter_map(|card| card.part);
    let found = all.find(|part| handle(*part) == of.raw()).ok_or(INVALID_ARGUMENT)?;
    require_privileges().map(|()| found)
}

fn parent_and_width(of: Instance, id: u32) -> Result<(GpuInstance, u32)> {
    let parent = instance(of)?;
    require(id < NVML_COMPUTE_INSTANCE_PROFILE_COUNT, INVALID_ARGUMENT)?;
    let width = WIDTHS.get(id as usize).filter(|it| !parent.profile.part_starts(**it).is_empty());
    Ok((parent, *width.ok_or(NOT_SUPPORTED)?))
}

fn profile_info(of: Instance, id: u32, engines: u32) -> Result<nvmlComputeInstanceProfileInfo_t> {
    require(engines == NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED, INVALID_ARGUMENT)?;
    let (GpuInstance { profile, .. }, width) = parent_and_width(of, id)?;
    Ok(nvmlComputeInstanceProfileInfo_t {
        id,
        sliceCount: width,
        instanceCount: profile.part_starts(width).len().try_into()?,
        multiprocessorCount: profile.part_multiprocessors(width),
        ..Default::default()
    })
}

fn get_placements(
    of: Instance,
    id: u32,
    out: Ptr<nvmlComputeInstancePlacement_t>,
    count: Ptr<u32>,
) -> Result {
    let (GpuInstance { profile, .. }, width) = parent_and_width(of, id)?;
    let (starts, size) = (profile.part_starts(width), profile.part_span(width));
    if out.is_null() {
        return Ok(count.write(starts.len().try_into()?)?);
    }
    let placements = starts.iter().map(|&start| nvmlComputeInstancePlacement_t { start, size });
    write_counted(out, count, placements.collect())
}

fn create(
    of: Instance,
    id: u32,
    at: Option<nvmlComputeInstancePlacement_t>,
) -> Result<nvmlComputeInstance_t> {
    let (parent, width) = parent_and_width(of, id)?;
    require(at.is_none_or(|at| at.size == parent.profile.part_span(width)), INVALID_ARGUMENT)?;
    Ok(handle(machine()?.create_compute_instance(parent, width, at.map(|at| at.start))?))
}

fn of_profile(of: Instance, id: u32) -> Result<Vec<nvmlComputeInstance_t>> {
    let (parent, width) = parent_and_width(of, id)?;
    Ok(machine()?.parts_of(parent).filter(|part| part.width == width).map(handle).collect())
}

fn info(
    ComputeInstance { parent, id, start, width, .. }: ComputeInstance,
) -> Result<nvmlComputeInstanceInfo_t> {
    Ok(nvmlComputeInstanceInfo_t {
        device: device::handle(Card::whole(parent.gpu)),
        gpuInstance: gpu_instances::handle(parent),
        id,
        profileId: WIDTHS.iter().take_while(|it| **it < width).count().try_into()?,
        placement: nvmlComputeInstancePlacement_t { start, size: parent.profile.part_span(width) },
    })
}

exports! {
    nvmlGpuInstanceGetComputeInstanceProfileInfo(of, index, engines, out) =>
        out.write(profile_info(of, index, engines)?);
    nvmlGpuInstanceGetComputeInstancePossiblePlacements(of, id, out, count) =>
        get_placements(of, id, out, count);
    nvmlGpuInstanceGetComputeInstanceRemainingCapacity(of, id, out) => {
        let (parent, width) = parent_and_width(of, id)?;
        out.write(machine()?.room_in(parent, width).len().try_into()?)
    };
    nvmlGpuInstanceCreateComputeInstance(of, id, out) =>
        out.required()?.write(create(of, id, None)?);
    nvmlGpuInstanceCreateComputeInstanceWithPlacement(of, id, at, out) =>
        out.required()?.write(create(of, id, Some(at.read()?))?);
    nvmlComputeInstanceDestroy(of) => machine()?.destroy_compute_instance(part(of)?);
    nvmlGpuInstanceGetComputeInstances(of, id, out, count) =>
        write_counted(out.required()?, count, of_profile(of, id)?);
    nvmlGpuInstanceGetComputeInstanceById(of, id, out) => {
        let found = machine()?.parts_of(instance(of)?).find(|part| part.id == id);
        out.write(handle(found.ok_or(NOT_FOUND)?))
    };
    nvmlComputeInstanceGetInfo | nvmlComputeInstanceGetInfo_v2(of, out) =>
        out.write(info(part(of)?)?);
}
