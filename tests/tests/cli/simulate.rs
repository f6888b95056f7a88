use super::*;
use std::fs;

/// With no driver on the path, and a simulated machine that doesn't exist yet.
fn simulated<'a>(rig: &Rig, command: &'a mut Command) -> &'a mut Command {
    command.env_remove("LD_LIBRARY_PATH").env(gpufrac_sim::DIR_VARIABLE, rig.dir().join("fresh"))
}

#[test]
fn simulated_commands_meet_each_other_and_never_real_tenants() {
    let rig = rig();
    let config = "tenants.chat.memory = '3GiB'";
    let _daemon = serving(simulated(&rig, &mut with_config(&rig, "daemon --simulate", config)));
    let mut run = cli(&rig, "run --simulate --tenant chat");
    let job = Job::start(simulated(&rig, run.arg(program(&rig))));
    assert_eq!(job.total_bytes, 3 * GIB);
    assert!(job.process.stderr().contains("on a simulated GPU"));

    let seen = json(simulated(&rig, &mut cli(&rig, "status --simulate --json --interval-ms 0")));
    assert!(seen["gpus"][0]["name"].as_str().unwrap().contains("simulated"));
    assert_eq!(seen["gpus"][0]["tenants"][0]["processes"][0]["pid"], job.process.pid());
    assert!(!rig.table_dir().exists());
    assert_eq!(rig.machine.record().processes, []);
}

#[test]
fn jobs_that_start_together_make_one_machine() {
    let rig = rig();
    let program = program(&rig);
    let start = |()| {
        let mut run = cli(&rig, "run --simulate --fraction 0.1");
        Process::start(simulated(&rig, run.arg(&program)))
    };
    let mut jobs = [(); 6].map(start);
    jobs.iter_mut().for_each(|job| drop(job.line()));
    let record = gpufrac_sim::Machine::open(&rig.dir().join("fresh")).unwrap().record();
    assert!(jobs.iter().all(|job| record.process(job.pid(), 0).contexts == 1));
}

#[test]
fn a_machine_of_another_version_is_named_and_left_alone() {
    let rig = rig();
    fs::create_dir(rig.dir().join("fresh")).unwrap();
    fs::write(rig.dir().join("fresh/machine"), "old").unwrap();
    let refused = Process::run(simulated(&rig, &mut cli(&rig, "run --simulate echo started")));
    assert_refused(&refused, 125, "remove it to start afresh");
    assert_eq!(fs::read(rig.dir().join("fresh/machine")).unwrap(), b"old");
}
