//! One stream as the meter sees it: the events that we have put in it, and the launches between them.

mod harvest;
mod progress;

pub use progress::Progress;

use super::device::{Context, Event, Stream};
use super::kernels::Kernel;
use super::tally::{Tally, Totals, this_thread};
use gpufrac_driver::cuda::CU_STREAM_PER_THREAD;
use gpufrac_policy::compute::Cost;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

const MOST_MARKS: usize = 48;

/// A launch that was timed by itself.
#[derive(Clone, Copy)]
pub struct Sample {
    pub kernel: Kernel,
    pub cost: Cost,
    /// How long the driver took over the launch.
    pub call_ns: u64,
}

/// One of our events, and the launches since the one before.
struct Mark {
    event: Event,
    recorded_at: u64,
    work: Totals,
    sample: Option<Sample>,
    /// How long launches were still being submitted after the mark before may have happened.
    submitting_ns: u64,
    /// How much of that the stream was seen to be busy.
    seen_busy_ns: u64,
    /// It also waits for a copy, or for something outside the stream.
    is_interrupted: bool,
}

/// The newest mark that has happened.
#[derive(Clone, Copy)]
struct Reached {
    event: Event,
    recorded_at: u64,
    /// The earliest that it can have happened, on the table's clock.
    at: u64,
}

pub struct Lane {
    pub tally: &'static Tally,
    pub context: Context,
    /// `None` once the program has destroyed it.
    stream: Option<Stream>,
    /// A per-thread stream can only be named by its own thread.
    thread: Option<u64>,
    marks: VecDeque<Mark>,
    reached: Option<Reached>,
    spare_events: Vec<Event>,
    collected: Totals,
    /// The launches since the newest mark.
    run: Totals,
    sighting: progress::Sighting,
    pub progress: Progress,
    /// A thread is putting events in the stream, outside the meter's lock.
    pub is_being_marked: bool,
    pub checkpoint_at: u64,
    launches_at_checkpoint: u64,
    /// Launches let through because the work ahead of them may be waiting for them.
    pub forced_launches: u64,
}

impl Lane {
    pub fn new(tally: &'static Tally, context: Context, stream: Stream, now: u64) -> Self {
        // Any copy that is still in flight may be in this stream.
        tally.is_interrupted.store(tally.meter.session.compute.is_copying.load(Relaxed), Relaxed);
        Self {
            tally,
            context,
            stream: Some(stream),
            thread: (stream.0 == CU_STREAM_PER_THREAD).then(this_thread),
            marks: VecDeque::new(),
            reached: None,
            spare_events: Vec::new(),
            collected: tally.totals(),
            run: Totals::default(),
            sighting: progress::Sighting::default(),
            progress: Progress::default(),
            is_being_marked: false,
            checkpoint_at: now,
            launches_at_checkpoint: tally.totals().launches,
            forced_launches: 0,
        }
    }

    /// Takes over what the tally has counted, and returns its cost.
    pub fn collect(&mut self) -> Cost {
        let totals = self.tally.totals();
        let cost = Cost {
            likely_ns: totals.cost.likely_ns.saturating_sub(self.collected.cost.likely_ns),
            least_ns: totals.cost.least_ns.saturating_sub(self.collected.cost.least_ns),
        };
        self.run.launches += totals.launches.saturating_sub(self.collected.launches);
        self.run.cost = self.run.cost + cost;
        self.collected = totals;
        cost
    }

    pub fn unmarked_launches(&self) -> u64 {
        self.run.launches
    }

    pub fn launches_ever(&self) -> u64 {
        self.tally.totals().launches
    }

    pub fn note_checkpoint(&mut self, now: u64) {
        (self.checkpoint_at, self.launches_at_checkpoint) = (now, self.tally.totals().launches);
    }

    /// The mean time between launches since the last checkpoint, counting one made now.
    pub fn launch_interval_ns(&self, now: u64) -> u64 {
        let launches = self.tally.totals().launches.saturating_sub(self.launches_at_checkpoint);
        now.saturating_sub(self.checkpoint_at) / (launches + 1)
    }

    /// Events take places in the driver's queue, and a program may need those to unstick itself.
    pub fn has_room_for_marks(&self) -> bool {
        self.marks.len() < MOST_MARKS && !self.is_being_marked
    }

    pub fn has_marks(&self) -> bool {
        !self.marks.is_empty()
    }

    /// Whether the newest mark will happen just before a launch that is added now starts.
    pub fn ends_with_mark(&self) -> bool {
        self.has_marks() && self.run.launches == 0 && !self.tally.is_interrupted.load(Relaxed)
    }

    pub fn samples_in_flight(&self, kernel: Kernel) -> usize {
        self.marks
            .iter()
            .filter(|mark| mark.sample.is_some_and(|sample| sample.kernel == kernel))
            .count()
    }

    pub fn spare_event(&mut self) -> Option<Event> {
        self.spare_events.pop()
    }

    /// `event` has been recorded after the run of launches, or after the one in `sample`.
    ///
    /// The call began at `recorded_at` and had returned by `now`.
    pub fn push_mark(&mut self, event: Event, sample: Option<Sample>, recorded_at: u64, now: u64) {
        let before = self.marks.back();
        let was_queued = before.is_some_and(|mark| mark.event.has_happened() == Ok(false));
        let since =
            before.map(|mark| mark.recorded_at).or(self.reached.map(|mark| mark.recorded_at));
        let (work, seen_busy_ns, is_interrupted) = match sample {
            Some(sample) => (Totals { launches: 1, cost: sample.cost }, 0, false),
            None => (
                std::mem::take(&mut self.run),
                std::mem::take(&mut self.sighting).busy_ns,
                self.tally.is_interrupted.swap(false, Relaxed),
            ),
        };
        let submitting_ns =
            if was_queued { 0 } else { now.saturating_sub(since.unwrap_or(0)).max(1) };
        self.marks.push_back(Mark {
            event,
            recorded_at,
            work,
            sample,
            submitting_ns,
            seen_busy_ns,
            is_interrupted,
        });
    }

    /// The program is destroying the stream. Its marks still happen, and are still billed.
    pub fn lose_stream(&mut self) {
        self.stream = None;
        self.tally.assign(super::tally::StreamKey::NONE);
    }

    pub fn is_abandoned(&self) -> bool {
        self.stream.is_none()
    }

    /// Gives up on everything in flight, and returns what it was predicted to take.
    pub fn forget_work(&mut self) -> Cost {
        let run = std::mem::take(&mut self.run).cost;
        let cost = self.marks.iter().fold(run, |cost, mark| cost + mark.work.cost);
        self.spare_events.extend(self.marks.drain(..).map(|mark| mark.event));
        self.spare_events.extend(self.reached.take().map(|mark| mark.event));
        cost
    }

    /// Only while its context lives: the driver destroys them along with it.
    pub fn destroy_events(&mut self) {
        self.spare_events.drain(..).for_each(Event::destroy);
    }
}
