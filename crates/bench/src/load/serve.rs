//! The load's main thread: sets up, then answers requests until stdin closes.

use super::device::{self, Block, Device};
use super::launcher::Launcher;
use super::probe::Prober;
use super::protocol::{Filled, Progress, Ready, Request};
use super::worker::{Worker, WorkerStats};
use super::{Idler, Replay, Shape, pattern};
use anyhow::{Context, Result, bail};
use gpufrac_driver::cuda::CUDA_ERROR_OUT_OF_MEMORY;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, to_value};
use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Thread};

/// Runs a load whose [`Shape`], program to replay or kind of idler is given as JSON.
pub fn serve(shape_json: &str) -> ! {
    let served = if let Ok(idler) = serde_json::from_str::<Idler>(shape_json) {
        idler.run()
    } else if let Ok(replay) = serde_json::from_str::<Replay>(shape_json) {
        replay.run()
    } else {
        Server::start(shape_json).and_then(Server::run)
    };
    leave(served.err())
}

/// Skips exit handlers: the driver's would run while the other thread is still inside it.
pub(super) fn leave(failure: Option<anyhow::Error>) -> ! {
    if let Some(failure) = &failure {
        eprintln!("gpufrac load: {failure:#}");
    }
    // SAFETY: `_exit` is always safe to call, and every reply has been flushed.
    unsafe { libc::_exit(failure.is_some().into()) }
}

struct Server {
    devices: &'static [Device],
    stats: &'static WorkerStats,
    worker: Thread,
    prober: Prober,
    blocks: Vec<Block>,
}

impl Server {
    fn start(shape_json: &str) -> Result<Self> {
        let shape: Shape = serde_json::from_str(shape_json).context("the shape is not valid")?;
        shape.check()?;
        let shape: &Shape = Box::leak(Box::new(shape));
        let stats: &WorkerStats = Box::leak(Box::default());
        let devices = shape.gpus.iter().map(|&gpu| Device::open(gpu));
        let devices: &[Device] = devices.collect::<Result<Vec<_>, _>>()?.leak();
        let launchers = devices.iter().map(|device| Launcher::new(device, shape));
        let worker = Worker::new(shape, stats, launchers.collect::<Result<_>>()?);
        let worker = thread::Builder::new().name("launcher".into()).spawn(|| {
            let Err(failure) = worker.run();
            leave(Some(failure.into()))
        })?;
        devices[0].make_current()?;
        let prober = Prober::new(&devices[0])?;
        Ok(Self { devices, stats, worker: worker.thread().clone(), prober, blocks: Vec::new() })
    }

    fn run(mut self) -> Result<()> {
        let ready = Ready { gpu_name: self.devices[0].name()?, memory: device::memory()? };
        reply(Ok(to_value(ready)?))?;
        for line in io::stdin().lines() {
            let request = serde_json::from_str(&line?).context("not a request");
            reply(request.and_then(|request| self.answer(request)))?;
        }
        // Freeing them would wait for the kernels in flight.
        std::mem::forget(self.blocks);
        Ok(())
    }

    fn answer(&mut self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Go | Request::Pause => {
                self.stats.running.store(matches!(request, Request::Go), Relaxed);
                self.worker.unpark();
                Value::Null
            }
            Request::Progress => to_value(self.progress())?,
            Request::Latencies => {
                std::mem::take(&mut *self.stats.latencies_ns.lock().expect("nothing panics")).into()
            }
            Request::Passes => bail!("only a replay has passes"),
            Request::Memory => to_value(device::memory()?)?,
            Request::Fill { block_bytes, max_blocks } => {
                to_value(self.fill(block_bytes, max_blocks)?)?
            }
            Request::Free => {
                self.blocks.clear();
                Value::Null
            }
            Request::WritePattern => to_value(pattern::write(&self.blocks)?)?,
            Request::CheckPattern => pattern::is_intact(&self.blocks)?.into(),
            Request::Probe(probe) => self.prober.measure(probe)?.into(),
        })
    }

    fn progress(&self) -> Progress {
        let reported_ns: u64 = self.devices.iter().map(Device::progress_ns).sum();
        let own_cpu_ns = clock_ns(ClockId::ThreadCPUTime);
        Progress {
            work_ns: reported_ns.max(self.stats.awaited_work_ns.load(Relaxed)),
            steps: self.stats.steps.load(Relaxed),
            cpu_ns: clock_ns(ClockId::ProcessCPUTime).saturating_sub(own_cpu_ns),
        }
    }

    fn fill(&mut self, block_bytes: usize, max_blocks: usize) -> Result<Filled> {
        let filled = (0..max_blocks)
            .try_for_each(|_| Block::new(block_bytes).map(|block| self.blocks.push(block)));
        let refused = match filled {
            Err(failure) if !failure.is(CUDA_ERROR_OUT_OF_MEMORY) => return Err(failure.into()),
            filled => filled.is_err(),
        };
        Ok(Filled { held_bytes: self.blocks.iter().map(|block| block.bytes).sum(), refused })
    }
}

pub(super) fn reply(answer: Result<Value>) -> Result<()> {
    let line = serde_json::to_string(&answer.map_err(|error| format!("{error:#}")))?;
    Ok(writeln!(io::stdout(), "{line}")?)
}

fn clock_ns(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    (time.tv_sec * 1_000_000_000 + time.tv_nsec).unsigned_abs()
}
