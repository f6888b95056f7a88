//! Which GPU a job gets, and what counts as free.

use super::*;
use gpufrac_bench::load::{Load, Shape};

fn gpus_of(rig: &Rig, flags: &str, count: usize) -> Vec<usize> {
    let jobs: Vec<_> = (0..count).map(|_| Job::run(rig, flags)).collect();
    let gpus = jobs.iter().map(|job| usize::from(job.is_on(rig, 1))).collect();
    drop(jobs);
    assert_eq!(http(rig, "GET /v1/grants", "").1, json!([]));
    gpus
}

#[test]
fn jobs_without_a_share_are_spread_and_those_with_one_are_packed() {
    let rig = rig();
    let daemon = start_daemon(&rig, NO_TENANTS);
    assert_eq!(gpus_of(&rig, "--memory 2G", 4), [0, 1, 0, 1]);
    assert_eq!(gpus_of(&rig, "--fraction 0.2", 3), [0, 0, 0]);
    assert_eq!(gpus_of(&rig, "--memory 2G --placement pack", 2), [0, 0]);
    assert_eq!(gpus_of(&rig, "--fraction 0.2 --placement spread", 2), [0, 1]);
    drop(daemon);
    let _daemon = start_daemon(&rig, "placement = 'pack'");
    assert_eq!(gpus_of(&rig, "--memory 2G", 2), [0, 0]);
    assert_eq!(gpus_of(&rig, "--memory 2G --placement spread", 2), [0, 1]);
}

#[test]
fn one_busy_tenant_counts_for_more_than_several_idle_ones() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    let on_gpu_1 =
        |_| Job::start(rig.tenant(program(&rig), "MEMORY=1G").env("CUDA_VISIBLE_DEVICES", "1"));
    let _idle: Vec<_> = (0..3).map(on_gpu_1).collect();
    let mut busy =
        Load::spawn(&mut rig.tenant(gpufrac(), "MEMORY=9G"), &Shape::saturating(20_000_000))
            .unwrap();
    assert!(!busy.fill(1 << 30, 8).unwrap().refused);
    busy.go().unwrap();
    // Until the daemon has measured them, all four are taken to be busy.
    eventually("a job to avoid the busy GPU", || {
        (gpus_of(&rig, "--memory 2G", 1) == [1]).then_some(())
    });
}

#[test]
fn set_run_and_status_agree_on_what_is_free() {
    let rig = one_gpu();
    let _daemon = start_daemon(&rig, "tenants.chat = { memory = '4G', compute = 0.25 }");
    let mut squatter = Job::start(&mut rig.tenant(program(&rig), "MEMORY=30G"));
    assert_eq!(squatter.process.ask("25000"), GRANTED);
    let free = status(&rig)["gpus"][0]["grantable_bytes"].as_u64().unwrap();
    assert_eq!(http(&rig, "GET /v1/gpus", "").1[0]["free_bytes"], free);
    let amounts = format!("{} and 75% of its time", gpufrac_policy::Bytes(free));
    assert!(ok(&rig, "status").contains(&format!("Free to grant: {amounts}.")));
    for (words, code) in [("set new --memory BYTES", 1), ("run --memory BYTES true", 125)] {
        let with =
            |bytes: u64| Process::run(&mut cli(&rig, &words.replace("BYTES", &bytes.to_string())));
        assert_refused(&with(free + 1), code, &format!("GPU 0 has {amounts} free"));
        with(free).succeeded();
        Process::run(&mut cli(&rig, "remove new"));
    }
    assert_refused(&Process::run(&mut cli(&rig, "set new --memory 30G")), 1, "--force");
    ok(&rig, "set new --memory 30G --force");
}

#[test]
fn tenants_without_a_share_are_not_each_promised_what_is_left() {
    let rig = rig();
    let tenant = |number| format!("tenants.t{number} = {{ gpu = 0, memory = '2G' }}\n");
    let _daemon = start_daemon(&rig, &(0..13).map(tenant).collect::<String>());
    let _present = ["--tenant t0", "--tenant t1"].map(|flags| Job::run(&rig, flags));
    let tenants = status(&rig)["gpus"][0]["tenants"].take();
    let promised =
        tenants.as_array().unwrap().iter().filter_map(|it| it["promised_share"].as_f64());
    assert_eq!(promised.sum::<f64>(), 1.0);
    let text = ok(&rig, "status");
    assert_eq!((text.matches(" rest ").count(), text.contains("50.0%")), (13, false), "{text}");
}
