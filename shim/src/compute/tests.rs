//! Launches against the fake driver, with a table in a temporary folder.

use super::{Compute, Stream, StreamEntry, launch, lifecycle};
use crate::driver::fake;
use crate::gpu::Gpu;
use crate::{Status, testing};
use gpufrac_driver::cuda::*;
use gpufrac_scheduler::Kernel;
use std::ptr::without_provenance_mut;
use std::time::{Duration, Instant};
use tempfile::TempDir;

const STREAM: Stream = Stream(without_provenance_mut(0x1000));
const OTHER_STREAM: Stream = Stream(without_provenance_mut(0x2000));
const MILLISECOND: Duration = Duration::from_millis(1);

struct Process {
    compute: &'static Compute,
    gpu: &'static Gpu,
    context: CUcontext,
    _dir: TempDir,
}

impl Process {
    fn new(settings: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let context = fake::with(|it| it.create_context(0)) as CUcontext;
        let gpu = testing::join(dir.path(), 0, settings);
        Self { compute: Box::leak(Box::default()), gpu, context, _dir: dir }
    }

    fn entry(&self, stream: Stream) -> Option<&'static StreamEntry> {
        self.compute.stream(stream, |_| Ok(self.gpu))
    }

    fn launch_with(&self, stream: Stream, pass: &dyn Fn() -> Status) -> Status {
        launch::schedule(self.entry(stream).unwrap(), Kernel::new(64, 1), pass)
    }

    fn launch(&self, stream: Stream, length: Duration) {
        self.launch_with(stream, &|| fake::with(|it| it.launch(length))).unwrap();
    }

    /// Lets the helper thread's work run until it has no more.
    fn run_helper(&self) {
        while let Some(at) = self.compute.tick() {
            std::thread::sleep(at.saturating_duration_since(Instant::now()));
        }
    }

    fn gpu_time(&self) -> Duration {
        let Gpu { folder, uuid, .. } = self.gpu;
        let snapshot = folder.snapshot(*uuid, None, &Default::default(), None).unwrap();
        Duration::from_nanos(snapshot.tenants[0].gpu_time_ns)
    }
}

/// The launches and the calls on events since the last time.
fn take_calls() -> Vec<&'static str> {
    let calls = fake::with(|it| std::mem::take(&mut it.calls));
    calls.into_iter().filter(|&name| name == "launch" || name.starts_with("cuEvent")).collect()
}

#[test]
fn a_sampled_launch_goes_between_two_events_and_is_billed_its_length() {
    let process = Process::new("COMPUTE=0.5");
    process.launch(STREAM, 30 * MILLISECOND);
    let mut calls = take_calls();
    calls.retain(|&name| name != "cuEventCreate");
    assert_eq!(calls, ["cuEventRecord", "launch", "cuEventRecord"]);
    process.run_helper();
    assert!(process.gpu_time() >= 29 * MILLISECOND, "{:?}", process.gpu_time());
}

#[test]
fn with_compute_off_no_event_is_recorded() {
    let process = Process::new("MEMORY=1GiB COMPUTE=off");
    process.launch(STREAM, MILLISECOND);
    assert_eq!(take_calls(), ["launch"]);
}

#[test]
fn the_program_gets_the_status_of_its_own_launch_and_not_of_our_events() {
    let process = Process::new("COMPUTE=0.5");
    let rejected = || Err(CUDA_ERROR_INVALID_VALUE);
    assert_eq!(process.launch_with(STREAM, &rejected), rejected());
    fake::with(|it| it.errors = vec![("cuEventRecord", CUDA_ERROR_INVALID_HANDLE)]);
    assert_eq!(process.launch_with(OTHER_STREAM, &|| Ok(())), Ok(()));
    assert!(fake::with(|it| it.errors.is_empty()), "no event was recorded");
}

#[test]
fn a_capturing_stream_is_left_alone_until_its_capture_ends() {
    let process @ Process { compute, .. } = &Process::new("COMPUTE=0.5");
    process.launch(STREAM, MILLISECOND);
    let begin = || fake::with(|it| it.set_capturing(Some(STREAM.0)));
    lifecycle::begin_capture(compute, STREAM, &begin).unwrap();
    assert!(process.entry(STREAM).is_none() && compute.cached_stream(STREAM).is_none());
    assert!(process.entry(OTHER_STREAM).is_some());
    lifecycle::end_capture(compute, STREAM, &|| fake::with(|it| it.set_capturing(None))).unwrap();
    assert!(compute.cached_stream(STREAM).is_some());
}

#[test]
fn a_capture_that_fails_to_begin_is_not_open() {
    let process @ Process { compute, .. } = &Process::new("COMPUTE=0.5");
    process.launch(STREAM, MILLISECOND);
    lifecycle::begin_capture(compute, STREAM, &|| Err(CUDA_ERROR_ILLEGAL_STATE)).unwrap_err();
    assert!(compute.cached_stream(STREAM).is_some());
}

#[test]
fn a_limit_holds_a_launch_until_earlier_work_is_paid_for() {
    let (process, since) = (Process::new("COMPUTE_LIMIT=0.1"), Instant::now());
    process.launch(STREAM, 100 * MILLISECOND);
    process.run_helper();
    process.launch(STREAM, 100 * MILLISECOND);
    // 100 ms at a tenth takes a second to pay for, less at most 50 ms of burst.
    assert!(since.elapsed() >= 500 * MILLISECOND, "{:?}", since.elapsed());
}

#[test]
fn a_context_is_not_queried_while_it_is_destroyed_or_afterwards() {
    let process @ Process { compute, context, .. } = &Process::new("COMPUTE=0.5");
    process.launch(STREAM, MILLISECOND);
    take_calls();
    lifecycle::tear_down(compute, &[*context], &mut || {
        std::thread::sleep(compute.tick().unwrap().saturating_duration_since(Instant::now()));
        compute.tick();
        true
    });
    process.run_helper();
    assert_eq!(take_calls(), [""; 0]);
    assert!(compute.cached_stream(STREAM).is_none());
}

#[test]
fn a_context_that_survives_keeps_its_streams_and_is_queried_again() {
    let process @ Process { compute, context, .. } = &Process::new("COMPUTE=0.5");
    process.launch(STREAM, MILLISECOND);
    lifecycle::tear_down(compute, &[*context], &mut || false);
    assert!(compute.cached_stream(STREAM).is_some());
    process.run_helper();
    assert!(take_calls().contains(&"cuEventQuery"));
}
