//! Cutting the record's intervals to a range, and joining them into stays and jobs.

use super::range::Range;
use gpufrac_store::usage::Interval;
use std::collections::BTreeMap;

/// A tenant, from when it came to when it had left every GPU.
pub struct Job {
    pub uid: u32,
    /// Each as one interval, in the order in which they began.
    pub stays: Vec<Interval>,
    last_seen_ms: u64,
}

/// The part of `interval` that is in `range`. The record has no more detail, so an interval that
/// straddles a bound counts in proportion.
pub fn clip(interval: Interval, range: Range) -> Option<Interval> {
    let (first_seen_ms, last_seen_ms) =
        range.clip(interval.first_seen_ms, interval.last_seen_ms)?;
    let part = match interval.last_seen_ms.saturating_sub(interval.first_seen_ms) {
        0 => 1.0,
        whole_ms => (last_seen_ms - first_seen_ms) as f64 / whole_ms as f64,
    };
    Some(Interval {
        first_seen_ms,
        last_seen_ms,
        arrived_ms: Some(interval.stay_began_ms()),
        seconds: interval.seconds * part,
        gpu_seconds: interval.gpu_seconds * part,
        share_seconds: interval.share_seconds * part,
        held_byte_seconds: interval.held_byte_seconds * part,
        used_byte_seconds: interval.used_byte_seconds * part,
        idle_seconds: interval.idle_seconds.map(|seconds| seconds * part),
        idle_byte_seconds: interval.idle_byte_seconds * part,
        untimed_seconds: interval.untimed_seconds * part,
        ..interval
    })
}

/// `intervals` are in the order in which they began.
pub fn join(intervals: Vec<Interval>) -> Vec<Job> {
    let mut stays = BTreeMap::new();
    for next in intervals {
        let key = (next.uid, next.id.clone(), next.stay_began_ms(), next.gpu.clone());
        stays.entry(key).and_modify(|stay| append(stay, &next)).or_insert(next);
    }
    let mut jobs: Vec<Job> = Vec::new();
    for stay in stays.into_values() {
        let is_part_of = |job: &Job| {
            (job.uid, &job.stays[0].id) == (stay.uid, &stay.id)
                && stay.stay_began_ms() <= job.last_seen_ms
        };
        match jobs.last_mut().filter(|job| is_part_of(job)) {
            Some(job) => {
                job.last_seen_ms = job.last_seen_ms.max(stay.last_seen_ms);
                job.stays.push(stay);
            }
            None => {
                jobs.push(Job { uid: stay.uid, last_seen_ms: stay.last_seen_ms, stays: vec![stay] })
            }
        }
    }
    jobs
}

fn append(stay: &mut Interval, next: &Interval) {
    stay.last_seen_ms = stay.last_seen_ms.max(next.last_seen_ms);
    stay.seconds += next.seconds;
    stay.gpu_seconds += next.gpu_seconds;
    stay.share_seconds += next.share_seconds;
    stay.quota_bytes = stay.quota_bytes.max(next.quota_bytes);
    stay.peak_bytes = stay.peak_bytes.max(next.peak_bytes);
    stay.held_byte_seconds += next.held_byte_seconds;
    stay.used_byte_seconds += next.used_byte_seconds;
    stay.idle_seconds = stay.idle_seconds.into_iter().chain(next.idle_seconds).reduce(|a, b| a + b);
    stay.idle_byte_seconds += next.idle_byte_seconds;
    stay.untimed_seconds += next.untimed_seconds;
}
