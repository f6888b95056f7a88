//! `gpufrac bench` measures truly, and survives what goes wrong in a row.

use gpufrac_tests::{Finished, Process, eventually, gpufrac, shim};
use serde_json::Value;
use std::fs;
use std::path::Path;
use std::process::Command;

fn command(words: &str) -> Command {
    let mut command = Command::new(gpufrac());
    command.args(["bench", "--simulate"]).args(words.split_whitespace());
    command
}

fn json(finished: Finished) -> Value {
    serde_json::from_str(&finished.succeeded().stdout).unwrap()
}

fn named(list: &Value, name: &str) -> f64 {
    let found = list.as_array().unwrap().iter().find(|entry| entry["name"] == name);
    found.and_then(|entry| entry["value"].as_f64()).unwrap_or_else(|| panic!("{name}: {list:#}"))
}

#[test]
fn with_no_shim_time_slices_give_equal_thirds_and_that_is_a_miss() {
    let dir = tempfile::tempdir().unwrap();
    let svg = dir.path().join("shares.svg");
    fs::write(&svg, "an older chart ".repeat(10_000)).unwrap();
    let mut bench = command("--only shares-grid-1 --seconds 1.5 --switch-us 0 --json --svg");
    let report = json(Process::run(bench.arg(&svg)));
    let [row] = &report["rows"].as_array().unwrap()[..] else { panic!("{report:#}") };
    let (bare, ours) = (&row["results"][0], &row["results"][1]);
    assert_eq!([&bare["contender"], &ours["contender"]], ["no shim", "gpufrac"]);
    assert_eq!(bare["verdict"], "missed");
    assert!((named(&bare["figures"], "points off") - 16.7).abs() < 10.0, "{bare:#}");

    let chart = fs::read_to_string(svg).unwrap();
    assert!(chart.starts_with("<svg") && chart.ends_with("</svg>\n") && !chart.contains("NaN"));
    assert!(chart.contains("the simulated GPU"));
    assert_eq!(chart.matches("<polyline").count(), 6);
}

#[test]
fn every_row_can_run() {
    let report = json(Process::run(&mut command("--list --json")));
    let names = report.as_array().unwrap().iter().map(|row| row["name"].as_str().unwrap());
    // Rows of one group share their code, so the first of each stands for it.
    let mut names: Vec<&str> = names.collect();
    names.dedup_by_key(|name| name.split('-').next());
    // The rows mostly wait, so several commands run at once. Each slow row starts a new one.
    let slow = ["collective-thread", "launch-alone", "swap-wake", "scale-daemon"];
    let batches = names.chunk_by(|_, next| !slow.contains(next)).map(|names| {
        let words = "--seconds 0.2 --tenants 8 --skip-baseline --json --only";
        (names, Process::start(command(words).arg(names.join(","))))
    });
    for (names, bench) in batches.collect::<Vec<_>>() {
        let report = json(bench.finish());
        let rows = report["rows"].as_array().unwrap();
        assert_eq!(rows.len(), names.len());
        for row in rows {
            assert_eq!(row["results"][0]["error"], Value::Null, "{row:#}");
        }
    }
}

#[test]
#[ignore = "it waits for two rounds of turns, which take 20 s"]
fn the_swap_rows_see_wake_ups_and_whole_turns() {
    let report = json(Process::run(&mut command("--only swap --seconds 0.5 --json")));
    let figure = |row: usize, name| named(&report["rows"][row]["results"][0]["figures"], name);
    assert_eq!(
        ["requests", "errors", "with damaged data"].map(|it| figure(0, it)),
        [20.0, 0.0, 0.0]
    );
    assert!(figure(0, "wake-ups") > 0.0 && figure(0, "ms added") > 0.0, "{report:#}");
    // 16 GiB one way and 12 the other take 8 or 9 s at the driver's speed, and here a 25th of it.
    assert!(figure(0, "ms in the driver") > 300.0, "{report:#}");
    assert!(figure(1, "ns without swap") > 0.0, "{report:#}");
    // A single turn would be 30 or 70 points off.
    assert!(figure(2, "points off") < 15.0 && figure(2, "swapping") > 0.0, "{report:#}");
}

#[test]
fn the_timings_that_the_simulator_was_given_are_found_again() {
    let report =
        json(Process::run(&mut command("--timings --json --time-slice-us 1000 --switch-us 200")));
    let reading = |name| named(&report["timings"], name);
    assert_eq!(report["gpu"], Value::Null);
    assert!((reading("time slice") - 1000.0).abs() < 150.0, "{report:#}");
    assert!((reading("context switch") - 200.0).abs() < 75.0, "{report:#}");
    assert!((reading("memory of a context") - 526.8).abs() < 0.1);
    assert_eq!(reading("memory of a 4 KiB block, among 64"), 2.0 / 64.0);
    assert_eq!(reading("memory of a block of 1 MiB + 1 B"), 2.0);
    assert_eq!(reading("queue depth"), 1020.0);
}

#[test]
fn a_peer_gets_hamis_variables_and_its_crash_stops_nothing_else() {
    let rig = gpufrac_tests::Rig::default();
    let peer = rig.compile("bench/failing_peer", &["-shared", "-fPIC"]);
    let mut bench = command("--only borrow,limit-1ms --seconds 0.1 --skip-baseline --json --peer");
    let report = json(Process::run(bench.arg(peer)));
    for (row, told) in [(0, "limit=20 policy=unset"), (1, "limit=30 policy=force")] {
        let results = &report["rows"][row]["results"];
        assert_eq!(results[0]["error"], Value::Null);
        assert_eq!(results[1]["verdict"], "failed");
        assert!(results[1]["error"].as_str().unwrap().ends_with(told), "{results:#}");
    }
}

#[test]
fn an_interrupt_leaves_no_process_and_no_folder() {
    let bench = Process::start(&mut command("--only borrow --seconds 600 --json"));
    let children = format!("/proc/{0}/task/{0}/children", bench.pid());
    if !Path::new(&children).exists() {
        return eprintln!("skipped: this kernel doesn't list a process's children");
    }
    let (load, machine) = eventually("a load", || {
        let load = fs::read_to_string(&children).ok()?.split_whitespace().next()?.to_owned();
        let variables = fs::read_to_string(format!("/proc/{load}/environ")).ok()?;
        let machine = variables.split('\0').find_map(|it| it.strip_prefix("GPUFRAC_SIM_DIR="))?;
        Some((load, machine.to_owned()))
    });
    bench.signal(libc::SIGINT);
    let finished = bench.finish();
    assert!(!finished.status.success() && finished.stderr.contains("interrupted"), "{finished:?}");
    assert!(!Path::new("/proc").join(load).exists());
    assert!(!Path::new(&machine).parent().unwrap().exists());
}

#[test]
fn bad_arguments_are_named_before_anything_runs() {
    let not_a_folder = format!("--svg {}/chart.svg", shim().display());
    let cases = [
        ("--only borow", "no row called \"borow\""),
        ("--seconds nan", "expected a number from 0.1 to 600"),
        ("--time-slice-us 0", "expected a number from 10 to"),
        ("--peer /missing.so", "can't read the library \"/missing.so\""),
        ("--peer /proc/version", "is not a shared library"),
        (&not_a_folder, "can't write"),
    ];
    for (words, why) in cases {
        let finished = Process::run(&mut command(words));
        assert!(!finished.status.success() && finished.stderr.contains(why), "{finished:?}");
        assert_eq!(finished.stdout, "");
    }
}
