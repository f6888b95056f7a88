//! Finding GPUs, and their fixed properties.

use crate::prelude::*;
use crate::system::machine;

pub type Device = Ptr<nvmlDevice_st>;

const FIRST_HANDLE: usize = 0x5200_0000_0000;
const HANDLE_STEP: usize = 0x100;
const H100_PCI_ID: u32 = 0x2330_10de;

fn handle(gpu: usize) -> nvmlDevice_t {
    (FIRST_HANDLE + gpu * HANDLE_STEP) as nvmlDevice_t
}

pub fn gpu(device: Device) -> Result<usize> {
    (0..machine()?.spec().gpus).find(|&gpu| handle(gpu) == device.raw()).ok_or(INVALID_ARGUMENT)
}

fn by_index(index: u32) -> Result<nvmlDevice_t> {
    gpu(Ptr::opaque(handle(index as usize))).map(handle)
}

fn by_uuid(uuid: Ptr<c_char>) -> Result<nvmlDevice_t> {
    let (spec, uuid) = (machine()?.spec(), uuid.text()?);
    (0..spec.gpus).find(|&gpu| card::uuid(spec, gpu) == uuid).map(handle).ok_or(NOT_FOUND)
}

fn by_pci_address(address: Ptr<c_char>) -> Result<nvmlDevice_t> {
    card::at_pci_address(machine()?.spec(), &address.text()?).map(handle).ok_or(NOT_FOUND)
}

/// Before version 3 the struct ended without the long form of the address.
fn get_pci_info(device: Device, out: Ptr<nvmlPciInfo_t>, has_long_address: bool) -> Result {
    use std::mem::offset_of;
    let bus = u32::from(card::pci_bus(gpu(device)?));
    let field = |offset| out.cast::<c_char>().at(offset);
    field(offset_of!(nvmlPciInfo_t, busIdLegacy))
        .write_text(&format!("0000:{bus:02X}:00.0"), 16)?;
    field(offset_of!(nvmlPciInfo_t, domain)).cast().write([0, bus, 0, H100_PCI_ID, 0])?;
    if has_long_address {
        field(offset_of!(nvmlPciInfo_t, busId))
            .write_text(&format!("00000000:{bus:02X}:00.0"), 32)?;
    }
    Ok(())
}

fn constant<T>(device: Device, out: Ptr<T>, value: T) -> Result {
    gpu(device)?;
    Ok(out.write(value)?)
}

fn unsupported(device: Device) -> Result {
    gpu(device).and(Err(NOT_SUPPORTED))
}

exports! {
    nvmlDeviceGetCount | nvmlDeviceGetCount_v2(out) =>
        out.write(machine()?.spec().gpus.try_into()?);
    nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2(index, out) =>
        out.write(by_index(index)?);
    nvmlDeviceGetHandleByUUID(uuid, out) => out.write(by_uuid(uuid)?);
    nvmlDeviceGetHandleByPciBusId | nvmlDeviceGetHandleByPciBusId_v2(address, out) =>
        out.write(by_pci_address(address)?);
    nvmlDeviceGetIndex | nvmlDeviceGetMinorNumber(device, out) =>
        out.write(gpu(device)?.try_into()?);
    nvmlDeviceGetName(device, out, capacity) =>
        write_text(out, capacity, gpu(device).map(|_| card::NAME)?);
    nvmlDeviceGetUUID(device, out, capacity) =>
        write_text(out, capacity, &card::uuid(machine()?.spec(), gpu(device)?));
    nvmlDeviceGetPciInfo | nvmlDeviceGetPciInfo_v2(device, out) => get_pci_info(device, out, false);
    nvmlDeviceGetPciInfo_v3(device, out) => get_pci_info(device, out, true);
    nvmlDeviceGetCudaComputeCapability(device, major, minor) => {
        constant(device, major, card::COMPUTE_CAPABILITY.0)?;
        constant(device, minor, card::COMPUTE_CAPABILITY.1)
    };
    nvmlDeviceGetArchitecture(device, out) => constant(device, out, NVML_DEVICE_ARCH_HOPPER);
    nvmlDeviceGetBrand(device, out) => constant(device, out, NVML_BRAND_NVIDIA);
    nvmlDeviceGetComputeMode(device, out) => constant(device, out, NVML_COMPUTEMODE_DEFAULT);
    nvmlDeviceGetPersistenceMode(device, out) => constant(device, out, NVML_FEATURE_ENABLED);
    nvmlDeviceGetDisplayMode | nvmlDeviceGetDisplayActive(device, out) =>
        constant(device, out, NVML_FEATURE_DISABLED);
    nvmlDeviceGetPerformanceState(device, out) => constant(device, out, NVML_PSTATE_0);
    nvmlDeviceIsMigDeviceHandle(device, out) =>
        constant(device, out, machine()?.spec().mig_uuid.into());
    // There are no sensors, and no MIG to manage. A made-up reading would pass for a measured one.
    nvmlDeviceGetFanSpeed | nvmlDeviceGetPowerUsage | nvmlDeviceGetPowerManagementLimit
    | nvmlDeviceGetEnforcedPowerLimit | nvmlDeviceGetTotalEnergyConsumption
    | nvmlDeviceGetTemperatureV
    | nvmlDeviceGetBAR1MemoryInfo | nvmlDeviceGetMaxMigDeviceCount
    | nvmlDeviceGetCurrPcieLinkGeneration
    | nvmlDeviceGetCurrPcieLinkWidth | nvmlDeviceGetMaxPcieLinkGeneration
    | nvmlDeviceGetMaxPcieLinkWidth(device, _out) => unsupported(device);
    nvmlDeviceGetTemperature | nvmlDeviceGetTemperatureThreshold | nvmlDeviceGetClockInfo
    | nvmlDeviceGetMaxClockInfo
    | nvmlDeviceGetEncoderUtilization | nvmlDeviceGetDecoderUtilization
    | nvmlDeviceGetPcieThroughput
    | nvmlDeviceGetDriverModel | nvmlDeviceGetDriverModel_v2 | nvmlDeviceGetMigMode
    | nvmlDeviceGetSerial(device, _second, _third) =>
        unsupported(device);
    nvmlDeviceGetTotalEccErrors(device, _kind, _counter, _out) => unsupported(device);
}
