//! The jobs that wait for room.
//!
//! They are tried by priority, and then in the order in which they came. Waiting raises a job's
//! priority by one step for each period of ageing. That is the same as counting a job of lower
//! priority as having come that much later, so two jobs never change places once both are here.
//!
//! A job that doesn't fit keeps everyone after it off the GPUs where it lacks least, so small jobs
//! can't starve a large one. A suspended job keeps its place, but gets nothing and keeps nobody off.

use super::jobs::spec;
use super::place::Fit;
use super::{Caller, Registry, Result};
use gpufrac_api::{Code, GrantView, Request, Text, Wait};
use gpufrac_host::bin::Outlook;
use gpufrac_host::process_tree::ProcessTree;
use gpufrac_host::snapshot::queue::{self, Waiter};
use gpufrac_policy::{GpuUuid, Priority, TenantName};
use gpufrac_store::GrantRecord;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

const DEFAULT_AGEING: Duration = Duration::from_secs(3600);

/// In order, as of the last attempt to place them.
#[derive(Default, PartialEq, Eq)]
pub struct Queue(pub Vec<Waiter>);

impl Queue {
    pub fn awaited(&self) -> Vec<GpuUuid> {
        awaited_by(&self.0)
    }
}

pub fn awaited_by<'a>(jobs: impl IntoIterator<Item = &'a Waiter>) -> Vec<GpuUuid> {
    let gpus = jobs.into_iter().flat_map(|job| &job.awaits).map(|gpu| gpu.0);
    BTreeSet::from_iter(gpus).into_iter().collect()
}

impl Registry {
    fn priority(&self, job: &GrantRecord, request: &Request) -> Priority {
        let by_default = || self.default_priority(job.creator_uid.unwrap_or(u32::MAX));
        request.priority.map_or_else(by_default, |priority| priority.0)
    }

    /// The lowest goes first.
    fn rank(&self, since_ms: Option<u64>, priority: Priority) -> Duration {
        let steps = Priority::High as u32 - priority as u32;
        let ageing = self.config.queue_ageing.unwrap_or(DEFAULT_AGEING);
        Duration::from_millis(since_ms.unwrap_or(0)) + ageing * steps
    }

    /// The GPUs that a newcomer is kept off.
    pub(super) fn awaited_ahead_of(&self, job: &GrantRecord, request: &Request) -> Vec<GpuUuid> {
        let rank = self.rank(job.since_ms, self.priority(job, request));
        awaited_by(
            self.queue.0.iter().filter(|it| self.rank(Some(it.since_ms), it.priority.0) <= rank),
        )
    }

    pub fn is_waiting(&self, name: &TenantName) -> bool {
        self.dynamic.iter().any(|job| job.waiting.is_some() && job.name.0 == *name)
    }

    pub fn cancel(&mut self, caller: Caller, name: &TenantName) -> Result<GrantView> {
        let missing = || {
            Code::NotFound
                .because(format!("no job {name} is waiting; `gpufrac queue` lists those that are"))
        };
        let found = self.find(name).ok_or_else(missing)?;
        if found.waiting.is_none() {
            let error = format!("{name} is not waiting; `gpufrac evict` ends a running tenant");
            return Err(Code::Conflict.because(error));
        }
        if found.creator_uid != Some(caller.uid) && !self.config.is_admin(caller.uid) {
            let admins = self.config.describe_admins();
            let error = format!("job {name} is not yours, so only {admins} can cancel it");
            return Err(Code::Forbidden.because(error));
        }
        self.remove(caller, name)?.ok_or_else(missing)
    }

    /// Starts the waiting jobs that fit now.
    pub(super) fn advance_queue(&mut self) {
        let waiting = self.dynamic.iter().filter_map(|job| {
            let request = job.waiting.as_deref()?;
            Some((job.clone(), request.clone(), self.priority(job, request)))
        });
        let mut waiting: Vec<_> = waiting.collect();
        waiting.sort_by_key(|(job, _, priority)| self.rank(job.since_ms, *priority));
        let (mut waiting, mut queue) = (VecDeque::from(waiting), Queue::default());
        let (mut awaited, mut bins_are_stale) = (Vec::new(), !waiting.is_empty());
        while std::mem::take(&mut bins_are_stale) {
            let readings = self.read(|_| true);
            let dormant = self.dormant(&readings);
            let bins = self.bins_from(&readings, Outlook { dormant: &dormant, ..<_>::default() });
            while let Some((job, request, priority)) = waiting.pop_front() {
                let spec = spec(&job, &request, &awaited);
                let is_suspended = job.trees.iter().all(ProcessTree::is_stopped);
                let fit = match is_suspended {
                    true => {
                        Ok(Fit::later(Wait::Resume, "it is suspended; `fg` continues it".into()))
                    }
                    false => self.fit_job(&spec, &bins),
                };
                let waiter = |waiting_for, because, awaits: &[GpuUuid]| Waiter {
                    name: job.name.0.to_string(),
                    uid: spec.uid,
                    process: job.trees.first().copied(),
                    priority: Text(priority),
                    request: request.clone(),
                    since_ms: job.since_ms.unwrap_or(0),
                    waiting_for,
                    because,
                    awaits: awaits.iter().copied().map(Text).collect(),
                };
                match fit {
                    Ok(Fit::Now(gpus)) => {
                        if let Err(error) = self.begin(GrantRecord { gpus, ..job.clone() }, &spec) {
                            queue.0.push(waiter(Wait::Room, error.error, &[]));
                        }
                        bins_are_stale = !waiting.is_empty();
                        break;
                    }
                    Ok(Fit::Later { wait, why, awaits }) => {
                        queue.0.push(waiter(wait, why, &awaits));
                        awaited.extend(awaits);
                        awaited.sort();
                        awaited.dedup();
                    }
                    Err(error) => queue.0.push(waiter(Wait::Config, error.error, &[])),
                }
            }
        }
        if queue != self.queue {
            self.queue = queue;
            self.is_stale |= self.publish_queue().is_err();
        }
    }

    pub(super) fn publish_queue(&self) -> anyhow::Result<()> {
        queue::publish(&self.folder, &self.queue.0)
    }
}
