//! The thread that repeats a shape's step.

use super::driver::Failure;
use super::launcher::{FENCES, Launcher};
use super::{Length, Rest, Shape, Wait};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

/// Keeps memory bounded when nobody collects the latencies.
const MAX_LATENCIES: usize = 1 << 20;
/// What even an empty kernel takes, so that a queue of them has a depth too.
const MIN_KERNEL_NS: u64 = 2_000;

/// What the worker shares with the thread that answers requests.
#[derive(Default)]
pub struct WorkerStats {
    /// Unpark the worker after setting this.
    pub running: AtomicBool,
    pub steps: AtomicU64,
    pub awaited_work_ns: AtomicU64,
    pub latencies_ns: Mutex<Vec<u64>>,
}

pub struct Worker {
    shape: &'static Shape,
    stats: &'static WorkerStats,
    launchers: Vec<Launcher>,
    random: fastrand::Rng,
    /// Work submitted to each stream, in all and since the last fence.
    submitted_ns: u64,
    unfenced_ns: u64,
    /// Fences in flight, oldest first, each with `submitted_ns` as it was then.
    fences: VecDeque<(usize, u64)>,
}

impl Worker {
    pub fn new(
        shape: &'static Shape,
        stats: &'static WorkerStats,
        launchers: Vec<Launcher>,
    ) -> Self {
        let seed = if let Length::Varied { seed, .. } = shape.length { seed } else { 0 };
        let (random, fences) = (fastrand::Rng::with_seed(seed), VecDeque::new());
        Self { shape, stats, launchers, random, submitted_ns: 0, unfenced_ns: 0, fences }
    }

    pub fn run(mut self) -> Result<Infallible, Failure> {
        self.launchers[0].device.make_current()?;
        self.wait_for_go();
        let began = Instant::now();
        if self.shape.persistent {
            self.on_each_gpu(Launcher::start_persistent)?;
        }
        loop {
            while self.stats.running.load(Relaxed) {
                self.step(began)?;
                self.rest();
            }
            while !self.fences.is_empty() {
                self.wait_for_oldest_fence()?;
            }
            self.wait_for_go();
        }
    }

    fn wait_for_go(&self) {
        while !self.stats.running.load(Relaxed) {
            thread::park();
        }
    }

    fn on_each_gpu<T: Default>(
        &self,
        action: impl Fn(&Launcher) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.launchers.iter().try_fold(T::default(), |_, launcher| {
            if self.launchers.len() > 1 {
                launcher.device.make_current()?;
            }
            action(launcher)
        })
    }

    fn step(&mut self, began: Instant) -> Result<(), Failure> {
        let step_began_ns = elapsed_ns(began);
        for _ in 0..self.shape.burst {
            let ns = self.shape.length.draw_ns(&mut self.random, step_began_ns);
            let work_ns = self.on_each_gpu(|launcher| launcher.launch(ns))?;
            self.submitted_ns = self.submitted_ns.saturating_add(work_ns);
            self.unfenced_ns = self.unfenced_ns.saturating_add(work_ns.max(MIN_KERNEL_NS));
        }
        if let Some(collective) = self.shape.collective {
            let step = self.stats.steps.load(Relaxed);
            self.on_each_gpu(|launcher| launcher.meet(collective, step))?;
        }
        self.on_each_gpu(Launcher::copy)?;
        self.stats.steps.fetch_add(1, Relaxed);
        match self.shape.wait {
            Wait::Behind { queued_ns } if self.unfenced_ns >= queued_ns / FENCES as u64 => {
                self.set_fence()?;
                if self.fences.len() == FENCES {
                    self.wait_for_oldest_fence()?;
                }
            }
            Wait::Behind { .. } | Wait::Never => {}
            Wait::Each(how) => {
                self.on_each_gpu(|launcher| launcher.synchronise(how))?;
                self.report_awaited(self.submitted_ns);
                let mut latencies_ns = self.stats.latencies_ns.lock().expect("nothing panics");
                if latencies_ns.len() < MAX_LATENCIES {
                    latencies_ns.push(elapsed_ns(began) - step_began_ns);
                }
            }
        }
        Ok(())
    }

    fn set_fence(&mut self) -> Result<(), Failure> {
        let fence = self.fences.back().map_or(0, |(last, _)| (last + 1) % FENCES);
        self.fences.push_back((fence, self.submitted_ns));
        self.unfenced_ns = 0;
        self.on_each_gpu(|launcher| launcher.set_fence(fence))
    }

    fn wait_for_oldest_fence(&mut self) -> Result<(), Failure> {
        if let Some((fence, submitted_ns)) = self.fences.pop_front() {
            self.on_each_gpu(|launcher| launcher.wait_for_fence(fence))?;
            self.report_awaited(submitted_ns);
        }
        Ok(())
    }

    fn report_awaited(&self, ns_per_stream: u64) {
        let streams = self.launchers.len() * self.shape.streams.max(1);
        self.stats.awaited_work_ns.store(ns_per_stream.saturating_mul(streams as u64), Relaxed);
    }

    fn rest(&mut self) {
        match self.shape.rest {
            Rest::None => {}
            Rest::Spin { ns } => {
                let began = Instant::now();
                while elapsed_ns(began) < ns {
                    std::hint::spin_loop();
                }
            }
            Rest::Sleep { ns } => thread::sleep(Duration::from_nanos(ns)),
            Rest::Think { mean_ns } => {
                thread::sleep(Duration::from_nanos(mean_ns).mul_f64(0.5 + self.random.f64()));
            }
        }
    }
}

fn elapsed_ns(since: Instant) -> u64 {
    since.elapsed().as_nanos().try_into().unwrap_or(u64::MAX)
}
