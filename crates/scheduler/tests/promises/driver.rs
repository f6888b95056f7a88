//! A model of the driver: streams of commands, and contexts that take the GPU in turn.
//!
//! It follows the same description as the simulator, and shares no code with the scheduler.

use gpufrac_scheduler::{MICROSECOND, Ns};
use std::collections::VecDeque;

pub const NEVER: Ns = Ns::MAX;
pub const LAUNCH_CALL_NS: Ns = 4100;
pub const RECORD_CALL_NS: Ns = 1000;
pub const KERNEL_OVERHEAD_NS: Ns = 1700;
pub const QUEUE_DEPTH: usize = 1021;
const LATENCY_NS: Ns = 3300;
const EVENT_NS: Ns = 2000;

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub slice_ns: Ns,
    pub switch_ns: Ns,
    /// A probe goes behind the context's other work, as if there were one hardware queue.
    pub has_one_queue: bool,
}

pub const H100: Hardware =
    Hardware { slice_ns: 2090 * MICROSECOND, switch_ns: 150 * MICROSECOND, has_one_queue: false };

/// A place in a stream: reached when that many of its commands have finished.
pub type Place = (usize, u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    Kernel(Ns),
    /// Spins until the other rank has started the same step of the job, and then runs.
    Collective {
        job: usize,
        step: u64,
        ns: Ns,
    },
    TimingEvent(usize),
    Copy(Ns),
    Wait(Place),
}

#[derive(Default)]
pub struct Stream {
    pub context: usize,
    /// Each command with the time at which the GPU first sees it.
    queue: VecDeque<(Command, Ns)>,
    pub finished: u64,
    /// The GPU time that the oldest command still needs, or when its copy ends.
    left_ns: Ns,
    phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Unseen,
    Computing,
    Spinning,
    RecordingEvent,
    Copying,
    Waiting,
}

impl Stream {
    pub fn end(&self) -> u64 {
        self.finished + self.queue.len() as u64
    }

    pub fn depth(&self) -> usize {
        self.queue.len()
    }

    fn needs_gpu(&self) -> bool {
        matches!(self.phase, Phase::Computing | Phase::Spinning | Phase::RecordingEvent)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Context {
    pub gpu: usize,
    /// Time in which any of its kernels ran, and the work that they did, which leaves out spinning.
    pub busy_ns: Ns,
    pub work_ns: Ns,
    pub events: u64,
    /// How many of its streams need the GPU.
    demand: u32,
}

#[derive(Clone, Copy, Default)]
struct Gpu {
    holder: Option<usize>,
    loaded: Option<usize>,
    switch_end: Ns,
    slice_end: Ns,
    /// How many contexts need it.
    demand: u32,
}

pub struct Machine {
    pub hardware: Hardware,
    pub now: Ns,
    pub next_change: Ns,
    pub streams: Vec<Stream>,
    pub contexts: Vec<Context>,
    /// When each event happened.
    pub events: Vec<Ns>,
    /// Counts finished commands, so that waiters know when to look.
    pub completions: u64,
    gpus: [Gpu; 2],
    active: Vec<usize>,
}

impl Machine {
    pub fn new(hardware: Hardware, now: Ns) -> Self {
        Self {
            hardware,
            now,
            next_change: NEVER,
            streams: Vec::new(),
            contexts: Vec::new(),
            events: Vec::new(),
            completions: 0,
            gpus: Default::default(),
            active: Vec::new(),
        }
    }

    pub fn add_context(&mut self, gpu: usize) -> usize {
        self.contexts.push(Context { gpu, ..Context::default() });
        self.contexts.len() - 1
    }

    pub fn add_stream(&mut self, context: usize) -> usize {
        self.streams.push(Stream { context, ..Stream::default() });
        self.streams.len() - 1
    }

    pub fn is_reached(&self, (stream, count): Place) -> bool {
        self.streams[stream].finished >= count
    }

    /// `at` is when the call returns.
    pub fn submit(&mut self, stream: usize, command: Command, at: Ns) {
        let queue = &mut self.streams[stream].queue;
        queue.push_back((command, at + LATENCY_NS));
        if queue.len() == 1 {
            self.active.push(stream);
            self.next_change = self.next_change.min(at + LATENCY_NS);
        }
    }

    /// Drops a context's work, as when its process exits.
    pub fn close(&mut self, context: usize) {
        for index in 0..self.streams.len() {
            if self.streams[index].context == context {
                self.set_phase(index, Phase::Unseen);
                self.streams[index].queue.clear();
            }
        }
        self.active.retain(|&stream| self.streams[stream].context != context);
        self.complete_ready_work();
    }

    /// Moves on to `time`, which is no later than [`Self::next_change`].
    pub fn advance(&mut self, time: Ns) {
        let elapsed_ns = time - self.now;
        let mut counted = 0_u64;
        for &index in &self.active {
            let stream = &mut self.streams[index];
            let context = &mut self.contexts[stream.context];
            let gpu = &self.gpus[context.gpu];
            if !stream.needs_gpu()
                || gpu.holder != Some(stream.context)
                || gpu.switch_end > self.now
            {
                continue;
            }
            if stream.phase != Phase::Spinning {
                stream.left_ns -= elapsed_ns;
            }
            if stream.phase == Phase::Computing {
                context.work_ns += elapsed_ns;
            }
            if stream.phase != Phase::RecordingEvent && counted & 1 << context.gpu == 0 {
                counted |= 1 << context.gpu;
                context.busy_ns += elapsed_ns;
            }
        }
        self.now = time;
        if time == self.next_change {
            self.complete_ready_work();
        }
    }

    fn has_gpu(&self, stream: &Stream) -> bool {
        let gpu = &self.gpus[self.contexts[stream.context].gpu];
        gpu.holder == Some(stream.context) && gpu.switch_end <= self.now
    }

    fn set_phase(&mut self, index: usize, phase: Phase) {
        let stream = &mut self.streams[index];
        let needed = stream.needs_gpu();
        stream.phase = phase;
        if needed != stream.needs_gpu() {
            let context = &mut self.contexts[stream.context];
            let step = if needed { -1 } else { 1 };
            let before = context.demand;
            context.demand = before.wrapping_add_signed(step);
            if before.min(context.demand) == 0 {
                let gpu = &mut self.gpus[context.gpu];
                gpu.demand = gpu.demand.wrapping_add_signed(step);
            }
        }
    }

    /// Moves one stream on if it can. Returns whether it did.
    fn step(&mut self, index: usize) -> bool {
        let stream = &self.streams[index];
        let Some(&(command, seen_at)) = stream.queue.front() else { return false };
        let is_done = match (stream.phase, command) {
            (Phase::Unseen, _) if seen_at > self.now => false,
            (Phase::Unseen, _) => {
                let (phase, left_ns) = match command {
                    Command::Kernel(ns) => (Phase::Computing, ns + KERNEL_OVERHEAD_NS),
                    Command::Collective { ns, .. } => (Phase::Spinning, ns + KERNEL_OVERHEAD_NS),
                    Command::TimingEvent(_) => (Phase::RecordingEvent, EVENT_NS),
                    Command::Copy(ns) => (Phase::Copying, self.now + ns),
                    Command::Wait(_) => (Phase::Waiting, 0),
                };
                self.set_phase(index, phase);
                self.streams[index].left_ns = left_ns;
                return true;
            }
            (Phase::Spinning, _) => return self.has_gpu(stream) && self.meet(index, command),
            (Phase::Copying, _) => stream.left_ns <= self.now,
            (Phase::Waiting, Command::Wait(place)) => self.is_reached(place),
            _ => stream.left_ns <= 0,
        };
        if is_done {
            if let Command::TimingEvent(event) = command {
                self.events[event] = self.now;
                self.contexts[stream.context].events += 1;
            }
            self.set_phase(index, Phase::Unseen);
            self.streams[index].queue.pop_front();
            self.streams[index].finished += 1;
            self.completions += 1;
        }
        is_done
    }

    /// A collective has started once it has had the GPU, which is noted by making it seen never.
    fn meet(&mut self, index: usize, command: Command) -> bool {
        self.streams[index].queue[0].1 = NEVER;
        let is_peer = |&other: &usize| {
            other != index && self.streams[other].queue.front() == Some(&(command, NEVER))
        };
        let peer = self.active.iter().copied().find(is_peer);
        for stream in peer.into_iter().flat_map(|peer| [peer, index]) {
            self.set_phase(stream, Phase::Computing);
        }
        peer.is_some()
    }

    fn schedule(&mut self, index: usize) {
        let Hardware { slice_ns, switch_ns, .. } = self.hardware;
        let gpu = &mut self.gpus[index];
        let is_held = gpu.holder.is_some_and(|holder| self.contexts[holder].demand > 0);
        if gpu.demand == u32::from(is_held) {
            gpu.holder = gpu.holder.filter(|_| is_held);
            return;
        }
        if is_held {
            // Slices that ended while nobody was waiting were renewed at no cost.
            let overdue_ns = (self.now - gpu.slice_end).max(0);
            gpu.slice_end += (overdue_ns + slice_ns - 1) / slice_ns * slice_ns;
            if self.now < gpu.slice_end {
                return;
            }
        }
        let (count, after) = (self.contexts.len(), gpu.loaded.map_or(0, |loaded| loaded + 1));
        let mut cycle = (after..count).chain(0..after);
        let next = cycle.find(|&it| self.contexts[it].gpu == index && self.contexts[it].demand > 0);
        let is_switch = gpu.loaded.is_some() && gpu.loaded != next;
        gpu.switch_end = self.now + if is_switch { switch_ns } else { 0 };
        gpu.slice_end = gpu.switch_end + slice_ns;
        (gpu.holder, gpu.loaded) = (next, next);
    }

    fn complete_ready_work(&mut self) {
        loop {
            let before = self.completions;
            let mut has_dependants = false;
            for place in 0..self.active.len() {
                let index = self.active[place];
                while self.step(index) {}
                has_dependants |= matches!(self.streams[index].phase, Phase::Waiting);
            }
            if !has_dependants || self.completions == before {
                break;
            }
        }
        self.active.retain(|&index| !self.streams[index].queue.is_empty());
        (0..self.gpus.len()).for_each(|gpu| self.schedule(gpu));
        let mut next = NEVER;
        for place in 0..self.active.len() {
            let index = self.active[place];
            if self.streams[index].phase == Phase::Spinning && self.step(index) {
                next = self.now;
            }
            let stream = &self.streams[index];
            next = next.min(match stream.phase {
                Phase::Unseen => stream.queue[0].1,
                Phase::Copying => stream.left_ns,
                Phase::Computing | Phase::RecordingEvent if self.has_gpu(stream) => {
                    self.now + stream.left_ns
                }
                _ => NEVER,
            });
        }
        for gpu in &self.gpus {
            if gpu.switch_end > self.now {
                next = next.min(gpu.switch_end);
            } else if gpu.demand > 1 {
                next = next.min(gpu.slice_end);
            }
        }
        self.next_change = next;
    }
}
