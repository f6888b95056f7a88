//! The driver's objects behind a program's ids, and the calls that use them.

use crate::load::device::{self, Block, new_event, new_stream};
use crate::load::driver::Failure;
use anyhow::Result;
use gpufrac_driver::cuda::*;
use gpufrac_trace::{Direction, Graph, Op, Program, Work};
use std::ffi::{CString, c_void};
use std::ptr::null_mut;

const PTX_HEADER: &str = ".version 6.0\n.target sm_50\n.address_size 64\n";
const KERNEL_PTX: &str = include_str!("kernel.ptx");
/// A longer copy or memset is made in pieces.
const MAX_BUFFER_BYTES: usize = 256 << 20;

/// They belong to the current context, and last as long as the process.
pub struct Resources {
    pub streams: Vec<CUstream>,
    functions: Vec<CUfunction>,
    events: Vec<CUevent>,
    graphs: Vec<CUgraphExec>,
    /// Of one size. Nothing reads what is copied.
    buffers: [Block; 2],
    pinned: *mut c_void,
}

// SAFETY: the driver's handles, and pinned memory, may be used from any thread.
unsafe impl Send for Resources {}

impl Resources {
    pub fn new(program: &Program) -> Result<Self> {
        let (mut device_bytes, mut host_bytes) = (1, 1);
        for work in program.work() {
            if let Work::Copy { bytes, .. } | Work::Memset { bytes, .. } = work {
                device_bytes = piece_bytes(bytes).max(device_bytes);
            }
            if let Work::Copy {
                direction: Direction::ToDevice | Direction::ToHost, bytes, ..
            } = work
            {
                host_bytes = piece_bytes(bytes).max(host_bytes);
            }
        }
        let mut pinned = null_mut();
        // SAFETY: the output is a local.
        unsafe { cuda!(cuMemHostAlloc(&mut pinned, host_bytes, 0)) }?;
        let streams = (0..program.streams).map(|_| new_stream(CU_STREAM_NON_BLOCKING));
        let events = (0..program.events).map(|_| new_event(CU_EVENT_DISABLE_TIMING));
        let mut resources = Self {
            streams: streams.collect::<Result<_, _>>()?,
            functions: functions(program.kernels)?,
            events: events.collect::<Result<_, _>>()?,
            graphs: Vec::new(),
            buffers: [Block::new(device_bytes)?, Block::new(device_bytes)?],
            pinned,
        };
        let graphs = program.graphs.iter().map(|graph| resources.capture(graph));
        resources.graphs = graphs.collect::<Result<_, _>>()?;
        Ok(resources)
    }

    fn capture(&self, graph: &Graph) -> Result<CUgraphExec, Failure> {
        let (stream, mut captured, mut executable) = (self.streams[0], null_mut(), null_mut());
        // SAFETY: the handles are live, and the outputs are locals.
        unsafe {
            cuda!(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL))?;
            graph.nodes.iter().try_for_each(|&node| self.submit(stream, node))?;
            cuda!(cuStreamEndCapture(stream, &mut captured))?;
            cuda!(cuGraphInstantiateWithFlags(&mut executable, captured, 0))?;
            cuda!(cuGraphDestroy(captured))?;
        }
        Ok(executable)
    }

    pub fn call(&self, op: Op) -> Result<(), Failure> {
        let stream = |id: u32| self.streams[id as usize];
        let event = |id: u32| self.events[id as usize];
        // SAFETY: the handles are live.
        unsafe {
            match op {
                Op::Submit { stream: on, work } => self.submit(stream(on), work),
                Op::BlockingCopy { stream: on, direction, bytes, ns } => {
                    self.submit(stream(on), Work::Copy { direction, bytes, ns })?;
                    cuda!(cuStreamSynchronize(stream(on)))
                }
                Op::LaunchGraph { stream: on, graph } => {
                    cuda!(cuGraphLaunch(self.graphs[graph as usize], stream(on)))
                }
                Op::RecordEvent { stream: on, event: id } => {
                    cuda!(cuEventRecord(event(id), stream(on)))
                }
                Op::StreamWait { stream: on, event: id } => {
                    cuda!(cuStreamWaitEvent(stream(on), event(id), 0))
                }
                Op::SynchroniseStream { stream: on } => cuda!(cuStreamSynchronize(stream(on))),
                Op::SynchroniseEvent { event: id } => cuda!(cuEventSynchronize(event(id))),
                Op::SynchroniseDevice => cuda!(cuCtxSynchronize()),
            }
        }
    }

    fn submit(&self, stream: CUstream, work: Work) -> Result<(), Failure> {
        let [first, second] = self.buffers.each_ref().map(|block| block.address);
        // SAFETY: the handles are live, every function takes one `u64`, and the buffers hold the
        // longest piece that the program moves through them.
        unsafe {
            match work {
                Work::Kernel { kernel, grid: [gx, gy, gz], block, ns } => {
                    let (function, values) = (self.functions[kernel as usize], [ns]);
                    let ([bx, by, bz], mut list) =
                        (block.map(u32::from), device::parameters(&values));
                    let (list, extra) = (list.as_mut_ptr(), null_mut());
                    cuda!(cuLaunchKernel(function, gx, gy, gz, bx, by, bz, 0, stream, list, extra))
                }
                Work::Copy { direction, bytes, .. } => {
                    pieces(bytes).try_for_each(|bytes| match direction {
                        Direction::ToDevice => {
                            cuda!(cuMemcpyHtoDAsync_v2(first, self.pinned, bytes, stream))
                        }
                        Direction::ToHost => {
                            cuda!(cuMemcpyDtoHAsync_v2(self.pinned, first, bytes, stream))
                        }
                        Direction::OnDevice => {
                            cuda!(cuMemcpyDtoDAsync_v2(second, first, bytes, stream))
                        }
                    })
                }
                Work::Memset { bytes, .. } => pieces(bytes)
                    .try_for_each(|bytes| cuda!(cuMemsetD8Async(first, 0, bytes, stream))),
            }
        }
    }
}

/// A function of its own for each kernel, since a limiter may learn each function's cost.
fn functions(count: u32) -> Result<Vec<CUfunction>> {
    let entries = (0..count).map(|number| KERNEL_PTX.replace("NUMBER", &number.to_string()));
    let ptx = CString::new(PTX_HEADER.to_owned() + &entries.collect::<String>())?;
    let mut module = null_mut();
    // SAFETY: the output is a local, and the text ends in NUL.
    unsafe { cuda!(cuModuleLoadData(&mut module, ptx.as_ptr().cast())) }?;
    let function = |number| {
        let (name, mut function) = (CString::new(format!("gpufrac_spin_{number}"))?, null_mut());
        // SAFETY: the module is loaded, and the output is a local.
        unsafe { cuda!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
        Ok(function)
    };
    (0..count).map(function).collect()
}

fn piece_bytes(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX).clamp(1, MAX_BUFFER_BYTES)
}

fn pieces(bytes: u64) -> impl Iterator<Item = usize> {
    (0..bytes.max(1)).step_by(MAX_BUFFER_BYTES).map(move |done| piece_bytes(bytes - done))
}
