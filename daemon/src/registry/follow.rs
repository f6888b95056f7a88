//! Keeping lasting grants on MIG devices that are made again, as they are after every reboot.
//!
//! Such a device may have a new UUID. So a grant remembers what each of its devices is, and one that
//! has gone is replaced by a device of the same profile on the same GPU that has no grant yet.

use super::Registry;
use crate::log;
use gpufrac_api::{Code, Kind, Text};
use gpufrac_host::Card;
use gpufrac_policy::GpuUuid;
use gpufrac_store::{GrantRecord, MigDevice};
use std::collections::{BTreeMap, HashSet};

fn describe(card: &Card) -> Option<MigDevice> {
    let (number, profile) = (card.mig_number?, Text(card.mig_profile()?));
    Some(MigDevice { uuid: Text(card.uuid), index: card.index, number, profile })
}

impl Registry {
    /// What `record` is to remember of its devices. A job ends with the machine, so it needs nothing.
    pub(super) fn mig_devices_of(&self, record: &GrantRecord) -> Vec<MigDevice> {
        let grants = record.gpus.iter().filter(|_| record.kind == Kind::Set);
        let device = |gpu: Text<GpuUuid>| match self.card(gpu.0) {
            Some(card) => describe(card),
            None => record.mig_devices.iter().find(|device| device.uuid == gpu).copied(),
        };
        grants.filter_map(|grant| device(grant.gpu)).collect()
    }

    /// Moves the grants whose devices have been made again, if they fit there.
    pub(super) fn follow_mig_devices(&mut self) {
        let (successors, mut records) = (self.successors(), self.dynamic.clone());
        for record in records.iter_mut().filter(|record| record.kind == Kind::Set) {
            for grant in record.gpus.iter_mut().chain(record.ceiling.iter_mut().flatten()) {
                grant.gpu.0 = successors.get(&grant.gpu.0).copied().unwrap_or(grant.gpu.0);
            }
            record.mig_devices = self.mig_devices_of(record);
        }
        if records == self.dynamic {
            return;
        }
        let outcome = self.transact(Kind::Set, |registry| {
            registry.dynamic = records;
            let published = registry.check_capacity().and_then(|()| registry.publish());
            published.map_err(|error| Code::Failed.because(error))
        });
        if let Err(error) = outcome {
            log(format_args!("grants from `set` can't follow their MIG devices: {error}"));
        }
    }

    /// For each device that has gone, the one that takes its place: by preference, of its number.
    fn successors(&self) -> BTreeMap<GpuUuid, GpuUuid> {
        let grants = self.dynamic.iter().flat_map(|record| &record.gpus);
        let granted: HashSet<_> = grants.map(|grant| grant.gpu.0).collect();
        let free = self.cards.iter().filter(|card| !granted.contains(&card.uuid));
        let mut free: Vec<_> = free.filter_map(describe).collect();
        let remembered = self.dynamic.iter().flat_map(|record| &record.mig_devices);
        let gone: Vec<_> = remembered.filter(|it| self.card(it.uuid.0).is_none()).collect();
        let mut successors = BTreeMap::new();
        for takes_any_number in [false, true] {
            for old in &gone {
                let is_alike = |new: &MigDevice| {
                    (new.index, new.profile) == (old.index, old.profile)
                        && (takes_any_number || new.number == old.number)
                };
                if !successors.contains_key(&old.uuid.0)
                    && let Some(at) = free.iter().position(is_alike)
                {
                    successors.insert(old.uuid.0, free.remove(at).uuid.0);
                }
            }
        }
        successors
    }
}
