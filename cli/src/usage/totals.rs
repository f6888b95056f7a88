//! Adding up the record. The JSON form is public.

use gpufrac_host::snapshot::login;
use gpufrac_policy::TenantName;
use gpufrac_store::usage::{History, Interval};
use serde::Serialize;
use std::collections::BTreeMap;

const VERSION: u32 = 1;
const GIB: f64 = (1u64 << 30) as f64;
const HOUR: f64 = 3600.0;
/// A job held far more than it used if it used less than this part.
const FAR_LESS: f64 = 1.0 / 3.0;
/// Nobody needs telling about less.
const MIN_UNUSED_BYTES: u64 = 1 << 30;
const MIN_UNUSED_SHARE: f64 = 0.1;

#[derive(Debug, Serialize)]
pub struct Report {
    version: u32,
    /// The span that the intervals cover, in milliseconds since the Unix epoch.
    pub from_ms: Option<u64>,
    pub to_ms: Option<u64>,
    /// The heaviest first.
    pub users: Vec<User>,
    /// The most wasteful first.
    pub oversized: Vec<Oversized>,
    pub skipped_lines: usize,
}

#[derive(Debug, Default, Serialize)]
pub struct User {
    pub uid: u32,
    pub name: String,
    /// A tenant that came back counts again, and one on several GPUs counts once.
    pub jobs: usize,
    pub gpu_hours: f64,
    pub held_gpu_hours: f64,
    pub gib_hours: f64,
    pub held_gib_hours: f64,
    pub peak_bytes: u64,
}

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

impl Report {
    pub fn new(history: History, from_ms: u64) -> Self {
        let mut intervals = history.intervals;
        intervals.retain(|interval| interval.last_seen_ms >= from_ms);
        let mut by_uid: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for interval in &intervals {
            by_uid.entry(interval.uid).or_default().push(interval);
        }
        let (mut users, mut oversized) = (Vec::new(), Vec::new());
        for (uid, intervals) in by_uid {
            let user = User::new(uid, &intervals, from_ms);
            oversized.extend(intervals.iter().filter_map(|it| Oversized::of(it, &user.name)));
            users.push(user);
        }
        users.sort_by(|a, b| b.gpu_hours.total_cmp(&a.gpu_hours));
        oversized.sort_by(|a, b| b.waste().total_cmp(&a.waste()));
        Self {
            version: VERSION,
            from_ms: intervals.iter().map(|interval| interval.first_seen_ms.max(from_ms)).min(),
            to_ms: intervals.iter().map(|interval| interval.last_seen_ms).max(),
            users,
            oversized,
            skipped_lines: history.skipped_lines,
        }
    }
}

impl User {
    /// `intervals` are in the order in which they began.
    fn new(uid: u32, intervals: &[&Interval], from_ms: u64) -> Self {
        let mut user = Self { uid, name: login(uid), ..Self::default() };
        let mut left_at = BTreeMap::new();
        for interval in intervals {
            // The record has no more detail, so an interval that began earlier counts in proportion.
            let ms_since = |ms: u64| (interval.last_seen_ms - ms) as f64;
            let hours_per_second = match interval.first_seen_ms < from_ms {
                true => ms_since(from_ms) / ms_since(interval.first_seen_ms) / HOUR,
                false => 1.0 / HOUR,
            };
            user.gpu_hours += interval.gpu_seconds * hours_per_second;
            user.held_gpu_hours += interval.share_seconds * hours_per_second;
            user.gib_hours += interval.used_byte_seconds / GIB * hours_per_second;
            user.held_gib_hours += interval.held_byte_seconds / GIB * hours_per_second;
            user.peak_bytes = user.peak_bytes.max(interval.peak_bytes);
            let earlier = left_at.get(&interval.id).copied();
            user.jobs += usize::from(earlier < Some(interval.first_seen_ms));
            left_at.insert(&interval.id, interval.last_seen_ms.max(earlier.unwrap_or(0)));
        }
        user
    }
}

impl Oversized {
    fn of(interval: &Interval, user: &str) -> Option<Self> {
        let seconds = Some(interval.seconds).filter(|seconds| *seconds > 0.0)?;
        let (held_share, used_share) =
            (interval.share_seconds / seconds, interval.gpu_seconds / seconds);
        let in_memory = interval.quota_bytes.is_some_and(|quota| {
            quota.saturating_sub(interval.peak_bytes) >= MIN_UNUSED_BYTES
                && (interval.peak_bytes as f64) < FAR_LESS * quota as f64
        });
        let in_time =
            held_share - used_share >= MIN_UNUSED_SHARE && used_share < FAR_LESS * held_share;
        (in_memory || in_time).then(|| Self {
            name: TenantName::lossy(&interval.name).to_string(),
            user: user.into(),
            gpu: interval.gpu.clone(),
            first_seen_ms: interval.first_seen_ms,
            seconds,
            quota_bytes: interval.quota_bytes,
            peak_bytes: interval.peak_bytes,
            held_share,
            used_share: used_share.min(1.0),
            in_memory,
            in_time,
        })
    }

    /// Memory first, since idle time is lent to others and idle memory isn't.
    fn waste(&self) -> f64 {
        let unused_bytes = self.quota_bytes.unwrap_or(0).saturating_sub(self.peak_bytes);
        let unused = if self.in_memory { unused_bytes as f64 } else { self.held_share };
        unused * self.seconds
    }
}
