use crate::*;
use serde_json::{Value, json};
use std::io::Write;

/// A trace in the making. Times are microseconds.
#[derive(Default)]
struct Trace {
    events: Vec<Value>,
    correlation: u64,
    thread: i64,
}

impl Trace {
    fn call(&mut self, name: &str, ts: u64, dur: u64) -> &mut Self {
        self.correlation += 1;
        self.event("cuda_runtime", name, ts, dur, json!({}))
    }

    /// An event that the last call caused.
    fn event(&mut self, cat: &str, name: &str, ts: u64, dur: u64, mut args: Value) -> &mut Self {
        args["correlation"] = self.correlation.into();
        let tid = self.thread;
        self.events.push(json!({"ph": "X", "cat": cat, "name": name, "tid": tid, "ts": ts, "dur": dur, "args": args}));
        self
    }

    fn kernel(&mut self, name: &str, stream: u32, ts: u64, dur: u64) -> &mut Self {
        self.event("kernel", name, ts, dur, json!({"stream": stream, "grid": [4, 2, 1]}))
    }

    fn launch(&mut self, at: u64, name: &str, stream: u32, ts: u64, dur: u64) -> &mut Self {
        self.call("cudaLaunchKernel", at, 5).kernel(name, stream, ts, dur)
    }

    fn text(&self) -> String {
        json!({"schemaVersion": 1, "traceEvents": self.events}).to_string()
    }

    fn program(&self) -> Program {
        Program::read(self.text().as_bytes()).unwrap()
    }

    fn ops(&self) -> Vec<Op> {
        self.program().steps.iter().map(|step| step.op).collect()
    }

    fn host_us(&self) -> Vec<(u64, u64)> {
        self.program().steps.iter().map(|step| (step.gap_ns / 1000, step.call_ns / 1000)).collect()
    }
}

fn work(kernel: u32, us: u64) -> Work {
    Work::Kernel { kernel, grid: [4, 2, 1], block: [1, 1, 1], ns: us * 1000 }
}

fn launch(kernel: u32, stream: u32, us: u64) -> Op {
    Op::Submit { stream, work: work(kernel, us) }
}

fn launches(count: u64) -> Trace {
    let mut trace = Trace::default();
    for at in (0..count).map(|index| index * 100) {
        trace.launch(at, "a", 7, at + 10, 50);
    }
    trace
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn the_hosts_own_time_is_kept_and_its_blocked_time_is_not() {
    let mut trace = Trace::default();
    trace.launch(0, "a", 7, 10, 1000).call("cudaGetDevice", 20, 10).launch(50, "b", 7, 1010, 500);
    // The queue is full.
    trace.call("cudaLaunchKernel", 60, 955).kernel("a", 7, 1510, 10);
    trace.call("cudaStreamSynchronize", 1025, 500).launch(1600, "b", 7, 1610, 20);
    let synchronise = Op::SynchroniseStream { stream: 0 };
    assert_eq!(
        trace.ops(),
        [launch(0, 0, 1000), launch(1, 0, 500), launch(0, 0, 10), synchronise, launch(1, 0, 20)]
    );
    assert_eq!(trace.host_us(), [(0, 5), (45, 5), (5, 5), (10, 5), (75, 5)]);
    assert_eq!((trace.program().kernels, trace.program().recorded_ns), (2, 1_620_000));
}

#[test]
fn a_pass_lasts_as_long_as_the_profilers_steps() {
    let mut trace = Trace::default();
    trace.event("user_annotation", "ProfilerStep#3", 0, 1000, json!({}));
    trace.launch(300, "a", 7, 310, 10);
    assert_eq!(trace.host_us(), [(995, 5)]);
}

#[test]
fn a_stream_waits_for_what_held_it_up_even_through_a_collective() {
    let mut trace = Trace::default();
    trace.launch(0, "a", 7, 10, 1000).call("cudaStreamWaitEvent", 10, 1);
    trace.launch(20, "ncclKernel_AllReduce", 9, 1010, 300).launch(30, "b", 7, 1012, 5000);
    trace.call("cudaStreamWaitEvent", 40, 1).launch(50, "c", 8, 1312, 10);
    let expected = [
        launch(0, 0, 1000),
        Op::RecordEvent { stream: 0, event: 0 },
        Op::StreamWait { stream: 1, event: 0 },
        Op::RecordEvent { stream: 1, event: 0 },
        launch(1, 0, 5000),
        Op::StreamWait { stream: 2, event: 0 },
        launch(2, 2, 10),
    ];
    assert_eq!(trace.ops(), expected);
    assert_eq!((trace.program().omissions.collectives, trace.program().busy_ns), (1, 6_000_000));
}

#[test]
fn an_event_is_the_last_work_to_finish_unless_the_trace_names_it() {
    let mut trace = Trace::default();
    trace.launch(0, "a", 7, 10, 100).launch(10, "a", 7, 110, 100).launch(20, "a", 7, 210, 100);
    trace.call("cudaEventSynchronize", 30, 185);
    let (kernel, record) = (launch(0, 0, 100), Op::RecordEvent { stream: 0, event: 0 });
    let wait = Op::SynchroniseEvent { event: 0 };
    assert_eq!(trace.ops(), [kernel, kernel, record, kernel, wait]);
    let named = json!({"stream": -1, "wait_on_stream": 7, "wait_on_cuda_event_record_corr_id": 2});
    trace.event("cuda_sync", "Event Sync", 31, 180, named);
    assert_eq!(trace.ops(), [kernel, record, kernel, kernel, wait]);
}

#[test]
fn a_wait_for_work_from_before_the_trace_is_for_the_pass_before() {
    let mut trace = Trace { correlation: 1, ..Trace::default() };
    trace.kernel("earlier", 0, 0, 50);
    trace.call("hipEventSynchronize", 10, 45).call("hipModuleLaunchKernel", 60, 5);
    trace.kernel("a", 0, 70, 10);
    let record = Op::RecordEvent { stream: 0, event: 0 };
    assert_eq!(trace.ops(), [Op::SynchroniseEvent { event: 0 }, launch(0, 0, 10), record]);
    assert_eq!(trace.program().omissions.launched_earlier, 1);
}

#[test]
fn one_threads_wait_does_not_hold_up_another() {
    let mut trace = Trace::default();
    trace.launch(0, "a", 7, 10, 100).thread = -5;
    trace.call("cudaDeviceSynchronize", 10, 105).thread = 0;
    trace.launch(20, "a", 7, 110, 100).launch(150, "a", 7, 210, 100);
    let (kernel, record) = (launch(0, 0, 100), Op::RecordEvent { stream: 0, event: 0 });
    assert_eq!(trace.ops(), [kernel, record, kernel, Op::SynchroniseEvent { event: 0 }, kernel]);
    let threads: Vec<_> = trace.program().steps.iter().map(|step| step.thread).collect();
    assert_eq!(threads, [0, 0, 0, 1, 0]);
}

#[test]
fn graphs_are_shared_and_take_as_long_as_they_kept_the_gpu_busy() {
    let mut trace = Trace::default();
    for (at, second_us) in [(0, 200), (1000, 201), (2000, 600)] {
        trace.call("cudaGraphLaunch", at, 9).kernel("a", 7, at + 10, 100);
        trace.kernel("b", 30, at + 60, second_us);
    }
    assert_eq!(trace.ops(), [0, 0, 1].map(|graph| Op::LaunchGraph { stream: 0, graph }));
    assert_eq!(trace.program().graphs[0].nodes, [work(0, 100), work(1, 150)]);
}

#[test]
fn a_copy_to_pageable_memory_blocks() {
    let (mut trace, args) = (Trace::default(), json!({"stream": 7, "bytes": 64}));
    let copies = ["Memcpy HtoD (Pinned -> Device)", "Memcpy DtoH (Device -> Pageable)"];
    for (at, name) in [0, 100].into_iter().zip(copies) {
        trace.call("cudaMemcpyAsync", at, 9).event("gpu_memcpy", name, at + 5, 2, args.clone());
    }
    trace.call("cudaMemsetAsync", 200, 5).event("gpu_memset", "Memset", 210, 2, args);
    let (stream, bytes, ns) = (0, 64, 2000);
    let expected = [
        Op::Submit { stream, work: Work::Copy { direction: Direction::ToDevice, bytes, ns } },
        Op::BlockingCopy { stream, direction: Direction::ToHost, bytes, ns },
        Op::Submit { stream, work: Work::Memset { bytes, ns } },
    ];
    assert_eq!(trace.ops(), expected);
}

#[test]
fn kernels_whose_launches_went_unrecorded_are_kept() {
    let mut trace = launches(3);
    trace.events.remove(2);
    assert_eq!(trace.ops(), [launch(0, 0, 50); 3]);
    trace.events.retain(|event| event["cat"] == "kernel");
    assert_eq!(trace.host_us(), [(0, 0), (100, 0), (100, 0)]);
}

#[test]
fn only_the_busiest_gpu_is_kept() {
    let mut trace = launches(3);
    trace.events[1]["args"]["device"] = 1.into();
    assert_eq!((trace.ops().len(), trace.program().omissions.other_gpus), (2, 1));
}

#[test]
fn every_form_of_a_file_gives_the_same_program() {
    let trace = launches(3);
    let (text, bare) = (trace.text(), json!(trace.events).to_string());
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let older = text.replace("cuda_runtime", "Runtime").replace("\"kernel\"", "\"Kernel\"");
    let quoted = text.replace("\"dur\":50", "\"dur\":\"50.0\"");
    let pointed = text.replace("\"correlation\":2", "\"correlation\":2.0").replace("[4,", "[4.0,");
    let texts = [format!("\u{feff}{text}"), bare, older, quoted, pointed].map(String::into_bytes);
    for form in texts.into_iter().chain([gzip(&text), utf16]) {
        assert_eq!(Program::read(&form[..]).unwrap(), trace.program());
    }
}

#[test]
fn a_file_that_breaks_off_gives_what_came_before() {
    let text = launches(20).text();
    for whole in [gzip(&text), text.into_bytes()] {
        let program = Program::read(&whole[..whole.len() / 2]).unwrap();
        assert!(program.omissions.is_truncated && (9..=10).contains(&program.steps.len()));
    }
}

#[test]
fn a_long_trace_is_cut_to_its_earliest_calls_whatever_their_order() {
    let mut trace = launches(100);
    trace.events.reverse();
    trace.events.sort_by_key(|event| event["cat"] == "kernel");
    let program = Program::read_at_most(trace.text().as_bytes(), 21).unwrap();
    assert!(program.omissions.is_cut);
    assert_eq!(program.steps, launches(10).program().steps);
}

#[test]
fn other_files_get_their_cause_and_how_to_record_a_trace() {
    let endless = format!("[{{\"name\": \"{}", "a".repeat(17 << 20));
    let mut collective = Trace::default();
    collective.launch(0, "rcclKernel", 7, 10, 10);
    let cases = [
        ("", "it is empty"),
        ("name,time\n", "line 1"),
        ("[1, 2]", "expected an event"),
        ("{\"nodes\": []}", "no \"traceEvents\""),
        (r#"{"traceEvents": [{"cat": "cpu_op", "ts": 1, "dur": 1}]}"#, "no GPU events"),
        (r#"{"traceEvents": [{"cat": "cpu_op", "#, "breaks off"),
        (&endless, "without an event"),
        (&collective.text(), "collectives"),
    ];
    for (text, cause) in cases {
        let message = Program::read(text.as_bytes()).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains("export_chrome_trace"), "{message}");
    }
}

#[test]
fn any_events_give_a_program_whose_ids_are_in_range() {
    let calls = "LaunchKernel GraphLaunch Memcpy StreamWaitEvent StreamSynchronize \
                 EventSynchronize DeviceSynchronize Free";
    let calls: Vec<_> = calls.split(' ').map(|call| format!("cuda{call}")).collect();
    for seed in 0..300 {
        let (mut random, mut trace) = (fastrand::Rng::with_seed(seed), Trace::default());
        let time = |random: &mut fastrand::Rng| match random.u8(..20) {
            0 => u64::MAX,
            _ => random.u64(..500),
        };
        for _ in 0..random.u8(..30) {
            trace.thread = random.i64(0..3);
            trace.call(random.choice(&calls).unwrap(), time(&mut random), time(&mut random));
            for _ in 0..random.u8(..4).saturating_sub(1) {
                let name = random.choice(["a", "b", "nccl"]).unwrap();
                trace.kernel(name, random.u32(..3), time(&mut random), time(&mut random));
            }
        }
        let Ok(program) = Program::read(trace.text().as_bytes()) else { continue };
        assert!(program.work().next().is_some(), "seed {seed}");
        for Step { thread, op, .. } in &program.steps {
            let op = json!(op);
            let fields = op.as_object().and_then(|op| op.values().next()).unwrap_or(&Value::Null);
            let within = |id, count: u32| fields[id].as_u64().is_none_or(|id| id < count.into());
            assert!(within("stream", program.streams) && within("event", program.events), "{seed}");
            assert!(*thread < program.threads, "seed {seed}");
        }
    }
}
