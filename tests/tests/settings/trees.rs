//! A program and its descendants are one tenant, and a child can be given less.

use super::*;
use gpufrac_tests::{PrivateRoot, gpufrac, shim};
use std::fs;

/// A shell that never uses CUDA, and starts probes when it is asked to.
pub struct Parent<'a> {
    lab: &'a Lab,
    pub shell: Process,
}

impl<'a> Parent<'a> {
    pub fn new(lab: &'a Lab, shell: &mut Command) -> Self {
        Self { lab, shell: Process::start(shell) }
    }

    fn with(lab: &'a Lab, settings: &str) -> Self {
        Self::new(lab, &mut lab.rig.tenant("sh", settings))
    }

    /// Runs `line`, in which `PROBE` is a probe, and gives a process that passes on its talk.
    #[track_caller]
    pub fn open(&mut self, line: &str) -> Process {
        let dir = tempfile::tempdir_in(self.lab.rig.dir()).unwrap().keep();
        let probe = format!("{} <{dir:?}/in >{dir:?}/out", self.lab.probe.display());
        let made = Command::new("mkfifo").args(["-m666", "in", "out"]).current_dir(&dir).status();
        assert!(made.unwrap().success());
        self.shell.send(&format!("{} &", line.replace("PROBE", &probe)));
        open(Command::new("sh").args(["-c", "cat out & exec cat >in"]).current_dir(dir))
    }
}

#[test]
fn a_program_and_its_descendants_share_one_quota_however_they_are_started() {
    let lab = Lab::new();
    let mut program = Parent::with(&lab, "FRACTION=0.4");
    let mut first = program.open("PROBE");
    expect(&mut first, &[("alloc 3000", "0")]);
    for line in [
        "PROBE",
        "setsid sh -c '(sleep 0.1; exec PROBE) & exit'",
        "env -u GPUFRAC_FRACTION PROBE",
        "GPUFRAC_FRACTION=0.9 PROBE",
        // As a Go program would start it, and one that makes up its child's environment.
        "env -u GPUFRAC_TREE PROBE",
        "env -u GPUFRAC_TREE GPUFRAC_FRACTION=0.9 PROBE",
        "env -u GPUFRAC_TREE -u GPUFRAC_FRACTION PROBE",
        "prlimit --locks=unlimited PROBE",
    ] {
        let mut worker = program.open(line);
        expect(&mut worker, &[("total 0", "0 4000"), ("alloc 2", "2"), ("close 0", "0")]);
    }
    let mut apart = lab.open("FRACTION=0.4");
    expect(&mut apart, &[("alloc 3500", "0")]);
}

#[test]
fn an_orphan_stays_in_its_program_and_under_its_limits() {
    let lab = Lab::new();
    let mut program = Parent::with(&lab, "MEMORY=3000M");
    let mut workers =
        ["2000M", "2200M"].map(|size| program.open(&format!("GPUFRAC_MEMORY={size} PROBE")));
    drop(program);
    expect(&mut workers[0], &[("alloc 1500", "0")]);
    expect(&mut workers[1], &[("alloc 502", "2"), ("alloc 500", "0")]);
}

#[test]
fn a_launcher_with_no_limits_and_a_scope_of_process_leave_children_apart() {
    let lab = Lab::new();
    let cases = [
        ("", "GPUFRAC_MEMORY=2000M PROBE"),
        ("MEMORY=2000M SCOPE=process", "PROBE"),
        ("MEMORY=1000M", "GPUFRAC_SCOPE=process GPUFRAC_MEMORY=2000M PROBE"),
        ("MEMORY=2000M", "GPUFRAC_TENANT=$(mktemp -u) PROBE"),
    ];
    for (settings, line) in cases {
        let mut launcher = Parent::with(&lab, settings);
        let mut children = [(); 2].map(|()| launcher.open(line));
        children.iter_mut().for_each(|it| expect(it, &[("alloc 1500", "0"), ("alloc 2", "2")]));
        children.iter_mut().for_each(|it| expect(it, &[("close 0", "0")]));
    }
}

#[test]
fn a_child_is_held_to_its_smaller_amounts_and_counts_against_its_parent() {
    let lab = Lab::new();
    let nested = format!("{} run --memory 1500M -- PROBE", gpufrac().display());
    let mut by_run = lab.rig.bare(gpufrac());
    by_run.args(["run", "--fraction", "0.4", "--", "sh"]);
    for shell in [&mut lab.rig.tenant("sh", "FRACTION=0.4"), &mut by_run] {
        let mut program = Parent::new(&lab, shell);
        let mut parent = program.open("PROBE");
        let mut children = [&*nested, "GPUFRAC_MEMORY=1500M PROBE"].map(|line| program.open(line));
        for child in &mut children {
            expect(child, &[("nvml 0", "0 1500"), ("alloc 1002", "2"), ("alloc 500", "0")]);
            expect_info(child, "quota=1500 used=1000 share=0.4");
        }
        expect_info(&mut parent, "quota=4000 used=2500");
        expect(&mut parent, &[("alloc 1502", "2"), ("alloc 1400", "0")]);
        expect(&mut children[0], &[("alloc 102", "2"), ("alloc 100", "0")]);
        for process in children.iter_mut().chain([&mut parent]) {
            expect(process, &[("close 0", "0")]);
        }
    }
}

#[test]
fn a_child_of_a_full_parent_gets_no_context() {
    let lab = Lab::new();
    let mut program = Parent::with(&lab, "MEMORY=2000M");
    let mut child = program.open("GPUFRAC_MEMORY=1000M PROBE");
    expect(&mut child, &[("close 0", "0")]);
    let mut parent = program.open("PROBE");
    expect(&mut parent, &[("alloc 1200", "0")]);
    expect(&mut child, &[("open 0", "2")]);
}

#[test]
fn a_childs_own_children_share_its_amounts_at_any_depth() {
    let lab = Lab::new();
    let mut shell = lab.rig.tenant("env", "MEMORY=9000M");
    for size in [8000, 7000, 6000, 5000, 4000] {
        shell.arg(format!("GPUFRAC_MEMORY={size}M")).arg("env");
    }
    let mut child = Parent::new(&lab, shell.args(["GPUFRAC_MEMORY=2000M", "sh"]));
    let mut workers = [(); 2].map(|()| child.open("PROBE"));
    expect(&mut workers[0], &[("alloc 800", "0")]);
    expect(&mut workers[1], &[("total 0", "0 2000"), ("alloc 202", "2"), ("alloc 200", "0")]);
}

#[test]
fn a_script_may_replace_its_own_variables_before_it_uses_cuda() {
    let lab = Lab::new();
    let mut script = Process::start(&mut lab.command("MEMORY=1000M"));
    expect(
        &mut script,
        &[("setenv GPUFRAC_MEMORY 3000M", "0"), ("init", "0"), ("total 0", "0 3000")],
    );
}

#[test]
fn workers_share_what_a_script_set_before_it_forked_but_not_what_each_sets_after() {
    const SCRIPT: &str = "
import ctypes, os, sys
def limit(when):
    if sys.argv[1] == when: os.environ['GPUFRAC_MEMORY'] = '2000M'
limit('before')
for _ in range(2):
    done, ready = os.pipe()
    if os.fork() == 0:
        limit('after')
        cuda, word = ctypes.CDLL('libcuda.so.1'), ctypes.c_void_p()
        cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(word), 0), cuda.cuCtxSetCurrent(word)
        print(cuda.cuMemAlloc_v2(ctypes.byref(word), ctypes.c_size_t(1000 << 20)), flush=True)
        os.close(ready), sys.stdin.read(), os._exit(0)
    os.close(ready), os.read(done, 1)
";
    for parent in ["", "MEMORY=9000M"] {
        for (when, answers) in [("before", ["0", "2"]), ("after", ["0", "0"])] {
            let lab = Lab::new();
            let mut command = lab.rig.tenant("env", parent);
            let mut script = Process::start(command.args(["python3", "-c", SCRIPT, when]));
            assert_eq!([script.line(), script.line()], answers, "{parent} {when}");
        }
    }
}

#[test]
fn what_a_child_is_given_outranks_the_variables_that_it_inherits() {
    let lab = Lab::new();
    let mut program = Parent::with(&lab, "MEMORY=8000M");
    for given in ["GPUFRAC_FRACTION=0.2", "CUDA_DEVICE_MEMORY_LIMIT=2000m"] {
        expect(&mut program.open(&format!("{given} PROBE")), &[("total 0", "0 2000")]);
    }
}

#[test]
fn a_job_that_clears_its_environment_stays_in_its_tenant_and_leaves_no_record_behind() {
    let lab = Lab::new();
    let job = |more: &[&str]| {
        let mut command = lab.rig.bare(gpufrac());
        command.args(["run", "--tenant", "job", "--memory", "2000M", "--", "env", "-i"]);
        let kept = [
            ("LD_PRELOAD".into(), shim().into()),
            ("GPUFRAC_DIR".into(), lab.rig.table_dir().into()),
        ];
        for (name, value) in lab.rig.machine.env().into_iter().chain(kept) {
            command.arg([name, value].join("=".as_ref()));
        }
        open(command.args(more).arg(&lab.probe))
    };
    for more in
        [&[][..], &["GPUFRAC_MEMORY=9000M"], &["prlimit", "--locks=unlimited", "timeout", "99"]]
    {
        let mut process = job(more);
        expect_info(&mut process, "quota=2000 tenant=job");
        process.finish();
    }
    let files = fs::read_dir(lab.rig.table_dir()).unwrap();
    assert_eq!(files.count(), 2, "a live file, and the last job's record");
}

#[test]
fn under_the_file_each_of_a_shells_commands_is_one_program() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    fs::write(root.outside("/etc/gpufrac/env"), "GPUFRAC_MEMORY=2000M").unwrap();
    fs::write(root.outside("/etc/ld.so.preload"), shim().to_str().unwrap()).unwrap();
    for (option, answer) in [("+m", "2"), ("-m", "0")] {
        let mut shell = Parent::new(&lab, &mut root.enter(&lab.rig.bare("bash")));
        shell.shell.send(&format!("set {option}"));
        let mut commands = [(); 2].map(|()| shell.open("PROBE"));
        expect(&mut commands[0], &[("alloc 1000", "0")]);
        expect(&mut commands[1], &[("alloc 1000", answer)]);
    }
}

#[test]
fn a_near_miss_of_a_name_stops_cuda_run_and_doctor_and_names_the_right_one() {
    let lab = Lab::new();
    for (slip, meant) in [("FRACTON=0.2", "GPUFRAC_FRACTION?"), ("MEM=4G", "GPUFRAC_MEMORY?")] {
        assert_cannot_start(&mut lab.command(slip), &[slip, meant]);
        for words in [&["run", "--", "true"][..], &["doctor"]] {
            let ended = Process::run(lab.rig.tenant(gpufrac(), slip).args(words));
            assert!(!ended.status.success() && (ended.stdout + &ended.stderr).contains(meant));
        }
    }
    let mut unrelated = lab.open("MEMORY=1000M SERVICE_HOST=10.0.0.1 PORT=tcp://a:1 SWAP=on");
    expect(&mut unrelated, &[("total 0", "0 1000")]);
}
