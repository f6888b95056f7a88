//! Events. Recording one is a stream command, which runs only while its context has the GPU.

use crate::capture::Membership;
use crate::prelude::*;
use crate::work::Work;
use gpufrac_sim::clock;
use std::sync::OnceLock;

/// The step of the GPU's timer.
const RESOLUTION_NS: u64 = 32;

/// One recording of an event.
pub struct Stamp {
    fence: Fence,
    time_ns: OnceLock<u64>,
}

impl Stamp {
    /// When it was reached, if it has been. The first answer is kept, since the queue forgets.
    pub fn time_ns(&self) -> Option<u64> {
        let read = || client().reached_at_ns(self.fence) / RESOLUTION_NS * RESOLUTION_NS;
        client().was_reached(self.fence).then(|| *self.time_ns.get_or_init(read))
    }
}

enum State {
    Unrecorded,
    Recorded(Arc<Stamp>),
    /// Stands for the nodes at which a capturing stream was.
    Captured(Membership),
}

pub struct Event {
    pub context: ContextId,
    timed: bool,
    state: State,
}

impl Locked {
    pub fn submit_record(&mut self, stream: StreamId, id: EventId) -> Result {
        let timed = self.events.get(id)?.timed;
        let fence = self.submit(stream, Command::Event { timed })?;
        let stamp = Arc::new(Stamp { fence, time_ns: OnceLock::new() });
        if timed {
            self.streams.get_mut(stream)?.stamps.push_back(stamp.clone());
        }
        self.events.get_mut(id)?.state = State::Recorded(stamp);
        Ok(())
    }

    pub fn submit_wait(&mut self, stream: StreamId, id: EventId) -> Result {
        match self.last_record(id)? {
            Some(stamp) => self.submit(stream, Command::Wait(stamp.fence)).map(drop),
            None => Ok(()),
        }
    }
}

impl Driver {
    fn last_record(&mut self, id: EventId) -> Result<Option<Arc<Stamp>>> {
        match &self.events.get(id)?.state {
            State::Unrecorded => Ok(None),
            State::Recorded(stamp) => Ok(Some(stamp.clone())),
            State::Captured(at) => Err(self.spoil(at.capture, Error(CUDA_ERROR_CAPTURED_EVENT))),
        }
    }

    /// The last record of an event that the host asks about, if captures allow the call.
    fn observe(&mut self, id: EventId) -> Result<Option<Arc<Stamp>>> {
        let stamp = self.last_record(id)?;
        self.check_unsafe_call()?;
        Ok(stamp)
    }
}

fn create(out: Ptr<CUevent>, flags: u32) -> Result {
    let mut driver = lock()?;
    let timed = flags & CU_EVENT_DISABLE_TIMING == 0;
    require(flags < 2 * CU_EVENT_INTERPROCESS, INVALID_VALUE)?;
    require(!timed || flags & CU_EVENT_INTERPROCESS == 0, INVALID_VALUE)?;
    let event = Event { context: driver.current()?, timed, state: State::Unrecorded };
    Ok(out.required()?.write(driver.events.insert(event).raw())?)
}

fn record(id: EventId, stream: StreamId, flags: u32) -> Result {
    let mut driver = lock()?;
    let stream = driver.usable_stream(stream)?;
    let (event, target) = (driver.events.get(id)?, driver.streams.get(stream)?);
    require(event.context == target.context, INVALID_HANDLE)?;
    let timing = client().timing();
    let cpu_ns = if event.timed { timing.timed_event_cpu_ns } else { timing.untimed_event_cpu_ns };
    match (target.capture.clone(), flags) {
        (None, CU_EVENT_RECORD_DEFAULT) => {
            driver.unlocked(|| clock::spend(cpu_ns));
            driver.submit_record(stream, id)
        }
        (Some(at), CU_EVENT_RECORD_DEFAULT) => {
            driver.check_capture(at.capture)?;
            driver.events.get_mut(id)?.state = State::Captured(at);
            Ok(())
        }
        (Some(_), CU_EVENT_RECORD_EXTERNAL) => driver.enqueue(stream, Work::Record(id)),
        (None, CU_EVENT_RECORD_EXTERNAL) => Err(ILLEGAL_STATE),
        _ => Err(INVALID_VALUE),
    }
}

fn wait_in_stream(stream: StreamId, id: EventId, flags: u32) -> Result {
    let mut driver = lock()?;
    let stream = driver.usable_stream(stream)?;
    let capture = driver.streams.get(stream)?.capture.as_ref().map(|at| at.capture);
    match (&driver.events.get(id)?.state, capture, flags) {
        (_, None, CU_EVENT_WAIT_EXTERNAL) => Err(ILLEGAL_STATE),
        (_, Some(_), CU_EVENT_WAIT_EXTERNAL) => driver.enqueue(stream, Work::Wait(id)),
        (_, _, 1..) => Err(INVALID_VALUE),
        (State::Unrecorded, ..) => Ok(()),
        (State::Recorded(_), None, _) => driver.submit_wait(stream, id),
        (State::Recorded(_), Some(capture), _) => Err(driver.spoil(capture, CAPTURE_ISOLATION)),
        (State::Captured(at), ..) => {
            let at = at.clone();
            driver.join_capture(stream, at)
        }
    }
}

fn query(id: EventId) -> Result {
    let mut driver = lock()?;
    let reached = driver.observe(id)?.is_none_or(|stamp| client().is_reached(stamp.fence));
    driver.contexts.get(driver.events.get(id)?.context)?.check_health()?;
    require(reached, NOT_READY)
}

fn synchronise(id: EventId) -> Result {
    let mut driver = lock()?;
    let context = driver.events.get(id)?.context;
    let fence = driver.observe(id)?.map(|stamp| stamp.fence);
    driver.wait_for(fence.as_slice());
    driver.memory.pools.release_spare();
    driver.contexts.get(context)?.check_health()
}

fn elapsed_ms(start: EventId, end: EventId) -> Result<f32> {
    let mut driver = lock()?;
    let stamps = [driver.observe(start)?, driver.observe(end)?];
    let (start, end) = (driver.events.get(start)?, driver.events.get(end)?);
    let [Some(first), Some(last)] = stamps else { return Err(INVALID_HANDLE) };
    require(start.timed && end.timed && start.context == end.context, INVALID_HANDLE)?;
    let reached = client().is_reached(first.fence) && client().is_reached(last.fence);
    driver.contexts.get(start.context)?.check_health()?;
    let (first_ns, last_ns) =
        first.time_ns().zip(last.time_ns()).filter(|_| reached).ok_or(NOT_READY)?;
    Ok(last_ns.wrapping_sub(first_ns).cast_signed() as f32 / 1e6)
}

exports! {
    cuEventCreate(out, flags) => create(out, flags);
    cuEventDestroy | cuEventDestroy_v2(event) => lock()?.events.remove(event).map(drop);
    cuEventRecord | cuEventRecord_ptsz(event, stream) =>
        record(event, stream, CU_EVENT_RECORD_DEFAULT);
    cuEventRecordWithFlags | cuEventRecordWithFlags_ptsz(event, stream, flags) =>
        record(event, stream, flags);
    cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream, event, flags) =>
        wait_in_stream(stream, event, flags);
    cuEventQuery(event) => query(event);
    cuEventSynchronize(event) => synchronise(event);
    cuEventElapsedTime | cuEventElapsedTime_v2(out, start, end) =>
        out.required()?.write(elapsed_ms(start, end)?);
}
