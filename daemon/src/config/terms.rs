//! For how long a tenant may keep its room, and how many jobs it may run.

use crate::count;
use gpufrac_policy::OnIdle;
use humantime::format_duration;
use std::time::Duration;

/// All are off by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub idle_timeout: Option<Duration>,
    pub on_idle: OnIdle,
    pub max_time: Option<Duration>,
    pub max_jobs: Option<usize>,
}

impl Terms {
    /// A phrase for each that is set.
    pub fn describe(&self) -> impl Iterator<Item = String> {
        let idle = self.idle_timeout.map(|time| {
            let action = match self.on_idle {
                OnIdle::Swap => "swapped out if swappable",
                OnIdle::Evict => "evicted",
            };
            format!("{action} after {} idle if a job waits", format_duration(time))
        });
        let time = self.max_time.map(|time| format!("ended after {}", format_duration(time)));
        let jobs = self.max_jobs.map(|jobs| format!("at most {}", count(jobs, "job")));
        [jobs, time, idle].into_iter().flatten()
    }
}
