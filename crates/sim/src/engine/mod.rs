//! The GPUs' time: queues of commands, run by contexts that take turns.
//!
//! Contexts with work get their GPU in a fixed cyclic order. One keeps it until its queues are
//! empty or, if another is waiting, until its time slice ends, even in the middle of a kernel.
//! All queues of the running context advance together.
//!
//! The engine reads no clock and makes no system call. It jumps from one change to the next, so a
//! long kernel costs no more to simulate than a short one.
//!
//! A caller may be killed between any two stores. So the truth is kept in counters that only rise,
//! and [`Engine::rebuild`] derives the rest again. At worst one step's time goes uncounted.

mod predict;
mod run;
mod state;
#[cfg(test)]
mod tests;

pub use state::{Command, CopyEngine, Fence};

use crate::sync::{Word, index};
use crate::{DEVICES, PROCESS_SLOTS, Timing};
use state::{Context, Gpu, Meter, Queue, Slot, Stage};

const CONTEXTS: usize = 16_384;
const QUEUES: usize = 16_384;
const RING: usize = 2048;
pub const MAX_QUEUE_DEPTH: usize = RING - 1;
/// Three days. Longer kernels are cut to this, so that a queue's sums can't overflow.
const MAX_COMMAND_NS: u64 = 1 << 48;
pub const NEVER: u64 = u64::MAX;

#[repr(C)]
pub struct Engine {
    now_ns: Word,
    /// Until then nothing finishes, unless somebody submits or opens something.
    next_change_ns: Word,
    active_count: Word,
    /// Contexts, queues and GPUs beyond these counts have never been used.
    context_count: Word,
    queue_count: Word,
    gpu_count: Word,
    /// To the engine a MIG device is one more GPU.
    pub(crate) gpus: [Gpu; DEVICES],
    /// The queues that have commands.
    active: [Word; QUEUES],
    contexts: [Context; CONTEXTS],
    queues: [Queue; QUEUES],
    pub(crate) meters: [[Meter; DEVICES]; PROCESS_SLOTS],
    wakeups: [[Slot; RING]; QUEUES],
}

/// An active queue and its oldest command.
#[derive(Clone, Copy)]
struct Head<'a> {
    fence: Fence,
    queue: &'a Queue,
    slot: &'a Slot,
    stage: Stage,
    context: usize,
    gpu: usize,
}

impl Engine {
    pub fn now_ns(&self) -> u64 {
        self.now_ns.get()
    }

    pub fn next_change_ns(&self) -> u64 {
        self.next_change_ns.get()
    }

    pub fn is_reached(&self, fence: Fence) -> bool {
        self.queues[fence.queue].finished.get() >= fence.seq
    }

    /// When a fence was reached. Valid until its queue has taken a ring's worth of commands more.
    pub fn reached_at_ns(&self, fence: Fence) -> u64 {
        self.slot(fence).time_ns.get()
    }

    /// The end of what has been submitted to a queue.
    pub fn tail(&self, queue: usize) -> Fence {
        Fence { queue, seq: self.queues[queue].submitted.get() }
    }

    pub fn has_faulted(&self, context: usize) -> bool {
        self.contexts[context].faulted.get() != 0
    }

    pub fn active_count(&self) -> usize {
        self.active_count.index()
    }

    /// The process behind the `nth` queue that has commands.
    pub fn active_process(&self, nth: usize) -> Option<usize> {
        let context = self.queues[self.active[nth].index()].context.link()?;
        self.contexts[context].process.link()
    }

    pub fn open_context(&self, process: usize, gpu: usize) -> Option<usize> {
        let id = self.contexts.iter().position(|context| context.process.link().is_none())?;
        self.context_count.set_index(self.context_count.index().max(id + 1));
        self.gpu_count.set_index(self.gpu_count.index().max(gpu + 1));
        self.contexts[id].gpu.set_index(gpu);
        self.contexts[id].faulted.set(0);
        self.contexts[id].process.set_link(Some(process));
        Some(id)
    }

    /// Frees a context and its queues. Their work is dropped, and their fences count as reached.
    pub fn close_context(&self, context: usize, timing: &Timing) {
        for queue in self.queues_of(context) {
            Self::drop_work(queue);
            queue.context.set_link(None);
        }
        let gpu = &self.gpus[self.contexts[context].gpu.index()];
        for word in [&gpu.holder, &gpu.loaded] {
            if word.link() == Some(context) {
                word.set_link(None);
            }
        }
        self.contexts[context].process.set_link(None);
        self.rebuild(timing);
    }

    pub fn close_process(&self, process: usize, timing: &Timing) {
        for context in 0..self.context_count.index() {
            if self.contexts[context].process.link() == Some(process) {
                self.close_context(context, timing);
            }
        }
    }

    pub fn open_queue(&self, context: usize) -> Option<usize> {
        let id = self.queues.iter().position(|queue| queue.context.link().is_none())?;
        self.queue_count.set_index(self.queue_count.index().max(id + 1));
        Self::drop_work(&self.queues[id]);
        self.queues[id].context.set_link(Some(context));
        Some(id)
    }

    /// Frees a queue whose commands have all finished.
    pub fn close_queue(&self, queue: usize) {
        debug_assert_eq!(self.queues[queue].pending(), 0);
        self.queues[queue].context.set_link(None);
    }

    /// Appends a command. If the queue is full, the error is the fence at which it has room.
    pub fn submit(&self, id: usize, command: Command, timing: &Timing) -> Result<Fence, Fence> {
        let queue = &self.queues[id];
        let (pending, depth) = (queue.pending(), timing.queue_depth as u64);
        let fence = Fence { queue: id, seq: queue.submitted.get() + 1 };
        if pending >= depth {
            return Err(Fence { queue: id, seq: fence.seq - depth });
        }
        if queue.context.link().is_none_or(|context| self.has_faulted(context)) {
            return Ok(self.tail(id));
        }
        let (stage, work_ns) = first_stage(command, timing);
        if !stage.needs_gpu() {
            queue.last_stall.set(fence.seq);
        }
        if matches!(stage, Stage::Arriving { .. }) {
            queue.last_rendezvous.set(fence.seq);
        }
        let slot = self.slot(fence);
        queue.work_end_ns.add(work_ns);
        slot.set_stage(stage);
        slot.work_end_ns.set(queue.work_end_ns.get());
        slot.time_ns.set(self.now_ns() + timing.submit_latency_ns);
        queue.submitted.set(fence.seq);
        if pending == 0 {
            self.activate(id);
            self.apply_due(timing);
        }
        Ok(fence)
    }

    pub fn open_gate(&self, gate: Fence, timing: &Timing) {
        if !self.is_reached(gate) {
            self.queues[gate.queue].opened.set(gate.seq);
            self.apply_due(timing);
        }
    }

    /// Derives again whatever follows from the queues' counters.
    pub fn rebuild(&self, timing: &Timing) {
        self.active_count.set(0);
        for (id, queue) in self.queues[..self.queue_count.index()].iter().enumerate() {
            if queue.context.link().is_some() && queue.pending() > 0 {
                self.activate(id);
            }
        }
        let gpus = &self.gpus[..self.gpu_count.index()];
        gpus.iter().flat_map(|gpu| &gpu.copies_end_ns).for_each(|end_ns| end_ns.set(0));
        for head in self.heads() {
            if let Stage::Copying { engine, end_ns } = head.stage {
                let copies_end_ns = &self.gpus[head.gpu].copies_end_ns[engine];
                copies_end_ns.set(copies_end_ns.get().max(end_ns));
            }
        }
        self.apply_due(timing);
    }

    fn activate(&self, queue: usize) {
        self.active[self.active_count()].set_index(queue);
        self.active_count.add(1);
    }

    fn drop_work(queue: &Queue) {
        queue.finished.set(queue.submitted.get());
        queue.work_end_ns.set(queue.worked_ns.get());
    }

    fn queues_of(&self, context: usize) -> impl Iterator<Item = &Queue> {
        let queues = &self.queues[..self.queue_count.index()];
        queues.iter().filter(move |queue| queue.context.link() == Some(context))
    }

    fn slot(&self, fence: Fence) -> &Slot {
        &self.wakeups[fence.queue][index(fence.seq) % RING]
    }

    fn head(&self, id: usize) -> Option<Head<'_>> {
        let queue = &self.queues[id];
        let context = queue.context.link().filter(|_| queue.pending() > 0)?;
        let fence = Fence { queue: id, seq: queue.finished.get() + 1 };
        let slot = self.slot(fence);
        let gpu = self.contexts[context].gpu.index();
        Some(Head { fence, queue, slot, stage: slot.stage(), context, gpu })
    }

    fn heads(&self) -> impl Iterator<Item = Head<'_>> {
        self.active[..self.active_count()].iter().filter_map(|queue| self.head(queue.index()))
    }
}

/// A new command's stage, and the GPU time that it needs.
fn first_stage(command: Command, timing: &Timing) -> (Stage, u64) {
    let kernel_ns = |ns: u64| ns.min(MAX_COMMAND_NS) + timing.kernel_overhead_ns;
    match command {
        Command::Kernel { ns, count } => (Stage::Kernel { count }, kernel_ns(ns)),
        Command::Rendezvous { id, parties, ns } => (Stage::Arriving { id, parties }, kernel_ns(ns)),
        Command::Fault => (Stage::Fault, kernel_ns(0)),
        Command::Event { timed } => {
            (Stage::Event { timed }, if timed { timing.timed_event_gpu_ns } else { 0 })
        }
        Command::Wait(fence) => (Stage::Wait(fence), 0),
        Command::Copy { engine, ns } => {
            (Stage::Copy { engine: engine as usize, ns: ns.min(MAX_COMMAND_NS) }, 0)
        }
        Command::Gate => (Stage::Gate, 0),
    }
}

/// How many places after `from` a context comes in its GPU's cycle. `from` itself comes last.
fn places_after(from: Option<usize>, context: usize) -> usize {
    from.map_or(context, |from| (context + CONTEXTS - from - 1) % CONTEXTS)
}
