//! Making, resizing and dropping grants, and who may.

use super::place::{Fit, GrantSpec, available};
use super::{Caller, MAX_GRANTS_PER_USER, MAX_RECORDS, Registry, Result, labels};
use crate::admission::check_count;
use crate::log;
use gpufrac_api::{Code, GrantView, Kind, Request};
use gpufrac_host::bin::Level;
use gpufrac_host::snapshot::login;
use gpufrac_host::users;
use gpufrac_policy::TenantName;
use gpufrac_store::GrantRecord;

impl Registry {
    /// If it `amends`, what the request leaves out stays as it is.
    pub fn set(
        &mut self,
        caller: Caller,
        name: &TenantName,
        request: &Request,
        amends: bool,
    ) -> Result<GrantView> {
        self.look_for_new_cards(request);
        self.check_not_allocated(name)?;
        let old = self.find(name).cloned();
        self.check_may_change(caller, name, old.as_ref())?;
        if request.wait {
            return Err(Code::Invalid.because("only a job can wait"));
        }
        if self.is_waiting(name) {
            let error = format!("job {name} is still waiting; end it and start it again instead");
            return Err(Code::Conflict.because(error));
        }
        if let Some(tenant) = old.as_ref().and_then(|old| old.member_of.as_ref()) {
            let error = format!("job {name} has no grant of its own; change tenant {}", tenant.0);
            return Err(Code::Conflict.because(error));
        }
        let mut record = match &old {
            Some(old) if old.creator_uid.is_some() => old.clone(),
            _ => self.new_record(caller, name, Kind::Set)?,
        };
        record.owner_uid = self.owner(caller, &record, request, old.as_ref().filter(|_| amends))?;
        if let Some(labels) = request.labels.clone().or((!amends).then(Default::default)) {
            labels::check(&labels)?;
            record.labels = labels;
        }

        let is_admin = self.config.is_admin(caller.uid);
        let awaited = if is_admin { Vec::new() } else { self.queue.awaited() };
        let (old, uid) = (old.as_ref(), caller.uid);
        let spec =
            GrantSpec { record: &record, request, old, amends, uid, awaited: &awaited, ended: &[] };
        let bins = self.bins_for(&record, |_| true);
        let gpus = match self.place(&spec, &bins)? {
            Fit::Now(gpus) => gpus,
            Fit::Later { why, .. } => return Err(Code::NoRoom.because(why)),
        };
        let ceiling = old.map_or(Ok(None), |old| self.ceiling_after(caller, old, &gpus))?;
        let mut placed = GrantRecord { gpus, ceiling, ..record.clone() };
        placed.mig_devices = self.mig_devices_of(&placed);
        if let Some(left) = bins.iter().find(|it| it.is_in_use && placed.on(it.card.uuid).is_none())
        {
            return Err(Code::Conflict.because(format!(
                "tenant {name} has processes on GPU {}, which would lose it; end them first",
                left.card.index
            )));
        }
        if Some(&placed) != old {
            self.commit(placed, &spec)?;
            log(format_args!("{} set {name}: {}", login(uid), self.view(name)?.summary()));
        }
        self.view(name)
    }

    /// Returns what was dropped. A tenant of the config's gets its own amounts back.
    pub fn remove(&mut self, caller: Caller, name: &TenantName) -> Result<Option<GrantView>> {
        self.check_not_allocated(name)?;
        let Some(old) = self.find(name).cloned() else { return Ok(None) };
        self.check_may_change(caller, name, Some(&old))?;
        if old.creator_uid.is_none() {
            let error = format!("tenant {name} comes from the config; edit that, and send SIGHUP");
            return Err(Code::Conflict.because(error));
        }
        self.check_may_remove(caller, &old)?;
        let view = self.view(name)?;
        self.transact(old.kind, |registry| {
            registry.dynamic.retain(|record| record.name.0 != *name);
            // The config's tenant may be larger than the grant that stood in for it.
            let is_configured = registry.configured.iter().any(|record| record.name.0 == *name);
            let fits = if is_configured { registry.check_capacity() } else { Ok(()) };
            fits.map_err(|error| Code::NoRoom.because(error))?;
            registry.publish().map_err(|error| Code::Failed.because(error))
        })?;
        let verb = if old.waiting.is_some() { "cancelled" } else { "removed" };
        log(format_args!("{} {verb} {name}", login(caller.uid)));
        self.advance_queue();
        Ok(Some(view))
    }

    pub(super) fn check_may_change(
        &self,
        caller: Caller,
        name: &TenantName,
        old: Option<&GrantRecord>,
    ) -> Result<()> {
        let is_theirs = old.is_none_or(|old| old.creator_uid == Some(caller.uid));
        if self.config.is_admin(caller.uid) || (is_theirs && name.login().is_none()) {
            return Ok(());
        }
        Err(Code::Forbidden.because(format!(
            "you did not make the grant of tenant {name}, so only {} can change it",
            self.config.describe_admins()
        )))
    }

    pub(super) fn new_record(
        &self,
        caller: Caller,
        name: &TenantName,
        kind: Kind,
    ) -> Result<GrantRecord> {
        let theirs = self.dynamic.iter().filter(|it| it.creator_uid == Some(caller.uid)).count();
        let (count, max, holder) = match self.config.is_admin(caller.uid) {
            false if theirs >= MAX_GRANTS_PER_USER => (theirs, MAX_GRANTS_PER_USER, "a user"),
            _ => (self.dynamic.len(), MAX_RECORDS, "the daemon"),
        };
        if count >= max {
            let error = format!("{holder} may have {max} grants and jobs at most; remove some");
            return Err(Code::Conflict.because(error));
        }
        let uid = Some(caller.uid);
        Ok(GrantRecord { creator_uid: uid, ..GrantRecord::new(name, kind, uid) })
    }

    /// Only an administrator's grant may cover other people's processes.
    fn owner(
        &self,
        caller: Caller,
        record: &GrantRecord,
        request: &Request,
        amended: Option<&GrantRecord>,
    ) -> Result<Option<u32>> {
        let name = &record.name.0;
        let fixed = match name.login() {
            Some(login) => {
                let uid = users::uid_of(login).filter(|uid| !gpufrac_policy::is_system_user(*uid));
                let error = format!("{login:?} is no user who can have a tenant of their own");
                Some(uid.ok_or(Code::Invalid.because(error))?)
            }
            None if record.kind == Kind::Job => record.owner_uid,
            None => record.creator_uid.filter(|creator| !self.config.is_admin(*creator)),
        };
        match (fixed, request.owner_uid) {
            (Some(fixed), Some(asked)) if fixed != asked => {
                let code =
                    if self.config.is_admin(caller.uid) { Code::Invalid } else { Code::Forbidden };
                Err(code
                    .because(format!("the grant of tenant {name} can only be for user {fixed}")))
            }
            _ => Ok(fixed.or(request.owner_uid).or(amended.and_then(|old| old.owner_uid))),
        }
    }

    /// Puts `record` in force and on disk, or changes nothing.
    pub(super) fn commit(&mut self, record: GrantRecord, spec: &GrantSpec) -> Result<()> {
        self.transact(record.kind, |registry| {
            match registry.dynamic.iter_mut().find(|dynamic| dynamic.name == record.name) {
                Some(dynamic) => dynamic.clone_from(&record),
                None => registry.dynamic.push(record.clone()),
            }
            let count = registry.records().map(|record| record.gpus.len()).sum();
            check_count(count).map_err(|error| Code::Conflict.because(error))?;
            registry.publish().map_err(|error| Code::Failed.because(error))?;
            registry.confirm(&record, spec)
        })
    }

    /// Users take their places without asking the daemon. Each side announces its claim before it
    /// checks, so at least one of them sees the other.
    fn confirm(&self, record: &GrantRecord, spec: &GrantSpec) -> Result<()> {
        if !self.published.has_users() {
            return Ok(());
        }
        let bins = self.bins_for(record, |card| record.on(card.uuid).is_some());
        for (bin, grant) in bins.iter().filter_map(|it| Some((it, record.on(it.card.uuid)?))) {
            if !available(spec, bin, &grant.limits(), Level::Ungranted).fits() {
                let error = format!("a user has just taken the room on GPU {}", bin.card.index);
                return Err(Code::NoRoom.because(error));
            }
        }
        Ok(())
    }

    /// Stores what `change` did to the records of `kind`, or undoes it.
    pub(super) fn transact(
        &mut self,
        kind: Kind,
        change: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let before = self.dynamic.clone();
        let outcome = change(self).and_then(|()| {
            self.store.save(&self.dynamic, kind).map_err(|error| Code::Failed.because(error))
        });
        if outcome.is_err() {
            self.dynamic = before;
            self.is_stale |= self.publish().is_err();
        }
        outcome
    }
}
