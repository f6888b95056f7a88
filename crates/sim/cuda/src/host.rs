//! Stream work that the host has to do: callbacks, and reading or writing a value in memory.
//!
//! Each step is a gate in the stream's queue. A thread of the stream's own waits until the gate is
//! reached, does the step, and opens it.

use crate::memory::transfer::Transfer;
use crate::prelude::*;
use crate::thread;
use crate::work::Work;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

const POLL_PERIOD: Duration = Duration::from_micros(50);
const MAX_BATCH_OPERATIONS: u32 = 255;

#[derive(Clone)]
pub enum HostStep {
    Function {
        function: unsafe extern "C" fn(*mut c_void),
        data: Ptr<c_void>,
    },
    Callback {
        callback: CUstreamCallback,
        stream: StreamId,
        data: Ptr<c_void>,
    },
    Write(Value),
    Wait {
        value: Value,
        condition: u32,
    },
    /// The data of a copy that has to come after earlier steps.
    Move(Transfer),
}

/// A 32- or 64-bit number and its place in memory.
#[derive(Clone, Copy)]
pub struct Value {
    address: CUdeviceptr,
    number: u64,
    bytes: u32,
}

pub struct Worker {
    steps: Sender<(Fence, HostStep)>,
    last_gate: Fence,
}

impl Worker {
    pub fn is_busy(&self) -> bool {
        !client().was_reached(self.last_gate)
    }
}

impl Locked {
    pub fn submit_host_step(&mut self, id: StreamId, step: HostStep) -> Result {
        let gate = self.submit(id, Command::Gate)?;
        let stream = self.streams.get_mut(id)?;
        let steps = match stream.worker.take() {
            Some(worker) => worker.steps,
            None => spawn_worker(stream.context).inspect_err(|_| client().open_gate(gate))?,
        };
        steps.send((gate, step)).map_err(|_| OPERATING_SYSTEM)?;
        stream.worker = Some(Worker { steps, last_gate: gate });
        Ok(())
    }
}

/// The thread ends once its stream has gone and its steps are done.
fn spawn_worker(context: ContextId) -> Result<Sender<(Fence, HostStep)>> {
    let (sender, steps) = mpsc::channel::<(Fence, HostStep)>();
    std::thread::Builder::new().name("cuda-host-step".into()).spawn(move || {
        for (gate, step) in steps {
            client().wait(Fence { seq: gate.seq - 1, ..gate });
            while !step.attempt(gate, context) {
                std::thread::sleep(POLL_PERIOD);
            }
            client().open_gate(gate);
        }
    })?;
    Ok(sender)
}

impl HostStep {
    /// Returns whether the step is over.
    fn attempt(&self, gate: Fence, context: ContextId) -> bool {
        let Ok(driver) = lock() else { return true };
        // A gate is passed unopened only when its context has faulted or been destroyed.
        let dropped = client().was_reached(gate);
        let exists = driver.contexts.find(context).is_some();
        match *self {
            Self::Callback { callback: Some(callback), stream, data } if exists => {
                drop(driver);
                let status = if dropped { CUDA_ERROR_ILLEGAL_ADDRESS } else { CUDA_SUCCESS };
                // SAFETY: the program asked for this call with these arguments.
                thread::call_back(|| unsafe { callback(stream.raw(), status, data.raw()) });
            }
            Self::Function { function, data } if !dropped => {
                drop(driver);
                // SAFETY: as above.
                thread::call_back(|| unsafe { function(data.raw()) });
            }
            Self::Write(value) if !dropped => drop(value.write(&driver)),
            Self::Wait { value, condition } if !dropped => {
                return value.is_met(&driver, condition).unwrap_or(true);
            }
            Self::Move(ref transfer) if !dropped => transfer.move_data(),
            _ => {}
        }
        true
    }
}

impl Value {
    fn new<T: Into<u64>>(address: CUdeviceptr, number: T) -> Result<Self> {
        Ok(Self { address, number: number.into(), bytes: size_of::<T>().try_into()? })
    }

    fn place(&self, driver: &Driver) -> Result<Ptr<u64>> {
        require(self.address.is_multiple_of(self.bytes.into()), INVALID_VALUE)?;
        driver.memory.check_range(self.address, self.bytes.into())?;
        require(!driver.memory.is_managed(self.address), INVALID_VALUE)?;
        // SAFETY: these bytes are inside a live allocation, and the driver's lock keeps it so.
        Ok(unsafe { Ptr::new(self.address as *const u64) })
    }

    fn write(&self, driver: &Driver) -> Result {
        let place = self.place(driver)?;
        match self.bytes {
            4 => Ok(place.cast().write(u32::try_from(self.number)?)?),
            _ => Ok(place.write(self.number)?),
        }
    }

    fn is_met(&self, driver: &Driver, condition: u32) -> Result<bool> {
        let place = self.place(driver)?;
        let found =
            if self.bytes == 4 { place.cast::<u32>().read()?.into() } else { place.read()? };
        // Moved to the top of the word, both widths compare and wrap alike.
        let unused_bits = 64 - 8 * self.bytes;
        let (found, wanted) = (found << unused_bits, self.number << unused_bits);
        Ok(match condition & !CU_STREAM_WAIT_VALUE_FLUSH {
            CU_STREAM_WAIT_VALUE_GEQ => found.wrapping_sub(wanted).cast_signed() >= 0,
            CU_STREAM_WAIT_VALUE_EQ => found == wanted,
            CU_STREAM_WAIT_VALUE_AND => found & wanted != 0,
            _ => !(found | wanted) >> unused_bits != 0,
        })
    }
}

pub fn function_step(function: CUhostFn, data: Ptr<c_void>) -> Result<HostStep> {
    Ok(HostStep::Function { function: function.ok_or(INVALID_VALUE)?, data })
}

fn enqueue(stream: StreamId, step: HostStep) -> Result {
    let mut driver = lock()?;
    let stream = driver.usable_stream(stream)?;
    match &step {
        HostStep::Callback { callback, .. } => {
            callback.ok_or(INVALID_VALUE)?;
            driver.forbid_capture_on(stream)?;
        }
        HostStep::Write(value) => drop(value.place(&driver)?),
        HostStep::Wait { value, condition } => {
            check_flags(*condition, CU_STREAM_WAIT_VALUE_NOR | CU_STREAM_WAIT_VALUE_FLUSH)?;
            value.place(&driver)?;
        }
        _ => {}
    }
    driver.enqueue(stream, Work::Host(step))
}

/// The step for one operation of a batch. Barriers and flushes need none.
fn batch_step(operation: &CUstreamBatchMemOpParams) -> Result<Option<HostStep>> {
    // SAFETY: every variant is plain numbers, and waits and writes are laid out alike.
    let (kind, wait, narrow, wide) = unsafe {
        let wait = operation.waitValue;
        (operation.operation, wait, wait.__bindgen_anon_1.value, wait.__bindgen_anon_1.value64)
    };
    let (narrow, wide) = (Value::new(wait.address, narrow)?, Value::new(wait.address, wide)?);
    Ok(Some(match kind {
        CU_STREAM_MEM_OP_WAIT_VALUE_32 => HostStep::Wait { value: narrow, condition: wait.flags },
        CU_STREAM_MEM_OP_WAIT_VALUE_64 => HostStep::Wait { value: wide, condition: wait.flags },
        CU_STREAM_MEM_OP_WRITE_VALUE_32 => HostStep::Write(narrow),
        CU_STREAM_MEM_OP_WRITE_VALUE_64 => HostStep::Write(wide),
        CU_STREAM_MEM_OP_BARRIER | CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES => return Ok(None),
        _ => return Err(NOT_SUPPORTED),
    }))
}

fn enqueue_batch(
    stream: StreamId,
    operations: Ptr<CUstreamBatchMemOpParams>,
    count: u32,
) -> Result {
    require(count <= MAX_BATCH_OPERATIONS, INVALID_VALUE)?;
    lock()?.usable_stream(stream)?;
    let operations = operations.read_all(count as usize)?;
    let steps = operations.iter().map(batch_step).collect::<Result<Vec<_>>>()?;
    steps.into_iter().flatten().try_for_each(|step| enqueue(stream, step))
}

exports! {
    cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream, function, data) =>
        enqueue(stream, function_step(function, data)?);
    cuLaunchHostFunc_v2 | cuLaunchHostFunc_v2_ptsz(stream, function, data, _wait_mode) =>
        enqueue(stream, function_step(function, data)?);
    cuStreamAddCallback | cuStreamAddCallback_ptsz(stream, callback, data, flags) => {
        check_flags(flags, 0)?;
        enqueue(stream, HostStep::Callback { callback, stream, data })
    };
    cuStreamWriteValue32 | cuStreamWriteValue32_ptsz | cuStreamWriteValue32_v2
    | cuStreamWriteValue32_v2_ptsz
    | cuStreamWriteValue64 | cuStreamWriteValue64_ptsz | cuStreamWriteValue64_v2
    | cuStreamWriteValue64_v2_ptsz(stream, address, number, flags) => {
        check_flags(flags, CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER)?;
        enqueue(stream, HostStep::Write(Value::new(address, number)?))
    };
    cuStreamWaitValue32 | cuStreamWaitValue32_ptsz | cuStreamWaitValue32_v2
    | cuStreamWaitValue32_v2_ptsz
    | cuStreamWaitValue64 | cuStreamWaitValue64_ptsz | cuStreamWaitValue64_v2
    | cuStreamWaitValue64_v2_ptsz(stream, address, number, condition) =>
        enqueue(stream, HostStep::Wait { value: Value::new(address, number)?, condition });
    cuStreamBatchMemOp | cuStreamBatchMemOp_ptsz | cuStreamBatchMemOp_v2
    | cuStreamBatchMemOp_v2_ptsz(stream, count, operations, flags) =>
        check_flags(flags, 0).and_then(|()| enqueue_batch(stream, operations, count));
}
