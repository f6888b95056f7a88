//! The driver calls that a [`Shape`] makes on one GPU, whose context must be current.

use super::device::{self, Block, Device, WARP, new_event, new_stream};
use super::driver::Failure;
use super::{Collective, Launch, Length, Shape, Synchronise, Wait};
use anyhow::Result;
use gpufrac_driver::cuda::*;
use std::ffi::c_void;
use std::ptr::null_mut;

/// A fence is an event that the load waits for. Each stream has this many.
pub const FENCES: usize = 4;
/// One multiprocessor holds this many.
const RESIDENT_BLOCKS: u32 = 16;
/// An hour. The kernel ends with the process.
const PERSISTENT_NS: u64 = 3_600_000_000_000;

pub struct Launcher {
    pub device: &'static Device,
    shape: &'static Shape,
    streams: Vec<LoadStream>,
    graph: CUgraphExec,
    rendezvous: CUfunction,
    /// Both ends of the shape's copies, if it makes any.
    buffers: Option<(Block, *mut c_void)>,
}

// SAFETY: the driver's handles, and pinned memory, may be used from any thread.
unsafe impl Send for Launcher {}

struct LoadStream {
    stream: CUstream,
    fences: Vec<CUevent>,
}

impl Launcher {
    pub fn new(device: &'static Device, shape: &'static Shape) -> Result<Self> {
        device.make_current()?;
        let waits_by_copy = shape.wait == Wait::Each(Synchronise::Copy);
        let stream_flags = if waits_by_copy { CU_STREAM_DEFAULT } else { CU_STREAM_NON_BLOCKING };
        let sleeps = matches!(shape.wait, Wait::Behind { .. });
        let event_flags = CU_EVENT_DISABLE_TIMING | if sleeps { CU_EVENT_BLOCKING_SYNC } else { 0 };
        let streams = (0..shape.streams.max(1)).map(|_| {
            let stream = if shape.streams == 0 { null_mut() } else { new_stream(stream_flags)? };
            let fences = (0..FENCES).map(|_| new_event(event_flags)).collect::<Result<_, _>>()?;
            Ok(LoadStream { stream, fences })
        });
        let streams = streams.collect::<Result<_>>()?;
        let (graph, rendezvous) = (null_mut(), null_mut());
        let mut launcher = Self { device, shape, streams, graph, rendezvous, buffers: None };
        if let (Launch::Graph { nodes }, Length::Fixed { ns }) = (shape.launch, shape.length) {
            launcher.graph = launcher.capture(nodes, ns)?;
        }
        if shape.collective.is_some() {
            launcher.rendezvous = device.function(c"sim_rendezvous")?;
        }
        if shape.copy_bytes > 0 || waits_by_copy {
            let (bytes, mut host) = (shape.copy_bytes.max(size_of::<u64>()), null_mut());
            // SAFETY: the output is a local.
            unsafe { cuda!(cuMemHostAlloc(&mut host, bytes, 0)) }?;
            launcher.buffers = Some((Block::new(bytes)?, host));
        }
        Ok(launcher)
    }

    fn capture(&self, nodes: u32, ns: u64) -> Result<CUgraphExec, Failure> {
        let Device { spin, progress_address, .. } = *self.device;
        let stream = new_stream(CU_STREAM_NON_BLOCKING)?;
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the handles are live, the outputs are locals, and the parameters are `spin`'s.
        unsafe {
            cuda!(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL))?;
            for _ in 0..nodes {
                device::launch(spin, self.shape.grid, stream, false, [ns, progress_address])?;
            }
            cuda!(cuStreamEndCapture(stream, &mut graph))?;
            cuda!(cuGraphInstantiateWithFlags(&mut executable, graph, 0))?;
        }
        Ok(executable)
    }

    pub fn start_persistent(&self) -> Result<(), Failure> {
        let stream = new_stream(CU_STREAM_NON_BLOCKING)?;
        // SAFETY: the handles are live, and `spin` takes a null address.
        unsafe { device::launch(self.device.spin, 1, stream, false, [PERSISTENT_NS, 0]) }
    }

    /// Launches once on every stream, and returns the work that this adds to each.
    pub fn launch(&self, ns: u64) -> Result<u64, Failure> {
        let Shape { grid, per_thread, launch, .. } = *self.shape;
        let (spin, values) = (self.device.spin, [ns, self.device.progress_address]);
        let mut pointers = device::parameters(&values);
        let parameters = pointers.as_mut_ptr();
        for &LoadStream { stream, .. } in &self.streams {
            // SAFETY: the handles are live, and the parameters are `spin`'s.
            unsafe {
                match launch {
                    Launch::Kernel => device::launch(spin, grid, stream, per_thread, values),
                    Launch::Ex => cuda!(cuLaunchKernelEx or cuLaunchKernelEx_ptsz if per_thread,
                        (&configuration(grid, stream), spin, parameters, null_mut())),
                    Launch::Cooperative => cuda!(
                        cuLaunchCooperativeKernel or cuLaunchCooperativeKernel_ptsz if per_thread,
                        (spin, grid.min(RESIDENT_BLOCKS), 1, 1, WARP, 1, 1, 0, stream, parameters)),
                    Launch::Graph { .. } => cuda!(
                        cuGraphLaunch or cuGraphLaunch_ptsz if per_thread, (self.graph, stream)),
                }
            }?;
        }
        Ok(if let Launch::Graph { nodes } = launch { ns.saturating_mul(nodes.into()) } else { ns })
    }

    pub fn meet(&self, collective: Collective, step: u64) -> Result<(), Failure> {
        let id = (u64::from(collective.job) << 32) + step + 1;
        let (stream, values) = (self.streams[0].stream, [id, collective.ranks, collective.ns]);
        // SAFETY: the handles are live, and the parameters are `sim_rendezvous`'s.
        unsafe { device::launch(self.rendezvous, 1, stream, self.shape.per_thread, values) }
    }

    pub fn copy(&self) -> Result<(), Failure> {
        let Shape { copy_bytes, per_thread, .. } = *self.shape;
        let Some((block, host)) = self.buffers.as_ref().filter(|_| copy_bytes > 0) else {
            return Ok(());
        };
        // SAFETY: both buffers have that length, and last as long as the process.
        unsafe {
            cuda!(cuMemcpyHtoDAsync_v2 or cuMemcpyHtoDAsync_v2_ptsz if per_thread,
                (block.address, *host, copy_bytes, self.streams[0].stream))
        }
    }

    pub fn set_fence(&self, fence: usize) -> Result<(), Failure> {
        self.streams.iter().try_for_each(|stream| {
            // SAFETY: the handles are live.
            unsafe {
                cuda!(cuEventRecord or cuEventRecord_ptsz if self.shape.per_thread,
                    (stream.fences[fence], stream.stream))
            }
        })
    }

    pub fn wait_for_fence(&self, fence: usize) -> Result<(), Failure> {
        // SAFETY: the events are live.
        self.streams
            .iter()
            .try_for_each(|stream| unsafe { cuda!(cuEventSynchronize(stream.fences[fence])) })
    }

    pub fn synchronise(&self, how: Synchronise) -> Result<(), Failure> {
        if matches!(how, Synchronise::Event | Synchronise::PollEvent) {
            self.set_fence(0)?;
        }
        for stream in &self.streams {
            while let Err(failure) = self.try_synchronise(stream, how) {
                if !failure.is(CUDA_ERROR_NOT_READY) {
                    return Err(failure);
                }
            }
        }
        Ok(())
    }

    fn try_synchronise(&self, stream: &LoadStream, how: Synchronise) -> Result<(), Failure> {
        let per_thread = self.shape.per_thread;
        // SAFETY: the handles are live, and both buffers hold at least a `u64`.
        unsafe {
            match how {
                Synchronise::Stream => cuda!(
                    cuStreamSynchronize or cuStreamSynchronize_ptsz if per_thread, (stream.stream)),
                Synchronise::PollStream => {
                    cuda!(cuStreamQuery or cuStreamQuery_ptsz if per_thread, (stream.stream))
                }
                Synchronise::Context => cuda!(cuCtxSynchronize()),
                Synchronise::Event => cuda!(cuEventSynchronize(stream.fences[0])),
                Synchronise::PollEvent => cuda!(cuEventQuery(stream.fences[0])),
                Synchronise::Copy => self.buffers.iter().try_for_each(|(block, host)| {
                    cuda!(cuMemcpyDtoH_v2 or cuMemcpyDtoH_v2_ptds if per_thread,
                        (*host, block.address, size_of::<u64>()))
                }),
            }
        }
    }
}

fn configuration(grid: u32, stream: CUstream) -> CUlaunchConfig {
    CUlaunchConfig {
        gridDimX: grid,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: WARP,
        blockDimY: 1,
        blockDimZ: 1,
        hStream: stream,
        ..CUlaunchConfig::default()
    }
}
