//! The MIG mode, and MIG devices.

use crate::device::{Device, card, gpu, handle};
use crate::prelude::*;
use crate::system::{detached, machine};
use gpufrac_sim::mig::ComputeInstance;

/// A GPU that has MIG, on or off.
pub fn capable(device: Device) -> Result<usize> {
    let card = card(device)?;
    require(card.part.is_none() && machine()?.spec().has_mig(), NOT_SUPPORTED).map(|()| card.gpu)
}

pub fn enabled(device: Device) -> Result<usize> {
    let gpu = capable(device)?;
    require(machine()?.mig_mode(gpu).current, NOT_SUPPORTED).map(|()| gpu)
}

fn set_mode(device: Device, mode: u32, activation: Ptr<nvmlReturn_t>) -> Result {
    let (machine, gpu) = (machine()?, capable(device)?);
    require(mode <= NVML_DEVICE_MIG_ENABLE && !activation.is_null(), INVALID_ARGUMENT)?;
    require_privileges()?;
    let outcome = detached(gpu, || machine.set_mig_mode(gpu, mode == NVML_DEVICE_MIG_ENABLE))?;
    Ok(activation
        .write(outcome.map_or_else(|refused| Error::from(refused).0, |()| NVML_SUCCESS))?)
}

fn most_devices(gpu: usize) -> Result<u32> {
    let machine = machine()?;
    Ok(if machine.mig_mode(gpu).current { machine.spec().model.compute_slices() } else { 0 })
}

fn by_number(device: Device, number: u32) -> Result<nvmlDevice_t> {
    let gpu = enabled(device)?;
    require(number < most_devices(gpu)?, INVALID_ARGUMENT)?;
    let part = machine()?.compute_instances(gpu).find(|part| part.number == number as usize);
    Ok(handle(Card { gpu, part: Some(part.ok_or(NOT_FOUND)?) }))
}

fn part(device: Device) -> Result<ComputeInstance> {
    card(device)?.part.ok_or(NOT_SUPPORTED)
}

fn attributes(part: ComputeInstance) -> nvmlDeviceAttributes_t {
    let profile = part.parent.profile;
    nvmlDeviceAttributes_t {
        multiprocessorCount: profile.part_multiprocessors(part.width),
        gpuInstanceSliceCount: profile.compute_slices,
        computeInstanceSliceCount: part.width,
        memorySizeMB: profile.memory_mib.into(),
        ..Default::default()
    }
}

exports! {
    nvmlDeviceGetMigMode(device, current, pending) => {
        let mode = machine()?.mig_mode(capable(device)?);
        current.write(mode.current.into())?;
        pending.write(mode.pending.into())
    };
    nvmlDeviceSetMigMode(device, mode, activation) => set_mode(device, mode, activation);
    nvmlDeviceGetMaxMigDeviceCount(device, out) => out.write(most_devices(gpu(device)?)?);
    nvmlDeviceGetMigDeviceHandleByIndex(device, number, out) =>
        out.write(by_number(device, number)?);
    nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device, out) =>
        out.write(handle(Card::whole(part(device)?.parent.gpu)));
    nvmlDeviceGetGpuInstanceId(device, out) => out.write(part(device)?.parent.id);
    nvmlDeviceGetComputeInstanceId(device, out) => out.write(part(device)?.id);
    nvmlDeviceGetAttributes | nvmlDeviceGetAttributes_v2(device, out) =>
        out.write(attributes(part(device)?));
}
