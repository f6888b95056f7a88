//! Moving the engine through time.

use super::{Engine, Head, NEVER, Stage, places_after};
use crate::{DEVICES, Timing};

/// Scratch space for every device would cost a small machine more than all the rest of a launch.
const FEW_DEVICES: usize = 16;

/// Who wants one GPU at this instant.
#[derive(Clone, Copy, Default)]
struct Demand {
    holder_has_work: bool,
    /// The first other context in the cycle that has work.
    next: Option<usize>,
}

impl Engine {
    /// Runs everything up to `to_ns`. An earlier time than the engine's own changes nothing.
    pub fn advance(&self, to_ns: u64, timing: &Timing) {
        while self.next_change_ns() <= to_ns {
            self.elapse(self.next_change_ns(), timing);
            self.apply_due(timing);
        }
        self.elapse(to_ns, timing);
    }

    /// Passes a stretch of time in which nothing starts or ends.
    fn elapse(&self, to_ns: u64, timing: &Timing) {
        let from_ns = self.now_ns();
        if to_ns <= from_ns {
            return;
        }
        self.now_ns.set(to_ns);
        let mut counted = [0_u64; DEVICES.div_ceil(64)];
        for head in self.heads().filter(|head| self.is_running(head, from_ns)) {
            if !matches!(head.stage, Stage::Spinning { .. }) {
                head.queue.worked_ns.add(to_ns - from_ns);
            }
            let (word, bit) = (&mut counted[head.gpu / 64], 1 << (head.gpu % 64));
            if head.stage.is_kernel() && *word & bit == 0 {
                *word |= bit;
                self.gpus[head.gpu].busy.add(from_ns, to_ns, timing.nvml_sample_ns);
                self.meter(&head).busy.add(from_ns, to_ns, timing.nvml_sample_ns);
            }
        }
    }

    /// Makes every change that is due at this instant, and finds the time of the next.
    pub(super) fn apply_due(&self, timing: &Timing) {
        match self.gpu_count.index() {
            count @ ..=FEW_DEVICES => {
                self.apply_due_with(&mut [Demand::default(); FEW_DEVICES][..count], timing);
            }
            count => self.apply_due_with(&mut vec![Demand::default(); count], timing),
        }
    }

    fn apply_due_with(&self, demand: &mut [Demand], timing: &Timing) {
        loop {
            // A context mustn't lose its GPU while one of its queues is about to be unblocked.
            while self.step_queues() {}
            demand.fill(Demand::default());
            self.add_up(demand);
            let mut handed_over = false;
            for (gpu, demand) in demand.iter().enumerate() {
                handed_over |= self.schedule(gpu, demand, timing);
            }
            if !handed_over {
                return self.next_change_ns.set(self.find_next_change(demand));
            }
        }
    }

    pub(super) fn wants_gpu(head: &Head, now_ns: u64) -> bool {
        head.stage.needs_gpu() && head.slot.time_ns.get() <= now_ns
    }

    fn is_running(&self, head: &Head, now_ns: u64) -> bool {
        let gpu = &self.gpus[head.gpu];
        gpu.holder.link() == Some(head.context)
            && gpu.switch_end_ns.get() <= now_ns
            && Self::wants_gpu(head, now_ns)
    }

    fn meter(&self, head: &Head) -> &super::Meter {
        &self.meters[self.contexts[head.context].process.link().unwrap_or(0)][head.gpu]
    }

    /// Moves each queue as far as it can go now. Returns whether any moved.
    fn step_queues(&self) -> bool {
        let mut moved = false;
        let mut nth = 0;
        while nth < self.active_count() {
            match self.head(self.active[nth].index()) {
                Some(head) if self.step(&head) => moved = true,
                Some(_) => nth += 1,
                None => {
                    self.active[nth].set(self.active[self.active_count() - 1].get());
                    self.active_count.sub(1);
                }
            }
        }
        moved
    }

    fn step(&self, head: &Head) -> bool {
        let now_ns = self.now_ns();
        if head.slot.time_ns.get() > now_ns {
            return false;
        }
        let finished = match head.stage {
            Stage::Wait(fence) => self.is_reached(fence),
            Stage::Gate => head.queue.opened.get() >= head.fence.seq,
            Stage::Copying { end_ns, .. } => end_ns <= now_ns,
            Stage::Copy { engine, ns } => {
                let copies_end_ns = &self.gpus[head.gpu].copies_end_ns[engine];
                copies_end_ns.set(copies_end_ns.get().max(now_ns) + ns);
                head.slot.set_stage(Stage::Copying { engine, end_ns: copies_end_ns.get() });
                return true;
            }
            _ if !self.is_running(head, now_ns) => false,
            Stage::Arriving { id, parties } => {
                self.arrive(head, id, parties);
                return true;
            }
            Stage::Spinning { .. } => false,
            _ => head.queue.worked_ns.get() >= head.slot.work_end_ns.get(),
        };
        if finished {
            self.finish(head);
        }
        finished
    }

    fn arrive(&self, head: &Head, id: u64, parties: u64) {
        head.slot.set_stage(Stage::Spinning { id });
        let met = || self.heads().filter(|peer| peer.stage == Stage::Spinning { id });
        if met().count() as u64 >= parties {
            met().for_each(|peer| peer.slot.set_stage(Stage::Kernel { count: 1 }));
        }
    }

    fn finish(&self, head: &Head) {
        match head.stage {
            Stage::Kernel { count } => self.meter(head).kernels.add(count),
            Stage::Event { timed: true } => self.meter(head).timed_events.add(1),
            Stage::Event { timed: false } => self.meter(head).untimed_events.add(1),
            Stage::Fault => {
                self.contexts[head.context].faulted.set(1);
                return self.queues_of(head.context).for_each(Self::drop_work);
            }
            _ => {}
        }
        head.slot.time_ns.set(self.now_ns());
        head.queue.finished.set(head.fence.seq);
    }

    fn add_up(&self, demand: &mut [Demand]) {
        for head in self.heads().filter(|head| Self::wants_gpu(head, self.now_ns())) {
            let (gpu, demand) = (&self.gpus[head.gpu], &mut demand[head.gpu]);
            let place = |context| places_after(gpu.loaded.link(), context);
            if gpu.holder.link() == Some(head.context) {
                demand.holder_has_work = true;
            } else if demand.next.is_none_or(|next| place(head.context) < place(next)) {
                demand.next = Some(head.context);
            }
        }
    }

    /// Decides who has a GPU from now on. Returns whether a context was given it.
    fn schedule(&self, gpu: usize, demand: &Demand, timing: &Timing) -> bool {
        let (gpu, now_ns) = (&self.gpus[gpu], self.now_ns());
        let Some(next) = demand.next else {
            if !demand.holder_has_work && gpu.holder.link().is_some() {
                gpu.holder.set_link(None);
            }
            return false;
        };
        if demand.holder_has_work {
            // Slices that ended while nobody was waiting were renewed at no cost.
            let overdue_ns = now_ns.saturating_sub(gpu.slice_end_ns.get());
            gpu.slice_end_ns.add(overdue_ns.next_multiple_of(timing.time_slice_ns));
            if now_ns < gpu.slice_end_ns.get() {
                return false;
            }
        }
        let switches = gpu.loaded.link().is_some_and(|loaded| loaded != next);
        let start_ns = now_ns + if switches { timing.context_switch_ns } else { 0 };
        gpu.switches.add(u64::from(switches));
        gpu.switch_end_ns.set(start_ns);
        gpu.slice_end_ns.set(start_ns + timing.time_slice_ns);
        gpu.loaded.set_link(Some(next));
        gpu.holder.set_link(Some(next));
        true
    }

    fn find_next_change(&self, demand: &[Demand]) -> u64 {
        let now_ns = self.now_ns();
        let of_queues = self.heads().map(|head| match head.stage {
            _ if head.slot.time_ns.get() > now_ns => head.slot.time_ns.get(),
            Stage::Copying { end_ns, .. } => end_ns,
            Stage::Spinning { .. } => NEVER,
            _ if self.is_running(&head, now_ns) => {
                now_ns + head.slot.work_end_ns.get().saturating_sub(head.queue.worked_ns.get())
            }
            _ => NEVER,
        });
        let of_gpus = self.gpus.iter().zip(demand).map(|(gpu, demand)| match demand.next {
            _ if gpu.switch_end_ns.get() > now_ns => gpu.switch_end_ns.get(),
            Some(_) => gpu.slice_end_ns.get(),
            None => NEVER,
        });
        of_queues.chain(of_gpus).min().unwrap_or(NEVER)
    }
}
