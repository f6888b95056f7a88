//! A job's own amounts travel with it, and hold whenever no grant does.

use super::trees::Parent;
use super::*;
use gpufrac_tests::{eventually, gpufrac};
use std::fs;

fn command(lab: &Lab, words: &str) -> Command {
    let mut command = lab.rig.bare(gpufrac());
    command.args(words.split(' '));
    command
}

fn start_daemon(lab: &Lab) -> Process {
    let config = lab.rig.dir().join("daemon.toml");
    fs::write(&config, "[metrics]\nlisten = 'off'").unwrap();
    let daemon = Process::start(command(lab, "daemon --config").arg(config));
    let socket = lab.rig.table_dir().join("control.sock");
    eventually("the daemon", || std::os::unix::net::UnixStream::connect(&socket).ok());
    daemon
}

const AMOUNTS: &str = "--memory 2000M --compute 0.1 --compute-limit 0.2";
const HELD: &str = "quota=2000 share=0.1 limit=0.2";

#[test]
fn a_job_grows_by_set_and_falls_back_on_its_own_amounts_however_its_grant_is_lost() {
    for way in ["remove", "state", "folder"] {
        let lab = Lab::new();
        let daemon = start_daemon(&lab);
        let mut job =
            Parent::new(&lab, &mut command(&lab, &format!("run --tenant job {AMOUNTS} -- sh")));
        let mut running = job.open("PROBE");
        expect_info(&mut running, HELD);
        Process::run(&mut command(&lab, "set job --memory 3000M --compute-limit 0.5")).succeeded();
        expect_info(&mut running, "quota=3000 limit=0.5");

        let _daemon = if way == "remove" {
            Process::run(&mut command(&lab, "remove job")).succeeded();
            daemon
        } else {
            drop(daemon);
            let lost = lab.rig.table_dir().join(if way == "state" { "state" } else { "" });
            fs::remove_dir_all(lost).unwrap();
            start_daemon(&lab)
        };
        eventually("the fallback", || running.ask("query 0").contains("quota=2000").then_some(()));
        expect_info(&mut running, HELD);
        let mut later = job.open(&format!("{} run -- PROBE", gpufrac().display()));
        eventually("both to meet", || later.ask("query 0").contains("used=1000").then_some(()));
        expect(&mut later, &[("alloc 1002", "2"), ("alloc 1000", "0")]);
    }
}

#[test]
fn its_amounts_hold_on_another_node_and_after_it_has_reset_its_resource_limits() {
    let (lab, node) = (Lab::new(), Lab::on(&Spec::default()));
    let _daemon = start_daemon(&lab);
    Process::run(&mut command(&lab, &format!("set chat {AMOUNTS}"))).succeeded();
    for flags in [AMOUNTS, "--tenant chat"] {
        let words = format!("run {flags} -- prlimit --locks=unlimited sh");
        let mut job = Parent::new(&lab, &mut command(&lab, &words));
        let there =
            node.rig.machine.env().into_iter().map(|it| format!("{}={:?}", it.0.display(), it.1));
        let there = format!(
            "{} GPUFRAC_DIR={:?}",
            there.collect::<Vec<_>>().join(" "),
            node.rig.table_dir()
        );
        let mut task =
            job.open(&format!("env -u CUDA_VISIBLE_DEVICES {there} SLURM_JOB_ID=1 PROBE"));
        expect_info(&mut task, HELD);
    }
}

#[test]
fn a_process_that_only_named_its_tenant_keeps_the_grant_that_it_started_with() {
    let lab = Lab::new();
    publish(&lab.rig.table_dir(), [lab.grant_of("chat", None, "MEMORY=2000M COMPUTE_LIMIT=0.2")]);
    let mut server = lab.open("TENANT=chat");
    publish(&lab.rig.table_dir(), []);
    expect(&mut server, &[("alloc 1502", "2"), ("alloc 1500", "0")]);
    expect_info(&mut server, "limit=0.2");
}
