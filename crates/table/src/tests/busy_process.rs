//! The real scheduler of a process that has enough work queued to want the lease.

use crate::scheduler_slot::SchedulerSlot;
use gpufrac_scheduler::*;

pub const NOW: Ns = 1 << 40;

/// A driver whose one stream is busy or not.
struct Stream {
    is_idle: bool,
}

impl Driver for Stream {
    fn has_happened(&mut self, _: ContextId, _: TimingEvent) -> Option<bool> {
        None
    }

    fn elapsed_ns(&mut self, _: TimingEvent, _: TimingEvent) -> Option<Ns> {
        None
    }

    fn is_idle(&mut self, _: StreamId) -> Option<bool> {
        Some(self.is_idle)
    }

    fn probe(&mut self, _: ContextId) -> Option<Recorded> {
        None
    }

    fn release(&mut self, _: ContextId, _: TimingEvent) {}
}

pub struct BusyProcess {
    pub slot: SchedulerSlot,
    scheduler: Scheduler,
}

impl BusyProcess {
    /// Each queues its work while it seems to be alone, and has yet to notice the others.
    pub fn start<const N: usize>(slots: [SchedulerSlot; N]) -> [Self; N] {
        let started = slots.map(|slot| {
            let mut scheduler = Scheduler::new(NOW);
            let stream = scheduler.open_stream(ContextId(0), Box::leak(Box::default()), NOW);
            for function in 1..=4 {
                let (mut launch, driver) =
                    (Launch::new(stream, Kernel::new(function, 1)), &mut Stream { is_idle: false });
                let Decision::Go(plan) = scheduler.admit(&slot, driver, NOW, &mut launch) else {
                    panic!("a lone launch was held");
                };
                let (start, end, call) = (None, None, (NOW, NOW));
                scheduler
                    .submitted(&launch, Submission { plan, start, end, call, is_accepted: true });
            }
            let word = Word::Status(slot.me().slot);
            let status = slot.load(word);
            slot.store(word, 0);
            (Self { slot, scheduler }, word, status)
        });
        started.map(|(process, word, status)| {
            process.slot.store(word, status);
            process
        })
    }

    pub fn state(&self) -> State {
        self.scheduler.state()
    }

    pub fn review(&mut self) {
        self.scheduler.review(&self.slot, &mut Stream { is_idle: false }, NOW);
    }

    /// Its work ended as predicted, some time ago.
    pub fn finish(&mut self) {
        self.scheduler.review(&self.slot, &mut Stream { is_idle: true }, NOW + 10 * MILLISECOND);
    }
}
