//! Ending tenants, on request or by the config's terms, and seeing each eviction through.

use super::{Caller, Registry, Result};
use crate::log;
use gpufrac_api::{Code, Evict, EvictionView, Kind};
use gpufrac_host::eviction::{DEFAULT_GRACE, Eviction, MAX_GRACE, Target};
use gpufrac_host::snapshot::login;
use gpufrac_policy::{TenantKey, TenantName};
use gpufrac_store::GrantRecord;
use std::io::{self, ErrorKind};
use std::time::Duration;

pub struct Pending {
    name: TenantName,
    cause: Cause,
    eviction: Eviction,
    has_killed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// Of one user's processes, or of anyone's.
    Request(Option<u32>),
    /// A job waits for its room.
    Idle(TenantKey),
    MaxTime,
}

impl Registry {
    /// A repeat sends no second SIGTERM, but can shorten the grace period.
    pub fn evict(
        &mut self,
        caller: Caller,
        name: &TenantName,
        asked: &Evict,
    ) -> Result<EvictionView> {
        let grace = asked.grace_seconds.map_or(Ok(DEFAULT_GRACE), Duration::try_from_secs_f64);
        let grace = (grace.ok().filter(|grace| *grace <= MAX_GRACE))
            .ok_or_else(|| Code::Invalid.because("the grace period may be from 0 to an hour"))?;
        let is_admin = self.config.is_admin(caller.uid);
        let user = if is_admin { asked.owner_uid } else { Some(caller.uid) };
        let forbidden = |whose: u32| {
            let (whose, admins) = (login(whose), self.config.describe_admins());
            Code::Forbidden.because(format!(
                "tenant {name} is {whose}'s, so only they and {admins} can evict it"
            ))
        };
        if let Some(other) = asked.owner_uid.filter(|other| Some(*other) != user) {
            return Err(forbidden(other));
        }
        let (record, cause) = (self.find(name), Cause::Request(user));
        let owner = record.and_then(|record| record.owner_uid);
        let stranger = owner.filter(|owner| user.is_some_and(|user| user != *owner));
        let target = Target::find(&self.folder, &self.published, name, user);
        let mut target = match stranger.filter(|_| !is_admin) {
            Some(owner) if !target.as_ref().is_ok_and(|it| !it.members.is_empty()) => {
                return Err(forbidden(owner));
            }
            _ => target?,
        };
        if stranger.is_none() && self.is_waiting(name) {
            let error =
                format!("job {name} has not started; `gpufrac cancel` takes it out of the queue");
            return Err(Code::Conflict.because(error));
        }
        if let Some(job) = record.filter(|it| it.kind == Kind::Job && stranger.is_none()) {
            (target.trees, target.owner_uid) = (job.trees.clone(), owner);
        }
        if record.is_none() && target.members.is_empty() {
            let own = TenantName::of_user(name.as_str());
            let hint = match self.find(&own) {
                Some(_) => format!("that user's own is {own}"),
                None => "`gpufrac status` lists the tenants".into(),
            };
            return Err(Code::NotFound.because(format!("there is no tenant {name}; {hint}")));
        }
        match self.evictions.iter_mut().find(|it| (&it.name, it.cause) == (name, cause)) {
            Some(pending) => pending.eviction.hasten(grace),
            None => {
                let line = format!("{} evicted {name}", login(caller.uid));
                self.start_eviction(name, cause, target, grace, &line).map_err(|error| {
                    let is_denied = error.kind() == ErrorKind::PermissionDenied;
                    if is_denied { Code::Forbidden } else { Code::Failed }.because(error)
                })?;
            }
        }
        Ok(self.eviction(name))
    }

    pub fn eviction(&self, name: &TenantName) -> EvictionView {
        let pending = self.evictions.iter().filter(|it| it.name == *name);
        let mut pids: Vec<_> = pending.flat_map(|it| it.eviction.pids()).collect();
        pids.sort_unstable();
        pids.dedup();
        EvictionView { name: name.to_string(), pids }
    }

    /// Logs `line`, if there is any process to end.
    pub(super) fn start_eviction(
        &mut self,
        name: &TenantName,
        cause: Cause,
        target: Target,
        grace: Duration,
        line: &str,
    ) -> io::Result<()> {
        let eviction = Eviction::start(&self.folder, target, grace)?;
        if !eviction.pids().is_empty() {
            log(format_args!("{line}: SIGTERM to {}", list(&eviction.pids())));
        }
        self.evictions.push(Pending { name: name.clone(), cause, eviction, has_killed: false });
        Ok(())
    }

    /// The tenants that are being ended for their room.
    pub(super) fn leaving(&self) -> Vec<TenantKey> {
        let key = |pending: &Pending| match pending.cause {
            Cause::Idle(key) => Some(key),
            _ => None,
        };
        self.evictions.iter().filter_map(key).collect()
    }

    /// Whether ending its tenant for being idle frees what it sets aside. What the config or an
    /// administrator has set aside stays so.
    pub(super) fn goes_when_evicted(&self, record: &GrantRecord) -> bool {
        record.kind == Kind::Job || record.creator_uid.is_some_and(|uid| !self.config.is_admin(uid))
    }

    /// Returns whether any has finished.
    pub(super) fn advance_evictions(&mut self) -> bool {
        for Pending { name, eviction, has_killed, .. } in &mut self.evictions {
            let outcome = eviction.advance();
            if !matches!(outcome, Ok(false)) && !std::mem::replace(has_killed, true) {
                match outcome {
                    Ok(_) => log(format_args!(
                        "{name} did not end: SIGKILL to {}",
                        list(&eviction.pids())
                    )),
                    Err(error) => log(format_args!("{name} did not end, and the daemon {error}")),
                }
            }
        }
        let done: Vec<_> =
            self.evictions.extract_if(.., |it| it.eviction.pids().is_empty()).collect();
        let has_finished = !done.is_empty();
        for Pending { name, cause, .. } in done {
            // Not sooner, or its processes would have run on without their limits.
            let is_lasting = |it: &GrantRecord| it.kind == Kind::Set && self.goes_when_evicted(it);
            if cause == Cause::Idle(TenantKey::granted(&name))
                && self.find(&name).is_some_and(is_lasting)
            {
                self.dynamic.retain(|record| record.name.0 != name);
                self.is_stale |= self.rewrite().is_err();
                log(format_args!("idle_timeout removed {name}"));
            }
        }
        has_finished
    }
}

fn list(pids: &[u32]) -> String {
    const SHOWN: usize = 8;
    let shown = Vec::from_iter(pids.iter().take(SHOWN).map(u32::to_string)).join(", ");
    let more = pids.len().checked_sub(SHOWN).filter(|more| *more > 0);
    format!("PID {shown}{}", more.map(|more| format!(" and {more} more")).unwrap_or_default())
}
