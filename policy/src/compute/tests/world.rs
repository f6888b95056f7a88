//! A GPU that slices time as the driver does, and programs that use it, on a virtual clock.

use crate::compute::*;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};

const STEP_NS: u64 = 10 * MICROSECOND;

pub fn next_random(state: &mut u64) -> u64 {
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    *state
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    /// Keeps 30 ms of work queued. Lengths vary 500-fold about `kernel_ns` if `is_varied`.
    Hog { kernel_ns: u64, is_varied: bool },
    /// Never waits, and computes on the host between launches.
    LaunchBound { kernel_ns: u64, period_ns: u64 },
    /// Launches some kernels, waits for them, and thinks.
    Requests { kernels: u32, kernel_ns: u64, think_ns: u64 },
}

#[derive(Clone, Copy, Debug)]
pub struct Driver {
    pub slice_ns: u64,
    pub switch_ns: u64,
}

struct Shared {
    words: RefCell<BTreeMap<Word, u64>>,
    rung: Vec<Cell<bool>>,
    everyone: Vec<Peer>,
}

struct View<'a> {
    shared: &'a Shared,
    me: Peer,
    peers: &'a [Peer],
}

impl View<'_> {
    /// A tenant's words are kept under its number.
    fn key(&self, word: Word) -> Word {
        let tenant = |seat: usize| self.shared.everyone[seat].tenant;
        match word {
            Word::VirtualTime(seat) => Word::VirtualTime(tenant(seat)),
            Word::ShareBucket(seat) => Word::ShareBucket(tenant(seat)),
            Word::LimitBucket(seat) => Word::LimitBucket(tenant(seat)),
            word => word,
        }
    }
}

impl Board for View<'_> {
    fn me(&self) -> Peer {
        self.me
    }
    fn peers(&self) -> &[Peer] {
        self.peers
    }
    fn load(&self, word: Word) -> u64 {
        self.shared.words.borrow().get(&self.key(word)).copied().unwrap_or(0)
    }
    fn store(&self, word: Word, value: u64) {
        self.shared.words.borrow_mut().insert(self.key(word), value);
    }
    fn update(&self, word: Word, change: impl Fn(u64) -> Option<u64>) -> bool {
        change(self.load(word)).map(|value| self.store(word, value)).is_some()
    }
    fn ring(&self, seat: usize) {
        self.shared.rung[seat].set(true);
    }
}

struct Kernel {
    length_ns: u64,
    left_ns: u64,
}

pub struct Process {
    load: Load,
    peers: Vec<Peer>,
    pub scheduler: Scheduler,
    queue: VecDeque<Kernel>,
    head_since: u64,
    finished_ns: Vec<u64>,
    launch: Option<Launch>,
    launched_in_request: u32,
    request_began: u64,
    is_blocked: bool,
    acts_at: u64,
    review_at: u64,
    random: u64,
    pub is_stopped: bool,
    pub spans_gpus: bool,
    pub busy_ns: u64,
    pub latencies_ns: Vec<u64>,
}

impl Process {
    fn cost(&self) -> Cost {
        match self.load {
            Load::Hog { kernel_ns, is_varied: true } => {
                Cost { likely_ns: kernel_ns, least_ns: kernel_ns / 80 }
            }
            Load::Hog { kernel_ns, .. }
            | Load::LaunchBound { kernel_ns, .. }
            | Load::Requests { kernel_ns, .. } => {
                Cost { likely_ns: kernel_ns, least_ns: kernel_ns }
            }
        }
    }

    fn next_length_ns(&mut self) -> u64 {
        let Load::Hog { kernel_ns, is_varied: true } = self.load else {
            return self.cost().likely_ns;
        };
        // Ten lengths, each twice the last, whose mean is about `kernel_ns`.
        ((kernel_ns / 100) << ((next_random(&mut self.random) >> 33) % 10))
            .next_multiple_of(STEP_NS)
    }

    fn work(&self, now: u64) -> Work {
        let (cost, count, age_ns) = (self.cost(), self.queue.len() as u64, now - self.head_since);
        let left = |each_ns: u64| (each_ns * count).saturating_sub(each_ns.min(age_ns));
        Work {
            is_running: count > 0,
            is_blocked: self.is_blocked,
            left: Cost { likely_ns: left(cost.likely_ns), least_ns: left(cost.least_ns) },
            overdue_ns: if count > 0 { age_ns.saturating_sub(2 * cost.likely_ns) } else { 0 },
            spans_gpus: self.spans_gpus,
            ..Work::default()
        }
    }

    fn observe(&mut self, board: &View, now: u64) -> Work {
        for length_ns in std::mem::take(&mut self.finished_ns) {
            self.scheduler.bill(board, now, self.cost(), length_ns);
        }
        self.work(now)
    }

    fn review(&mut self, board: &View, now: u64) {
        let work = self.observe(board, now);
        self.scheduler.review(board, now, &work);
        self.review_at = self.scheduler.next_review(now, &work).unwrap_or(now + 50 * MILLISECOND);
    }

    fn step(&mut self, board: &View, now: u64) {
        let was_rung = board.shared.rung[board.me.seat].take() && self.launch.is_some();
        if self.is_blocked && self.queue.is_empty() {
            self.is_blocked = false;
            self.scheduler.note_unblocked(now);
            self.review(board, now);
            if let Load::Requests { think_ns, .. } = self.load {
                self.latencies_ns.push(now - self.request_began);
                self.acts_at = now
                    + STEP_NS
                    + think_ns / 2
                    + (next_random(&mut self.random) >> 33) % (think_ns + 1);
            }
        } else if !self.is_blocked && (now >= self.acts_at || was_rung) {
            self.try_launch(board, now);
        }
        if self.launch.is_none() && now >= self.review_at {
            self.review(board, now);
        }
    }

    fn try_launch(&mut self, board: &View, now: u64) {
        if self.launch.is_none() && self.launched_in_request == 0 {
            self.request_began = now;
        }
        let work = self.observe(board, now);
        let depth_ns = self.scheduler.depth(board, now).map_or(u64::MAX, |depth| depth.running_ns);
        let cost = self.cost();
        let launch = self.launch.get_or_insert_default();
        (launch.cost, launch.stream_is_idle) = (cost, !work.is_running);
        if work.left.likely_ns > depth_ns.min(30 * MILLISECOND) {
            self.scheduler.note_saturated(now);
            self.scheduler.review(board, now, &work);
            self.acts_at = now + 100 * MICROSECOND;
            return;
        }
        if let Verdict::Wait { until } | Verdict::Drain { until } =
            self.scheduler.admit(board, now, &work, launch)
        {
            self.acts_at = until;
            return;
        }
        (self.launch, self.acts_at) = (None, now);
        self.scheduler.prepay(board, now, cost);
        if self.queue.is_empty() {
            self.head_since = now;
        }
        let length_ns = self.next_length_ns();
        self.queue.push_back(Kernel { length_ns, left_ns: length_ns });
        self.review_at =
            self.scheduler.next_review(now, &self.work(now)).unwrap_or(now + 50 * MILLISECOND);
        match self.load {
            Load::Hog { .. } => {}
            Load::LaunchBound { period_ns, .. } => self.acts_at = now + period_ns,
            Load::Requests { kernels, .. } => {
                self.launched_in_request = (self.launched_in_request + 1) % kernels;
                if self.launched_in_request == 0 {
                    self.is_blocked = true;
                    self.scheduler.note_blocking(now);
                    self.review(board, now);
                }
            }
        }
    }
}

pub struct World {
    driver: Driver,
    shared: Shared,
    pub processes: Vec<Process>,
    now: u64,
    running: usize,
    runs_from: u64,
    /// Time in which no process had work on the GPU: in all, and at a stretch.
    pub idle_ns: u64,
    pub longest_idle_ns: u64,
    idle_since: u64,
}

impl World {
    /// Each program is its tenant's number, that tenant's terms, and its load.
    pub fn new(driver: Driver, programs: &[(usize, Terms, Load)]) -> Self {
        let peer = |(seat, &(tenant, terms, _))| Peer { seat, tenant, terms };
        let everyone: Vec<_> = programs.iter().enumerate().map(peer).collect();
        let now = 1000 * SECOND;
        let process = |me: &Peer| Process {
            load: programs[me.seat].2,
            peers: everyone.iter().filter(|peer| peer != &me).copied().collect(),
            scheduler: Scheduler::default(),
            queue: VecDeque::new(),
            head_since: now,
            finished_ns: Vec::new(),
            launch: None,
            launched_in_request: 0,
            request_began: now,
            is_blocked: false,
            acts_at: now,
            review_at: now,
            random: me.seat as u64,
            is_stopped: false,
            spans_gpus: false,
            busy_ns: 0,
            latencies_ns: Vec::new(),
        };
        let processes = everyone.iter().map(process).collect();
        let shared = Shared {
            words: RefCell::default(),
            rung: vec![Cell::new(false); everyone.len()],
            everyone,
        };
        Self {
            driver,
            shared,
            processes,
            now,
            running: 0,
            runs_from: now,
            idle_ns: 0,
            longest_idle_ns: 0,
            idle_since: now,
        }
    }

    /// Runs for `length_ns`, and returns each process's part of that time.
    pub fn run(&mut self, length_ns: u64) -> Vec<f64> {
        (self.idle_ns, self.longest_idle_ns) = (0, 0);
        for process in &mut self.processes {
            (process.busy_ns, process.latencies_ns) = (0, Vec::new());
        }
        for _ in 0..length_ns / STEP_NS {
            for (process, &me) in self.processes.iter_mut().zip(&self.shared.everyone) {
                if !process.is_stopped {
                    let peers = std::mem::take(&mut process.peers);
                    process.step(&View { shared: &self.shared, me, peers: &peers }, self.now);
                    process.peers = peers;
                }
            }
            self.step_gpu();
        }
        self.processes.iter().map(|process| process.busy_ns as f64 / length_ns as f64).collect()
    }

    /// Overwrites the shared words for which `garbage` has a value.
    pub fn scribble(&mut self, mut garbage: impl FnMut(Word) -> Option<u64>) {
        for (&word, value) in self.shared.words.get_mut() {
            *value = garbage(word).unwrap_or(*value);
        }
    }

    fn step_gpu(&mut self) {
        let (count, began) = (self.processes.len(), self.now);
        self.now += STEP_NS;
        let has_work = |index: &usize| !self.processes[*index].queue.is_empty();
        let next = (1..count).map(|offset| (self.running + offset) % count).find(has_work);
        let is_slice_over = began >= self.runs_from + self.driver.slice_ns;
        match (has_work(&self.running), next) {
            (false, None) => {
                self.idle_ns += STEP_NS;
                self.longest_idle_ns = self.longest_idle_ns.max(self.now - self.idle_since);
                return;
            }
            (has_work, Some(next)) if is_slice_over || !has_work => {
                (self.running, self.runs_from) = (next, began + self.driver.switch_ns);
            }
            (true, None) if is_slice_over => self.runs_from = began,
            _ => {}
        }
        self.idle_since = self.now;
        let process = &mut self.processes[self.running];
        if let Some(kernel) = process.queue.front_mut().filter(|_| began >= self.runs_from) {
            process.busy_ns += STEP_NS;
            kernel.left_ns = kernel.left_ns.saturating_sub(STEP_NS);
            if kernel.left_ns == 0 {
                process.finished_ns.push(kernel.length_ns);
                process.queue.pop_front();
                process.head_since = self.now;
            }
        }
    }
}
