//! NVML's utilisation figures, cut down to the tenant's part. They stay percentages of the card.

use super::View;
use super::buffers::{Query, deliver, fetch, read_v1};
use super::lifetime::{if_started, pass_if_started};
use crate::Status;
use crate::loader::hook::Call;
use crate::memory::lock;
use crate::session::Session;
use gpufrac_driver::nvml::*;
use std::ffi::{c_uint, c_ulonglong};
use std::time::{Duration, Instant, SystemTime};

/// NVML's longest sample period, so a busy process always has a sample this recent.
const RECENT: Duration = Duration::from_secs(1);
/// The meter adds GPU time in lumps, so a rate over less than this would be noise.
const SHORTEST_RATE: Duration = Duration::from_millis(200);

hooks! {
    nvml::[nvmlDeviceGetUtilizationRates](device: nvmlDevice_t, rates: *mut nvmlUtilization_t)
        => |call| if_started(call, &|| call.pass().map(|()| shrink_rates(device, &mut *rates)));
    nvml::[nvmlDeviceGetProcessUtilization](
        device: nvmlDevice_t, samples: *mut nvmlProcessUtilizationSample_t, count: *mut c_uint,
        since_us: c_ulonglong,
    ) => |call| {
        let query = sample_query(device, since_us);
        answer(device, count, samples, |sample| sample.pid, call, &query)
    };
    nvml::[nvmlDeviceGetProcessesUtilizationInfo](
        device: nvmlDevice_t, list: *mut nvmlProcessesUtilizationInfo_t,
    ) => |call| details(device, list, call);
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
unsafe fn answer<Sample: Copy + Default>(
    device: nvmlDevice_t,
    count: *mut c_uint,
    samples: *mut Sample,
    pid_of: fn(&Sample) -> u32,
    call: &Call,
    query: Query<Sample>,
) -> Status {
    // SAFETY: the caller's promise.
    if_started(call, &|| unsafe {
        // NVML says how large a buffer has to be. Its answer leaves room for processes that get busy
        // before the next call, and callers count on that: they don't try a third time.
        let has_room = !samples.is_null() && count.as_ref().is_some_and(|room| *room > 0);
        let Some(view) = has_room.then(|| View::of(device)).flatten() else { return call.pass() };
        let mut found = fetch(query)?;
        found.retain(|sample| view.has(pid_of(sample)));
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
    call: &Call,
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
        answer(device, count, asked.procUtilArray, |sample| sample.pid, call, &query)
    }
}

/// The rate of a tenant's metered GPU time, from one query to the next.
pub struct Meter {
    since: Instant,
    gpu_time_ns: u64,
    percent: c_uint,
}

fn metered_percent(view: &View) -> Option<c_uint> {
    let (now, gpu_time_ns) = (Instant::now(), view.gpu_time_ns);
    let mut meters = lock(&Session::running()?.memory.nvml.meters);
    let meter = meters.entry(view.uuid).or_insert(Meter { since: now, gpu_time_ns, percent: 0 });
    let elapsed = now - meter.since;
    if elapsed >= SHORTEST_RATE {
        let percent =
            u128::from(gpu_time_ns.saturating_sub(meter.gpu_time_ns)) * 100 / elapsed.as_nanos();
        *meter = Meter { since: now, gpu_time_ns, percent: percent.try_into().unwrap_or(100) };
    }
    Some(meter.percent)
}

/// By NVML's samples of the tenant's processes. It has none under MIG or with the host's PIDs, and
/// then the tenant's metered time stands in.
fn shrink_rates(device: nvmlDevice_t, rates: &mut nvmlUtilization_t) {
    let Some(view) = View::of(device) else { return };
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(RECENT);
    let query = sample_query(device, since.as_micros().try_into().unwrap_or(0));
    let samples = fetch(&query).unwrap_or_default();
    let latest = view.processes.iter().filter_map(|process| {
        samples
            .iter()
            .filter(|sample| sample.pid == process.pid)
            .max_by_key(|sample| sample.timeStamp)
    });
    let sampled = latest.map(|sample| sample.smUtil).reduce(c_uint::saturating_add);
    let percent = sampled.or(metered_percent(&view)).unwrap_or(0).min(rates.gpu).min(100);
    // Memory traffic is taken to go with computing.
    let memory = (rates.memory.min(100) * percent).checked_div(rates.gpu).unwrap_or(0);
    *rates = nvmlUtilization_t { gpu: percent, memory };
}
