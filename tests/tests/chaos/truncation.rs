//! A live file that is cut short under running jobs, in a folder that all users share.

use gpufrac_bench::load::{Load, Shape};
use gpufrac_sim::Spec;
use gpufrac_tests::{Process, Rig, eventually, gpufrac, shim};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

const TENANT: &str = "TENANT=a MEMORY=4000M";
const FILE_BYTES: u64 = 590_336;

/// Two GPUs with contexts of 500 MiB, and `programs/chaos/signals.c`.
struct Lab {
    rig: Rig,
    program: PathBuf,
}

impl Lab {
    fn new(folder_mode: u32) -> Self {
        let (context_bytes, context_unlisted_bytes) = (500 << 20, 0);
        let rig =
            Rig::new(&Spec { gpus: 2, context_bytes, context_unlisted_bytes, ..Spec::default() });
        fs::create_dir(rig.table_dir()).unwrap();
        fs::set_permissions(rig.table_dir(), Permissions::from_mode(folder_mode)).unwrap();
        Self { program: rig.compile("chaos/signals", &["-lcuda"]), rig }
    }

    fn shared() -> Self {
        Self::new(0o1777)
    }

    fn start(&self, steps: &[&str]) -> Process {
        start(&mut self.rig.tenant(&self.program, TENANT), steps)
    }

    fn live_file(&self, gpu: usize) -> File {
        let name = format!("{}.live", self.rig.machine.record().gpus[gpu].uuid);
        File::options().write(true).open(self.rig.table_dir().join(name)).unwrap()
    }

    /// What `status` says that each tenant holds, in MiB, GPU by GPU.
    fn used_mib(&self) -> Vec<u64> {
        let words = ["status", "--json", "--interval-ms", "0"];
        let status = Process::run(self.rig.bare(gpufrac()).args(words)).succeeded();
        let status: serde_json::Value = status.stdout.parse().unwrap();
        let gpus = status["gpus"].as_array().unwrap().iter();
        let tenants = gpus.flat_map(|gpu| gpu["tenants"].as_array().into_iter().flatten());
        tenants.map(|tenant| tenant["used_bytes"].as_u64().unwrap() >> 20).collect()
    }
}

#[track_caller]
fn start(command: &mut Command, steps: &[&str]) -> Process {
    let mut process = Process::start(command);
    for step in steps {
        assert_eq!(process.ask(step), "0", "{step}: {}", process.stderr());
    }
    process
}

#[track_caller]
fn await_answer(process: &mut Process, request: &str, answer: &str) {
    let what = format!("{request} to give {answer}");
    eventually(&what, || (process.ask(request) == answer).then_some(()));
}

#[test]
fn jobs_survive_a_truncated_live_file_and_rejoin_with_what_they_hold() {
    let lab = Lab::shared();
    let mut jobs = [(); 2].map(|()| lab.start(&["open 0", "alloc 1000"]));
    let file = lab.live_file(0);
    // To nothing, within the header, between the two slots, and half-way. Then the same, regrown.
    for is_regrown in [false, true] {
        for length in [0, 16, 640, FILE_BYTES / 2] {
            file.set_len(length).unwrap();
            if is_regrown {
                file.set_len(FILE_BYTES).unwrap();
            }
            jobs.iter_mut().for_each(|job| assert_eq!(job.ask("alloc 3000"), "2"));
            eventually("the file to be repaired", || {
                let is_whole = file.metadata().unwrap().len() == FILE_BYTES;
                (is_whole && lab.used_mib() == [3000]).then_some(())
            });
            jobs.iter_mut().for_each(|job| await_answer(job, "free-mib", "1000"));
        }
    }
    assert_eq!(lab.start(&["open 0"]).ask("free-mib"), "500");
    jobs.into_iter().for_each(|job| drop(job.finish().succeeded()));
}

#[test]
fn busy_jobs_on_two_gpus_and_the_daemon_survive_a_storm_of_truncations() {
    let lab = Lab::shared();
    let config = lab.rig.dir().join("daemon.toml");
    fs::write(&config, "metrics.listen = 'off'").unwrap();
    let mut daemon =
        Process::start(lab.rig.bare(gpufrac()).args(["daemon", "--config"]).arg(config));
    eventually("the daemon", || daemon.stderr().contains("serving").then_some(()));
    // Each competes on its GPU, so it reads the other GPU's file for its tenant's ranks.
    let mut loads = [("a", "0"), ("a", "1"), ("b", "0"), ("b", "1")].map(|(name, gpu)| {
        let mut command = lab.rig.tenant(gpufrac(), &format!("TENANT={name} FRACTION=0.4"));
        command.env("CUDA_VISIBLE_DEVICES", gpu);
        let mut load = Load::spawn(&mut command, &Shape::saturating(2_000_000)).unwrap();
        load.ready().unwrap();
        load.go().unwrap();
        load
    });
    let held = lab.used_mib();
    assert_eq!(held.len(), 4);
    let files = [0, 1].map(|gpu| lab.live_file(gpu));
    std::thread::scope(|scope| {
        let storm = scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(1);
            for _ in 0..4000 {
                let length = [0, random.u64(..FILE_BYTES), FILE_BYTES][random.usize(..3)];
                files[random.usize(..2)].set_len(length).unwrap();
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        while !storm.is_finished() {
            lab.used_mib();
            let job = ["run", "--memory", "1G", "--", "true"];
            Process::run(lab.rig.bare(gpufrac()).args(job)).succeeded();
        }
    });
    eventually("all to rejoin", || (lab.used_mib() == held).then_some(()));
    for load in &mut loads {
        let gpus = || (0..2).map(|gpu| lab.rig.machine.record().process(load.pid(), gpu).kernels);
        let before: u64 = gpus().sum();
        eventually("more launches", || (gpus().sum::<u64>() > before + 100).then_some(()));
        load.progress().unwrap();
    }
    assert_eq!(daemon.ending(), None, "{}", daemon.stderr());
}

#[test]
fn a_new_job_repairs_a_truncated_file_that_is_another_users() {
    let lab = Lab::shared();
    lab.start(&["open 0"]).finish().succeeded();
    // The other user can reach neither the build folder nor the rig as it is made.
    let library = lab.rig.dir().join("libgpufrac.so");
    fs::copy(shim(), &library).unwrap();
    let open_up = r#"cd "$0/driver" && for it in *.so.1; do cp -L "$it" new && mv new "$it"; done &&
                     chmod -R a+rwX "$0""#;
    Process::run(Command::new("sh").args(["-c", open_up]).arg(lab.rig.dir())).succeeded();
    for text in ["", "junk"] {
        let mut file = lab.live_file(0);
        file.set_len(0)
            .and_then(|()| std::io::Write::write_all(&mut file, text.as_bytes()))
            .unwrap();
        let mut command = lab.rig.tenant(&lab.program, TENANT);
        // SAFETY: `geteuid` takes nothing and can't fail.
        if unsafe { libc::geteuid() } == 0 {
            command.uid(54_321).gid(54_321);
        }
        let mut job = start(command.env("LD_PRELOAD", &library), &["open 0", "alloc 1000"]);
        assert_eq!((job.ask("alloc 3000"), lab.used_mib()), ("2".into(), vec![1500]));
        job.finish().succeeded();
    }
}

#[test]
fn a_job_survives_whatever_it_has_done_with_its_signals() {
    let lab = Lab::shared();
    let histories: [&[&str]; 6] = [
        &["block", "open 0"],
        &["recover", "open 0"],
        &["open 0", "recover"],
        &["open 0", "block", "report"],
        &["recover", "open 0", "report"],
        &["report", "block", "fork", "open 0"],
    ];
    for steps in histories {
        let mut job = lab.start(steps);
        await_answer(&mut job, "handler", "other");
        lab.live_file(0).set_len(0).unwrap();
        assert_eq!([job.ask("alloc 1000"), job.ask("alloc 3000")], ["0", "2"], "{steps:?}");
        eventually("it to rejoin", || (lab.used_mib() == [1500]).then_some(()));
        job.finish().succeeded();
    }
}

#[test]
fn a_sleeping_job_survives_what_it_has_done_with_its_signals_meanwhile() {
    let lab = Lab::shared();
    let mut job = lab.start(&["open 0"]);
    crate::sleep::await_sleep(&[job.pid()]);
    assert_eq!([job.ask("report"), job.ask("block")], ["0", "0"]);
    lab.live_file(0).set_len(0).unwrap();
    assert_eq!([job.ask("alloc 1000"), job.ask("alloc 3000")], ["0", "2"]);
    job.finish().succeeded();
}

#[test]
fn a_programs_own_sigbus_goes_where_it_would_without_the_shim() {
    let lab = Lab::shared();
    for steps in [["recover", "open 0"], ["open 0", "recover"]] {
        let mut job = lab.start(&steps);
        await_answer(&mut job, "handler", "other");
        for (step, answer) in [("fault", "recovered, 0"), ("fork", "0"), ("fault", "recovered, 0")]
        {
            assert_eq!(job.ask(step), answer);
        }
    }
    let fatal = [
        (&["open 0"][..], ""),
        (&["report", "open 0"], "reported\n"),
        (&["open 0", "report"], "reported\n"),
    ];
    for (steps, output) in fatal {
        for is_sent in [false, true] {
            let mut job = lab.start(steps);
            await_answer(&mut job, "handler", "other");
            if is_sent {
                job.signal(libc::SIGBUS)
            } else {
                job.send("fault")
            }
            eventually("it to die", || job.ending());
            let finished = job.finish();
            assert_eq!((finished.status.signal(), &*finished.stdout), (Some(libc::SIGBUS), output));
        }
    }
}

#[test]
fn there_is_no_handler_where_no_other_user_can_write_the_file() {
    let lab = Lab::new(0o755);
    assert_eq!(lab.start(&["open 0", "alloc 1000"]).ask("handler"), "none");
}
