//! NVML's utilisation figures, cut down to the tenant's part. They stay percentages of the card.

use super::lifetime::{if_started, pass_if_started};
use super::view::view_of;
use crate::Status;
use crate::driver::nvml::buffers::{Query, deliver, fetch, read_v1};
use crate::loader::hook::Call;
use crate::session::{Session, TenantView};
use gpufrac_driver::nvml::*;
use std::ffi::{c_uint, c_ulonglong};
use std::time::{Duration, SystemTime};

/// NVML's longest sample period, so a busy process always has a sample this recent.
const RECENT: Duration = Duration::from_secs(1);

hooks! {
    nvml::[nvmlDeviceGetUtilizationRates](device: nvmlDevice_t, rates: *mut nvmlUtilization_t)
        => |call| if_started(call, &|| call.pass().map(|()| shrink_rates(device, &mut *rates)));
    nvml::[nvmlDeviceGetProcessUtilization](
        device: nvmlDevice_t, samples: *mut nvmlProcessUtilizationSample_t, count: *mut c_uint,
        since_us: c_ulonglong,
    ) => |call| {
        let query = sample_query(device, since_us);
        answer(device, count, samples, call, &query)
    };
    nvml::[nvmlDeviceGetProcessesUtilizationInfo](
        device: nvmlDevice_t, list: *mut nvmlProcessesUtilizationInfo_t,
    ) => |call| details(device, list, call);
    nvml::[nvmlDeviceGetSamples](
        device: nvmlDevice_t, kind: nvmlSamplingType_t, since_us: c_ulonglong, value_type: *mut nvmlValueType_t,
        count: *mut c_uint, samples: *mut nvmlSample_t,
    ) => |call| if_started(call, &|| call.pass().map(|()| shrink_samples(device, kind, value_type, count, samples)));
}

/// What one process used of the card.
trait ProcessSample: Copy + Default {
    fn new(pid: u32, time_us: u64, percent: c_uint) -> Self;
    fn pid(&self) -> u32;
    fn time_us(&self) -> u64;
}

macro_rules! samples {
    ($($sample:ty),+) => {$(
        impl ProcessSample for $sample {
            fn new(pid: u32, time_us: u64, percent: c_uint) -> Self {
                Self { pid, timeStamp: time_us, smUtil: percent, ..Self::default() }
            }
            fn pid(&self) -> u32 {
                self.pid
            }
            fn time_us(&self) -> u64 {
                self.timeStamp
            }
        }
    )+};
}

samples!(nvmlProcessUtilizationSample_t, nvmlProcessUtilizationInfo_v1_t);

/// With the host's PIDs no sample can be told to be the tenant's. Its metered time then stands in,
/// divided evenly, since the table counts time by tenant.
fn of_tenant<S: ProcessSample>(device: nvmlDevice_t, view: &TenantView, all: Vec<S>) -> Vec<S> {
    let metered = metered_percent(view);
    let ours: Vec<_> = all.iter().copied().filter(|sample| view.has(sample.pid())).collect();
    let computing: Vec<_> = view.processes.iter().filter(|process| process.held.0 > 0).collect();
    let latest_us = all.iter().map(S::time_us).max();
    let Some(time_us) = latest_us.filter(|_| ours.is_empty() && !computing.is_empty()) else {
        return ours;
    };
    let count = computing.len().try_into().unwrap_or(c_uint::MAX);
    let percent = metered.unwrap_or_else(|wait| wait_for_rate(device, wait)).div_ceil(count);
    computing.iter().filter(|_| percent > 0).map(|it| S::new(it.pid, time_us, percent)).collect()
}

fn sample_query(
    device: nvmlDevice_t,
    since_us: u64,
) -> impl Fn(*mut c_uint, *mut nvmlProcessUtilizationSample_t) -> Status {
    // SAFETY: a query gets a count with room for that many entries.
    move |count, samples| unsafe {
        real!(nvml::nvmlDeviceGetProcessUtilization(device, samples, count, since_us))
    }
}

/// # Safety
/// `count` and `samples` are as NVML demands.
unsafe fn answer<S: ProcessSample>(
    device: nvmlDevice_t,
    count: *mut c_uint,
    samples: *mut S,
    call: Call,
    query: Query<S>,
) -> Status {
    // SAFETY: the caller's promise.
    if_started(call, &|| unsafe {
        // NVML says how large a buffer has to be. Its answer leaves room for processes that get busy
        // before the next call, and callers count on that: they don't try a third time.
        let has_room = !samples.is_null() && count.as_ref().is_some_and(|room| *room > 0);
        let Some(view) = has_room.then(|| view_of(device)).flatten() else { return call.pass() };
        let found = of_tenant(device, &view, fetch(query)?);
        deliver(&found, &mut *count, samples)?;
        // As on an idle card.
        if found.is_empty() { Err(NVML_ERROR_NOT_FOUND) } else { Ok(()) }
    })
}

/// # Safety
/// `list` is as NVML demands.
unsafe fn details(
    device: nvmlDevice_t,
    list: *mut nvmlProcessesUtilizationInfo_t,
    call: Call,
) -> Status {
    // SAFETY: the caller's promise, and a query gets a count with room for that many entries.
    unsafe {
        let Some(asked) = read_v1(list) else { return pass_if_started(call) };
        let query = |count: *mut c_uint, samples| {
            let mut ours = nvmlProcessesUtilizationInfo_t {
                processSamplesCount: *count,
                procUtilArray: samples,
                ..asked
            };
            let result = real!(nvml::nvmlDeviceGetProcessesUtilizationInfo(device, &raw mut ours));
            *count = ours.processSamplesCount;
            result
        };
        let count = &raw mut (*list).processSamplesCount;
        answer(device, count, asked.procUtilArray, call, &query)
    }
}

fn metered_percent(view: &TenantView) -> Result<c_uint, Duration> {
    Session::running().map_or(Ok(0), |session| session.gpu_time_rates.percent(view))
}

/// A monitor such as `nvidia-smi` asks only once, so a first query waits until there is a rate.
fn wait_for_rate(device: nvmlDevice_t, wait: Duration) -> c_uint {
    std::thread::sleep(wait);
    view_of(device).and_then(|view| metered_percent(&view).ok()).unwrap_or(0)
}

/// The tenant's part of the `card_percent` of the time that the card is busy.
///
/// It goes by NVML's samples of the tenant's processes. NVML has none under MIG or with the host's
/// PIDs, and then the tenant's metered time stands in.
fn tenant_percent(device: nvmlDevice_t, view: &TenantView, card_percent: c_uint) -> c_uint {
    let metered = metered_percent(view);
    if card_percent == 0 || view.info.used.0 == 0 {
        return 0;
    }
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(RECENT);
    let query = sample_query(device, since.as_micros().try_into().unwrap_or(0));
    let samples = fetch(&query).unwrap_or_default();
    let latest = view.processes.iter().filter_map(|process| {
        let own = samples.iter().filter(|sample| sample.pid == process.pid);
        own.max_by_key(|sample| sample.timeStamp)
    });
    let sampled = latest.map(|sample| sample.smUtil).reduce(c_uint::saturating_add);
    let percent = sampled.map_or(metered, Ok).unwrap_or_else(|wait| wait_for_rate(device, wait));
    percent.min(card_percent).min(100)
}

/// Memory traffic is taken to go with computing.
fn scaled(card_figure: c_uint, tenant_percent: c_uint, card_percent: c_uint) -> c_uint {
    (card_figure.min(100) * tenant_percent).checked_div(card_percent).unwrap_or(0)
}

fn shrink_rates(device: nvmlDevice_t, rates: &mut nvmlUtilization_t) {
    let Some(view) = view_of(device) else { return };
    let gpu = tenant_percent(device, &view, rates.gpu);
    *rates = nvmlUtilization_t { gpu, memory: scaled(rates.memory, gpu, rates.gpu) };
}

/// NVML keeps no such history for a process, so the card's is scaled by the tenant's part of it now.
fn shrink_history(device: nvmlDevice_t, samples: &mut [nvmlSample_t]) {
    let Some(view) = view_of(device) else { return };
    let mut card = nvmlUtilization_t::default();
    // SAFETY: it writes one structure.
    _ = unsafe { nvml!(nvmlDeviceGetUtilizationRates(device, &raw mut card)) };
    let percent = tenant_percent(device, &view, card.gpu);
    for value in samples.iter_mut().map(|sample| &mut sample.sampleValue) {
        // SAFETY: NVML has said that the values are of this type.
        value.uiVal = scaled(unsafe { value.uiVal }, percent, card.gpu);
    }
}

/// # Safety
/// NVML has just answered `nvmlDeviceGetSamples` with these arguments.
unsafe fn shrink_samples(
    device: nvmlDevice_t,
    kind: nvmlSamplingType_t,
    value_type: *mut nvmlValueType_t,
    count: *mut c_uint,
    samples: *mut nvmlSample_t,
) {
    let is_load = matches!(kind, NVML_GPU_UTILIZATION_SAMPLES | NVML_MEMORY_UTILIZATION_SAMPLES);
    // SAFETY: the caller's promise.
    unsafe {
        if is_load
            && !samples.is_null()
            && value_type.as_ref() == Some(&NVML_VALUE_TYPE_UNSIGNED_INT)
        {
            shrink_history(device, std::slice::from_raw_parts_mut(samples, *count as usize));
        }
    }
}
