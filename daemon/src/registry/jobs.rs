//! Grants that last as long as a process tree, and the queue for them.
//!
//! Jobs are tried in the order in which they came. One that doesn't fit keeps everyone after it off
//! the GPUs where it is nearest to fitting, so it can't starve, and the other GPUs stay busy.

use super::bins::Bin;
use super::place::{GrantSpec, Placement};
use super::{Caller, Registry, Result, Scan, labels};
use gpufrac_api::{Code, GrantView, Kind, Request};
use gpufrac_host::process_tree::{self, ProcessTree};
use gpufrac_host::{Card, is_among};
use gpufrac_policy::{GpuSelector, GpuUuid, TenantName};
use gpufrac_store::GrantRecord;
use std::collections::{HashMap, HashSet, VecDeque};

/// As of the last attempt to place the waiting jobs.
#[derive(Default)]
pub struct Queue {
    pub awaited: Vec<GpuUuid>,
    pub reasons: HashMap<TenantName, String>,
}

impl Registry {
    /// Admits a job, or adds the caller to the tenant of that name.
    pub fn start_job(
        &mut self,
        caller: Caller,
        name: &TenantName,
        request: &Request,
    ) -> Result<GrantView> {
        self.look_for_new_cards(request);
        // Finding that a job has ended takes a walk of `/proc`, which would be most of this one's
        // start. A newcomer that fits anyway with nobody ahead of it can do without, and so can
        // one that joins a living job.
        let has_queue = self.dynamic.iter().any(|job| job.waiting.is_some());
        let may_have_ended = |job: &GrantRecord| {
            job.kind == Kind::Job && !job.trees.iter().any(ProcessTree::is_alive)
        };
        if request.wait || has_queue || self.find(name).is_some_and(may_have_ended) {
            self.reconcile(Scan::Full);
        }
        self.try_job(caller, name, request.clone()).or_else(|_| {
            self.reconcile(Scan::Full);
            self.try_job(caller, name, request.clone())
        })
    }

    fn try_job(
        &mut self,
        caller: Caller,
        name: &TenantName,
        request: Request,
    ) -> Result<GrantView> {
        let tree = || {
            caller.pid.and_then(|pid| ProcessTree::of(pid, caller.uid)).ok_or_else(|| {
                Code::Conflict.because(
                    "the daemon can't see your processes, so it could not tell when the job ends; \
                     run it in the host's PID namespace, or use `gpufrac set` and --tenant",
                )
            })
        };
        match self.find(name).map(|found| (found.kind, found.owner_uid)) {
            Some((_, Some(owner))) if owner != caller.uid => {
                let error = format!("tenant {name} is for user {owner} only; choose another name");
                Err(Code::Forbidden.because(error))
            }
            Some(_) if self.is_waiting(name) && !request.wait => {
                Err(Code::NoRoom.because(format!("tenant {name} is still waiting for room")))
            }
            Some((Kind::Job, _)) => self.join_job(name, tree()?),
            Some(_) => Ok(()),
            None if request == Request::default() => self.view(name).map(drop),
            None if name.login().is_some()
                || request.owner_uid.is_some_and(|it| it != caller.uid) =>
            {
                Err(Code::Forbidden.because("a job is its caller's, and isn't named user:…"))
            }
            None => self.admit_job(caller, name, request, tree()?),
        }?;
        self.view(name)
    }

    fn join_job(&mut self, name: &TenantName, tree: ProcessTree) -> Result<()> {
        self.transact(Kind::Job, |registry| {
            let job = registry.dynamic.iter_mut().find(|job| job.name.0 == *name);
            if let Some(job) = job.filter(|job| !job.trees.contains(&tree)) {
                job.trees.push(tree);
            }
            Ok(())
        })
    }

    fn admit_job(
        &mut self,
        caller: Caller,
        name: &TenantName,
        request: Request,
        tree: ProcessTree,
    ) -> Result<()> {
        let labels = request.labels.clone().unwrap_or_default();
        labels::check(&labels)?;
        let job =
            GrantRecord { labels, trees: vec![tree], ..self.new_record(caller, name, Kind::Job)? };
        let awaited = self.queue.awaited.clone();
        let spec = spec(&job, &request, &awaited);
        let outcome = match self.place(&spec, &self.bins_for(&request))? {
            Placement::Fits(gpus) => self.commit(GrantRecord { gpus, ..job.clone() }, &spec),
            Placement::Later { why, .. } => Err(Code::NoRoom.because(why)),
        };
        if !(request.wait && outcome.as_ref().is_err_and(|it| it.code == Code::NoRoom)) {
            return outcome;
        }
        // Only the entries that name a GPU are kept, which bounds what is stored.
        let among = self.cards.iter().filter(|card| is_among(card, request.among.as_ref()));
        let among = request.among.as_ref().map(|_| among.map(|card| card.id.clone()).collect());
        let waiting = Some(Box::new(Request { among, ..request }));
        self.transact(Kind::Job, |registry| {
            registry.dynamic.push(GrantRecord { waiting, ..job });
            Ok(())
        })?;
        self.advance_queue();
        Ok(())
    }

    /// Reading a GPU's table takes a system call for each process, so a job that names its GPUs
    /// is spared the others.
    fn bins_for(&self, request: &Request) -> Vec<Bin<'_>> {
        let has_list = request.amounts().selectors().any(|gpu| gpu != GpuSelector::Any);
        let is_named = |card: &Card| request.gpu.iter().any(|gpu| gpu.0.matches(card.gpu()));
        self.bins_of(|card| request.gpu.is_empty() || has_list || is_named(card), None)
    }

    pub fn is_waiting(&self, name: &TenantName) -> bool {
        self.dynamic.iter().any(|job| job.waiting.is_some() && job.name.0 == *name)
    }

    /// Starts the waiting jobs that fit now.
    pub(super) fn advance_queue(&mut self) {
        let mut queue = Queue::default();
        let waiting = self.dynamic.iter().filter(|job| job.waiting.is_some());
        let mut waiting: VecDeque<_> = waiting.cloned().collect();
        while !waiting.is_empty() {
            let bins = self.bins(None);
            let mut fitting = None;
            while fitting.is_none()
                && let Some(mut job) = waiting.pop_front()
            {
                let request = job.waiting.take().unwrap_or_default();
                match self.place(&spec(&job, &request, &queue.awaited), &bins) {
                    Ok(Placement::Fits(gpus)) => {
                        fitting = Some((GrantRecord { gpus, ..job }, request));
                    }
                    Ok(Placement::Later { why, awaits }) => {
                        queue.awaited.extend(awaits);
                        queue.awaited.sort();
                        queue.awaited.dedup();
                        queue.reasons.insert(job.name.0, why);
                    }
                    // The config has changed under it, and may change back.
                    Err(error) => drop(queue.reasons.insert(job.name.0, error.error)),
                }
            }
            if let Some((job, request)) = fitting
                && let Err(error) = self.commit(job.clone(), &spec(&job, &request, &queue.awaited))
            {
                queue.reasons.insert(job.name.0, error.error);
            }
        }
        self.queue = queue;
    }

    /// Drops the jobs that have no process left. Returns whether any record changed.
    pub(super) fn drop_ended(&mut self, is_alive: fn(&ProcessTree) -> bool) -> bool {
        // One living tree keeps a job, so the others are looked at only if they pile up.
        const FEW_TREES: usize = 16;
        let is_in_doubt =
            |job: &&GrantRecord| job.trees.len() > FEW_TREES || !job.trees.iter().any(is_alive);
        let trees = self.dynamic.iter().filter(is_in_doubt).flat_map(|job| &job.trees);
        let lost: Vec<_> = trees.filter(|tree| !is_alive(tree)).copied().collect();
        if !lost.is_empty() {
            let found = process_tree::successors(&lost);
            let lost: HashSet<_> = lost.iter().collect();
            let follow = |tree: ProcessTree| {
                if lost.contains(&tree) { found.get(&tree.tag?).copied() } else { Some(tree) }
            };
            for job in &mut self.dynamic {
                job.trees = job.trees.drain(..).filter_map(follow).collect();
            }
        }
        let ended = self.ended_jobs();
        self.dynamic.retain(|job| !ended.contains(&job.name.0));
        !lost.is_empty() || !ended.is_empty()
    }

    /// A process outside the tree may have joined by name, and must not lose its limits.
    fn ended_jobs(&self) -> HashSet<TenantName> {
        let jobs = self.dynamic.iter().filter(|job| job.kind == Kind::Job && job.trees.is_empty());
        let gpus: HashSet<_> = jobs.clone().flat_map(|job| &job.gpus).map(|it| it.gpu.0).collect();
        let mut ended: HashSet<_> = jobs.map(|job| job.name.0.clone()).collect();
        let cards = self.cards.iter().filter(|card| gpus.contains(&card.uuid));
        for entry in cards.flat_map(|card| self.tenants_on(card)) {
            if entry.tenant.grant.is_some() && !entry.processes.is_empty() {
                ended.remove(&entry.tenant.name);
            }
        }
        ended
    }
}

fn spec<'a>(job: &'a GrantRecord, request: &'a Request, awaited: &'a [GpuUuid]) -> GrantSpec<'a> {
    let uid = job.creator_uid.unwrap_or(u32::MAX);
    GrantSpec { record: job, request, old: None, amends: false, uid, awaited }
}
