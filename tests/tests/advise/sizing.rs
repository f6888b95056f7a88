//! `gpufrac advise`.

use super::*;
use gpufrac_sim::Spec;
use std::path::Path;

/// Runs `script` in a shell, where `$0` is `job.c`.
pub fn advise(rig: &Rig, flags: &str, script: &str) -> Command {
    let mut command = cli(rig, &format!("advise {flags} -- sh -c"));
    command.arg(script).arg(job(rig));
    command
}

#[track_caller]
fn advice(rig: &Rig, script: &str) -> Value {
    json(&Process::run(&mut advise(rig, "--json", script)).succeeded())
}

/// What the card lost to each process at its most, by the simulator's record.
fn peaks(rig: &Rig) -> Vec<u64> {
    rig.machine.record().processes.iter().map(|process| process.gpus[0].peak_bytes).collect()
}

#[track_caller]
fn assert_peak(advice: &Value, wanted: u64) {
    let peak = advice["gpus"][0]["peak_bytes"].as_u64().unwrap();
    assert!(peak.abs_diff(wanted) <= 4 * MIB, "{peak} is not {wanted}");
}

#[test]
fn a_peak_of_microseconds_in_a_brief_process_is_caught() {
    let rig = Rig::default();
    let advice = advice(&rig, "$0 hold 100 && $0 spike 6000 && $0 hold 200");
    assert_peak(&advice, peaks(&rig).into_iter().max().unwrap());
    assert_eq!(advice["preallocates"], false);
}

#[test]
fn processes_count_together_only_while_they_overlap() {
    let rig = Rig::default();
    // Once the first is ready the second runs, and the first's `await` ends when that has exited.
    let pair = |first, second| {
        format!("mkfifo $0.fifo; $0 {first} <$0.fifo | (read -r _; $0 {second}; echo) >$0.fifo")
    };
    let together = advice(&rig, &pair("hold 3000 say 0 await 0", "spike 2000"));
    assert_peak(&together, peaks(&rig).into_iter().sum());

    let rig = Rig::default();
    let apart = advice(&rig, &pair("say 0 await 0 hold 3000", "hold 3000"));
    assert_peak(&apart, peaks(&rig).into_iter().sum::<u64>() - 3000 * MIB);
}

#[test]
fn a_worker_that_outlives_the_command_is_measured() {
    let rig = Rig::default();
    let advice = advice(&rig, "setsid sh -c \"sleep 0.3; $0 hold 4000\" &");
    assert_peak(&advice, peaks(&rig).into_iter().max().unwrap());
}

#[test]
fn a_small_job_runs_unlimited_and_gets_advice_under_which_it_runs() {
    let rig = Rig::default();
    let words = "hold 9000 work 200 sleep 600 work 200 sleep 600";
    let mut command = advise(&rig, "--json", &format!("$0 {words}"));
    command.envs([("GPUFRAC_MEMORY", "1GiB"), ("GPUFRAC_COMPUTE_LIMIT", "0.01")]);
    let advice = json(&Process::run(&mut command).succeeded());
    let busy_seconds = rig.machine.record().gpus[0].busy_ns as f64 / 1e9;
    let gpu_seconds = advice["gpus"][0]["gpu_seconds"].as_f64().unwrap();
    assert!((gpu_seconds / busy_seconds - 1.0).abs() < 0.15, "{busy_seconds} {advice}");
    assert_eq!((&advice["should_share"], &advice["profile"]), (&true.into(), &"1g.20gb".into()));
    assert_eq!(advice["caveats"], serde_json::json!([]));

    let size = &advice["recommended"];
    for flag in
        [format!("fraction {}", size["fraction"]), format!("memory {}", size["memory_bytes"])]
    {
        let mut run = cli(&rig, &format!("run --{flag} --"));
        Process::run(run.arg(job(&rig)).args(["hold", "9000"])).succeeded();
    }
}

#[test]
fn the_report_says_who_should_share_and_who_preallocates() {
    let rig = Rig::default();
    for (words, wanted, unwanted) in [
        ("hold 1000 sleep 100", "This job should share", "preallocate"),
        ("work 3000", "half or more", "held back"),
        ("percent 75 sleep 1500", "seems to preallocate", "should share"),
        ("percent 60 sleep 300", "half or more", "preallocate"),
    ] {
        let finished = Process::run(&mut advise(&rig, "", &format!("$0 {words}"))).succeeded();
        let text = unwrapped(&finished.stdout);
        assert!(text.contains(wanted) && !text.contains(unwanted), "{words}: {text}");
    }
}

#[test]
fn each_gpu_is_reported_and_the_advice_fits_the_larger_need() {
    let rig = Rig::new(&Spec { gpus: 3, memory_bytes: 40 * GIB, ..Spec::default() });
    let advice = advice(&rig, "$0 hold 1000 gpu 2 hold 9000");
    let indices: Vec<_> =
        advice["gpus"].as_array().unwrap().iter().map(|it| &it["index"]).collect();
    assert_eq!(indices, [0, 2]);
    assert_eq!(advice["recommended"]["memory_bytes"], 10 * GIB + 256 * MIB);
}

#[test]
fn a_duration_or_a_signal_stops_the_whole_tree_and_still_reports() {
    let rig = Rig::default();
    let server = "setsid $0 hold 2000 say 0 sleep 600000 & wait";
    for (flags, status, ended) in [("--duration 3", 0, "--duration"), ("", 143, "interrupted")] {
        let mut process = Process::start(&mut advise(&rig, flags, server));
        let pid = process.line();
        if flags.is_empty() {
            process.signal(libc::SIGTERM);
        }
        let finished = process.finish();
        assert_eq!(finished.status.code(), Some(status), "{finished:?}");
        for wanted in [ended, "2.47 GiB", "--memory 2.75GiB", "It was stopped"] {
            assert!(finished.stdout.contains(wanted), "{finished:?}");
        }
        assert!(!Path::new("/proc").join(pid).exists());
    }
}

#[test]
fn the_status_is_the_jobs_unless_there_is_nothing_to_size() {
    let rig = Rig::default();
    for (mut command, status, wanted) in [
        (advise(&rig, "", "$0 exit 7"), 7, "The job failed (exit status 7)"),
        (advise(&rig, "", "true"), 125, "not seen to use a GPU"),
        (cli(&rig, "advise -- /no/such/program"), 127, "cannot run"),
        (cli(&rig, "advise --duration 0 -- true"), 2, "expected a time above 0"),
        (cli(&rig, "advise --wait -- true"), 2, "--memory"),
        (cli(&rig, "advise --wait --memory 1G -- true"), 125, "need a daemon"),
        (cli(&rig, "advise --gpu 7 -- true"), 125, "there is no GPU 7"),
        (cli(&rig, "advise --duration soon -- true"), 2, "such as 90s"),
    ] {
        let finished = Process::run(&mut command);
        assert_eq!(finished.status.code(), Some(status), "{finished:?}");
        assert!(format!("{}{}", finished.stdout, finished.stderr).contains(wanted), "{finished:?}");
    }
}

#[test]
fn a_job_is_found_in_a_containers_tenant_that_goes_by_hamis_file() {
    let rig = Rig::default();
    let Some(root) = gpufrac_tests::PrivateRoot::new(&rig) else { return };
    std::fs::write(root.outside("/etc/gpufrac/env"), "GPUFRAC_TENANT=auto").unwrap();
    let mut command = advise(&rig, "--json", "$0 hold 1000");
    command.env("CUDA_DEVICE_MEMORY_SHARED_CACHE", rig.dir().join("pod.cache"));
    let advice = json(&Process::run(&mut root.enter(&command)).succeeded());
    assert_peak(&advice, peaks(&rig).into_iter().max().unwrap());
}
