//! Makes a program's calls, over and over. The player passes from thread to thread as they did.

use super::pacer::{Call, Pacer};
use super::passes::Passes;
use super::resources::Resources;
use crate::load::device::Device;
use crate::load::driver::Failure;
use crate::load::serve::leave;
use anyhow::Result;
use gpufrac_trace::{Op, Program, Step};
use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

/// Waking another thread takes time, so a shorter run of its calls is made by the current one.
const MIN_THREAD_RUN_NS: u64 = 1_000_000;
/// Shorter passes are timed several at once, so that the events cost next to nothing.
const MIN_TIMED_NS: u64 = 10_000_000;

pub struct Player {
    program: &'static Program,
    resources: Resources,
    passes: &'static Passes,
    cues: Vec<Cue>,
    passes_per_timing: u64,
    pacer: Pacer,
    began: Instant,
    /// The pass and the step that come next.
    pass: u64,
    step: usize,
}

/// What happens around a step, besides its call.
#[derive(Clone, Copy, Default)]
struct Cue {
    /// The thread that takes over before it.
    thread: Option<u32>,
    /// The stream whose last work in the pass it is.
    ends_stream: Option<u32>,
}

impl Player {
    pub fn new(program: &'static Program, resources: Resources, passes: &'static Passes) -> Self {
        let shortest_ns = host_ns(&program.steps).max(program.busy_ns).max(1_000);
        let passes_per_timing = MIN_TIMED_NS.div_ceil(shortest_ns);
        let (cues, pacer, began) = (cues(&program.steps), Pacer::default(), Instant::now());
        Self { program, resources, passes, cues, passes_per_timing, pacer, began, pass: 0, step: 0 }
    }

    /// Plays until the process ends.
    pub fn start(mut self, device: &'static Device) -> Result<()> {
        let (senders, receivers): (Vec<_>, Vec<_>) =
            (0..self.program.threads).map(|_| channel()).unzip();
        for (thread, turns) in (0..).zip(receivers) {
            let threads = senders.clone();
            thread::Builder::new().name(format!("replay-{thread}")).spawn(move || {
                if let Err(failure) = take_turns(thread, device, &turns, &threads) {
                    leave(Some(failure.into()));
                }
            })?;
        }
        self.passes.begin(self.resources.streams[0])?;
        self.began = Instant::now();
        senders[0].send(self).expect("the threads never end");
        Ok(())
    }

    /// Returns the thread that is to go on.
    fn play(&mut self, thread: u32) -> Result<u32, Failure> {
        loop {
            let (step, cue) = (self.program.steps[self.step], self.cues[self.step]);
            if let Some(other) = cue.thread.filter(|&next| next != thread) {
                return Ok(other);
            }
            self.call(step)?;
            let is_timed = (self.pass + 1).is_multiple_of(self.passes_per_timing);
            if let Some(stream) = cue.ends_stream.filter(|_| is_timed) {
                // It can block like any call, when the queue is full.
                let began_ns = self.now_ns();
                self.passes.end_on(self.resources.streams[stream as usize])?;
                let call = Call { launches: false, synchronises: false };
                self.pacer.called(call, 0, began_ns, self.now_ns());
            }
            self.step = (self.step + 1) % self.cues.len();
            if self.step == 0 {
                self.pass += 1;
                if is_timed {
                    self.passes.queued(self.pass);
                }
            }
        }
    }

    fn call(&mut self, Step { gap_ns, call_ns, op, .. }: Step) -> Result<(), Failure> {
        let mut began_ns = self.now_ns();
        if let Some(sleep_ns) = self.pacer.gap(signed(gap_ns), began_ns) {
            thread::sleep(Duration::from_nanos(sleep_ns.unsigned_abs()));
            began_ns = self.now_ns();
        }
        self.resources.call(op)?;
        let synchronises = matches!(
            op,
            Op::BlockingCopy { .. }
                | Op::SynchroniseStream { .. }
                | Op::SynchroniseEvent { .. }
                | Op::SynchroniseDevice
        );
        let call = Call { launches: stream_of_work(op).is_some(), synchronises };
        self.pacer.called(call, signed(call_ns), began_ns, self.now_ns());
        Ok(())
    }

    fn now_ns(&self) -> i64 {
        signed(self.began.elapsed().as_nanos())
    }
}

fn take_turns(
    thread: u32,
    device: &Device,
    turns: &Receiver<Player>,
    threads: &[Sender<Player>],
) -> Result<(), Failure> {
    device.make_current()?;
    // By default a sleep ends up to 50 µs late.
    let _ = rustix::thread::set_current_timer_slack(Some(std::num::NonZero::<u64>::MIN));
    turns.iter().try_for_each(|mut player| {
        let next = player.play(thread)?;
        threads[next as usize].send(player).expect("the threads never end");
        Ok(())
    })
}

fn cues(steps: &[Step]) -> Vec<Cue> {
    let (mut cues, mut first) = (vec![Cue::default(); steps.len()], 0);
    for run in steps.chunk_by(|a, b| a.thread == b.thread) {
        cues[first].thread = (host_ns(run) >= MIN_THREAD_RUN_NS).then_some(run[0].thread);
        first += run.len();
    }
    let work = steps.iter().enumerate().filter_map(|(at, it)| Some((stream_of_work(it.op)?, at)));
    let mut last_work = BTreeMap::new();
    last_work.extend(work);
    for (stream, at) in last_work {
        cues[at].ends_stream = Some(stream);
    }
    cues
}

fn stream_of_work(op: Op) -> Option<u32> {
    match op {
        Op::Submit { stream, .. }
        | Op::BlockingCopy { stream, .. }
        | Op::LaunchGraph { stream, .. } => Some(stream),
        _ => None,
    }
}

fn host_ns(steps: &[Step]) -> u64 {
    steps.iter().flat_map(|step| [step.gap_ns, step.call_ns]).fold(0, u64::saturating_add)
}

fn signed(ns: impl TryInto<i64>) -> i64 {
    ns.try_into().unwrap_or(i64::MAX)
}
