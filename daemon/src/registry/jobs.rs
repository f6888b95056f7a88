//! Grants that last as long as a process tree.

use super::place::{Fit, GrantSpec};
use super::{Caller, Registry, Result, Scan, labels};
use crate::{count, log};
use gpufrac_api::{Code, GrantView, Kind, Request, Text, Wait};
use gpufrac_host::bin::Bin;
use gpufrac_host::process_tree::{self, ProcessTree, status_field};
use gpufrac_host::snapshot::login;
use gpufrac_host::{Card, is_among};
use gpufrac_policy::{GpuSelector, GpuUuid, TenantName};
use gpufrac_settings::tag_of;
use gpufrac_store::GrantRecord;
use gpufrac_table::now_ms;
use std::collections::HashSet;

impl Registry {
    /// Admits a job, or adds the caller to the tenant of that name.
    pub fn start_job(
        &mut self,
        caller: Caller,
        name: &TenantName,
        request: &Request,
    ) -> Result<GrantView> {
        self.look_for_new_cards(request);
        self.follow_slurm();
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
                let error =
                    format!("tenant {name} is for user {} only; choose another name", login(owner));
                Err(Code::Forbidden.because(error))
            }
            Some(_) if self.is_waiting(name) && !request.wait => {
                Err(Code::NoRoom.because(format!("tenant {name} is still waiting for room")))
            }
            Some((Kind::Job, _)) => self.join_job(name, tree()?),
            Some(_) if self.max_jobs(name).is_some() => {
                return self.join_counted(caller, name, request.wait, tree()?);
            }
            Some(_) => Ok(()),
            None if request.asks_for_nothing() => self.view(name).map(drop),
            None if name.login().is_some()
                || request.owner_uid.is_some_and(|it| it != caller.uid) =>
            {
                Err(Code::Forbidden.because("a job is its caller's, and isn't named user:…"))
            }
            None => self.admit_job(self.new_job(caller, name, tree()?)?, request),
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

    /// A tenant that has `max_jobs` counts each caller as a job of its own, with no grant. Returns
    /// that job while it waits.
    fn join_counted(
        &mut self,
        caller: Caller,
        tenant: &TenantName,
        wait: bool,
        tree: ProcessTree,
    ) -> Result<GrantView> {
        let parent = status_field(tree.pid, "PPid").and_then(|pid| tag_of(pid.parse().ok()?));
        let is_ours = |it: &ProcessTree| {
            it.uid == tree.uid
                && ((it.pid, it.started) == (tree.pid, tree.started)
                    || (parent.is_some() && it.tag == parent))
        };
        // A `run` inside such a job is part of it, and must not wait for it to end.
        let enclosing = self.members_of(tenant).find(|job| job.trees.iter().any(is_ours));
        let name = if let Some(name) = enclosing.map(|job| job.name.0.clone()) {
            self.join_job(&name, tree)?;
            name
        } else {
            let stem = String::from_iter(tenant.as_str().chars().take(TenantName::MAX_BYTES / 5));
            let name = TenantName::lossy(&format!("{stem}/{}", tree.pid));
            if self.find(&name).is_some() {
                return Err(Code::Conflict.because(format!("the name {name} is taken; try again")));
            }
            let job = self.new_job(caller, &name, tree)?;
            let job = GrantRecord { member_of: Some(Text(tenant.clone())), ..job };
            self.admit_job(job, Request { wait, ..Request::default() })?;
            name
        };
        self.view(if self.is_waiting(&name) { &name } else { tenant })
    }

    fn members_of(&self, tenant: &TenantName) -> impl Iterator<Item = &GrantRecord> {
        self.dynamic
            .iter()
            .filter(move |job| job.member_of.as_ref().is_some_and(|it| it.0 == *tenant))
    }

    fn max_jobs(&self, tenant: &TenantName) -> Option<usize> {
        self.config.tenant(tenant)?.terms.max_jobs
    }

    fn new_job(&self, caller: Caller, name: &TenantName, tree: ProcessTree) -> Result<GrantRecord> {
        let record = self.new_record(caller, name, Kind::Job)?;
        Ok(GrantRecord { trees: vec![tree], since_ms: Some(now_ms()), ..record })
    }

    fn admit_job(&mut self, job: GrantRecord, request: Request) -> Result<()> {
        let labels = request.labels.clone().unwrap_or_default();
        labels::check(&labels)?;
        let job = GrantRecord { labels, ..job };
        let awaited = self.awaited_ahead_of(&job, &request);
        let spec = spec(&job, &request, &awaited);
        let outcome = match self.fit_job(&spec, &self.bins_for_job(&job, &request))? {
            Fit::Now(gpus) => self.begin(GrantRecord { gpus, ..job.clone() }, &spec),
            Fit::Later { why, .. } => Err(Code::NoRoom.because(why)),
        };
        if !(request.wait && outcome.as_ref().is_err_and(|it| it.code == Code::NoRoom)) {
            return outcome;
        }
        let priority =
            request.priority.map(|it| format!(", {} priority", it.0)).unwrap_or_default();
        let line =
            format!("{} queued {}: {}{priority}", login(spec.uid), job.name.0, request.summary());
        // Only the entries that name a GPU are kept, which bounds what is stored.
        let among = self.cards.iter().filter(|card| is_among(card, request.among.as_ref()));
        let among = request.among.as_ref().map(|_| among.map(|card| card.id.clone()).collect());
        let waiting = Some(Box::new(Request { among, ..request }));
        self.transact(Kind::Job, |registry| {
            registry.dynamic.push(GrantRecord { waiting, ..job });
            Ok(())
        })?;
        log(line);
        self.advance_queue();
        Ok(())
    }

    pub(super) fn fit_job(&self, spec: &GrantSpec, bins: &[Bin]) -> Result<Fit> {
        let Some(Text(tenant)) = &spec.record.member_of else { return self.place(spec, bins) };
        let running = self.members_of(tenant).filter(|job| job.waiting.is_none()).count();
        let Some(max) = self.max_jobs(tenant).filter(|max| running >= *max) else {
            return Ok(Fit::Now(Vec::new()));
        };
        let why = format!("tenant {tenant} may run {} at once", count(max, "job"));
        if max == 0 {
            Err(Code::Forbidden.because(why))
        } else {
            Ok(Fit::later(Wait::Allowance, why))
        }
    }

    /// Puts a job that fits in force.
    pub(super) fn begin(&mut self, job: GrantRecord, spec: &GrantSpec) -> Result<()> {
        let name = job.name.0.clone();
        self.commit(GrantRecord { since_ms: Some(now_ms()), waiting: None, ..job }, spec)?;
        let amounts = Some(self.view(&name)?.summary()).filter(|it| !it.is_empty());
        let amounts = amounts.unwrap_or_else(|| spec.request.summary());
        log(format_args!("{} started {name}: {amounts}", login(spec.uid)));
        Ok(())
    }

    /// Reading a GPU's table takes a system call for each process, so a job that names its GPUs
    /// is spared the others.
    fn bins_for_job(&self, job: &GrantRecord, request: &Request) -> Vec<Bin<'_>> {
        let has_list = request.amounts().selectors().any(|gpu| gpu != GpuSelector::Any);
        let is_named = |card: &Card| request.gpu.iter().any(|gpu| gpu.0.matches(card.gpu()));
        let may_get = |card: &Card| request.gpu.is_empty() || has_list || is_named(card);
        self.bins_for(job, |card| job.member_of.is_none() && may_get(card))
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
        for job in self.dynamic.extract_if(.., |job| ended.contains(&job.name.0)) {
            let what = if job.waiting.is_some() { "left the queue" } else { "ended" };
            let user = job.creator_uid.map(login).unwrap_or_default();
            log(format_args!("{user}'s job {} {what}", job.name.0));
        }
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

pub(super) fn spec<'a>(
    job: &'a GrantRecord,
    request: &'a Request,
    awaited: &'a [GpuUuid],
) -> GrantSpec<'a> {
    let uid = job.creator_uid.unwrap_or(u32::MAX);
    GrantSpec { record: job, request, old: None, amends: false, uid, awaited, ended: &[] }
}
