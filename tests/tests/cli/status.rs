use super::*;
use gpufrac_bench::load::{Load, Shape};
use serde_json::json;

#[track_caller]
fn text(rig: &Rig) -> String {
    let text = Process::run(&mut cli(rig, "status --interval-ms 0")).succeeded().stdout;
    assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
    text
}

fn break_nvml(rig: &Rig) {
    let library = rig.driver_dir().join("libnvidia-ml.so.1");
    std::fs::remove_file(&library).unwrap();
    std::fs::write(library, "not a library").unwrap();
}

#[test]
fn it_shows_each_value_with_its_source_and_a_dead_tenant_disappears() {
    let rig = rig();
    let _daemon =
        start_daemon(&rig, "tenants.chat = { gpu = 0, fraction = 0.5, priority = 'high' }");
    let mut job = Job::run(&rig, "--tenant chat --memory 4G --compute-limit 0.8");
    assert_eq!([job.process.ask("2048"), job.process.ask("2048")], [GRANTED, OUT_OF_MEMORY]);
    let other = Job::start(&mut rig.tenant(program(&rig), "FRACTION=0.1"));

    let tenant = status(&rig)["gpus"][0]["tenants"][0].take();
    let settings = json!({
        "memory_bytes": { "value": 4 * GIB, "source": "environment" },
        "compute": { "value": 0.5, "source": "grant" },
        "compute_limit": { "value": 0.8, "source": "environment" },
        "priority": { "value": "high", "source": "grant" },
        "mode": { "value": "enforce", "source": "default" },
    });
    assert_eq!(tenant["settings"], settings);
    assert_eq!((&tenant["promised_share"], &tenant["refusals"]), (&json!(0.5), &json!(1)));
    assert_eq!(tenant["processes"][0]["command"], "cli_tenant");
    let held = rig.machine.record().process(job.process.pid(), 0).bytes;
    assert!(tenant["used_bytes"].as_u64().unwrap().abs_diff(held) < 64 << 20, "{tenant} {held}");
    assert!(text(&rig).contains("grant: share 50.0%, high priority"));

    let tenants = || status(&rig)["gpus"][0]["tenants"].as_array().unwrap().len();
    assert_eq!(tenants(), 2);
    drop(other);
    assert_eq!(tenants(), 1);
}

#[test]
fn the_share_received_is_what_the_gpu_gave() {
    let rig = rig();
    let _idle = Job::run(&rig, "--fraction 0.1");
    let mut command = cli(&rig, "run --tenant busy --compute-limit 0.4 --");
    let mut load = Load::spawn(command.arg(gpufrac()), &Shape::saturating(2_000_000)).unwrap();
    load.go().unwrap();
    let before = rig.machine.record();
    let tenants =
        json(&mut cli(&rig, "status --json --interval-ms 2000"))["gpus"][0]["tenants"].take();
    let after = rig.machine.record();
    let busy_ns = after.process(load.pid(), 0).busy_ns - before.process(load.pid(), 0).busy_ns;
    let given = busy_ns as f64 / (after.now_ns - before.now_ns) as f64;
    let received = tenants[1]["received_share"].as_f64().unwrap();
    assert!(given > 0.1 && (received - given).abs() < 0.1, "{received} against {given}");
    assert!(tenants[1]["throttled_seconds"].as_f64().unwrap() > 0.0);
    assert_eq!(tenants[0]["received_share"], 0.0);
}

/// Starts a tenant with no share and no limit that is busy for about 40% of the time.
fn partly_busy(rig: &Rig) -> Load {
    let mut command = rig.tenant(gpufrac(), "TENANT=busy MEMORY=4G");
    let mut load = Load::spawn(&mut command, &Shape::phases(4, 10_000_000, 60_000_000)).unwrap();
    load.go().unwrap();
    load
}

#[test]
fn an_unlimited_tenant_reports_how_busy_it_is() {
    let rig = rig();
    let load = partly_busy(&rig);
    let before = rig.machine.record();
    let tenant =
        json(&mut cli(&rig, "status --json --interval-ms 3000"))["gpus"][0]["tenants"][0].take();
    let after = rig.machine.record();
    let busy_ns = after.process(load.pid(), 0).busy_ns - before.process(load.pid(), 0).busy_ns;
    let given = busy_ns as f64 / (after.now_ns - before.now_ns) as f64;
    let received = tenant["received_share"].as_f64().unwrap();
    assert!((0.15..0.45).contains(&given), "{given}");
    assert!((received - given).abs() < 0.08, "{received} against {given}");
    assert_eq!(tenant["borrowed_share"], 0.0);
}

#[test]
fn with_a_daemon_it_shows_shares_received_without_waiting() {
    let rig = rig();
    let _load = partly_busy(&rig);
    let received = || status(&rig)["gpus"][0]["tenants"][0]["received_share"].as_f64();
    assert_eq!(received(), None);
    let daemon = start_daemon(&rig, "[tenants]");
    eventually("a share", || received().filter(|share| (0.1..0.6).contains(share)));
    // A stopped daemon's readings age, so the interval shows that `status` took none of its own.
    rig.machine.frozen(|| {
        daemon.signal(libc::SIGSTOP);
        std::thread::sleep(std::time::Duration::from_secs(2));
    });
    let plain = json(&mut cli(&rig, "status --json"));
    assert!(plain["interval_seconds"].as_f64().unwrap() > 1.9, "{plain}");
    drop(daemon);
    assert_eq!(received(), None);
}

#[test]
fn a_fraction_becomes_bytes_on_a_mig_device_and_where_nvml_reports_no_memory() {
    for (mig_uuid, nvml_memory_unsupported) in [(true, false), (false, true), (true, true)] {
        let card = Spec { memory_bytes: 40 * GIB, ..Spec::default() };
        let rig = Rig::new(&Spec { mig_uuid, nvml_memory_unsupported, ..card });
        let mut job = Job::run(&rig, "--fraction 0.1");
        assert_eq!(job.total_bytes, 4 * GIB);
        assert_eq!([job.process.ask("2048"), job.process.ask("2048")], [GRANTED, OUT_OF_MEMORY]);
        let gpu = status(&rig)["gpus"][0].take();
        assert_eq!(gpu["tenants"][0]["quota_bytes"], 4 * GIB, "{gpu}");
        assert_eq!(gpu["uuid"].as_str().unwrap().starts_with("MIG-"), mig_uuid);
    }
}

#[test]
fn a_process_outside_the_table_is_unmanaged_with_its_memory() {
    let rig = rig();
    let _tenant = Job::run(&rig, "--fraction 0.1");
    let path = program(&rig);
    let mut unmanaged = Job::start(&mut rig.bare(&path));
    assert_eq!(unmanaged.process.ask("1024"), GRANTED);
    let pid = unmanaged.process.pid();
    let listed_bytes = rig.machine.record().process(pid, 0).listed_bytes;
    let gpu = status(&rig)["gpus"][0].take();
    let user = gpu["tenants"][0]["processes"][0]["user"].as_str().unwrap();
    let wanted = json!([{
        "pid": pid, "command": "cli_tenant", "command_line": [path], "user": user,
        "used_bytes": listed_bytes,
    }]);
    assert_eq!((&gpu["unmanaged"], &gpu["unmanaged_is_uncertain"]), (&wanted, &json!(false)));
    assert!(text(&rig).contains(&format!("Unmanaged: {pid} cli_tenant (1.51 GiB)")));
}

#[test]
fn foreign_pids_are_not_passed_off_as_unmanaged() {
    let rig = Rig::new(&Spec { nvml_foreign_pids: true, ..Spec::default() });
    let mut job = Job::run(&rig, "--fraction 0.1");
    assert_eq!(job.process.ask("64"), GRANTED);
    assert!(text(&rig).contains("these may be tenants'"));
}

#[test]
fn it_says_when_shares_act_as_weights() {
    let rig = rig();
    let _first = Job::run(&rig, "--compute 0.9");
    assert!(!text(&rig).contains("act as weights"));
    let _second = Job::run(&rig, "--compute 0.6");
    assert!(text(&rig).contains("act as weights"));
    assert_eq!(status(&rig)["gpus"][0]["tenants"][0]["promised_share"], 0.6);
}

#[test]
fn it_needs_no_table_and_no_nvml_and_creates_nothing() {
    let (empty, used) = (rig(), rig());
    assert!(text(&empty).contains("No tenants."));
    break_nvml(&empty);
    assert_eq!(status(&empty)["gpus"], json!([]));
    assert!(text(&empty).contains("No NVML"));
    assert!(!empty.table_dir().exists());

    let _job = Job::run(&used, "--fraction 0.1");
    break_nvml(&used);
    let gpu = status(&used)["gpus"][0].take();
    assert_eq!(
        (&gpu["tenants"][0]["quota_bytes"], &gpu["unmanaged"]),
        (&json!(4 * GIB), &Value::Null)
    );
}

#[test]
fn one_damaged_file_does_not_hide_the_other_gpus() {
    let rig = rig();
    let _job = Job::run(&rig, "--fraction 0.1");
    let uuid = &rig.machine.record().gpus[1].uuid;
    std::fs::create_dir(rig.table_dir().join(format!("{uuid}.live"))).unwrap();
    let gpus = status(&rig)["gpus"].take();
    assert!(gpus[1]["error"].as_str().unwrap().contains("cut short"));
    assert_eq!(gpus[0]["tenants"][0]["quota_bytes"], 4 * GIB);
}

#[test]
fn labels_are_shown_as_typed_but_cannot_redraw_the_terminal() {
    let rig = rig();
    let _daemon = start_daemon(&rig, "[tenants]");
    let set = "set chat --memory 1G --label by=O'Brien\\\"x\u{202e}";
    Process::run(&mut cli(&rig, set)).succeeded();
    eventually("the label", || text(&rig).contains("labels: by=O'Brien\\\"x?").then_some(()));
}
