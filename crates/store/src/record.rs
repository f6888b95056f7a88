//! One tenant's grant, on all of its GPUs. Its serialised form is the stored format.

use gpufrac_api::{GpuGrantView, GrantView, Kind, Request, Text};
use gpufrac_host::Card;
use gpufrac_host::process_tree::ProcessTree;
use gpufrac_policy::mig::ProfileName;
use gpufrac_policy::{
    Bytes, Compute, GpuUuid, Grant, Limits, Memory, Mode, Priority, Share, Source, Sourced, Swap,
    TenantName,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GrantRecord {
    pub name: Text<TenantName>,
    pub kind: Kind,
    #[serde(deserialize_with = "Option::deserialize")]
    pub owner_uid: Option<u32>,
    /// `None` if the config made it.
    pub creator_uid: Option<u32>,
    pub labels: BTreeMap<String, String>,
    pub gpus: Vec<GpuGrant>,
    /// What an administrator cut a user's grant to. The user can't go above it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ceiling: Option<Vec<GpuGrant>>,
    /// Those of its GPUs that are MIG devices, whose UUIDs may not outlast a reboot.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mig_devices: Vec<MigDevice>,
    /// What keeps a job alive.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trees: Vec<ProcessTree>,
    /// What a job in the queue asked for. It has no GPU yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Box<Request>>,
    /// When a job joined the queue, or started if it has. On the table's clock, which starts at boot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since_ms: Option<u64>,
    /// For a job that has no grant of its own: the tenant whose `max_jobs` it counts against.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub member_of: Option<Text<TenantName>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigDevice {
    pub uuid: Text<GpuUuid>,
    /// Its GPU's, and its own number there, as `nvidia-smi -L` has them.
    pub index: u32,
    pub number: u32,
    pub profile: Text<ProfileName>,
}

/// Every key but `swap` has to be there, if only as null, or a misspelt one would lift its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuGrant {
    pub gpu: Text<GpuUuid>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub memory: Option<Text<Memory>>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub compute: Option<Text<Compute>>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub compute_limit: Option<Text<Share>>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub priority: Option<Text<Priority>>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub mode: Option<Text<Mode>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swap: Option<bool>,
}

impl GpuGrant {
    pub fn new(gpu: GpuUuid, limits: &Limits) -> Self {
        fn text<T>(set: Option<Sourced<T>>) -> Option<Text<T>> {
            set.map(|set| Text(set.value))
        }
        let bytes = limits.memory_bytes.map(|set| Memory::Bytes(set.value));
        Self {
            gpu: Text(gpu),
            memory: bytes.or(limits.memory_part.map(|set| Memory::Part(set.value))).map(Text),
            compute: text(limits.compute),
            compute_limit: text(limits.compute_limit),
            priority: text(limits.priority),
            mode: text(limits.mode),
            swap: limits.swap.map(|set| set.value == Swap::On),
        }
    }

    /// With `older`'s values where this one has none.
    #[must_use]
    pub fn over(self, older: &Self) -> Self {
        Self {
            gpu: self.gpu,
            memory: self.memory.or(older.memory),
            compute: self.compute.or(older.compute),
            compute_limit: self.compute_limit.or(older.compute_limit),
            priority: self.priority.or(older.priority),
            mode: self.mode.or(older.mode),
            swap: self.swap.or(older.swap),
        }
    }

    pub fn limits(&self) -> Limits {
        fn granted<T>(text: Option<Text<T>>) -> Option<Sourced<T>> {
            text.map(|text| Sourced::new(text.0, Source::Grant))
        }
        let (bytes, part) = match self.memory.map(|text| text.0) {
            Some(Memory::Bytes(bytes)) => (Some(Text(bytes)), None),
            Some(Memory::Part(part)) => (None, Some(Text(part))),
            None => (None, None),
        };
        Limits {
            memory_bytes: granted(bytes),
            memory_part: granted(part),
            compute: granted(self.compute),
            compute_limit: granted(self.compute_limit),
            priority: granted(self.priority),
            mode: granted(self.mode),
            swap: granted(self.swap.map(|is_on| Text(if is_on { Swap::On } else { Swap::Off }))),
        }
    }

    fn view(&self, cards: &[Card], reserve: Bytes) -> GpuGrantView {
        let (card, limits) = (cards.iter().find(|card| card.uuid == self.gpu.0), self.limits());
        let usable = card.and_then(|card| Some(card.memory?.saturating_sub(reserve)));
        let quota = usable.map_or(limits.memory_bytes, |usable| limits.quota(usable));
        GpuGrantView {
            uuid: card.map_or_else(|| self.gpu.0.to_string(), |card| card.id.clone()),
            index: card.map(|card| card.index),
            memory_bytes: quota.map(|quota| quota.value.0),
            memory_part: limits.memory_part.map(|part| part.value.as_f64()),
            compute: limits.share().map(Share::as_f64),
            is_metered: limits.is_metered(),
            compute_limit: limits.limit().map(Share::as_f64),
            priority: Text(limits.priority()),
            mode: Text(limits.mode()),
            swap: limits.is_swappable(),
        }
    }
}

impl GrantRecord {
    pub fn new(name: &TenantName, kind: Kind, owner_uid: Option<u32>) -> Self {
        Self {
            name: Text(name.clone()),
            kind,
            owner_uid,
            creator_uid: None,
            labels: BTreeMap::new(),
            gpus: Vec::new(),
            ceiling: None,
            mig_devices: Vec::new(),
            trees: Vec::new(),
            waiting: None,
            since_ms: None,
            member_of: None,
        }
    }

    /// The config's grants, one record for each tenant, in its order.
    pub fn configured(grants: &[Grant]) -> Vec<Self> {
        let (mut records, mut places) = (Vec::new(), BTreeMap::new());
        for grant in grants {
            let place = *places.entry(&grant.name).or_insert_with(|| {
                let kind = if grant.user().is_some() { Kind::User } else { Kind::Config };
                records.push(Self::new(&grant.name, kind, grant.owner_uid));
                records.len() - 1
            });
            records[place].gpus.push(GpuGrant::new(grant.gpu, &grant.limits));
        }
        records
    }

    /// It sets its amounts aside only while the user holds memory on a GPU.
    pub fn is_a_users_own(&self) -> bool {
        self.name.0.login().is_some()
    }

    pub fn on(&self, gpu: GpuUuid) -> Option<&GpuGrant> {
        self.gpus.iter().find(|grant| grant.gpu.0 == gpu)
    }

    pub fn grants(&self) -> impl Iterator<Item = Grant> {
        self.gpus.iter().map(|grant| Grant {
            name: self.name.0.clone(),
            gpu: grant.gpu.0,
            owner_uid: self.owner_uid,
            limits: grant.limits(),
        })
    }

    pub fn view(&self, cards: &[Card], reserve: Bytes) -> GrantView {
        GrantView {
            name: self.name.0.to_string(),
            kind: self.kind,
            owner_uid: self.owner_uid,
            creator_uid: self.creator_uid,
            labels: self.labels.clone(),
            gpus: self.gpus.iter().map(|grant| grant.view(cards, reserve)).collect(),
            queue_position: None,
            waiting_because: None,
            waiting_for: None,
        }
    }
}
