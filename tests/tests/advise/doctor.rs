//! `gpufrac doctor`: each failure, and its advice.

use super::*;
use gpufrac_policy::{Bytes, Grant, Grants, Limits, Source, Sourced};
use gpufrac_sim::{Fault, Spec};
use gpufrac_table::Folder;
use gpufrac_tests::{PrivateRoot, product_dir, shim};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

struct Doctor(Value);

impl Doctor {
    #[track_caller]
    fn run(command: &mut Command) -> Self {
        let finished = Process::run(command.args(["doctor", "--json"]));
        let report = json(&finished);
        assert_eq!(report["is_proven"], finished.status.success());
        Self(report)
    }

    /// The check has this verdict, and says each of `words` in its finding or its advice.
    #[track_caller]
    fn says(&self, name: &str, verdict: &str, words: &[&str]) -> &Self {
        let checks = self.0["checks"].as_array().unwrap();
        let check = checks.iter().find(|check| check["name"] == name).unwrap();
        assert_eq!(check["verdict"], verdict, "{:#}", self.0);
        assert!(words.iter().all(|word| check.to_string().contains(word)), "{check:#}");
        if verdict == "failed" {
            assert!(check["advice"].is_string() && self.0["is_proven"] == false, "{check:#}");
        }
        self
    }
}

/// With no GPU visible it skips its trials, which take seconds.
fn quick(mut command: Command) -> Doctor {
    Doctor::run(command.env("CUDA_VISIBLE_DEVICES", ""))
}

/// A copy of the command, with `library` as its shim.
fn with_library(rig: &Rig, library: Option<&[u8]>) -> Command {
    let dir = tempfile::tempdir_in(rig.dir()).unwrap().keep();
    // By a child, so that no other test's fork inherits the file while it is open for writing.
    Process::run(Command::new("cp").arg(product_dir().join("gpufrac")).arg(&dir)).succeeded();
    if let Some(library) = library {
        fs::write(dir.join("libgpufrac.so"), library).unwrap();
    }
    rig.bare(dir.join("gpufrac"))
}

#[test]
fn a_healthy_machine_really_meets_a_quota_and_a_limit() {
    let rig = Rig::default();
    let mut command = cli(&rig, "doctor --simulate");
    let text = unwrapped(&Process::run(command.env_remove("LD_LIBRARY_PATH")).succeeded().stdout);
    assert!(text.ends_with("Limits hold on the SIMULATED GPU. No real one was tried."), "{text}");
    assert_eq!(text.split(' ').filter(|word| *word == "ok").count(), 11, "{text}");
    assert!(text.contains("its 256 MiB of data was intact"), "{text}");
    let record = rig.machine.record();
    let children: Vec<_> = record.processes.iter().map(|process| &process.gpus[0]).collect();
    assert!(children.iter().any(|child| (GIB - 32 * MIB..=GIB).contains(&child.peak_bytes)));
    assert_eq!(children.iter().filter(|child| child.busy_ns > 0).count(), 2);
    assert!(record.processes.iter().all(|process| !process.alive));
}

#[test]
fn a_library_that_limits_nothing_is_found_out() {
    let rig = Rig::default();
    let idle = fs::read(rig.compile("bench/idle_shim", &["-shared", "-fPIC"])).unwrap();
    Doctor::run(&mut with_library(&rig, Some(&idle)))
        .says("quota", "failed", &["got 1.5 GiB", "reinstall"])
        .says("limit", "failed", &["under a limit of", "reinstall"]);
}

#[test]
fn a_driver_that_cannot_swap_is_only_a_note() {
    let rig = Rig::new(&Spec { checkpoint_broken: true, ..Spec::default() });
    let doctor = Doctor::run(&mut cli(&rig, ""));
    assert_eq!(
        doctor.says("swap", "note", &["trial swap failed", "error 304"]).0["is_proven"],
        true
    );
}

#[test]
fn a_missing_or_damaged_library() {
    let rig = Rig::default();
    Doctor::run(&mut with_library(&rig, None))
        .says("library", "failed", &["is missing", "install"])
        .says("driver", "ok", &["CUDA 13.0"])
        .says("quota", "skipped", &[]);
    quick(with_library(&rig, Some(b"junk"))).says(
        "library",
        "failed",
        &["does not load", "install"],
    );
}

#[test]
fn a_driver_that_does_not_start() {
    let rig = Rig::default();
    quick(cli(&rig, "")).says("driver", "failed", &["error 100", "CUDA_VISIBLE_DEVICES"]);
    for (code, advice) in [(34, "stubs"), (802, "fabricmanager"), (803, "reboot"), (999, "dmesg")] {
        rig.machine.inject(Fault::calls("cuInit", code, 1));
        Doctor::run(&mut cli(&rig, "")).says("driver", "failed", &[&code.to_string(), advice]);
    }
    for library in ["libcuda.so.1", "libnvidia-ml.so.1"] {
        fs::remove_file(rig.driver_dir().join(library)).unwrap();
        fs::write(rig.driver_dir().join(library), "junk").unwrap();
    }
    Doctor::run(&mut cli(&rig, ""))
        .says("driver", "failed", &["does not load", "install NVIDIA's driver", "--simulate"])
        .says("nvml", "warning", &["by estimate", "nvidia-smi"]);
}

#[test]
fn a_driver_that_crashes_or_offers_what_the_shim_cannot_hold() {
    let rig = Rig::default();
    let odd = rig.compile("advise/bad_driver", &["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]);
    fs::rename(odd, rig.driver_dir().join("libcuda.so.1")).unwrap();
    let with = |fault| Doctor::run(cli(&rig, "").env("FAULT", fault));
    with("crash").says("driver", "failed", &["crashed", "dmesg"]);
    with("unknown").says(
        "hooks",
        "failed",
        &["cuMemAlloc", "escape the limits", "upgrade gpufrac"],
    );
    with("mps").says("driver", "warning", &["MPS", "quit"]).says("hooks", "ok", &[]);
    with("newer").says("driver", "warning", &["CUDA 99.0", "upgrade gpufrac"]);
    let sizes = ["--kv-cache-memory-bytes", "--max-total-tokens", "--ctx-size", "OLLAMA_CONTEXT"];
    with("integrated").says("driver", "ok", &[]).says("sizes", "warning", &sizes);
    let text = Process::run(cli(&rig, "doctor").env("FAULT", "none")).stdout;
    assert!(!text.contains("integrated"), "{text}");
    assert!(text.contains("an odd [2J GPU") && text.contains("to do: "), "{text}");
}

/// Holds that much on one GPU, beside its context, until it is dropped.
fn hog(rig: &Rig, gpu: &str, mib: u32) -> Process {
    let mut command = rig.bare(job(rig));
    command.env("CUDA_VISIBLE_DEVICES", gpu).args(format!("hold {mib} say 0 await 0").split(' '));
    let mut hog = Process::start(&mut command);
    hog.line();
    hog
}

/// The GPUs on which kernels have run.
fn worked_on(rig: &Rig) -> Vec<usize> {
    let record = rig.machine.record();
    let has_work = |gpu: &usize| record.processes.iter().any(|it| it.gpus[*gpu].busy_ns > 0);
    (0..record.gpus.len()).filter(has_work).collect()
}

#[test]
fn it_passes_over_a_full_card_and_says_what_each_has_free_when_all_are() {
    let rig = Rig::new(&Spec { gpus: 2, memory_bytes: 2 * GIB, ..Spec::default() });
    let _first = hog(&rig, "0", 800);
    Doctor::run(&mut cli(&rig, ""))
        .says("gpu", "ok", &["run on GPU 1"])
        .says("quota", "ok", &[])
        .says("swap", "note", &["was not tried", "4 GiB free"]);
    assert_eq!(worked_on(&rig), [1]);
    Doctor::run(cli(&rig, "").env("CUDA_VISIBLE_DEVICES", "0")).says(
        "gpu",
        "failed",
        &["unset CUDA_VISIBLE_DEVICES, since GPU 1 has room"],
    );

    let _second = hog(&rig, "1", 1000);
    Doctor::run(&mut cli(&rig, ""))
        .says("gpu", "failed", &["1 GiB doesn't fit", "GPU 0 has 7", "MiB free, GPU 1 has 5"])
        .says("hooks", "ok", &[])
        .says("quota", "skipped", &[]);
}

#[test]
fn without_nvml_a_full_card_is_not_taken_for_a_quota() {
    let rig = Rig::new(&Spec { memory_bytes: 2 * GIB, ..Spec::default() });
    let _hog = hog(&rig, "0", 800);
    let nvml = rig.driver_dir().join("libnvidia-ml.so.1");
    fs::remove_file(&nvml).unwrap();
    fs::write(nvml, "junk").unwrap();
    Doctor::run(&mut cli(&rig, "")).says("gpu", "ok", &["the first GPU"]).says(
        "quota",
        "failed",
        &["ran out of memory", "1 GiB free"],
    );
}

#[test]
fn it_keeps_out_of_granted_memory_where_it_can() {
    let rig = Rig::new(&Spec { gpus: 2, ..Spec::default() });
    let _daemon = start_daemon(&rig, "[tenants.all]\nfraction = 1\ngpu = 0\n");
    Doctor::run(&mut cli(&rig, "")).says("gpu", "ok", &["run on GPU 1"]).says("quota", "ok", &[]);
    assert_eq!(worked_on(&rig), [1]);
}

#[test]
fn a_user_is_tried_where_their_grant_fits_or_told_that_it_fits_nowhere() {
    const ALICE: u32 = 1001;
    let rig = Rig::new(&Spec { gpus: 3, memory_bytes: 24 * GIB, ..Spec::default() });
    let Some(root) = PrivateRoot::new(&rig) else { return };
    let gpus = rig.machine.record().gpus;
    let grant = |name: &str, owner_uid, gpu: usize, gib| {
        let memory_bytes = Some(Sourced::new(Bytes(gib * GIB), Source::Grant));
        let (name, gpu) = (name.parse().unwrap(), gpus[gpu].uuid.parse().unwrap());
        Grant { name, gpu, owner_uid, limits: Limits { memory_bytes, ..Limits::default() } }
    };
    // Alice may use the first two GPUs, of which others are granted this much.
    let publish = |taken: [u64; 2]| {
        let on =
            |gpu| [grant("user:alice", Some(ALICE), gpu, 8), grant("big", None, gpu, taken[gpu])];
        let grants = Grants { entries: [on(0), on(1)].concat(), ..Grants::default() };
        Folder::locate(Some(&root.outside(Folder::SYSTEM))).publish_grants(&grants).unwrap();
    };
    let as_alice = |command: &mut Command| root.enter_as(ALICE, command.env_remove("GPUFRAC_DIR"));
    let doctor = || Doctor::run(&mut as_alice(&mut cli(&rig, "")));

    publish([19, 16]);
    doctor().says("gpu", "ok", &["run on GPU 1"]).says("quota", "ok", &[]);
    assert_eq!(worked_on(&rig), [1]);
    publish([19, 24]);
    let said = [
        "user:alice's grant of 8 GiB doesn't fit",
        "GPU 0 has 5 GiB free, GPU 1 has 0 B free",
        "leave out: GPU 2",
    ];
    doctor().says("gpu", "failed", &said).says("quota", "skipped", &[]);

    publish([1, 16]);
    let mut notebook = rig.tenant(job(&rig), "");
    let mut notebook = Process::start(&mut as_alice(notebook.args(["say", "0", "await", "0"])));
    notebook.line();
    doctor().says("gpu", "ok", &["run on GPU 1"]).says("quota", "ok", &[]);
}

#[test]
fn a_folder_that_cannot_be_used_or_trusted() {
    let rig = Rig::default();
    let table = rig.table_dir();
    fs::write(&table, "").unwrap();
    quick(cli(&rig, "")).says("folder", "failed", &["cannot use", "GPUFRAC_DIR"]);
    fs::remove_file(&table).unwrap();
    fs::create_dir(&table).unwrap();
    fs::set_permissions(&table, Permissions::from_mode(0o777)).unwrap();
    quick(cli(&rig, "")).says("folder", "warning", &["any user can delete", "chmod +t"]);
    fs::write(table.join("grants"), "").unwrap();
    fs::set_permissions(table.join("grants"), Permissions::from_mode(0o666)).unwrap();
    quick(cli(&rig, "")).says("folder", "failed", &["is ignored", "restart the daemon"]);
    let newer = [b"gpufracL".as_slice(), &[9; 8]].concat();
    fs::write(table.join(format!("{}.live", rig.machine.record().gpus[0].uuid)), newer).unwrap();
    quick(cli(&rig, "")).says("folder", "failed", &["newer gpufrac"]);
}

#[test]
fn other_users_private_folders_get_the_command_that_makes_one_for_all() {
    const FIX: &str = "install -d -m 1777 /run/gpufrac";
    let rig = Rig::default();
    let Some(root) = PrivateRoot::new(&rig) else { return };
    let after = |script| quick(root.enter_after(script, cli(&rig, "").env_remove("GPUFRAC_DIR")));
    after("mkdir /dev/shm/gpufrac-sim-1001").says("folder", "ok", &["only this user's"]);
    after("mkdir /dev/shm/gpufrac-1001").says("folder", "warning", &["gpufrac-1001", FIX]);
    after(FIX).says("folder", "ok", &["/run/gpufrac"]);
}

#[test]
fn a_daemon_that_has_granted_everything_then_hangs_then_dies() {
    let rig = Rig::default();
    let daemon = start_daemon(&rig, "[tenants.all]\nfraction = 1\n");
    Doctor::run(&mut cli(&rig, ""))
        .says("daemon", "ok", &[&format!("PID {} answers", daemon.pid())])
        .says("quota", "ok", &[]);
    let granted = quick(rig.tenant(gpufrac(), "TENANT=all"));
    granted.says("shell", "ok", &["limited, as tenant all", "the daemon's grant"]);
    daemon.signal(libc::SIGSTOP);
    quick(cli(&rig, "")).says("daemon", "failed", &["does not answer", "restart it"]);
    drop(daemon);
    quick(cli(&rig, "")).says("daemon", "warning", &["has stopped", "systemctl start"]);
}

#[test]
fn it_says_whether_the_shell_is_limited() {
    let rig = Rig::default();
    let shell = |settings| rig.tenant(gpufrac(), settings);
    quick(cli(&rig, "")).says("shell", "ok", &["not limited"]);
    quick(shell("")).says("shell", "ok", &["no limit is set"]);
    quick(shell("MEMORY=4GiB")).says(
        "shell",
        "ok",
        &["each program", "4 GiB from the environment"],
    );
    quick(shell("MEMORY=4GiB MODE=observe")).says("shell", "warning", &["observed", "enforce"]);
    quick(shell("MEMORY=lots")).says("shell", "failed", &["GPUFRAC_MEMORY=lots", "correct"]);
    let [mut unloaded, mut misplaced] = ["FRACTION=0.2"; 2].map(shell);
    unloaded.env_remove("LD_PRELOAD");
    quick(unloaded).says("shell", "warning", &["run unlimited", "library-path"]);
    misplaced.env("LD_PRELOAD", "/nowhere/libgpufrac.so");
    quick(misplaced).says("shell", "failed", &["did not load", "library-path"]);
}

#[test]
fn it_leaves_alone_the_jobs_of_a_tenant_that_it_would_have_to_join() {
    let rig = Rig::default();
    let Some(root) = PrivateRoot::new(&rig) else { return };
    let settings = "GPUFRAC_TENANT=box\nGPUFRAC_MEMORY=8GiB\nGPUFRAC_DIR=/run/table\n";
    fs::write(root.outside("/etc/gpufrac/env"), settings).unwrap();
    let mut job = rig.bare(job(&rig));
    job.args("say 0 await 0".split(' ')).env("LD_PRELOAD", shim());
    let mut job = Process::start(&mut root.enter(&job));
    job.line();
    Doctor::run(&mut root.enter(&cli(&rig, ""))).says("gpu", "skipped", &["join tenant box"]);
    job.finish().succeeded();
    Doctor::run(&mut root.enter(&cli(&rig, ""))).says("quota", "ok", &[]);

    fs::write(root.outside("/etc/ld.so.preload"), "/nowhere/libgpufrac.so\n").unwrap();
    quick(root.enter(&cli(&rig, ""))).says(
        "library",
        "failed",
        &["ld.so.preload", "preload enable"],
    );
}
