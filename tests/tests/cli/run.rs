use super::*;
use gpufrac_tests::shim;
use std::fs;
use std::os::unix::process::ExitStatusExt;

fn shell(rig: &Rig, flags: &str, script: &str) -> Command {
    let mut command = cli(rig, &format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

#[test]
fn a_process_tree_shares_one_quota() {
    let rig = rig();
    // The second child starts elsewhere, which a relative GPUFRAC_DIR must survive.
    let script = r#"(echo 3000; cat) | "$0" | {
        read -r _; read -r first; cd /; echo "$first $(echo 3000 | "$0" | tail -n 1)"; cat
    }"#;
    let mut command = shell(&rig, "--memory 5GiB", script);
    command.arg(program(&rig)).current_dir(rig.dir()).env("GPUFRAC_DIR", "table");
    assert_eq!(Process::start(&mut command).line(), format!("{GRANTED} {OUT_OF_MEMORY}"));
}

#[test]
fn each_run_is_a_tenant_of_its_own_with_a_readable_name() {
    let rig = rig();
    let mut jobs = [(); 2].map(|()| Job::run(&rig, "--fraction 4/40"));
    for job in &mut jobs {
        assert_eq!(job.total_bytes, 4 * GIB);
        assert_eq!(job.process.ask("3000"), GRANTED);
        assert!(rig.machine.record().process(job.process.pid(), 0).bytes >= 3000 << 20);
        assert_eq!(job.process.stderr(), "");
    }
    let tenants = status(&rig)["gpus"][0]["tenants"].take();
    assert_ne!(tenants[0]["name"], tenants[1]["name"]);
    assert!(tenants[1]["name"].as_str().unwrap().starts_with("cli_tenan"));
}

#[test]
fn the_pid_exit_status_and_signals_are_the_commands_own() {
    let rig = rig();
    let exited = Process::run(&mut shell(&rig, "--fraction 0.2", "exit 42"));
    assert_eq!(exited.status.code(), Some(42));
    for signal in [libc::SIGTERM, libc::SIGPIPE] {
        let mut job = Process::start(&mut shell(&rig, "--fraction 0.2", "echo $$; exec cat"));
        assert_eq!(job.line(), job.pid().to_string());
        job.signal(signal);
        assert_eq!(job.finish().status.signal(), Some(signal));
    }
    let missing = Process::run(&mut cli(&rig, "run --fraction 0.2 no-such-program"));
    assert_refused(&missing, 127, "cannot run \"no-such-program\"");
    assert_refused(&Process::run(&mut cli(&rig, "run --fraction 0.2 /")), 126, "cannot run");
}

#[test]
fn flags_after_the_command_are_the_commands() {
    let echoed = Process::run(&mut cli(&rig(), "run --fraction 0.2 echo --memory 'a -- $b"));
    assert_eq!(echoed.succeeded().stdout, "--memory 'a -- $b\n");
}

#[test]
fn a_bad_value_stops_it_before_the_job() {
    let rig = rig();
    let flags = ["--fraction=20", "--memory=4096", "--compute=0", "--compute-limit=off"];
    for flag in flags.into_iter().chain(["--priority=top", "--gpu=*", "--tenant=", "--fraction="]) {
        let refused = Process::run(&mut shell(&rig, flag, "echo started"));
        assert_eq!((refused.status.code(), &*refused.stdout), (Some(2), ""), "{flag}");
        assert!(refused.stderr.contains("expected "), "{refused:?}");
    }
    let inherited = Process::run(shell(&rig, "", "echo started").env("GPUFRAC_MEMORY", "lots"));
    assert_refused(&inherited, 125, "GPUFRAC_MEMORY=lots is not valid");
}

#[test]
fn a_flag_wins_over_inherited_amounts() {
    let rig = rig();
    let total = |flags| {
        let mut command = cli(&rig, flags);
        Job::start(command.arg(program(&rig)).env("GPUFRAC_MEMORY", "30G")).total_bytes
    };
    assert_eq!((total("run --fraction 0.1"), total("run --compute 0.1")), (4 * GIB, 30 * GIB));
}

#[test]
fn a_library_that_would_not_be_preloaded_stops_it_before_the_job() {
    let rig = rig();
    let whole = fs::read(shim()).unwrap();
    let cases: [(&str, Option<&[u8]>, &str); 6] = [
        ("missing", None, "is missing"),
        ("text", Some(b"not a library"), "does not load"),
        ("cut", Some(&whole[..64 << 10]), "does not load"),
        ("a space", Some(&whole), "can't stand in LD_PRELOAD"),
        ("a:colon", Some(&whole), "can't stand in LD_PRELOAD"),
        ("$LIB", Some(&whole), "can't stand in LD_PRELOAD"),
    ];
    for (name, library, wanted) in cases {
        let dir = rig.dir().join(name);
        fs::create_dir(&dir).unwrap();
        // Copied by another process: a descriptor open for writing here could make it "busy".
        Process::run(Command::new("cp").arg(gpufrac()).arg(&dir)).succeeded();
        if let Some(bytes) = library {
            fs::write(dir.join("libgpufrac.so"), bytes).unwrap();
        }
        let run = |words: &str| Process::run(rig.bare(dir.join("gpufrac")).args(words.split(' ')));
        assert_refused(&run("run --fraction 0.2 echo started"), 125, wanted);
        assert_refused(&run("library-path"), 1, wanted);
    }
}

#[test]
fn other_preloads_are_kept_and_the_shim_is_listed_once() {
    let rig = rig();
    let path = Process::run(&mut cli(&rig, "library-path")).succeeded().stdout;
    assert_eq!(fs::canonicalize(path.trim_end()).unwrap(), shim().canonicalize().unwrap());
    let mut command = shell(&rig, "--fraction 0.2", "echo $LD_PRELOAD");
    command.env("LD_PRELOAD", format!("{} libm.so.6", path.trim_end()));
    let listed = Process::run(&mut command).succeeded().stdout;
    assert_eq!(listed, format!("libm.so.6:{path}"));
}

#[test]
fn a_preloaded_profiler_sees_the_calls_and_limits_still_hold() {
    let rig = rig();
    let profiler = rig.compile("cli/profiler", &["-shared", "-fPIC"]);
    let start =
        |words| Job::start(cli(&rig, words).arg(program(&rig)).env("LD_PRELOAD", &profiler));
    let mut job = start("run --memory 4GiB").process;
    assert_eq!([job.ask("3000"), job.ask("1000")], [GRANTED, OUT_OF_MEMORY]);
    assert_eq!(job.stderr().matches("seen\n").count(), 2);
    let mut advised = start("advise").process;
    assert_eq!((advised.ask("3000"), advised.stderr()), (GRANTED.into(), "seen\n".into()));
    assert!(advised.finish().succeeded().stdout.contains("peak memory"));
}

#[test]
fn a_preloaded_driver_or_dlsym_does_not_lead_past_the_shim() {
    let rig = rig();
    let overlay = rig.compile("cli/profiler", &["-shared", "-fPIC", "-DOWN_DLSYM"]);
    let (linked, looks_up) = (program(&rig), rig.compile("../../examples/greedy", &[]));
    for preload in ["libcuda.so.1".into(), rig.driver_dir().join("libcuda.so"), overlay] {
        let run = || {
            let mut command = cli(&rig, "run --memory 4GiB");
            command.env("LD_PRELOAD", &preload);
            command
        };
        assert_eq!(Job::start(run().arg(&linked)).process.ask("5000"), OUT_OF_MEMORY);
        let greedy = Process::run(run().arg(&looks_up).arg("0")).succeeded().stdout;
        assert!(greedy.contains("Out of memory after 3 GiB"), "{preload:?}: {greedy}");
    }
}

#[test]
fn nothing_runs_unlimited_in_silence() {
    let rig = rig();
    let run = |flags| Process::run(&mut shell(&rig, flags, "echo started"));
    assert_refused(&run("--tenant chat"), 125, "unlimited: no daemon has published grants");
    let config = "[tenants]\nchat.fraction = 0.4\ntheirs = { fraction = 0.5, owner = 54321 }";
    let _daemon = start_daemon(&rig, config);
    for flags in ["--tenant chta", "--tenant chta --priority low --compute off", "--tenant auto"] {
        assert_refused(&run(flags), 125, "don't name it");
    }
    assert_refused(&run("--tenant theirs"), 125, "its grant is for user 54321 only");
    assert_eq!(run("--tenant chta --fraction 0.1").succeeded().stderr, "");
    assert!(run("").succeeded().stderr.contains("has no limit"));
}

#[test]
fn a_job_sees_the_gpu_that_it_names_or_is_granted() {
    let rig = rig();
    let uuid = rig.machine.record().gpus[1].uuid.to_lowercase();
    assert!(Job::run(&rig, "--fraction 0.1 --gpu 1").is_on(&rig, 1));
    assert!(Job::run(&rig, &format!("--fraction 0.1 --gpu {uuid},0")).is_on(&rig, 1));
    assert!(Job::run(&rig, "--fraction 1=0.1").is_on(&rig, 1));
    let _daemon = start_daemon(&rig, "tenants.chat = { gpu = 1, fraction = 0.5 }");
    assert!(Job::run(&rig, "--tenant chat").is_on(&rig, 1));
    let run = |flags| Process::run(&mut shell(&rig, flags, "echo started"));
    assert_refused(&run("--tenant chat --gpu 0"), 125, "tenant chat may not use GPU 0");
    assert_refused(&run("--fraction 0.1 --gpu 2"), 125, "there is no GPU 2");
}
