//! The most that a daemon takes works, and one more is refused with nothing lost.

use super::*;
use gpufrac_policy::MAX_GPUS;

#[test]
fn one_tenant_can_name_the_most_gpus_by_uuid_in_every_list() {
    let rig = Rig::new(&Spec { gpus: MAX_GPUS, ..Spec::default() });
    let _daemon = start_daemon(&rig, NO_TENANTS);
    let uuids: Vec<_> = rig.machine.record().gpus.into_iter().map(|gpu| gpu.uuid).collect();
    let list = |amount| String::from_iter(uuids.iter().map(|uuid| format!("{uuid}={amount},")));
    let (third, gpus) = (list("1/3"), uuids.join(","));
    let flags = format!("--fraction {third} --compute {third} --compute-limit {third}");
    let mut run = cli(&rig, &format!("run --gpu {gpus} {flags} --memory {} --", list("4GiB")));
    let job = Job::start(run.env("CUDA_VISIBLE_DEVICES", &gpus).arg(program(&rig)));
    assert_eq!((job.total_bytes, granted(&rig).len()), (4 * GIB, MAX_GPUS));
    assert_eq!(status(&rig)["gpus"][MAX_GPUS - 1]["tenants"].as_array().unwrap().len(), 1);
}

#[test]
fn sixteen_gpus_in_seven_parts_each_are_within_the_limit_and_nineteen_are_not() {
    let layout = "{version: v1, mig-configs: [{devices: all, mig-enabled: true, mig-devices: {1g.10gb: 7}}]}";
    let partitioned = |gpus| {
        let rig = Rig::new(&Spec { gpus, ..Spec::default() });
        fs::write(rig.dir().join("mig.yaml"), layout).unwrap();
        Process::run(cli(&rig, "mig apply -f").arg(rig.dir().join("mig.yaml"))).succeeded();
        rig
    };
    let rig = partitioned(16);
    let _daemon = start_daemon(&rig, "tenants.a.fraction = 0.5");
    assert_eq!(granted(&rig).len(), 112);

    let rig = partitioned(19);
    let refused = Process::run(&mut with_config(&rig, "daemon", NO_TENANTS));
    assert_refused(&refused, 1, "has 133 GPUs and MIG devices, and gpufrac manages 128 at most");
}

#[test]
fn a_daemon_at_its_limit_refuses_new_grants_and_jobs_and_still_changes_the_old() {
    let rig = rig();
    let daemon = start_daemon(&rig, NO_TENANTS);
    ok(&rig, "set t0 --memory 1m");
    drop(daemon);
    let path = rig.table_dir().join("state/grants.json");
    let mut stored: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    let copy = |number| {
        let mut grant = stored["grants"][0].clone();
        grant["name"] = json!(format!("t{number}"));
        grant
    };
    stored["grants"] = (0..4096).map(copy).collect();
    fs::write(&path, stored.to_string()).unwrap();

    let _daemon = start_daemon(&rig, NO_TENANTS);
    let requests = [
        ("set new --memory 1m", 1),
        ("run --memory 1m true", 125),
        ("run --wait --fraction 1 true", 125),
    ];
    for (words, code) in requests {
        let refused = Process::run(&mut cli(&rig, words));
        assert_refused(&refused, code, "the daemon may have 4096 grants and jobs at most");
    }
    assert_eq!(granted(&rig).len(), 4096);
    for words in ["set t1 --memory 2m", "remove t0", "set new --memory 1m"] {
        ok(&rig, words);
    }
}

#[test]
fn a_grant_that_the_shims_file_has_no_room_for_is_refused() {
    let rig = rig();
    let most = gpufrac_table::MAX_GRANTS;
    let tenants = (0..most / 2).map(|number| format!("tenants.t{number}.memory = '1m'\n"));
    let _daemon = start_daemon(&rig, &String::from_iter(tenants));
    let (status, answer) = http(&rig, "PUT /v1/grants/new", r#"{"memory": "1m"}"#);
    assert!(answer["error"].as_str().unwrap().contains("16384 grants at most"), "{answer}");
    assert_eq!((status, granted(&rig).len()), (409, most));
    assert_eq!(http(&rig, "GET /v1/grants/new", "").0, 404);
    ok(&rig, "set t1 --memory 2m");
}

#[test]
fn a_grant_has_eight_short_labels_at_most() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    let put = |count: usize, bytes| {
        let labels = (0..count).map(|key| (key.to_string(), json!("x".repeat(bytes))));
        let body = json!({ "memory": "1G", "labels": Value::from_iter(labels) });
        http(&rig, "PUT /v1/grants/a", &body.to_string())
    };
    let (status, kept) = put(8, 253);
    assert_eq!([status, put(9, 1).0, put(1, 254).0], [200, 400, 400]);
    assert_eq!(http(&rig, "GET /v1/grants/a", "").1, kept);
}
