//! What the shim does for one process on one GPU: it carries out what the scheduler says.

use crate::driver::{Command, Machine, NEVER, RECORD_CALL_NS};
use crate::table::{Member, Roster, Table};
use gpufrac_scheduler::*;
use std::sync::Arc;

pub struct Shim {
    pub scheduler: Scheduler,
    pub roster: Roster,
    pub estimate_cache: Arc<EstimateCache>,
    /// For each of the program's streams.
    pub tallies: Vec<(StreamId, &'static StreamCounters)>,
    pub handles: Handles,
    /// While a thread waits for the scheduler, it does the reviews itself.
    pub waiting_threads: u32,
    pub review_at: Ns,
}

/// The scheduler's only view of the machine.
pub struct Handles {
    /// By [`StreamId`].
    streams: Vec<usize>,
    probe_stream: usize,
    spare_events: Vec<usize>,
}

pub struct Questions<'a> {
    machine: &'a mut Machine,
    handles: &'a mut Handles,
}

impl Handles {
    /// Records an event in a call that begins `at` that time.
    pub fn record(&mut self, machine: &mut Machine, stream: usize, at: Ns) -> Recorded {
        let event = self.spare_events.pop().unwrap_or_else(|| {
            machine.events.push(NEVER);
            machine.events.len() - 1
        });
        machine.events[event] = NEVER;
        machine.submit(stream, Command::TimingEvent(event), at + RECORD_CALL_NS);
        Recorded { event: TimingEvent(event), called_at: at, returned_at: at + RECORD_CALL_NS }
    }
}

impl Driver for Questions<'_> {
    fn has_happened(&mut self, _: ContextId, event: TimingEvent) -> Option<bool> {
        Some(self.machine.events[event.0] != NEVER)
    }

    fn elapsed_ns(&mut self, from: TimingEvent, to: TimingEvent) -> Option<Ns> {
        Some(self.machine.events[to.0] - self.machine.events[from.0])
    }

    fn is_idle(&mut self, stream: StreamId) -> Option<bool> {
        Some(self.machine.streams[self.handles.streams[stream.0]].depth() == 0)
    }

    fn probe(&mut self, _: ContextId) -> Option<Recorded> {
        let (stream, now) = (self.handles.probe_stream, self.machine.now);
        if self.machine.hardware.has_one_queue {
            for &other in &self.handles.streams {
                let place = (other, self.machine.streams[other].end());
                self.machine.submit(stream, Command::Wait(place), now);
            }
        }
        Some(self.handles.record(self.machine, stream, now))
    }

    fn release(&mut self, _: ContextId, event: TimingEvent) {
        self.handles.spare_events.push(event.0);
    }
}

impl Shim {
    pub fn new(machine: &mut Machine, context: usize, streams: &[usize], roster: Roster) -> Self {
        let mut scheduler = Scheduler::new(machine.now);
        let open = |_| {
            let counters: &StreamCounters = Box::leak(Box::default());
            (scheduler.open_stream(ContextId(context), counters, machine.now), counters)
        };
        let tallies = streams.iter().map(open).collect();
        let probe_stream = machine.add_stream(context);
        Self {
            estimate_cache: scheduler.estimate_cache(),
            scheduler,
            roster,
            tallies,
            handles: Handles { streams: streams.to_vec(), probe_stream, spare_events: Vec::new() },
            waiting_threads: 0,
            review_at: NEVER,
        }
    }

    /// Calls the scheduler, and then sets the helper thread's alarm.
    pub fn with<T>(
        &mut self,
        tables: &[Table; 2],
        machine: &mut Machine,
        call: impl FnOnce(&mut Scheduler, &Member, &mut Questions) -> T,
    ) -> T {
        let member = Member::new(tables, &self.roster);
        let now = machine.now;
        let questions = &mut Questions { machine, handles: &mut self.handles };
        let result = call(&mut self.scheduler, &member, questions);
        self.review_at = self.scheduler.next_review().map_or(NEVER, |at| at.max(now) + LATE_NS);
        result
    }
}

/// How long a thread takes to wake.
pub const LATE_NS: Ns = 20 * MICROSECOND;
