//! `gpufrac advise` on a job that is refused memory, or cut short in another way.

use super::sizing::advise;
use super::*;
use gpufrac_sim::Spec;
use gpufrac_tests::PrivateRoot;
use serde_json::json;

/// The command at the end of a report, as a shell would run it if it were pasted.
fn pasted(rig: &Rig, report: &str) -> Command {
    let mut command = rig.bare("sh");
    command.args(["-c", &format!("exec {}", report.lines().last().unwrap())]);
    command
}

/// A report as one line. Its last may be a command of any length.
fn words(finished: &Finished) -> String {
    finished.stdout.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_says(finished: &Finished, parts: &[&str]) {
    let text = words(finished);
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} in {finished:?}");
}

#[track_caller]
fn assert_cut_short(advice: &Value) {
    let fields =
        ["is_cut_short", "recommended", "profile", "profile_at_full_speed", "should_share"];
    assert_eq!(
        json!(fields.map(|it| &advice[it])),
        json!([true, null, null, null, false]),
        "{advice}"
    );
}

/// The flags of the next command, between `advise --json` and the job.
fn next_flags(advice: &Value) -> Option<String> {
    let words = advice["next"]["command"].as_array()?.iter().map(|word| word.as_str().unwrap());
    Some(words.skip(3).take_while(|word| *word != "--").collect::<Vec<_>>().join(" "))
}

/// A student and a daemon, in namespaces where the test's own user is the student. The daemon is
/// hers too, so allowances are tested with the real users of the `cli` suite.
struct Lab {
    _daemon: Process,
    root: PrivateRoot,
    rig: Rig,
}

impl Lab {
    const ALICE: u32 = 1001;

    fn open() -> Option<Self> {
        let rig = Rig::new(&Spec { gpus: 2, ..Spec::default() });
        let root = PrivateRoot::new(&rig)?;
        let config = "metrics.listen = 'off'\n\
            [groups.students]\nmemory = '8GiB'\nmax_memory = '24GiB'";
        for (path, text) in [
            ("/etc/passwd", "alice:x:1001:1001::/:/bin/sh\n"),
            ("/etc/group", "students:x:1001:\n"),
            ("/etc/gpufrac/daemon.toml", config),
        ] {
            std::fs::write(root.outside(path), text).unwrap();
        }
        let daemon = Process::start(&mut root.enter_as(Self::ALICE, &cli(&rig, "daemon")));
        eventually("the daemon to serve", || daemon.stderr().contains("serving").then_some(()));
        Some(Self { _daemon: daemon, root, rig })
    }

    fn run(&self, command: &Command) -> Finished {
        Process::run(&mut self.root.enter_as(Self::ALICE, command))
    }
}

#[test]
fn a_refusal_is_reported_with_a_command_that_gets_further() {
    let rig = Rig::default();
    // The job catches the error and exits with 0, and its words need quoting.
    let first = Process::run(&mut advise(&rig, "--memory=2G", "$0 try '3000'")).succeeded();
    let limit = "The limit was 2 GiB, the quota set by --memory.";
    assert_says(
        &first,
        &["1 request, for 2.93 GiB", limit, "No size", "advise --memory 6GiB -- sh"],
    );
    assert!(
        !["gpufrac run", "MIG", "share"].iter().any(|it| first.stdout.contains(it)),
        "{first:?}"
    );

    let second = Process::run(&mut pasted(&rig, &first.stdout)).succeeded();
    assert_says(&second, &["--memory 4GiB --compute", "6 GiB, the quota set by --memory"]);
    assert!(!second.stdout.contains("refused"), "{second:?}");
}

#[test]
fn a_run_that_fails_or_ends_at_a_refusal_gets_no_recommendation() {
    let rig = Rig::default();
    for (flags, script, refusals, next) in [
        ("", "$0 hold 1000 exit 3", 0, None),
        ("", "$0 hold 1000; kill -KILL $$", 0, None),
        // Its next process takes the slot at once.
        ("--memory 2G", "$0 hold 3000; $0 hold 100", 1, Some("--memory 6GiB")),
        ("--memory 2G", "$0 try 3000 work 600 exit 3", 1, Some("--memory 6GiB")),
        ("--memory 2G", "$0 work 600 sleep 200 try 3000 work 100", 1, Some("--memory 6GiB")),
        ("--memory 8G", "$0 hold 7650 try 20 try 20", 2, Some("--memory 13GiB")),
        (
            "--memory 2G --duration 3",
            "$0 try 3000 sleep 60000",
            1,
            Some("--duration 3 --memory 6GiB"),
        ),
    ] {
        let advice = json(&Process::run(&mut advise(&rig, &format!("--json {flags}"), script)));
        assert_cut_short(&advice);
        assert_eq!(advice["gpus"][0]["refusals"], refusals, "{script}");
        assert_eq!(next_flags(&advice).as_deref(), next, "{script}");
    }
}

#[test]
fn an_interrupt_does_not_hide_that_the_command_had_failed() {
    let rig = Rig::default();
    let script = "$0 hold 1000; sleep 600 & exit 3";
    let process = Process::start(&mut advise(&rig, "--json", script));
    eventually("the command to exit", || process.stderr().contains("left running").then_some(()));
    process.signal(libc::SIGTERM);
    let finished = process.finish();
    assert_cut_short(&json(&finished));
    assert_eq!(finished.status.code(), Some(3));
}

#[test]
fn a_job_that_tries_too_much_and_carries_on_is_sized() {
    let rig = Rig::default();
    let script = "$0 try 9000 try 6000 hold 3000 sleep 300 work 1000";
    let finished = Process::run(&mut advise(&rig, "--memory 4G", script)).succeeded();
    let refusals = "2 requests, the last for 5.86 GiB";
    assert_says(
        &finished,
        &[refusals, "--memory 4GiB --compute", "carried on", "--memory 10GiB -- sh"],
    );
}

#[test]
fn the_limit_that_was_met_is_named() {
    let rig = Rig::default();
    let check = |script, limit: &str, next: Option<&str>, says: &str| {
        let advice = json(&Process::run(&mut advise(&rig, "--json", script)));
        assert_cut_short(&advice);
        assert_eq!(advice["gpus"][0]["last_refusal"]["limit"], limit, "{advice}");
        assert_eq!(next_flags(&advice).as_deref(), next, "{advice}");
        assert!(advice.to_string().contains(says), "{advice}");
    };
    check("GPUFRAC_MEMORY=1G $0 hold 2000", "variables", None, "1 GiB, a quota set by variables");
    check("$0 hold 200000", "card", None, "No quota would hold that");

    let mut unmanaged = rig.bare(job(&rig));
    let mut unmanaged = Process::start(unmanaged.args(["hold", "70000", "say", "0", "await", "0"]));
    unmanaged.line();
    check("$0 hold 20000", "card", Some(""), "once the card has at least 20.0");
    drop(unmanaged);

    let _daemon = start_daemon(&rig, "[tenants.big]\nfraction = 0.9\n");
    let next = Some("--memory 32GiB --wait");
    check("$0 hold 1000 hold 20000", "grants", next, "7.92 GiB, which is what the daemon's grants");
}

#[test]
fn the_settings_file_is_named_and_its_observing_refuses_nothing() {
    let rig = Rig::default();
    let Some(root) = PrivateRoot::new(&rig) else { return };
    let run = |file| {
        std::fs::write(root.outside("/etc/gpufrac/env"), file).unwrap();
        Process::run(&mut root.enter(&advise(&rig, "--memory 8G", "$0 hold 3000")))
    };
    let limit = "2 GiB, the quota set by /etc/gpufrac/env";
    assert_says(&run("GPUFRAC_MEMORY=2G"), &[limit, "No size", "--memory can't raise that quota"]);
    assert_says(&run("GPUFRAC_MEMORY=2G\nGPUFRAC_MODE=observe"), &["--memory 4GiB --compute"]);
}

#[test]
fn a_measurement_waits_for_room_and_can_be_interrupted_meanwhile() {
    let rig = Rig::new(&Spec { gpus: 2, ..Spec::default() });
    let _daemon = start_daemon(&rig, "[tenants]\n");
    Process::run(&mut cli(&rig, "set big --fraction 0.9 --gpu 1")).succeeded();
    let queued = || {
        let mut command = advise(&rig, "--json --memory 20G --gpu 1 --wait", "$0 hold 12000");
        let process = Process::start(&mut command);
        eventually("the queue", || process.stderr().contains("in the queue").then_some(()));
        process
    };
    let (interrupted, patient) = (queued(), queued());
    interrupted.signal(libc::SIGINT);
    assert_eq!(interrupted.finish().status.code(), Some(130));
    Process::run(&mut cli(&rig, "remove big")).succeeded();
    let advice = json(&patient.finish().succeeded());
    assert_eq!(advice["gpus"][0]["index"], 1);
    assert_eq!(advice["recommended"]["memory_bytes"], 13 * GIB + 512 * MIB);
}

#[test]
fn a_student_sizes_a_job_above_their_quota() {
    let Some(lab) = Lab::open() else { return };
    let advise = |flags| advise(&lab.rig, flags, "$0 hold 12288");
    let first = lab.run(&advise(""));
    let limit = "The limit was 8 GiB, the quota of your own tenant user:alice, set by `memory`";
    assert_says(&first, &["refused 12 GiB", limit, "No size", "advise --memory 19GiB -- sh"]);
    assert_eq!(first.status.code(), Some(1));

    let advice = json(&lab.run(&advise("--json")));
    assert_cut_short(&advice);
    let last = ["requested_bytes", "limit_bytes", "limit"];
    let last = last.map(|field| &advice["gpus"][0]["last_refusal"][field]);
    assert_eq!(json!(last), json!([12 * GIB, 8 * GIB, "user"]));

    let second = lab.run(&pasted(&lab.rig, &first.stdout)).succeeded();
    assert_says(&second, &["gpufrac run --memory 14GiB"]);
    assert!(!words(&second).contains("preallocate"), "{second:?}");
}

#[test]
fn a_students_other_programs_refusals_are_not_the_jobs() {
    let Some(lab) = Lab::open() else { return };
    let job = advise(&lab.rig, "--json --gpu 0", "$0 hold 1000 work 1200 say 0 await 0");
    let mut job = Process::start(&mut lab.root.enter_as(Lab::ALICE, &job));
    eventually("the job to work", || job.stderr().ends_with('\n').then_some(()));
    let other = lab.run(&advise(&lab.rig, "--json --gpu 0", "$0 hold 7000"));
    assert_eq!(json(&other)["gpus"][0]["refusals"], 1);
    job.send("");
    let advice = json(&job.finish().succeeded());
    assert_eq!(
        (&advice["gpus"][0]["refusals"], &advice["is_cut_short"]),
        (&0.into(), &false.into())
    );
    let caveats = advice["caveats"].to_string();
    assert!(caveats.contains("give only --memory") && !caveats.contains("held back"), "{advice}");
}
