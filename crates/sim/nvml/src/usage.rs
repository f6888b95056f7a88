//! What changes: memory, processes and utilisation.

use crate::device::{Device, card};
use crate::prelude::*;
use crate::system::machine;
use gpufrac_sim::monitor::{GpuView, ProcessView};
use std::time::{SystemTime, UNIX_EPOCH};

/// The size that the driver asks a sample buffer to have, however few processes there are.
const SAMPLE_BUFFER_ENTRIES: usize = 72;
const NOT_AVAILABLE: u64 = u64::MAX;
const NO_INSTANCE: u32 = u32::MAX;

/// The sum over a GPU's MIG devices is for root only.
fn view(device: Device) -> Result<GpuView> {
    let (machine, card) = (machine()?, card(device)?);
    if card.part.is_none() && machine.mig_mode(card.gpu).current {
        require_privileges()?;
    }
    Ok(machine.view(card))
}

fn memory(device: Device) -> Result<nvmlMemory_v2_t> {
    let (spec, used) = (machine()?.spec(), view(device)?.used_bytes);
    require(!spec.nvml_memory_unsupported, NOT_SUPPORTED)?;
    let card = card(device)?;
    let reserved = if card.part.is_some() { 0 } else { spec.reserved_bytes };
    let (usable, free) = (card.memory_bytes(spec), card.memory_bytes(spec).saturating_sub(used));
    Ok(nvmlMemory_v2_t { version: 0, total: usable + reserved, reserved, free, used })
}

fn get_memory_v1(device: Device, out: Ptr<nvmlMemory_t>) -> Result {
    let nvmlMemory_v2_t { total, reserved, free, used, .. } = memory(device)?;
    Ok(out.write(nvmlMemory_t { total, free, used: used + reserved })?)
}

fn get_memory_v2(device: Device, out: Ptr<nvmlMemory_v2_t>) -> Result {
    let memory = memory(device)?;
    check_version(out, 2, VERSION_MISMATCH)?;
    Ok(out.write(nvmlMemory_v2_t { version: out.cast().read()?, ..memory })?)
}

fn processes(device: Device) -> Result<Vec<nvmlProcessInfo_t>> {
    let unsupported = machine()?.spec().nvml_memory_unsupported;
    let listed = |process: &ProcessView| nvmlProcessInfo_t {
        pid: process.pid,
        usedGpuMemory: if unsupported { NOT_AVAILABLE } else { process.bytes },
        gpuInstanceId: process.part.map_or(NO_INSTANCE, |part| part.parent.id),
        computeInstanceId: process.part.map_or(NO_INSTANCE, |part| part.id),
    };
    Ok(view(device)?.processes.iter().map(listed).collect())
}

/// `count` holds the array's room, and gets the number of entries whether or not they fit.
fn write_list<T>(out: Ptr<T>, count: Ptr<u32>, entries: impl Iterator<Item = T>) -> Result {
    let entries: Vec<T> = entries.collect();
    let room = count.read()? as usize;
    require(room == 0 || !out.is_null(), INVALID_ARGUMENT)?;
    count.write(entries.len().try_into()?)?;
    require(entries.len() <= room, INSUFFICIENT_SIZE)?;
    Ok(out.write_all(entries)?)
}

fn get_processes_v1(device: Device, count: Ptr<u32>, out: Ptr<nvmlProcessInfo_v1_t>) -> Result {
    let info = |it: nvmlProcessInfo_t| nvmlProcessInfo_v1_t {
        pid: it.pid,
        usedGpuMemory: it.usedGpuMemory,
    };
    write_list(out, count, processes(device)?.into_iter().map(info))
}

fn get_processes(device: Device, count: Ptr<u32>, out: Ptr<nvmlProcessInfo_t>) -> Result {
    write_list(out, count, processes(device)?.into_iter())
}

fn get_process_details(device: Device, list: Ptr<nvmlProcessDetailList_t>) -> Result {
    card(device)?;
    check_version(list, 1, INVALID_ARGUMENT)?;
    let mode = list.read()?.mode;
    require(mode < NVML_PROCESS_MODE_MAX, INVALID_ARGUMENT)?;
    // It came with Hopper.
    require(machine()?.spec().model.compute_capability.0 >= 9, NOT_SUPPORTED)?;
    let has_compute = [NVML_PROCESS_MODE_COMPUTE, NVML_PROCESS_MODE_ALL].contains(&mode);
    let details =
        processes(device)?.into_iter().filter(|_| has_compute).map(|info| nvmlProcessDetail_v1_t {
            pid: info.pid,
            usedGpuMemory: info.usedGpuMemory,
            gpuInstanceId: info.gpuInstanceId,
            computeInstanceId: info.computeInstanceId,
            usedGpuCcProtectedMemory: 0,
        });
    let count = field(list, std::mem::offset_of!(nvmlProcessDetailList_t, numProcArrayEntries));
    write_list(
        field(list, std::mem::offset_of!(nvmlProcessDetailList_t, procArray)).follow()?,
        count,
        details,
    )
}

fn field<S, F>(of: Ptr<S>, offset: usize) -> Ptr<F> {
    of.cast::<u8>().at(offset).cast()
}

/// A view for the utilisation queries, which MIG instances don't have.
fn sampled_view(device: Device) -> Result<GpuView> {
    let (machine, gpu) = (machine()?, card(device)?.gpu);
    require(!machine.spec().mig_uuid && !machine.mig_mode(gpu).current, NOT_SUPPORTED)?;
    view(device)
}

fn utilisation(device: Device) -> Result<nvmlUtilization_t> {
    Ok(nvmlUtilization_t {
        gpu: sampled_view(device)?.busy_percent.ok_or(NOT_SUPPORTED)?,
        memory: 0,
    })
}

/// When the view's sample was taken, in microseconds of the wall clock.
fn sample_time_us(view: &GpuView) -> Result<u64> {
    /// Asked once, so that a sample's time is the same at every query.
    static WALL_AHEAD_NS: std::sync::OnceLock<u128> = std::sync::OnceLock::new();
    let ahead_ns = WALL_AHEAD_NS.get_or_init(|| {
        let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        wall.as_nanos().saturating_sub(gpufrac_sim::clock::now_ns().into())
    });
    Ok(((u128::from(view.sampled_at_ns) + ahead_ns) / 1000).try_into()?)
}

/// `sample` makes an entry from a time, a PID and a percentage.
fn get_process_samples<T>(
    device: Device,
    out: Ptr<T>,
    count: Ptr<u32>,
    seen_us: u64,
    sample: fn(u64, u32, u32) -> T,
) -> Result {
    let view = sampled_view(device)?;
    let time_us = sample_time_us(&view)?;
    let busy =
        view.processes.iter().filter_map(|process| Some((process.pid, process.busy_percent?)));
    let samples: Vec<T> =
        busy.filter(|_| time_us > seen_us).map(|(pid, busy)| sample(time_us, pid, busy)).collect();
    if out.is_null() || (count.read()? as usize) < samples.len().max(1) {
        count.write(samples.len().max(SAMPLE_BUFFER_ENTRIES).try_into()?)?;
        return Err(INSUFFICIENT_SIZE);
    }
    let found = !samples.is_empty();
    write_list(out, count, samples.into_iter())?;
    require(found, NOT_FOUND)
}

fn process_sample(time_us: u64, pid: u32, busy: u32) -> nvmlProcessUtilizationSample_t {
    nvmlProcessUtilizationSample_t { timeStamp: time_us, pid, smUtil: busy, ..Default::default() }
}

fn get_process_utilisation_info(
    device: Device,
    info: Ptr<nvmlProcessesUtilizationInfo_t>,
) -> Result {
    card(device)?;
    check_version(info, 1, VERSION_MISMATCH)?;
    let out = field(info, std::mem::offset_of!(nvmlProcessesUtilizationInfo_t, procUtilArray))
        .follow()?;
    let count =
        field(info, std::mem::offset_of!(nvmlProcessesUtilizationInfo_t, processSamplesCount));
    get_process_samples(device, out, count, info.read()?.lastSeenTimeStamp, |time_us, pid, busy| {
        nvmlProcessUtilizationInfo_v1_t {
            timeStamp: time_us,
            pid,
            smUtil: busy,
            ..Default::default()
        }
    })
}

/// Only the latest sample of the GPU's utilisation is kept.
fn latest_sample(device: Device, kind: nvmlSamplingType_t, seen_us: u64) -> Result<nvmlSample_t> {
    let view = sampled_view(device)?;
    require(kind == NVML_GPU_UTILIZATION_SAMPLES, NOT_SUPPORTED)?;
    let mut sample = nvmlSample_t { timeStamp: sample_time_us(&view)?, ..Default::default() };
    sample.sampleValue.uiVal =
        view.busy_percent.filter(|_| sample.timeStamp > seen_us).ok_or(NOT_FOUND)?;
    Ok(sample)
}

exports! {
    nvmlDeviceGetMemoryInfo(device, out) => get_memory_v1(device, out);
    nvmlDeviceGetMemoryInfo_v2(device, out) => get_memory_v2(device, out);
    nvmlDeviceGetComputeRunningProcesses(device, count, out) =>
        get_processes_v1(device, count, out);
    nvmlDeviceGetComputeRunningProcesses_v2
    | nvmlDeviceGetComputeRunningProcesses_v3(device, count, out) =>
        get_processes(device, count, out);
    nvmlDeviceGetRunningProcessDetailList(device, list) => get_process_details(device, list);
    nvmlDeviceGetGraphicsRunningProcesses | nvmlDeviceGetGraphicsRunningProcesses_v2
    | nvmlDeviceGetGraphicsRunningProcesses_v3 | nvmlDeviceGetMPSComputeRunningProcesses
    | nvmlDeviceGetMPSComputeRunningProcesses_v2
    | nvmlDeviceGetMPSComputeRunningProcesses_v3(device, count, out) =>
        view(device).and_then(|_| write_list(out, count, std::iter::empty()));
    nvmlDeviceGetUtilizationRates(device, out) => out.write(utilisation(device)?);
    nvmlDeviceGetProcessUtilization(device, out, count, seen_us) =>
        get_process_samples(device, out, count, seen_us, process_sample);
    nvmlDeviceGetProcessesUtilizationInfo(device, info) =>
        get_process_utilisation_info(device, info);
    nvmlDeviceGetSamples(device, kind, seen_us, value_type, count, out) => {
        card(device)?;
        require(count.read()? > 0 || out.is_null(), INVALID_ARGUMENT)?;
        let sample = latest_sample(device, kind, seen_us)?;
        value_type.write(NVML_VALUE_TYPE_UNSIGNED_INT)?;
        match out.is_null() {
            true => Ok(count.write(1)?),
            false => write_list(out, count, [sample].into_iter()),
        }
    };
}
