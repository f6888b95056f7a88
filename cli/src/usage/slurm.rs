//! Slurm's jobs and accounts, and the jobs that had whole GPUs and should have had shards.

use super::HOUR;
use super::jobs::Job;
use super::totals::Totals;
use gpufrac_host::snapshot::login;
use gpufrac_policy::printable;
use gpufrac_store::usage::Interval;
use serde::Serialize;
use std::collections::BTreeMap;

/// No account's name has a space.
const NO_ACCOUNT: &str = "(no account)";

/// One run of a job on this node. A requeued job has several.
#[derive(Debug, Serialize)]
pub struct SlurmJob {
    pub job_id: u32,
    pub user: String,
    pub account: Option<String>,
    /// `None` if it had whole GPUs.
    pub shards: Option<u32>,
    pub gpus: usize,
    pub first_seen_ms: u64,
    pub hours: f64,
    /// Its peak, as a part of what it had, on the GPU where that was largest.
    pub memory_part: Option<f64>,
    /// Its part of the time of its busiest GPU.
    pub used_share: f64,
    /// It had whole GPUs, and used under half the memory and under half the time of each.
    pub should_share: bool,
    #[serde(flatten)]
    pub totals: Totals,
}

#[derive(Debug, Serialize)]
pub struct Account {
    pub name: String,
    #[serde(flatten)]
    pub totals: Totals,
}

fn account_of(job: &Job) -> Option<String> {
    job.stays.iter().find_map(|stay| stay.slurm.as_ref()?.account.as_deref()).map(printable)
}

impl SlurmJob {
    fn of(job: &Job) -> Option<Self> {
        let stays = || job.stays.iter().filter(|stay| stay.seconds > 0.0);
        let (first, slurm) = stays().find_map(|stay| Some((stay, stay.slurm.as_ref()?)))?;
        let max = |figure: fn(&Interval) -> f64| stays().map(figure).fold(0.0, f64::max);
        let memory = |stay: &Interval| {
            Some(stay.peak_bytes as f64 / stay.quota_bytes.filter(|quota| *quota > 0)? as f64)
        };
        let memory_part = stays().try_fold(0.0, |most, stay| Some(memory(stay)?.max(most)));
        // Work that couldn't be timed may have filled the GPU.
        let most_time = max(|stay| (stay.gpu_seconds + stay.untimed_seconds) / stay.seconds);
        let is_small = memory_part.is_some_and(|part| part < 0.5) && most_time < 0.5;
        Some(Self {
            job_id: slurm.id,
            user: login(job.uid),
            account: account_of(job),
            shards: slurm.shards,
            gpus: stays().count(),
            first_seen_ms: first.first_seen_ms,
            hours: max(|stay| stay.seconds) / HOUR,
            memory_part,
            used_share: max(|stay| stay.gpu_seconds / stay.seconds).min(1.0),
            should_share: slurm.shards.is_none() && is_small,
            totals: Totals::of(job),
        })
    }
}

/// Those that held the most GPU-hours come first.
pub fn jobs(jobs: &[Job]) -> Vec<SlurmJob> {
    let mut jobs: Vec<_> = jobs.iter().filter_map(SlurmJob::of).collect();
    jobs.sort_by(|a, b| b.totals.held_gpu_hours.total_cmp(&a.totals.held_gpu_hours));
    jobs
}

/// The heaviest first.
pub fn accounts(jobs: &[Job]) -> Vec<Account> {
    let mut by_name = BTreeMap::<_, Totals>::new();
    for job in jobs {
        let totals = by_name.entry(account_of(job).unwrap_or(NO_ACCOUNT.into())).or_default();
        *totals = Totals::of(job).plus(totals);
    }
    let mut accounts =
        Vec::from_iter(by_name.into_iter().map(|(name, totals)| Account { name, totals }));
    accounts.sort_by(|a, b| b.totals.gpu_hours.total_cmp(&a.totals.gpu_hours));
    accounts
}
