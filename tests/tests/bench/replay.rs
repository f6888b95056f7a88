//! `gpufrac bench --trace` replays profiler traces. Speeds depend on the host, so none is asserted.

use gpufrac_tests::{Finished, Process, Rig, gpufrac};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::Command;

/// A training step with one of each kind of call, on two threads and three streams.
fn training_step() -> String {
    let kernel = |name| ("kernel", name, 2000);
    let calls = [
        (1, "cudaMemcpyAsync", 8, vec![("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 500)]),
        (1, "cudaStreamWaitEvent", 7, vec![]),
        (1, "cudaLaunchKernel", 7, vec![kernel("forward")]),
        (1, "cudaMemsetAsync", 7, vec![("gpu_memset", "Memset (Device)", 2)]),
        (2, "cudaGraphLaunch", 7, vec![kernel("backward"), ("gpu_memcpy", "Memcpy DtoD", 300)]),
        (2, "cudaLaunchKernelExC", 9, vec![kernel("ncclDevKernel_AllReduce")]),
        (2, "cudaEventSynchronize", 7, vec![]),
        (1, "cudaMemcpy", 7, vec![("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", 2)]),
        (1, "cudaStreamSynchronize", 7, vec![]),
        (1, "cudaDeviceSynchronize", 7, vec![]),
    ];
    let mut events = Vec::new();
    for (correlation, (tid, name, stream, work)) in (1..).zip(calls) {
        let args = json!({"correlation": correlation, "stream": stream, "grid": [8, 4, 2]});
        let mut ts = correlation * 3000;
        for (cat, name, dur) in [("cuda_runtime", name, 5)].into_iter().chain(work) {
            events.push(
                json!({"cat": cat, "name": name, "tid": tid, "ts": ts, "dur": dur, "args": args}),
            );
            ts += dur;
        }
    }
    json!({"traceEvents": events}).to_string()
}

fn bench(dir: &Path, words: &[&str]) -> Finished {
    let mut command = Command::new(gpufrac());
    command.current_dir(dir).args(["bench", "--simulate", "--seconds", "0.1"]);
    Process::run(command.args(words))
}

fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

#[test]
fn every_tenant_gets_a_speed_under_each_contender_and_a_hog_takes_the_rest() {
    let (dir, rig) = (tempfile::tempdir().unwrap(), Rig::default());
    let peer = rig.compile("bench/failing_peer", &["-shared", "-fPIC"]);
    fs::write(dir.path().join("lr=0.1 run.json"), training_step()).unwrap();
    fs::write(
        dir.path().join("rocm.json"),
        training_step().replace(":\"cuda", ":\"hip").replace("hip_", "cuda_"),
    )
    .unwrap();
    let traces = ["--trace", "lr=0.1 run.json=0.2", "rocm.json=30%", "--trace", "rocm.json=1/4"];
    let words = [&traces[..], &["--json", "--peer", peer.to_str().unwrap()]].concat();
    let report: Value =
        serde_json::from_str(&bench(dir.path(), &words).succeeded().stdout).unwrap();

    let tenants = &report["tenants"];
    assert_eq!(report["simulated"], true);
    assert_eq!(each(tenants, "trace"), json!(["lr=0.1 run.json", "rocm.json", "rocm.json", null]));
    assert_eq!(each(tenants, "share"), json!([0.2, 0.3, 0.25, 0.25]));
    assert_eq!(each(tenants, "kernels"), json!([2, 2, 2, 16]));
    for tenant in tenants.as_array().unwrap() {
        let [bare, ours, peer] = &tenant["results"].as_array().unwrap()[..] else { panic!() };
        assert_eq!([&bare["contender"], &ours["contender"]], ["no shim", "gpufrac"]);
        assert!([bare, ours].iter().all(|it| it["speed"].as_f64() > Some(0.0)), "{report:#}");
        assert_eq!(peer["verdict"], "failed");
    }
    assert!(report["runs"][2]["error"].as_str().unwrap().ends_with("limit=20 policy=unset"));
}

#[test]
fn the_text_says_where_it_ran_and_what_is_missing_and_prints_names_as_text() {
    let dir = tempfile::tempdir().unwrap();
    let trace = training_step();
    fs::write(dir.path().join("\x1b[2Ja.json"), &trace[..trace.len() - 10]).unwrap();
    let words = ["--trace", "\x1b[2Ja.json=0.1", "--no-hog"];
    let text = bench(dir.path(), &words).succeeded().stdout;
    for part in ["on the simulated GPU", "breaks off", "1 collective.", "\u{fffd}[2Ja.json  0.100"]
    {
        assert!(text.contains(part), "{text}");
    }
    assert!(!text.contains('\x1b') && !text.contains("hog"), "{text}");
}

#[test]
fn bad_traces_and_shares_are_named_before_anything_runs() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("cpu.json"), r#"{"traceEvents": []}"#).unwrap();
    fs::write(dir.path().join("notes.txt"), "hello").unwrap();
    let cases = [
        ("cpu.json=0.3", ["\"cpu.json\": it has no GPU events", "export_chrome_trace"]),
        ("notes.txt=0.3", ["\"notes.txt\": it is not a PyTorch", "export_chrome_trace"]),
        ("gone.json=0.3", ["\"gone.json\"", "No such file"]),
        (".=0.3", ["\".\"", "Is a directory"]),
        ("cpu.json", ["cpu.json", "expected FILE=SHARE"]),
        ("cpu.json=30", ["cpu.json=30", "such as 0.2, 20%"]),
        ("a=0.6 b=0.6", ["the shares total 1.2", "only 1"]),
        ("a=0.6 --only shares", ["--trace", "--only"]),
    ];
    for (words, parts) in cases {
        let words: Vec<_> = ["--trace"].into_iter().chain(words.split(' ')).collect();
        let finished = bench(dir.path(), &words);
        assert!(parts.iter().all(|part| finished.stderr.contains(part)), "{finished:?}");
        assert!(!finished.status.success() && finished.stdout.is_empty());
    }
}
