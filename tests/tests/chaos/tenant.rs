//! A grant, its processes, and the most memory that they may hold.

use crate::worker::{Word, Worker};
use fastrand::Rng;
use gpufrac_sim::Record;

pub const MIB: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Grant {
    pub quota_bytes: u64,
    pub share: f64,
}

pub struct Tenant {
    pub name: String,
    pub gpu: usize,
    /// Those of one GPU add up to 1.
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
    pub fn new(number: u8, gpus: u8) -> Self {
        Self {
            name: format!("t{number}"),
            gpu: (number % gpus).into(),
            max_share: f64::from(number / gpus + 1) / 10.0,
            grant: Grant { quota_bytes: 0, share: 0.0 },
            workers: Vec::new(),
            ceiling_bytes: 0,
            resize: Resize::InDoubt,
            finished_bytes: 0,
        }
    }

    /// Picks a new grant, and returns the command that asks for it. Every quota has room for four
    /// contexts, and for less than their processes would like.
    pub fn resize(&mut self, random: &mut Rng) -> String {
        let quota_bytes = random.u64(2500..6000) * MIB;
        let share = self.max_share * f64::from(random.u8(5..=10)) / 10.0;
        (self.grant, self.resize) = (Grant { quota_bytes, share }, Resize::InDoubt);
        self.ceiling_bytes = self.ceiling_bytes.max(quota_bytes);
        format!("set {} --gpu {} --memory {quota_bytes} --compute {share:.2}", self.name, self.gpu)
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

    /// What the card has lost to its processes.
    pub fn bytes(&self, record: &Record) -> u64 {
        let staying = self.workers.iter().filter(|worker| !worker.is_ending());
        staying.map(|worker| self.usage(record, worker).bytes).sum()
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
