//! Whom the report names: those who held memory while idle, and those who asked for too much.

use super::jobs::Job;
use super::{GIB_HOUR, HOUR};
use gpufrac_policy::TenantName;
use gpufrac_store::usage::Interval;
use serde::Serialize;
use std::collections::BTreeMap;

/// A stay that is shorter, or idle for less, cost little and says nothing of what its job needs.
const MIN_SECONDS: f64 = 600.0;
/// A job held far more than it used if it used less than this part.
const FAR_LESS: f64 = 1.0 / 3.0;
/// Nobody needs telling about less.
const MIN_UNUSED_BYTES: u64 = 1 << 30;
const MIN_UNUSED_SHARE: f64 = 0.1;

/// The jobs of one user that have one name.
#[derive(Debug, Default, Serialize)]
pub struct Idle {
    pub name: String,
    pub user: String,
    /// A job on several GPUs counts the GPU on which it was idle longest.
    pub hours: f64,
    /// On all GPUs.
    pub gib_hours: f64,
    pub last_seen_ms: u64,
}

/// `jobs` are `user`'s.
pub fn idle(jobs: &[Job], user: &str) -> impl Iterator<Item = Idle> {
    let mut by_name = BTreeMap::new();
    for job in jobs {
        let stays = job.stays.iter().filter_map(|stay| Some((stay, stay.idle_seconds?)));
        let long: Vec<_> = stays.filter(|(_, seconds)| *seconds >= MIN_SECONDS).collect();
        let Some((first, _)) = long.first() else { continue };
        let idle = by_name.entry(&first.name).or_insert_with(|| Idle {
            name: TenantName::lossy(&first.name).to_string(),
            user: user.into(),
            ..Idle::default()
        });
        let mut hours_by_gpu = BTreeMap::new();
        for (stay, seconds) in long {
            *hours_by_gpu.entry(&stay.gpu).or_default() += seconds / HOUR;
            idle.gib_hours += stay.idle_byte_seconds / GIB_HOUR;
            idle.last_seen_ms = idle.last_seen_ms.max(stay.last_seen_ms);
        }
        idle.hours += hours_by_gpu.into_values().fold(0.0, f64::max);
    }
    by_name.into_values()
}

/// One stay.
#[derive(Debug, Serialize)]
pub struct Oversized {
    pub name: String,
    pub user: String,
    pub gpu: String,
    pub first_seen_ms: u64,
    pub seconds: f64,
    pub quota_bytes: Option<u64>,
    pub peak_bytes: u64,
    pub held_share: f64,
    pub used_share: f64,
    pub in_memory: bool,
    pub in_time: bool,
}

pub fn oversized(jobs: &[Job], user: &str) -> impl Iterator<Item = Oversized> {
    // Slurm's jobs with whole GPUs have a list of their own.
    let is_part = |stay: &&Interval| stay.slurm.as_ref().is_none_or(|job| job.shards.is_some());
    jobs.iter()
        .flat_map(|job| &job.stays)
        .filter(is_part)
        .filter_map(move |stay| Oversized::of(stay, user))
}

impl Oversized {
    fn of(stay: &Interval, user: &str) -> Option<Self> {
        let seconds = Some(stay.seconds).filter(|seconds| *seconds >= MIN_SECONDS)?;
        let (held_share, used_share) = (stay.share_seconds / seconds, stay.gpu_seconds / seconds);
        let in_memory = stay.quota_bytes.is_some_and(|quota| {
            quota.saturating_sub(stay.peak_bytes) >= MIN_UNUSED_BYTES
                && (stay.peak_bytes as f64) < FAR_LESS * quota as f64
        });
        let in_time =
            held_share - used_share >= MIN_UNUSED_SHARE && used_share < FAR_LESS * held_share;
        (in_memory || in_time).then(|| Self {
            name: TenantName::lossy(&stay.name).to_string(),
            user: user.into(),
            gpu: stay.gpu.clone(),
            first_seen_ms: stay.first_seen_ms,
            seconds,
            quota_bytes: stay.quota_bytes,
            peak_bytes: stay.peak_bytes,
            held_share,
            used_share: used_share.min(1.0),
            in_memory,
            in_time,
        })
    }

    /// Memory first, since idle time is lent to others and idle memory isn't.
    pub fn waste(&self) -> f64 {
        let unused_bytes = self.quota_bytes.unwrap_or(0).saturating_sub(self.peak_bytes);
        let unused = if self.in_memory { unused_bytes as f64 } else { self.held_share };
        unused * self.seconds
    }
}
