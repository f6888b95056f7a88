//! Following the config, the machine's cards and its groups as they change.

use super::Registry;
use super::place::GrantSpec;
use crate::admission::{self, admit};
use crate::{Config, log};
use gpufrac_api::{Kind, Request};
use gpufrac_host::{Card, list_cards};
use gpufrac_policy::{GpuSelector, GpuUuid, TenantKey, TenantName};
use gpufrac_store::{GpuGrant, GrantRecord};
use std::collections::{HashMap, HashSet};

impl Registry {
    /// Puts `config` in force, or changes nothing.
    pub fn configure(&mut self, config: Config) -> anyhow::Result<()> {
        let cards = self.nvml.cards()?;
        let configured = GrantRecord::configured(&admit(&config, &cards)?.entries);
        let names: HashSet<_> = configured.iter().map(|record| &record.name.0).collect();
        // Only an administrator's `set` stands in for a tenant of the config.
        let (displaced, dynamic): (Vec<_>, _) = self.dynamic.iter().cloned().partition(|record| {
            let is_by_admin = record.creator_uid.is_some_and(|uid| config.is_admin(uid));
            !(record.kind == Kind::Set && is_by_admin) && names.contains(&record.name.0)
        });
        let mut other = (config, cards, configured, dynamic);
        let mut swap = |registry: &mut Self| {
            std::mem::swap(&mut registry.config, &mut other.0);
            std::mem::swap(&mut registry.cards, &mut other.1);
            std::mem::swap(&mut registry.configured, &mut other.2);
            std::mem::swap(&mut registry.dynamic, &mut other.3);
        };
        swap(self);
        self.check_capacity().and_then(|()| self.publish()).inspect_err(|_| swap(self))?;
        for record in &displaced {
            log(format_args!("the config's tenant {} replaces a user's grant", record.name.0));
            self.is_stale = true;
        }
        self.follow_mig_devices();
        Ok(())
    }

    /// Follows MIG devices as they come and go. Listing them also lets go of a GPU whose mode is
    /// waiting to change.
    pub fn refresh_cards(&mut self) {
        let Some(cards) = self.nvml.cards().ok().filter(|cards| *cards != self.cards) else {
            return;
        };
        log(format_args!("the GPUs are now {}", list_cards(&cards)));
        self.cards = cards;
        if let Err(error) = self.configure(self.config.clone()) {
            log(format_args!(
                "the config does not fit them, so its grants stay as they were: {error:#}"
            ));
            // Which devices share memory may have changed all the same.
            self.is_stale = true;
        }
    }

    /// A request may name a MIG device that was made a moment ago.
    pub(super) fn look_for_new_cards(&mut self, request: &Request) {
        let is_known = |gpu: GpuSelector| self.cards.iter().any(|card| gpu.matches(card.gpu()));
        if !request.gpu.iter().all(|gpu| is_known(gpu.0)) {
            self.refresh_cards();
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Follows people joining and leaving the config's groups.
    pub fn refresh_members(&mut self) -> anyhow::Result<()> {
        let mut config = self.config.clone();
        config.refresh_members();
        if config == self.config { Ok(()) } else { self.configure(config) }
    }

    /// Fails if the named grants come to more than a card has, or than the host can swap.
    pub(super) fn check_capacity(&self) -> anyhow::Result<()> {
        let (requests, reserve) = (self.requests(), self.config.reserve);
        let requests_on = |card: &Card| requests.get(&card.uuid).cloned().unwrap_or_default();
        let check = |card| admission::check_card(card, &self.cards, reserve, requests_on);
        self.cards.iter().try_for_each(check)?;
        admission::check_host(admission::overflow(&self.cards, reserve, requests_on), &self.sysroot)
    }

    /// Fails if giving `spec`'s record these grants would leave more to swap out than the host can hold.
    pub(super) fn check_host_for(
        &self,
        &GrantSpec { record, ended, .. }: &GrantSpec,
        gpus: &[GpuGrant],
    ) -> anyhow::Result<()> {
        let mut all = self.records().flat_map(|record| &record.gpus).chain(gpus);
        if record.is_a_users_own() || !all.any(|grant| grant.swap == Some(true)) {
            return Ok(());
        }
        let (name, mut requests) = (&record.name.0, self.requests());
        let stays = |other: &TenantName| {
            let has_gone = ended.contains(&TenantKey::granted(other))
                && self.find(other).is_some_and(|it| self.goes_when_evicted(it));
            other != name && !has_gone
        };
        requests.values_mut().for_each(|on_gpu| on_gpu.retain(|request| stays(request.name)));
        for grant in gpus {
            let is_job = record.kind == Kind::Job;
            let request = admission::Request { name, line: None, limits: grant.limits(), is_job };
            requests.entry(grant.gpu.0).or_default().push(request);
        }
        let requests_on = |card: &Card| requests.get(&card.uuid).cloned().unwrap_or_default();
        let overflow = admission::overflow(&self.cards, self.config.reserve, requests_on);
        admission::check_host(overflow, &self.sysroot)
    }

    /// The named grants on each GPU.
    fn requests(&self) -> HashMap<GpuUuid, Vec<admission::Request<'_>>> {
        let lines: HashMap<_, _> =
            self.config.tenants.iter().map(|it| (&it.name, it.line)).collect();
        let mut requests = HashMap::<_, Vec<_>>::new();
        for record in self.records().filter(|record| !record.is_a_users_own()) {
            let name = &record.name.0;
            let line = lines.get(name).copied().filter(|_| record.kind == Kind::Config);
            for grant in &record.gpus {
                let is_job = record.kind == Kind::Job;
                let request = admission::Request { name, line, limits: grant.limits(), is_job };
                requests.entry(grant.gpu.0).or_default().push(request);
            }
        }
        requests
    }

    /// The config's tenants whose amounts there are not the ones in force.
    pub fn overridden(&self) -> impl Iterator<Item = &TenantName> {
        let dynamic = self.dynamic_names();
        self.configured.iter().map(|it| &it.name.0).filter(move |name| dynamic.contains(name))
    }
}
