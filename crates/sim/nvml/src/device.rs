//! Finding GPUs, and their fixed properties.

use crate::prelude::*;
use crate::system::machine;

pub type Device = Ptr<nvmlDevice_st>;

const FIRST_GPU: usize = 0x5200_0000_0000;
const FIRST_MIG_DEVICE: usize = 0x5300_0000_0000;

pub fn handle(card: Card) -> nvmlDevice_t {
    match card.part {
        Some(part) => numbered(FIRST_MIG_DEVICE, part.serial),
        None => numbered(FIRST_GPU, card.gpu as u64),
    }
}

/// Every GPU, in MIG mode or not, and then every MIG device.
fn find(is_wanted: impl Fn(Card) -> bool) -> Result<Card> {
    let machine = machine()?;
    let mut cards = (0..machine.spec().gpus).map(Card::whole).chain(machine.cards());
    cards.find(|card| is_wanted(*card)).ok_or(NOT_FOUND)
}

pub fn card(device: Device) -> Result<Card> {
    machine()?;
    reachable(find(|card| handle(card) == device.raw()).or(Err(INVALID_ARGUMENT))?)
}

fn reachable(card: Card) -> Result<Card> {
    require(!machine()?.is_lost(card.gpu), Error(NVML_ERROR_GPU_IS_LOST)).map(|()| card)
}

/// For functions that take no MIG device.
pub fn gpu(device: Device) -> Result<usize> {
    let card = card(device)?;
    require(card.part.is_none(), INVALID_ARGUMENT).map(|()| card.gpu)
}

/// Getting a handle opens the GPU, until NVML shuts down.
fn open(card: Card) -> Result<nvmlDevice_t> {
    crate::system::attach(reachable(card)?.gpu).map(|()| handle(card))
}

fn by_index(index: u32) -> Result<nvmlDevice_t> {
    require((index as usize) < machine()?.spec().gpus, INVALID_ARGUMENT)?;
    open(Card::whole(index as usize))
}

fn by_uuid(uuid: Ptr<c_char>) -> Result<nvmlDevice_t> {
    let (spec, uuid) = (machine()?.spec(), uuid.text()?);
    open(find(|card| card.uuid(spec) == uuid)?)
}

fn by_versioned_uuid(uuid: Ptr<nvmlUUID_t>) -> Result<nvmlDevice_t> {
    machine()?;
    check_version(uuid, 1, VERSION_MISMATCH)?;
    let value = uuid.cast::<u8>().at(std::mem::offset_of!(nvmlUUID_t, value));
    match uuid.read()?.type_ {
        NVML_UUID_TYPE_ASCII => by_uuid(value.cast()),
        NVML_UUID_TYPE_BINARY => {
            let bytes: [u8; 16] = value.cast().read()?;
            open(find(|card| card.uuid_bytes() == bytes)?)
        }
        _ => Err(INVALID_ARGUMENT),
    }
}

fn by_pci_address(address: Ptr<c_char>) -> Result<nvmlDevice_t> {
    let (spec, address) = (machine()?.spec(), address.text()?);
    let numbers: Vec<_> = address.split([':', '.']).map(|it| u32::from_str_radix(it, 16)).collect();
    require(
        (3..=4).contains(&numbers.len()) && numbers.iter().all(|it| it.is_ok()),
        INVALID_ARGUMENT,
    )?;
    open(Card::whole(card::at_pci_address(spec, &address).ok_or(NOT_FOUND)?))
}

/// No simulated card has a serial number.
fn by_serial(serial: Ptr<c_char>) -> Result<nvmlDevice_t> {
    machine()?;
    serial.required()?;
    Err(NOT_FOUND)
}

/// A MIG device's is its number on its GPU.
fn index(device: Device) -> Result<u32> {
    let card = card(device)?;
    Ok(card.part.map_or(card.gpu, |part| part.number).try_into()?)
}

fn architecture() -> Result<nvmlDeviceArchitecture_t> {
    Ok(match machine()?.spec().model.compute_capability {
        (8, 9) => NVML_DEVICE_ARCH_ADA,
        (8, _) => NVML_DEVICE_ARCH_AMPERE,
        (9, _) => NVML_DEVICE_ARCH_HOPPER,
        _ => NVML_DEVICE_ARCH_BLACKWELL,
    })
}

/// Before version 3 the struct ended without the long form of the address.
fn get_pci_info(device: Device, out: Ptr<nvmlPciInfo_t>, has_long_address: bool) -> Result {
    use std::mem::offset_of;
    let bus = u32::from(card::pci_bus(gpu(device)?));
    let pci_id = machine()?.spec().model.pci_id;
    let field = |offset| out.cast::<c_char>().at(offset);
    field(offset_of!(nvmlPciInfo_t, busIdLegacy))
        .write_text(&format!("0000:{bus:02X}:00.0"), 16)?;
    field(offset_of!(nvmlPciInfo_t, domain)).cast().write([0, bus, 0, pci_id, 0])?;
    if has_long_address {
        field(offset_of!(nvmlPciInfo_t, busId))
            .write_text(&format!("00000000:{bus:02X}:00.0"), 32)?;
    }
    Ok(())
}

fn constant<T>(device: Device, out: Ptr<T>, value: T) -> Result {
    card(device)?;
    Ok(out.write(value)?)
}

fn unsupported(device: Device) -> Result {
    card(device).and(Err(NOT_SUPPORTED))
}

exports! {
    nvmlDeviceGetCount | nvmlDeviceGetCount_v2(out) =>
        out.write(machine()?.spec().gpus.try_into()?);
    nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2(index, out) =>
        out.write(by_index(index)?);
    nvmlDeviceGetHandleByUUID(uuid, out) => out.write(by_uuid(uuid)?);
    nvmlDeviceGetHandleByUUIDV(uuid, out) => out.write(by_versioned_uuid(uuid)?);
    nvmlDeviceGetHandleBySerial(serial, out) => out.write(by_serial(serial)?);
    nvmlDeviceGetHandleByPciBusId | nvmlDeviceGetHandleByPciBusId_v2(address, out) =>
        out.write(by_pci_address(address)?);
    nvmlDeviceGetIndex(device, out) => out.write(index(device)?);
    nvmlDeviceGetMinorNumber(device, out) => out.write(gpu(device)?.try_into()?);
    nvmlDeviceGetName(device, out, capacity) =>
        write_text(out, capacity, &card(device)?.name(machine()?.spec()));
    nvmlDeviceGetUUID(device, out, capacity) =>
        write_text(out, capacity, &card(device)?.uuid(machine()?.spec()));
    nvmlDeviceGetPciInfo | nvmlDeviceGetPciInfo_v2(device, out) => get_pci_info(device, out, false);
    nvmlDeviceGetPciInfo_v3(device, out) => get_pci_info(device, out, true);
    nvmlDeviceGetCudaComputeCapability(device, major, minor) => {
        let capability = machine()?.spec().model.compute_capability;
        constant(device, major, capability.0)?;
        constant(device, minor, capability.1)
    };
    nvmlDeviceGetArchitecture(device, out) => constant(device, out, architecture()?);
    nvmlDeviceGetBrand(device, out) => constant(device, out, NVML_BRAND_NVIDIA);
    nvmlDeviceGetComputeMode(device, out) => constant(device, out, NVML_COMPUTEMODE_DEFAULT);
    nvmlDeviceGetPersistenceMode(device, out) => constant(device, out, NVML_FEATURE_ENABLED);
    nvmlDeviceGetDisplayMode | nvmlDeviceGetDisplayActive(device, out) =>
        constant(device, out, NVML_FEATURE_DISABLED);
    nvmlDeviceGetPerformanceState(device, out) => constant(device, out, NVML_PSTATE_0);
    nvmlDeviceIsMigDeviceHandle(device, out) =>
        out.write((card(device)?.part.is_some() || machine()?.spec().mig_uuid).into());
    // Nothing models these, and a made-up reading would pass for a measured one.
    nvmlDeviceGetFanSpeed | nvmlDeviceGetTotalEnergyConsumption | nvmlDeviceGetTemperatureV
    | nvmlDeviceGetBAR1MemoryInfo | nvmlDeviceGetCurrPcieLinkGeneration
    | nvmlDeviceGetCurrPcieLinkWidth | nvmlDeviceGetMaxPcieLinkGeneration
    | nvmlDeviceGetMaxPcieLinkWidth(device, _out) => unsupported(device);
    nvmlDeviceGetTemperature | nvmlDeviceGetTemperatureThreshold | nvmlDeviceGetClockInfo
    | nvmlDeviceGetMaxClockInfo
    | nvmlDeviceGetEncoderUtilization | nvmlDeviceGetDecoderUtilization
    | nvmlDeviceGetPcieThroughput
    | nvmlDeviceGetDriverModel | nvmlDeviceGetDriverModel_v2
    | nvmlDeviceGetSerial(device, _second, _third) =>
        unsupported(device);
    nvmlDeviceGetTotalEccErrors(device, _kind, _counter, _out) => unsupported(device);
}
