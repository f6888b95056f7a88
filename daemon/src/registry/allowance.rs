//! What the config lets a user who is no administrator grant themselves.

use super::place::GrantSpec;
use super::{Registry, Result};
use crate::admission::limits_on;
use crate::config::GroupConfig;
use crate::count;
use gpufrac_api::{Code, Text};
use gpufrac_host::Card;
use gpufrac_policy::{Bytes, Compute, Mode, Priority, Share, Swap};
use gpufrac_store::GpuGrant;

/// Over several GPUs, so compute may pass one.
#[derive(Clone, Copy, Default)]
struct Total {
    memory: Bytes,
    billionths: u64,
}

impl Registry {
    pub(super) fn group_that_limits(&self, uid: u32) -> Option<&GroupConfig> {
        self.config.group_of(uid).filter(|_| !self.config.is_admin(uid))
    }

    /// For the jobs of `uid` that don't say.
    pub(super) fn default_priority(&self, uid: u32) -> Priority {
        let group = self.group_that_limits(uid);
        let max = group.and_then(|group| group.max_priority.or(group.tenant.amounts.priority));
        max.unwrap_or_default().min(Priority::Normal)
    }

    /// For the grants of `uid` that don't say.
    pub(super) fn default_swap(&self, uid: u32) -> Option<bool> {
        Some(self.group_that_limits(uid)?.tenant.amounts.swap? == Swap::On)
    }

    /// `grant`, under the group's compute limit, unless it would be a way around the group's terms.
    pub(super) fn restrict(&self, uid: u32, card: &Card, mut grant: GpuGrant) -> Result<GpuGrant> {
        let Some(group) = self.group_that_limits(uid) else { return Ok(grant) };
        let forbid = |what: String| {
            Err(Code::Forbidden.because(format!("group {} may not {what}", group.tenant.name)))
        };
        let Some(theirs) = limits_on(&group.tenant, card) else {
            return forbid(format!("use GPU {}", card.index));
        };
        let limits = grant.limits();
        if limits.priority() > group.max_priority.unwrap_or(theirs.priority()) {
            if grant.priority.is_some() {
                return forbid(format!("have {} priority", limits.priority()));
            }
            grant.priority = Some(Text(Priority::Low));
        }
        if limits.mode() == Mode::Observe && theirs.mode() != Mode::Observe {
            return forbid("lift its limits with mode observe".into());
        }
        if grant.compute == Some(Text(Compute::Off)) && theirs.is_metered() {
            return forbid("turn compute off".into());
        }
        if grant.memory.is_none() && self.max(group, card).memory < Bytes(u64::MAX) {
            return forbid("have a grant without a memory quota; give --memory".into());
        }
        grant.compute_limit = limits.limit().into_iter().chain(theirs.limit()).min().map(Text);
        Ok(grant)
    }

    /// By default a member may be granted as much again as their own tenant has, and the part of
    /// the time that goes with their memory.
    fn max(&self, group: &GroupConfig, card: &Card) -> Total {
        let (usable, theirs) =
            (self.usable(card), limits_on(&group.tenant, card).unwrap_or_default());
        let quota = theirs.quota(usable).map(|quota| quota.value);
        let memory = group.max_memory.map(|memory| memory.of(usable)).or(quota);
        let in_proportion = memory.map(|memory| {
            let scaled = (u128::from(memory.0) + 1) * u128::from(Share::WHOLE.billionths());
            u64::try_from(scaled / u128::from(usable.0.max(1))).unwrap_or(u64::MAX)
        });
        let share = theirs.share().map(|share| share.billionths().into());
        let share = share.filter(|_| group.max_memory.is_none());
        Total {
            memory: memory.unwrap_or(Bytes(u64::MAX)),
            billionths: group.max_compute.or(share).or(in_proportion).unwrap_or(u64::MAX),
        }
    }

    fn total<'a>(&self, grants: impl IntoIterator<Item = &'a GpuGrant>) -> Total {
        grants.into_iter().fold(Total::default(), |total, grant| {
            let usable = self.card(grant.gpu.0).map(|card| self.usable(card));
            // A swappable quota counts in full, since it takes the card or the host's memory.
            let limits = grant.limits();
            let quota = limits.quota(usable.unwrap_or_default()).map(|quota| quota.value);
            Total {
                memory: total.memory.saturating_add(quota.unwrap_or_default()),
                billionths: total.billionths
                    + u64::from(limits.share().unwrap_or_default().billionths()),
            }
        })
    }

    /// Fails if `wanted` alone is too much. Gives the reason if it is only with the user's others.
    pub(super) fn check_allowance(
        &self,
        spec: &GrantSpec,
        wanted: &[GpuGrant],
    ) -> Result<Option<String>> {
        let card = wanted.first().and_then(|grant| self.card(grant.gpu.0));
        let Some((group, card)) = self.group_that_limits(spec.uid).zip(card) else {
            return Ok(None);
        };
        let (max, had) =
            (self.max(group, card), self.total(spec.old.iter().flat_map(|it| &it.gpus)));
        let asked = self.total(wanted);
        // Shrinking is allowed even where the allowance has shrunk further.
        let excess = |total: Total| {
            let time = |billionths: u64| format!("{:.1}% of a GPU's time", billionths as f64 / 1e7);
            let (max, total) = if total.memory > max.memory && asked.memory > had.memory {
                (max.memory.to_string(), total.memory.to_string())
            } else if total.billionths > max.billionths && asked.billionths > had.billionths {
                (time(max.billionths), time(total.billionths))
            } else {
                return None;
            };
            let group = &group.tenant.name;
            Some(format!("your grants would total {total}, and group {group} allows you {max}"))
        };
        if let Some(error) = excess(asked) {
            return Err(Code::Forbidden.because(error));
        }
        let others = self
            .dynamic
            .iter()
            .filter(|it| it.creator_uid == Some(spec.uid) && it.name != spec.record.name);
        let running = others.clone().filter(|record| !record.gpus.is_empty()).count();
        let max_jobs = group.tenant.terms.max_jobs.filter(|_| spec.old.is_none());
        if let Some(max) = max_jobs.filter(|max| running >= *max) {
            let (group, jobs) = (&group.tenant.name, count(max, "job"));
            let why =
                format!("group {group} allows you {jobs} at once, counting grants from `set`");
            return if max == 0 { Err(Code::Forbidden.because(why)) } else { Ok(Some(why)) };
        }
        Ok(excess(self.total(others.flat_map(|record| &record.gpus).chain(wanted))))
    }
}
