//! What a program does, as the calls that each of its threads makes.

use gpufrac_scheduler::{MICROSECOND, MILLISECOND, Ns};
use std::collections::VecDeque;
use std::rc::Rc;

/// Streams and events are numbered within the process.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    /// Time on the host.
    Compute(Ns),
    Launch {
        stream: usize,
        function: usize,
        blocks: u32,
        ns: Ns,
    },
    Collective {
        stream: usize,
        step: u64,
        ns: Ns,
    },
    /// The shim is told only `predicted_ns`, which it works out from the size.
    Copy {
        stream: usize,
        ns: Ns,
        predicted_ns: Ns,
    },
    Record {
        stream: usize,
        event: usize,
    },
    StreamWait {
        stream: usize,
        event: usize,
    },
    /// `is_hooked` is false for polling, of the driver or of mapped memory.
    Synchronise {
        event: usize,
        is_hooked: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lengths {
    /// Each function has a length of its own, from a third to three times the usual.
    Steady,
    Equal,
    /// One function, whose length is drawn anew from a twentieth to twenty times the usual.
    DataDependent,
    /// One launch in twenty takes fifty times as long.
    HeavyTailed,
    /// The grid never repeats, and the length follows it.
    ByShape,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Waiting {
    Never,
    /// For the step that many before the one just submitted.
    Synchronise(usize),
    Poll(usize),
}

/// A program that repeats a step: launches, a wait and a pause.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub kernel_ns: Ns,
    pub lengths: Lengths,
    pub launches: u32,
    /// On the host, between launches and after the step. A pause varies by a half either way.
    pub gap_ns: Ns,
    pub pause_ns: Ns,
    pub waiting: Waiting,
    /// Each step's launches go round the streams, starting with the thread's own.
    pub streams: usize,
    pub threads: usize,
    /// A copy of that length, and a wait for the next stream, before every so many launches.
    pub copies: Option<(u32, Ns)>,
    pub stream_waits: Option<u32>,
    /// The first steps are waited for, and their kernels double in length from each to the next.
    pub warm_up_steps: u32,
    /// Each step ends in a collective with a rank on the other GPU.
    pub has_collective: bool,
    /// One more kernel, on a stream of its own, never ends.
    pub is_persistent: bool,
}

pub const MAX_LAG: usize = 8;

impl Recipe {
    /// Keeps about 16 ms queued, and at least three kernels.
    pub fn hog(kernel_us: Ns) -> Self {
        let launches = (4000 / kernel_us).max(1).try_into().unwrap();
        Self { waiting: Waiting::Synchronise(3), ..Self::requests(launches, kernel_us, 0) }
    }

    pub fn requests(launches: u32, kernel_us: Ns, pause_us: Ns) -> Self {
        Self {
            kernel_ns: kernel_us * MICROSECOND,
            lengths: Lengths::Equal,
            launches,
            gap_ns: 0,
            pause_ns: pause_us * MICROSECOND,
            waiting: Waiting::Synchronise(0),
            streams: 1,
            threads: 1,
            copies: None,
            stream_waits: None,
            warm_up_steps: 0,
            has_collective: false,
            is_persistent: false,
        }
    }

    pub fn launch_bound(kernel_us: Ns, period_us: Ns) -> Self {
        let gap_ns = period_us * MICROSECOND - crate::driver::LAUNCH_CALL_NS;
        Self { gap_ns, waiting: Waiting::Never, ..Self::requests(10, kernel_us, 0) }
    }

    fn launch(&self, random: &mut fastrand::Rng, index: u32, step: u64) -> (usize, u32, Ns) {
        let spread = |part: f64, max: f64| max.powf(2.0 * part - 1.0);
        let (function, blocks, factor) = match self.lengths {
            Lengths::Equal => (0, 1000, 1.0),
            Lengths::Steady => {
                let function = index % 23;
                (function, 1000, spread(f64::from(function * 7 % 23) / 22.0, 3.0))
            }
            Lengths::DataDependent => (0, 1000, spread(random.f64(), 20.0) / 3.3),
            Lengths::HeavyTailed => {
                (index % 3, 1000, if random.u8(..20) == 0 { 14.5 } else { 0.29 })
            }
            Lengths::ByShape => {
                let blocks = random.u32(1..200_000);
                (index % 3, blocks, f64::from(blocks) / 100_000.0)
            }
        };
        let halvings = u64::from(self.warm_up_steps).saturating_sub(step);
        (function as usize, blocks, crate::scale(self.kernel_ns, factor) >> halvings)
    }

    fn step(
        &self,
        thread: usize,
        step: u64,
        random: &mut fastrand::Rng,
        calls: &mut VecDeque<Call>,
    ) {
        let event = |step: u64, stream: usize| {
            1 + (thread * (MAX_LAG + 1) + usize::try_from(step).unwrap() % (MAX_LAG + 1))
                * self.streams
                + stream
        };
        if self.is_persistent && step == 0 && thread == 0 {
            let ns = 3_600_000 * MILLISECOND;
            calls.push_back(Call::Launch { stream: self.streams, function: 99, blocks: 1, ns });
        }
        for index in 0..self.launches {
            let stream = (thread + index as usize) % self.streams;
            if let Some((every, ns)) = self.copies
                && index % every == 0
            {
                calls.push_back(Call::Copy { stream, ns, predicted_ns: ns / 2 });
            }
            if self.stream_waits.is_some_and(|every| index % every == 0) {
                calls.push_back(Call::Record { stream: (stream + 1) % self.streams, event: 0 });
                calls.push_back(Call::StreamWait { stream, event: 0 });
            }
            let (function, blocks, ns) = self.launch(random, index, step);
            calls.push_back(Call::Launch { stream, function, blocks, ns });
            if self.gap_ns > 0 {
                calls.push_back(Call::Compute(self.gap_ns));
            }
        }
        if self.has_collective {
            calls.push_back(Call::Collective { stream: 0, step, ns: 100 * MICROSECOND });
        }
        let is_warming = step <= self.warm_up_steps.into() && self.warm_up_steps > 0;
        let waiting = if is_warming { Waiting::Synchronise(0) } else { self.waiting };
        if let Waiting::Synchronise(lag) | Waiting::Poll(lag) = waiting {
            let is_hooked = matches!(waiting, Waiting::Synchronise(_));
            let streams = 0..self.streams;
            calls.extend(
                streams.clone().map(|it| Call::Record { stream: it, event: event(step, it) }),
            );
            if let Some(awaited) = step.checked_sub(lag as u64) {
                calls.extend(
                    streams.map(|it| Call::Synchronise { event: event(awaited, it), is_hooked }),
                );
            }
        }
        if self.pause_ns > 0 {
            calls.push_back(Call::Compute(crate::scale(self.pause_ns, 0.5 + random.f64())));
        }
    }
}

#[derive(Clone)]
pub enum Program {
    Made(Recipe),
    /// One thread's calls, over and over.
    Replayed {
        calls: Rc<[Call]>,
        streams: usize,
    },
}

impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Made(recipe) => recipe.fmt(f),
            Self::Replayed { calls, .. } => write!(f, "a trace of {} calls", calls.len()),
        }
    }
}

impl Program {
    pub fn threads(&self) -> usize {
        if let Self::Made(recipe) = self { recipe.threads } else { 1 }
    }

    pub fn streams(&self) -> usize {
        match self {
            Self::Made(recipe) => recipe.streams + usize::from(recipe.is_persistent),
            Self::Replayed { streams, .. } => *streams,
        }
    }

    /// Adds a thread's next calls.
    pub fn step(
        &self,
        thread: usize,
        step: u64,
        random: &mut fastrand::Rng,
        next: &mut VecDeque<Call>,
    ) {
        match self {
            Self::Made(recipe) => recipe.step(thread, step, random, next),
            Self::Replayed { calls, .. } => next.extend(calls.iter()),
        }
    }
}
