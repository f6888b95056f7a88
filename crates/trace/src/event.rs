//! One event as the profiler writes it, and the little of it that a replay needs.
//!
//! The profiler's versions, and its CUDA and ROCm back ends, differ in their categories and names,
//! and in which values are numbers and which are text.

use crate::{Direction, Work};
use serde::Deserialize;
use serde_json::Value;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// These two bounds keep every sum of times within 64 bits.
const MAX_TIMESTAMP_NS: u64 = 1 << 62;
const MAX_DURATION_NS: u64 = 3_600_000_000_000;
const MAX_GRID: [u32; 3] = [i32::MAX.unsigned_abs(), 65_535, 65_535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_BLOCK_THREADS: u32 = 1024;

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an event")]
pub struct RawEvent {
    cat: Value,
    name: Value,
    pid: Value,
    tid: Value,
    ts: Value,
    dur: Value,
    args: Option<RawArguments>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an event's arguments")]
struct RawArguments {
    correlation: Value,
    device: Value,
    stream: Value,
    grid: Value,
    block: Value,
    bytes: Value,
    wait_on_stream: Value,
    wait_on_cuda_event_record_corr_id: Value,
}

#[derive(Clone, Copy)]
pub struct Span {
    pub start_ns: u64,
    pub end_ns: u64,
}

#[derive(Clone, Copy)]
pub struct Event {
    /// Shared by a call and what it caused, and rising from call to call. 0 if there is none.
    pub correlation: u64,
    pub span: Span,
    pub kind: Kind,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Call {
        thread: u32,
        call: CallKind,
    },
    /// Until the program is built, a kernel's id is a hash of its name.
    Gpu {
        device: u32,
        stream: u32,
        /// Nothing for a collective.
        work: Option<Work>,
        is_pageable: bool,
    },
    Target(Target),
    /// A step of the job, as `profiler.step()` marks it.
    ProfilerStep,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// A launch, a memset or an asynchronous copy.
    Submit,
    BlockingCopy,
    LaunchGraph,
    StreamWait,
    SynchroniseStream,
    SynchroniseEvent,
    SynchroniseDevice,
    Free,
}

/// What a wait named. The profiler records this only if it is asked to.
#[derive(Clone, Copy, Default)]
pub struct Target {
    pub stream: Option<u32>,
    /// The event's stream, and the correlation of the call that recorded it.
    pub record: Option<(u32, u64)>,
}

impl Span {
    pub fn ns(self) -> u64 {
        self.end_ns - self.start_ns
    }
}

impl RawEvent {
    /// Nothing for an event that plays no part in a replay.
    pub fn digest(self) -> Option<Event> {
        let (category, name) = (self.cat.as_str()?, self.name.as_str().unwrap_or_default());
        let (start_ns, ns) = (ns(&self.ts, MAX_TIMESTAMP_NS)?, ns(&self.dur, MAX_DURATION_NS)?);
        let arguments = self.args.unwrap_or_default();
        let gpu = |work| Kind::Gpu {
            device: id(&arguments.device).or(id(&self.pid)).unwrap_or(0),
            stream: id(&arguments.stream).or(id(&self.tid)).unwrap_or(0),
            work: (!is_collective(name)).then_some(work),
            is_pageable: name.contains("Pageable"),
        };
        let bytes = integer(&arguments.bytes).unwrap_or(0);
        let kind = match category {
            "cuda_runtime" | "cuda_driver" | "Runtime" | "runtime" => {
                Kind::Call { thread: id(&self.tid).unwrap_or(0), call: call_kind(name)? }
            }
            "kernel" | "Kernel" => {
                let (grid, block) = (extent(&arguments.grid, MAX_GRID), block(&arguments.block));
                gpu(Work::Kernel { kernel: hash(name), grid, block, ns })
            }
            "gpu_memcpy" | "Memcpy" => gpu(Work::Copy { direction: direction(name), bytes, ns }),
            "gpu_memset" | "Memset" => gpu(Work::Memset { bytes, ns }),
            "cuda_sync" if name != "Context Sync" => {
                let stream = |value| integer(value).and_then(|stream| stream.try_into().ok());
                let record = integer(&arguments.wait_on_cuda_event_record_corr_id);
                let record = stream(&arguments.wait_on_stream).zip(record);
                Kind::Target(Target { stream: stream(&arguments.stream), record })
            }
            "gpu_user_annotation" => return None,
            _ if name.starts_with("ProfilerStep#") => Kind::ProfilerStep,
            _ => return None,
        };
        let correlation = integer(&arguments.correlation).unwrap_or(0);
        Some(Event { correlation, span: Span { start_ns, end_ns: start_ns + ns }, kind })
    }
}

/// Nothing for a call that neither queues work nor waits: its time is the host's own.
fn call_kind(name: &str) -> Option<CallKind> {
    let name = ["cuda", "hip", "cu"].iter().find_map(|prefix| name.strip_prefix(prefix))?;
    // Such as `_v2` and `_ptsz`.
    let name = name.split('_').next()?;
    Some(match name {
        "GraphLaunch" => CallKind::LaunchGraph,
        "StreamWaitEvent" => CallKind::StreamWait,
        "StreamSynchronize" => CallKind::SynchroniseStream,
        "EventSynchronize" => CallKind::SynchroniseEvent,
        "DeviceSynchronize" | "CtxSynchronize" | "ThreadSynchronize" => CallKind::SynchroniseDevice,
        "Free" | "FreeHost" | "HostFree" | "MemFree" | "MemFreeHost" => CallKind::Free,
        _ if name.starts_with("Memcpy") && !name.contains("Async") => CallKind::BlockingCopy,
        _ if ["Launch", "Memcpy", "Memset"].iter().any(|part| name.contains(part)) => {
            CallKind::Submit
        }
        _ => return None,
    })
}

fn is_collective(kernel: &str) -> bool {
    let name = kernel.strip_prefix("void ").unwrap_or(kernel);
    ["nccl", "rccl", "msccl"].iter().any(|prefix| name.starts_with(prefix))
}

fn direction(copy: &str) -> Direction {
    let says = |parts: [&str; 3]| parts.iter().any(|part| copy.contains(part));
    if says(["HtoD", "HtoA", "HostToDevice"]) {
        Direction::ToDevice
    } else if says(["DtoH", "AtoH", "DeviceToHost"]) {
        Direction::ToHost
    } else {
        Direction::OnDevice
    }
}

fn extent(value: &Value, max: [u32; 3]) -> [u32; 3] {
    let size = |axis: usize| integer(&value[axis]).unwrap_or(1).try_into().unwrap_or(u32::MAX);
    std::array::from_fn(|axis| size(axis).clamp(1, max[axis]))
}

fn block(value: &Value) -> [u16; 3] {
    let block = extent(value, MAX_BLOCK);
    let fits = block.iter().product::<u32>() <= MAX_BLOCK_THREADS;
    (if fits { block } else { [MAX_BLOCK_THREADS, 1, 1] }).map(|size| size.try_into().unwrap_or(1))
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok())
}

/// Tools that rewrite a trace may turn 7 into 7.0.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is not negative")]
fn integer(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| number(value).filter(|&it| it >= 0.0).map(|it| it as u64))
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
fn ns(microseconds: &Value, max_ns: u64) -> Option<u64> {
    let us = number(microseconds)?;
    // Apart, because a float can't hold the nanoseconds since 1970.
    let (whole_ns, part_ns) = ((us as u64).saturating_mul(1000), (us.fract() * 1e3).round() as u64);
    Some(whole_ns.saturating_add(part_ns).min(max_ns))
}

/// A thread, stream or device, which may be a number or a label.
fn id(value: &Value) -> Option<u32> {
    let small = integer(value).and_then(|number| number.try_into().ok());
    small.or_else(|| (!value.is_null()).then(|| hash(value)))
}

#[expect(clippy::cast_possible_truncation, reason = "any 32 bits of a hash will do")]
fn hash(value: impl Hash) -> u32 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value) as u32
}
