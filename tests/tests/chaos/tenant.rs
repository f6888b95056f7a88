//! A tenant, its processes, and the most memory that they may hold.

use crate::worker::{Word, Worker};
use fastrand::Rng;
use gpufrac_sim::Record;
use std::ops::Range;

pub const MIB: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Grant {
    pub quota_bytes: u64,
    pub share: f64,
}

/// What kind of tenant it is, and what its processes do.
#[derive(Clone)]
pub struct Role {
    /// Otherwise its variables set its quota, at the lowest of `quota_mib`.
    pub is_granted: bool,
    pub is_swappable: bool,
    pub quota_mib: Range<u64>,
    pub processes: usize,
    pub model_mib: u32,
    pub max_rest_ms: u32,
    /// What its processes may warn of, besides refusals.
    pub may_say: &'static [&'static str],
}

impl Role {
    /// Every quota has room for four contexts, and for less than their processes would like.
    pub const CROWDED: Self = Self {
        is_granted: true,
        is_swappable: false,
        quota_mib: 2500..6000,
        processes: 4,
        model_mib: 0,
        max_rest_ms: 0,
        may_say: &[],
    };
}

pub struct Tenant {
    pub role: Role,
    pub name: String,
    pub gpu: usize,
    /// Those of one GPU add up to 1 at most.
    max_share: f64,
    pub grant: Grant,
    pub workers: Vec<Worker>,
    /// A quota that shrinks takes nothing away, so this follows use down to it.
    ceiling_bytes: u64,
    resize: Resize,
    /// What its processes had finished asking for just before the record was taken.
    finished_bytes: u64,
}

enum Resize {
    /// The daemon hasn't confirmed `grant`, so it or an earlier one may be in force.
    InDoubt,
    /// Requests that the old quota admitted may still reach the card, until these processes have
    /// passed these steps.
    Draining(Vec<(u32, u64)>),
    Done,
}

impl Tenant {
    pub fn new(name: &str, gpu: usize, max_share: f64, role: Role) -> Self {
        let quota_bytes = role.quota_mib.start * MIB;
        Self {
            name: name.into(),
            gpu,
            max_share,
            grant: Grant { quota_bytes, share: 0.0 },
            workers: Vec::new(),
            ceiling_bytes: quota_bytes,
            resize: if role.is_granted { Resize::InDoubt } else { Resize::Done },
            finished_bytes: 0,
            role,
        }
    }

    /// The variables of its processes.
    pub fn settings(&self) -> String {
        let Self { name, role, grant, .. } = self;
        let swap = if role.is_swappable { "SWAP=on" } else { "" };
        match role.is_granted {
            true => format!("TENANT={name}"),
            false => format!("TENANT={name} MEMORY={} {swap}", grant.quota_bytes),
        }
    }

    /// Picks a new grant, and returns the command that asks for it.
    pub fn resize(&mut self, random: &mut Rng) -> String {
        let quota_bytes = random.u64(self.role.quota_mib.clone()) * MIB;
        let share = self.max_share * f64::from(random.u8(5..=10)) / 10.0;
        (self.grant, self.resize) = (Grant { quota_bytes, share }, Resize::InDoubt);
        self.ceiling_bytes = self.ceiling_bytes.max(quota_bytes);
        let Self { name, gpu, role, .. } = self;
        let swap = if role.is_swappable { "--swap" } else { "" };
        format!("set {name} --gpu {gpu} --memory {quota_bytes} --compute {share:.2} {swap}")
    }

    pub fn is_in_doubt(&self) -> bool {
        matches!(self.resize, Resize::InDoubt)
    }

    pub fn confirm_resize(&mut self) {
        let next_step = |worker: &Worker| (worker.process.pid(), worker.read(Word::Steps));
        self.resize = Resize::Draining(self.workers.iter().map(next_step).collect());
    }

    pub fn prepare_for_record(&mut self) {
        self.finished_bytes = self.sum(Word::FinishedBytes);
        let is_behind = |steps: &[(u32, u64)], worker: &Worker| {
            steps.contains(&(worker.process.pid(), worker.read(Word::Steps)))
        };
        if let Resize::Draining(steps) = &self.resize
            && !self.workers.iter().any(|worker| is_behind(steps, worker))
        {
            self.resize = Resize::Done;
        }
    }

    /// What its processes hold, on the card or swapped out.
    pub fn bytes(&self, record: &Record) -> u64 {
        let staying = self.workers.iter().filter(|worker| !worker.is_ending());
        let on_host = |worker: &Worker| record.checkpoint(worker.process.pid()).host_bytes;
        staying.map(|worker| self.usage(record, worker).bytes.max(on_host(worker))).sum()
    }

    pub fn busy_ns(&self, record: &Record) -> u64 {
        self.workers.iter().map(|worker| self.usage(record, worker).busy_ns).sum()
    }

    fn usage(&self, record: &Record, worker: &Worker) -> gpufrac_sim::Usage {
        record.process(worker.process.pid(), self.gpu)
    }

    /// Returns by how much unfinished requests had it over its quota.
    pub fn check_quota(&mut self, record: &Record) -> u64 {
        let (bytes, name) = (self.bytes(record), &self.name);
        let unfinished_bytes = self.sum(Word::TriedBytes) - self.finished_bytes;
        let excess = bytes.saturating_sub(self.ceiling_bytes);
        let each =
            || self.workers.iter().map(|it| self.usage(record, it).bytes).collect::<Vec<_>>();
        assert!(excess <= unfinished_bytes, "{name} is {excess} B over its quota: {:?}", each());
        if matches!(self.resize, Resize::Done) {
            self.ceiling_bytes = self.grant.quota_bytes.max(self.ceiling_bytes.min(bytes));
        }
        excess
    }

    fn sum(&self, word: Word) -> u64 {
        self.workers.iter().map(|worker| worker.read(word)).sum()
    }
}
