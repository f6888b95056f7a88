//! Taking room back by the config's terms: from tenants that are idle while a job waits for it, and
//! from those whose time is up.

use super::Registry;
use super::bins::Reading;
use super::evict::Cause;
use super::jobs::spec;
use super::place::{Fit, GrantSpec};
use super::queue::awaited_by;
use crate::config::Terms;
use crate::log;
use gpufrac_api::{Kind, Wait};
use gpufrac_host::bin::Outlook;
use gpufrac_host::eviction::{DEFAULT_GRACE, Target};
use gpufrac_policy::swap::Residence;
use gpufrac_policy::{GpuUuid, OnIdle, TenantKey, TenantName, is_system_user};
use gpufrac_store::GrantRecord;
use gpufrac_table::{ProcessSnapshot, SwapRequest, TenantSnapshot, now_ms};
use humantime::format_duration;
use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

/// A tenant that outlives its eviction is left alone for this long, so that it can't fill the log.
const RETRY_PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Memory {
    /// When each process that has a `max_time` was first seen, by its GPU, slot and PID.
    arrivals: HashMap<(GpuUuid, usize, u32), Instant>,
    evicted: HashMap<TenantKey, Instant>,
    /// The grants that waiting jobs will get from the evictions in progress. The shims are given
    /// them in advance, or a program that a script restarts would have its room back first.
    pub claims: Vec<GrantRecord>,
}

/// How a waiting job gets its room.
struct Plan {
    /// The job, with the grant that it will have.
    job: GrantRecord,
    actions: Vec<(Subject, Action)>,
}

/// A tenant that has terms, on all its GPUs.
struct Subject {
    key: TenantKey,
    name: TenantName,
    terms: Terms,
    target: Target,
    /// The least of its idle times. `None` if any is unknown.
    idle: Option<Duration>,
    is_swappable: bool,
    is_job: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Spare,
    Swap,
    Evict,
}

impl Subject {
    fn is_idle(&self) -> bool {
        self.terms.idle_timeout.zip(self.idle).is_some_and(|(timeout, idle)| idle >= timeout)
    }

    fn resident(&self) -> impl Iterator<Item = &(GpuUuid, ProcessSnapshot)> {
        let members = self.target.members.iter();
        members.filter(|(_, it)| it.held.0 > 0 && it.swap.residence != Residence::SwappedOut)
    }

    /// What may be done to it once it is idle, the mildest first.
    fn actions(&self) -> impl Iterator<Item = Action> {
        let can_swap =
            self.resident().all(|(_, it)| it.swap.obstacle.is_none() && it.is_responsive);
        let swap = (self.is_swappable && can_swap).then_some(Action::Swap);
        let evict = (self.terms.on_idle == OnIdle::Evict).then_some(Action::Evict);
        [Action::Spare].into_iter().chain(swap).chain(evict)
    }
}

impl Registry {
    /// Its own in the config, or else those of its user's group. With the user whom they bind.
    fn terms_of(
        &self,
        record: Option<&GrantRecord>,
        entry: &TenantSnapshot,
    ) -> Option<(Terms, Option<u32>)> {
        // Slurm has its own.
        if self.allocation(&entry.tenant.name).is_some() && entry.tenant.grant.is_some() {
            return None;
        }
        if let Some(tenant) = record.and_then(|record| self.config.tenant(&record.name.0)) {
            return Some((tenant.terms, record?.owner_uid));
        }
        let uid = match record {
            Some(record) if record.is_a_users_own() => record.owner_uid,
            Some(record) => record.creator_uid.filter(|uid| !self.config.is_admin(*uid)),
            None => entry.processes.first().map(|process| process.owner_uid),
        };
        let is_exempt =
            |uid: &u32| is_system_user(*uid) || (record.is_none() && self.config.is_admin(*uid));
        let uid = uid.filter(|uid| !is_exempt(uid))?;
        Some((self.config.group_of(uid)?.tenant.terms, Some(uid)))
    }

    fn subjects(&self, readings: &[Reading]) -> Vec<Subject> {
        let records: HashMap<_, _> = self.records().map(|it| (&it.name.0, it)).collect();
        let mut subjects = BTreeMap::new();
        for Reading { card, tenants, activity, .. } in readings {
            for (entry, activity) in tenants.iter().zip(activity) {
                let (key, name) = (entry.tenant.key, &entry.tenant.name);
                let record = records.get(name).copied().filter(|_| entry.tenant.grant.is_some());
                let has_started = record.is_none_or(|record| record.waiting.is_none());
                let terms = has_started.then(|| self.terms_of(record, entry)).flatten();
                let Some((terms, owner_uid)) = terms else { continue };
                let subject = subjects.entry(key).or_insert_with(|| {
                    let trees = record.map(|it| it.trees.clone()).unwrap_or_default();
                    Subject {
                        key,
                        name: name.clone(),
                        terms,
                        target: Target { members: Vec::new(), trees, owner_uid },
                        idle: activity.idle,
                        is_swappable: true,
                        is_job: record.is_some_and(|it| it.kind == Kind::Job),
                    }
                });
                subject.idle = subject.idle.min(activity.idle);
                subject.is_swappable &= entry.tenant.limits.is_swappable();
                subject
                    .target
                    .members
                    .extend(entry.processes.iter().map(|it| (card.uuid, it.clone())));
            }
        }
        subjects.into_values().collect()
    }

    fn idlers(&self, readings: &[Reading]) -> Vec<Subject> {
        if !self.config.has_terms(|terms| terms.idle_timeout.is_some()) {
            return Vec::new();
        }
        self.subjects(readings).into_iter().filter(Subject::is_idle).collect()
    }

    /// The swappable tenants that are past their `idle_timeout` and have nothing on the card.
    pub(super) fn dormant(&self, readings: &[Reading]) -> Vec<TenantKey> {
        let is_out = |it: &Subject| it.is_swappable && it.resident().next().is_none();
        self.idlers(readings).into_iter().filter(is_out).map(|it| it.key).collect()
    }

    pub(super) fn reclaim(&mut self) {
        self.reclaimed.evicted.retain(|_, when| when.elapsed() < RETRY_PERIOD);
        self.end_overdue();
        // The queue has been served since the last of them ended.
        if self.leaving().is_empty() && !std::mem::take(&mut self.reclaimed.claims).is_empty() {
            self.is_stale |= self.publish().is_err();
        }
        let Some(Plan { job, actions }) = self.plan_for_queue() else { return };
        let waiter = job.name.0.clone();
        if actions.iter().any(|(_, action)| *action == Action::Evict) {
            self.reclaimed.claims.retain(|claim| claim.name != job.name);
            self.reclaimed.claims.push(job);
            self.is_stale |= self.publish().is_err();
        }
        for (subject, action) in actions {
            let idle =
                format_duration(Duration::from_secs(subject.idle.unwrap_or_default().as_secs()));
            let about = format!("{}, idle for {idle}, to make room for {waiter}", subject.name);
            match action {
                Action::Spare => {}
                Action::Swap => self.swap_out(&subject, &about),
                Action::Evict => {
                    let (cause, line) =
                        (Cause::Idle(subject.key), format!("idle_timeout evicted {about}"));
                    self.reclaimed.evicted.insert(subject.key, Instant::now());
                    self.end(&subject.name, cause, subject.target, &line);
                }
            }
        }
    }

    /// For the first waiting job that idle tenants keep out: what to do to each, so that it fits.
    /// Nobody is touched unless that is enough, and those idle for the least time are spared first.
    fn plan_for_queue(&self) -> Option<Plan> {
        let may_help = self.config.has_terms(|terms| terms.idle_timeout.is_some())
            && self.queue.0.iter().any(|waiter| waiter.waiting_for == Wait::Room);
        let readings = may_help.then(|| self.read(|_| true))?;
        let mut idlers = self.idlers(&readings);
        idlers.retain(|it| !self.reclaimed.evicted.contains_key(&it.key));
        idlers.sort_by_key(|it| it.idle);
        let leaving = self.leaving();
        let outcome = |actions: &[Action]| {
            let those = |action| {
                let chosen = idlers.iter().zip(actions).filter(move |(_, it)| **it == action);
                chosen.map(|(idler, _)| idler.key)
            };
            let ended = Vec::from_iter(those(Action::Evict).chain(leaving.iter().copied()));
            let dormant = Vec::from_iter(those(Action::Swap).chain(ended.iter().copied()));
            let outlook = Outlook { except: None, ended: &ended, dormant: &dormant };
            (self.bins_from(&readings, outlook), ended)
        };
        let mut actions: Vec<_> = idlers.iter().filter_map(|it| it.actions().last()).collect();
        let at_best = outcome(&actions);
        for (position, waiter) in self.queue.0.iter().enumerate() {
            let job = self.dynamic.iter().find(|job| job.name.0.as_str() == waiter.name);
            let Some(job) = job.filter(|_| waiter.waiting_for == Wait::Room) else { continue };
            let awaited = awaited_by(&self.queue.0[..position]);
            let grant = |(bins, ended): &(Vec<_>, Vec<_>)| {
                let spec = GrantSpec { ended, ..spec(job, &waiter.request, &awaited) };
                if let Ok(Fit::Now(gpus)) = self.fit_job(&spec, bins) { Some(gpus) } else { None }
            };
            if grant(&at_best).is_none() {
                continue;
            }
            // Every eviction that can be avoided is, before any swap.
            for strong in [Action::Evict, Action::Swap] {
                for at in 0..idlers.len() {
                    if actions[at] == strong {
                        let is_enough = |action: &Action| {
                            actions[at] = *action;
                            *action == strong || grant(&outcome(&actions)).is_some()
                        };
                        idlers[at].actions().find(is_enough);
                    }
                }
            }
            let job = GrantRecord { gpus: grant(&outcome(&actions))?, ..job.clone() };
            return Some(Plan { job, actions: idlers.into_iter().zip(actions).collect() });
        }
        None
    }

    fn swap_out(&self, subject: &Subject, about: &str) {
        let is_unasked = |it: &ProcessSnapshot| {
            it.swap.residence == Residence::Resident && it.swap_request.is_none()
        };
        for (gpu, process) in subject.resident().filter(|(_, process)| is_unasked(process)) {
            match self.folder.request_swap(*gpu, process.member, Some(SwapRequest::Out)) {
                Ok(()) => log(format_args!("idle_timeout swapped out {about}")),
                Err(error) => log(format_args!("cannot swap out {about}: {error}")),
            }
        }
    }

    /// A job's time counts from its start. Any other tenant may last for ever, so there each
    /// process's time counts from its arrival on the GPU.
    fn end_overdue(&mut self) {
        if !self.config.has_terms(|terms| terms.max_time.is_some()) {
            return self.reclaimed.arrivals.clear();
        }
        let (subjects, before) =
            (self.subjects(&self.read(|_| true)), std::mem::take(&mut self.reclaimed.arrivals));
        for Subject { key, name, terms, mut target, is_job, .. } in subjects {
            let Some(max_time) = terms.max_time else { continue };
            let is_overdue = if is_job {
                let since_ms = self.find(&name).and_then(|job| job.since_ms).unwrap_or(u64::MAX);
                Duration::from_millis(now_ms().saturating_sub(since_ms)) >= max_time
                    && !self.reclaimed.evicted.contains_key(&key)
            } else {
                target.members.retain(|(gpu, process)| {
                    let id = (*gpu, process.member, process.pid);
                    let arrival = before.get(&id).copied().unwrap_or_else(Instant::now);
                    let is_overdue = arrival.elapsed() >= max_time;
                    // It won't be overdue again until it has had time to end.
                    let again = if is_overdue { Instant::now() + RETRY_PERIOD } else { arrival };
                    self.reclaimed.arrivals.insert(id, again);
                    is_overdue
                });
                !target.members.is_empty()
            };
            if is_overdue {
                self.reclaimed.evicted.extend(is_job.then(|| (key, Instant::now())));
                let line = format!("max_time evicted {name} after {}", format_duration(max_time));
                self.end(&name, Cause::MaxTime, target, &line);
            }
        }
    }

    fn end(&mut self, name: &TenantName, cause: Cause, target: Target, line: &str) {
        if let Err(error) = self.start_eviction(name, cause, target, DEFAULT_GRACE, line) {
            log(format_args!("{name} is due to be evicted, but the daemon {error}"));
        }
    }
}
