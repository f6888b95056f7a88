//! Measures the driver itself, with nothing but its API, so a simulated one answers too.

use super::device::{self, Block, Device, elapsed_ms, new_event, new_stream};
use super::driver::Failure;
use super::protocol::Probe;
use crate::percentile;
use anyhow::{Context, Result, bail, ensure};
use gpufrac_driver::cuda::*;
use gpufrac_driver::nvml::{NVML_ERROR_NOT_FOUND, NVML_GPU_UTILIZATION_SAMPLES, nvmlSample_t};
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

/// Long enough that launching stays ahead of the GPU.
const QUEUED_KERNEL_NS: u64 = 50_000;
/// With an event after each, this many kernels still fit the driver's queue.
const QUEUED_KERNELS: u32 = 400;
const NVML_POLLS: u32 = 30;
const NVML_POLL_NS: u64 = 40_000_000;

pub struct Prober {
    device: &'static Device,
    stream: CUstream,
    timed: CUevent,
    untimed: CUevent,
    more_streams: RefCell<Vec<CUstream>>,
    last_number: Cell<u32>,
}

impl Prober {
    pub fn new(device: &'static Device) -> Result<Self, Failure> {
        let stream = new_stream(CU_STREAM_NON_BLOCKING)?;
        let (timed, untimed) = (new_event(CU_EVENT_DEFAULT)?, new_event(CU_EVENT_DISABLE_TIMING)?);
        let (more_streams, last_number) = Default::default();
        Ok(Self { device, stream, timed, untimed, more_streams, last_number })
    }

    pub fn measure(&self, probe: Probe) -> Result<f64> {
        self.synchronise()?;
        let figure = match probe {
            Probe::LaunchCpuNs { batch } => mean_ns(batch, || self.launch(0))?,
            Probe::NewShapeLaunchCpuNs { batch } => mean_ns(batch, || self.launch_new_shape())?,
            Probe::StreamsLaunchCpuNs { batch, live, used } => {
                self.round_robin_ns(batch, live, used)?
            }
            Probe::RecordCpuNs { batch, timed } => {
                mean_ns(batch, || self.record(if timed { self.timed } else { self.untimed }))?
            }
            Probe::AllocationCpuNs { batch, bytes } => {
                mean_ns(batch, || Block::new(bytes).map(drop))?
            }
            Probe::NewSizeAllocationCpuNs { batch } => {
                mean_ns(batch, || Block::new(self.new_size()).map(drop))?
            }
            Probe::PoolAllocationCpuNs { batch } => {
                // The synchronise has emptied the pool.
                self.launch_with_pool_block()?;
                mean_ns(batch, || self.launch_with_pool_block())?
            }
            Probe::LaunchAndSynchroniseNs => {
                mean_ns(200, || self.launch(0).and_then(|()| self.synchronise()))?
            }
            Probe::KernelOverheadNs => self.queued_ns(false)? - QUEUED_KERNEL_NS as f64,
            Probe::TimedEventGpuNs => self.queued_ns(true)? - self.queued_ns(false)?,
            Probe::TimeSliceNs => self.present_and_away_ns()?.0,
            Probe::ContextSwitchNs => {
                // While we are away the neighbour has a slice like ours, between two switches.
                let (present_ns, away_ns) = self.present_and_away_ns()?;
                (away_ns - present_ns) / 2.0
            }
            Probe::QueueDepth => self.queue_depth()?,
            Probe::ContextBytes => self.context_bytes()?,
            Probe::BlockCostBytes { bytes } => {
                let free_bytes = free_bytes()?;
                let blocks = (0..64).map(|_| Block::new(bytes)).collect::<Result<Vec<_>, _>>()?;
                (free_bytes - self::free_bytes()?) / blocks.len() as f64
            }
            Probe::NvmlSampleNs => self.nvml_sample_ns()?,
        };
        self.synchronise()?;
        Ok(figure)
    }

    #[inline]
    fn launch(&self, ns: u64) -> Result<(), Failure> {
        self.launch_on(self.stream, 1, ns)
    }

    #[inline]
    fn launch_on(&self, stream: CUstream, grid: u32, ns: u64) -> Result<(), Failure> {
        // SAFETY: the handles are live, and `spin` takes a null address.
        unsafe { device::launch(self.device.spin, grid, stream, false, [ns, 0]) }
    }

    fn next_number(&self) -> u32 {
        self.last_number.set(self.last_number.get() % i32::MAX.cast_unsigned() + 1);
        self.last_number.get()
    }

    fn launch_new_shape(&self) -> Result<(), Failure> {
        self.launch_on(self.stream, self.next_number(), 0)
    }

    /// Each power of two is the bound as often as any other.
    fn new_size(&self) -> usize {
        let number = self.next_number();
        1 + (number.wrapping_mul(0x9e37_79b9) >> (9 + number % 15)) as usize
    }

    fn launch_with_pool_block(&self) -> Result<(), Failure> {
        let mut address = 0;
        // SAFETY: the stream is live, and the output is a local.
        unsafe { cuda!(cuMemAllocAsync(&mut address, self.new_size(), self.stream)) }?;
        self.launch_new_shape()?;
        // SAFETY: the block is ours.
        unsafe { cuda!(cuMemFreeAsync(address, self.stream)) }
    }

    fn round_robin_ns(&self, batch: u32, live: usize, used: usize) -> Result<f64> {
        ensure!((1..=live).contains(&used), "can't use {used} of {live} streams");
        let mut streams = self.more_streams.borrow_mut();
        while streams.len() < live {
            let stream = new_stream(CU_STREAM_NON_BLOCKING)?;
            self.launch_on(stream, 1, 0)?;
            streams.push(stream);
        }
        let mut index = 0;
        let mean_ns = mean_ns(batch, || {
            index = if index + 1 < used { index + 1 } else { 0 };
            self.launch_on(streams[index], 1, 0)
        })?;
        // SAFETY: it takes nothing.
        unsafe { cuda!(cuCtxSynchronize()) }?;
        Ok(mean_ns)
    }

    fn record(&self, event: CUevent) -> Result<(), Failure> {
        // SAFETY: the handles are live.
        unsafe { cuda!(cuEventRecord(event, self.stream)) }
    }

    fn synchronise(&self) -> Result<(), Failure> {
        // SAFETY: the stream is live.
        unsafe { cuda!(cuStreamSynchronize(self.stream)) }
    }

    /// The time for one kernel of many that are queued back to back.
    fn queued_ns(&self, with_events: bool) -> Result<f64, Failure> {
        let (start, end) = (new_event(CU_EVENT_DEFAULT)?, new_event(CU_EVENT_DEFAULT)?);
        // A head start, so that the GPU never waits for a launch.
        self.launch(5_000_000)?;
        self.record(start)?;
        for _ in 0..QUEUED_KERNELS {
            self.launch(QUEUED_KERNEL_NS)?;
            if with_events {
                self.record(self.timed)?;
            }
        }
        self.record(end)?;
        self.synchronise()?;
        Ok(elapsed_ms(start, end)? * 1e6 / f64::from(QUEUED_KERNELS))
    }

    /// How long we keep the GPU, and lose it for, seen from gaps in a train of equal kernels.
    fn present_and_away_ns(&self) -> Result<(f64, f64)> {
        let events = (0..QUEUED_KERNELS).map(|_| new_event(CU_EVENT_DEFAULT));
        let events = events.collect::<Result<Vec<_>, _>>()?;
        for &event in &events {
            self.launch(2 * QUEUED_KERNEL_NS)?;
            self.record(event)?;
        }
        self.synchronise()?;
        let steps_ns = events.windows(2).map(|pair| Ok(elapsed_ms(pair[0], pair[1])? * 1e6));
        let steps_ns = steps_ns.collect::<Result<Vec<_>>>()?;
        let usual_ns = percentile(&steps_ns, 50).context("no steps")?;
        let gaps: Vec<usize> =
            (0..steps_ns.len()).filter(|&i| steps_ns[i] > 3.0 * usual_ns).collect();
        let [first, .., last] = gaps[..] else { bail!("the GPU was not taken away twice") };
        let present_ns = (last - first) as f64 * usual_ns / (gaps.len() - 1) as f64;
        let away_ns: Vec<f64> = gaps.iter().map(|&gap| steps_ns[gap] - usual_ns).collect();
        Ok((present_ns, percentile(&away_ns, 50).context("no gaps")?))
    }

    /// Launches that return at once behind a long kernel.
    fn queue_depth(&self) -> Result<f64> {
        let began = Instant::now();
        self.launch(300_000_000)?;
        let mut queued = 0_u32;
        loop {
            let call_began = Instant::now();
            self.launch(0)?;
            if began.elapsed() > Duration::from_millis(290) {
                ensure!(call_began.elapsed() > Duration::from_millis(20), "no launch blocked");
                return Ok(queued.into());
            }
            queued += 1;
        }
    }

    /// What the card loses to one more context.
    fn context_bytes(&self) -> Result<f64> {
        let (before_bytes, mut context) = (free_bytes()?, null_mut());
        // SAFETY: the output is a local.
        unsafe { cuda!(cuCtxCreate_v2(&mut context, 0, self.device.ordinal)) }?;
        let after_bytes = free_bytes();
        // SAFETY: the context is ours, and nothing was made in it.
        unsafe { cuda!(cuCtxDestroy_v2(context)) }?;
        self.device.make_current()?;
        Ok(before_bytes - after_bytes?)
    }

    /// Asks often while the GPU is busy, since a driver may keep only its latest sample.
    fn nvml_sample_ns(&self) -> Result<f64> {
        let mut gpu = null_mut();
        // SAFETY: the output is a local.
        unsafe {
            nvml!(nvmlInit_v2())?;
            nvml!(nvmlDeviceGetHandleByIndex_v2(0, &mut gpu))?;
        }
        let (mut times_us, mut samples) = (BTreeSet::new(), [nvmlSample_t::default(); 1024]);
        for _ in 0..NVML_POLLS {
            self.launch(NVML_POLL_NS)?;
            self.synchronise()?;
            let (mut kind, mut count, buffer) = (0, 1024, samples.as_mut_ptr());
            let wanted = NVML_GPU_UTILIZATION_SAMPLES;
            // SAFETY: the buffer holds `count` samples, and the other outputs are locals.
            let asked = unsafe {
                nvml!(nvmlDeviceGetSamples(gpu, wanted, 0, &mut kind, &mut count, buffer))
            };
            match asked {
                Ok(()) => times_us
                    .extend(samples.iter().take(count as usize).map(|sample| sample.timeStamp)),
                Err(failure) if failure.is(NVML_ERROR_NOT_FOUND) => {}
                Err(failure) => return Err(failure.into()),
            }
        }
        let pairs = times_us.iter().zip(times_us.iter().skip(1));
        let periods_us: Vec<u64> = pairs.map(|(earlier, later)| later - earlier).collect();
        Ok(percentile(&periods_us, 50).context("NVML gave fewer than two samples")? as f64 * 1e3)
    }
}

fn mean_ns(count: u32, mut call: impl FnMut() -> Result<(), Failure>) -> Result<f64> {
    ensure!(count > 0, "a batch needs a call");
    let began = Instant::now();
    (0..count).try_for_each(|_| call())?;
    Ok(began.elapsed().as_secs_f64() * 1e9 / f64::from(count))
}

fn free_bytes() -> Result<f64, Failure> {
    Ok(device::memory()?.free_bytes as f64)
}
