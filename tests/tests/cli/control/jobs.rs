use super::*;
use gpufrac_sim::Spec;

#[test]
fn a_job_takes_the_gpu_that_it_fits_best_and_is_told_what_is_free_if_none() {
    let rig = rig();
    let _daemon = start_daemon(&rig, "reserve = '2G'\ntenants.chat = { gpu = 1, memory = '30G' }");
    let mut small = Job::run(&rig, "--memory 6GiB");
    assert!(small.is_on(&rig, 1));
    assert_eq!([small.process.ask("5000"), small.process.ask("1000")], [GRANTED, OUT_OF_MEMORY]);
    assert!(rig.machine.record().process(small.process.pid(), 1).peak_bytes <= 6 * GIB);
    let next = Job::run(&rig, "--memory 6GiB --compute 0.6");
    assert!(next.is_on(&rig, 0));

    let run = |flags| Process::run(&mut cli(&rig, &format!("run {flags} echo started")));
    let free =
        "GPU 0 has 32 GiB and 40% of its time free; GPU 1 has 2 GiB and 100% of its time free";
    assert_refused(&run("--memory 33G"), 125, free);
    assert_refused(&run("--memory 3G --compute 0.5"), 125, free);
    assert_refused(&run("--memory 39G --wait"), 125, "could never fit");
    drop(next);
    assert_eq!(run("--memory 38G").succeeded().stdout, "started\n");
}

#[test]
fn it_chooses_among_the_visible_gpus_and_can_take_several() {
    let rig = Rig::new(&Spec { gpus: 4, memory_bytes: 40 * GIB, ..Spec::default() });
    let _daemon = start_daemon(&rig, "tenants.chat.memory = { 0 = '30G', 2 = '35G', 3 = '9G' }");
    let uuids: Vec<_> = rig.machine.record().gpus.into_iter().map(|gpu| gpu.uuid).collect();
    let run = |flags: &str, visible: Option<&str>| {
        let mut command = cli(&rig, &format!("run {flags} printenv CUDA_VISIBLE_DEVICES"));
        Process::run(command.envs(visible.map(|list| ("CUDA_VISIBLE_DEVICES", list))))
    };
    let start = &uuids[3][..uuids[3].len() - 1];
    let cases: [(_, _, &[usize]); 5] = [
        ("--memory 8G", Some("1,3"), &[3]),
        ("--memory 8G", Some(&format!("1,{}", uuids[0])), &[0]),
        ("--memory 8G --gpus 2", None, &[0, 3]),
        ("--memory 1G --gpu 3,1", None, &[3, 1]),
        ("--memory 1=1G,2=2G", None, &[1, 2]),
    ];
    for (flags, visible, gpus) in cases {
        // Until the daemon notices that the last job has ended, its GPU counts as fuller.
        eventually("the last job's grant to go", || (granted(&rig).len() == 3).then_some(()));
        let wanted: Vec<_> = gpus.iter().map(ToString::to_string).collect();
        assert_eq!(run(flags, visible).succeeded().stdout.trim(), wanted.join(","), "{flags}");
    }
    assert!(run("--memory 8G", Some(start)).status.success());
    assert_refused(&run("--memory 8G --gpus 4", None), 125, "no room");
    assert_refused(
        &run("--memory 1G --gpus 3", Some("0,1")),
        125,
        "CUDA_VISIBLE_DEVICES leaves it 2",
    );
    assert_refused(&run("--memory 1G", Some("")), 125, "CUDA_VISIBLE_DEVICES leaves it 0");
}

#[test]
fn a_job_that_joins_a_grant_sees_only_its_gpus_among_the_visible_ones() {
    let rig = Rig::new(&Spec { gpus: 4, ..Spec::default() });
    let daemon = start_daemon(&rig, "tenants.chat = { gpu = [1, 3], memory = '4G' }");
    let run = |visible: &str| {
        let mut command = cli(&rig, "run --tenant chat printenv CUDA_VISIBLE_DEVICES");
        Process::run(command.env("CUDA_VISIBLE_DEVICES", visible))
    };
    let check = || {
        for (given, wanted) in [("0,1", "1"), ("3,2,1", "3,1"), ("3,1", "3,1"), ("", "")] {
            assert_eq!(run(given).succeeded().stdout.trim(), wanted);
        }
        assert_refused(&run("0,2"), 125, "may use no GPU in CUDA_VISIBLE_DEVICES");
    };
    check();
    drop(daemon);
    check();
}

#[test]
fn a_job_in_a_container_or_under_slurm_gets_only_a_gpu_that_it_can_open() {
    let rig = Rig::new(&Spec { gpus: 4, memory_bytes: 40 * GIB, ..Spec::default() });
    let _daemon = start_daemon(&rig, "tenants.chat.memory = { 1 = '9G', 3 = '30G' }");
    // Its driver has the first two of the daemon's GPUs.
    let confined = super::rig();
    for variable in ["NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_ID"] {
        let run = |flags| {
            let mut command = cli(&confined, &format!("run {flags} printenv CUDA_VISIBLE_DEVICES"));
            Process::run(command.env("GPUFRAC_DIR", rig.table_dir()).env(variable, "1"))
        };
        for flags in ["--memory 8G --placement pack", "--tenant chat"] {
            assert_eq!(run(flags).succeeded().stdout.trim(), "1", "{flags}");
        }
        assert_refused(&run("--memory 1G --gpu 3"), 125, "there is no GPU 3");
    }
}

#[test]
fn memory_held_without_a_grant_is_not_given_to_a_job() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    for mut squatter in [rig.bare(program(&rig)), rig.tenant(program(&rig), "MEMORY=35G")] {
        let mut squatter = Job::start(&mut squatter);
        assert_eq!(squatter.process.ask("30000"), GRANTED);
        assert!(Job::run(&rig, "--memory 20G").is_on(&rig, 1));
    }
}

#[test]
fn jobs_that_start_together_never_get_the_same_room() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    let start = |()| Process::start(&mut cli(&rig, "run --fraction 1/3 cat"));
    let jobs = [(); 9].map(start);
    let refused = || jobs.iter().filter(|job| job.stderr().contains("no room")).count();
    eventually("every answer", || (granted(&rig).len() + refused() == 9).then_some(()));
    assert_eq!(refused(), 3);
}

#[test]
fn waiting_jobs_start_in_order_across_a_restart_and_none_overtakes_them() {
    let rig = one_gpu();
    let daemon = start_daemon(&rig, NO_TENANTS);
    let running = Job::run(&rig, "--memory 30G");
    let quitter = waiting(&rig, "--memory 40G", 1);
    let mut large = waiting(&rig, "--tenant large --memory 38G", 2);
    let mut small = waiting(&rig, "--tenant small --memory 5G", 3);
    let hasty = Process::run(&mut cli(&rig, "run --memory 1G true"));
    assert_refused(&hasty, 125, "kept for a waiting job");
    quitter.signal(libc::SIGINT);
    drop(daemon);
    hear(&large, "the daemon is down");
    let _daemon = start_daemon(&rig, NO_TENANTS);

    drop(running);
    assert!(large.line().starts_with(&(38 * GIB).to_string()));
    assert_eq!(http(&rig, "GET /v1/grants/small", "").1["queue_position"], 1);
    drop(large);
    assert!(small.line().starts_with(&(5 * GIB).to_string()));
}

#[test]
fn a_waiting_job_leaves_the_other_gpus_to_others_and_can_be_removed() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    let _running = ["--memory 20G --gpu 0", "--memory 30G --gpu 1"].map(|it| Job::run(&rig, it));
    let large = waiting(&rig, "--tenant large --memory 35G", 1);
    assert!(Job::run(&rig, "--memory 5G").is_on(&rig, 1));
    ok(&rig, "remove large");
    hear(&large, "taken out of the queue");
    assert_eq!(large.finish().status.code(), Some(125));
}

#[test]
fn the_grant_lasts_while_any_descendant_does() {
    let rig = rig();
    let daemon = start_daemon(&rig, NO_TENANTS);
    let (hider, gate) = (rig.compile("daemonise", &[]), rig.dir().join("gate"));
    fs::write(&gate, "").unwrap();
    let mut command = cli(&rig, "run --tenant tree --memory 4G sh -c");
    let mut run = Process::start(command.arg(r#""$0" "$1"; exec cat"#).args([&hider, &gate]));
    assert_eq!(run.line(), "hidden");
    drop(run);
    assert_eq!(http(&rig, "GET /v1/grants/tree", "").1["kind"], "job");
    drop(daemon);
    let _daemon = start_daemon(&rig, NO_TENANTS);
    assert_eq!(http(&rig, "GET /v1/grants/tree", "").0, 200);
    fs::remove_file(gate).unwrap();
    eventually("the grant to go", || granted(&rig).is_empty().then_some(()));
}

#[test]
fn a_named_job_lasts_as_long_as_those_who_join_it() {
    let rig = rig();
    let daemon = start_daemon(&rig, NO_TENANTS);
    let first = Job::run(&rig, "--tenant shared --memory 4G");
    let mut by_run = Process::start(&mut cli(&rig, "run --tenant shared cat"));
    by_run.ask("started");
    drop(first);
    assert_eq!(http(&rig, "GET /v1/grants/shared", "").0, 200);
    let by_variable = Job::start(&mut rig.tenant(program(&rig), "TENANT=shared"));
    drop(by_run);
    assert_eq!(http(&rig, "GET /v1/grants/shared", "").0, 200);
    assert_eq!(by_variable.total_bytes, 4 * GIB);
    drop((daemon, by_variable));
    let _daemon = start_daemon(&rig, NO_TENANTS);
    assert!(granted(&rig).is_empty());
}

#[test]
fn a_name_can_be_used_again_at_once_with_other_amounts() {
    let rig = rig();
    let (_daemon, program) = (start_daemon(&rig, NO_TENANTS), program(&rig));
    for gib in [4, 30, 8, 40] {
        let mut command = cli(&rig, &format!("run --tenant again --memory {gib}G"));
        assert_eq!(Job::start(command.arg(&program)).total_bytes, gib * GIB);
    }
}

#[test]
fn without_the_daemon_a_job_is_still_limited() {
    let rig = rig();
    let queued = Process::run(&mut cli(&rig, "run --wait --memory 4G true"));
    assert_refused(&queued, 125, "need a daemon");
    drop(start_daemon(&rig, NO_TENANTS));
    let job = Job::run(&rig, "--memory 4G");
    assert_eq!(job.total_bytes, 4 * GIB);
    assert!(job.process.stderr().contains("the daemon is down"));
}

#[test]
fn a_job_that_waits_to_join_a_grant_waits_for_the_daemon() {
    let (rig, config) = (rig(), "tenants.chat = { gpu = 1, memory = '4G' }");
    drop(start_daemon(&rig, config));
    let mut job = Process::start(cli(&rig, "run --wait --tenant chat").arg(program(&rig)));
    hear(&job, "waiting for it");
    let _daemon = start_daemon(&rig, config);
    assert!(job.line().starts_with(&(4 * GIB).to_string()));
}
