//! Programs on MIG devices: fractions of one, and one to itself.

use crate::{Host, Job};
use gpufrac_bench::load::{Length, Load, Shape};
use gpufrac_tests::{Process, eventually, gpufrac};
use std::time::Duration;

const OUT_OF_MEMORY: &str = "2";

#[test]
fn two_tenants_split_an_instance_that_the_daemon_places_them_on() {
    let host = Host::with_instances("H100", "3g.40gb 1g.10gb");
    let _daemon = host.daemon("");
    let large = &host.uuids("3g.40gb")[0];
    let mut jobs = ["a", "b"].map(|name| host.job(&format!("--tenant {name} --memory 20224MiB")));
    for job in &mut jobs {
        assert!(job.is_on(large) && job.total_mib == 40_448 / 2);
        assert_eq!([job.process.ask("19000"), job.process.ask("1000")], ["0", OUT_OF_MEMORY]);
        eventually("a refusal that names it", || {
            job.process.stderr().contains(large).then_some(())
        });
    }
    let status = host.json("status --interval-ms 0");
    let shown = status["gpus"].as_array().unwrap().iter().find(|gpu| gpu["uuid"] == **large);
    assert_eq!(shown.unwrap()["tenants"].as_array().unwrap().len(), 2);
    assert!(host.job("--fraction 1").is_on(&host.uuids("1g.10gb")[0]));
}

#[test]
fn shares_hold_inside_an_instance_and_its_neighbour_has_its_own_time() {
    let host = Host::with_instances("H100", "3g.40gb 3g.40gb");
    let instances = host.rig.machine.record().instances;
    let shape = Shape { length: Length::Fixed { ns: 1_000_000 }, burst: 50, ..Shape::default() };
    let mut loads = [(0, "0.25"), (0, "0.75"), (1, "1")].map(|(nth, fraction)| {
        let mut command = host.rig.tenant(gpufrac(), &format!("FRACTION={fraction}"));
        command.env("CUDA_VISIBLE_DEVICES", &instances[nth].uuid);
        let mut load = Load::spawn(&mut command, &shape).unwrap();
        load.ready().unwrap();
        (load, instances[nth].device)
    });
    loads.iter_mut().for_each(|(load, _)| load.go().unwrap());
    eventually("a second in which the shares show", || {
        let before = host.rig.machine.record();
        std::thread::sleep(Duration::from_secs(1));
        let after = host.rig.machine.record();
        let [small, large, apart] = loads.each_ref().map(|(load, device)| {
            let [from, to] = [&before, &after].map(|it| it.process(load.pid(), *device).busy_ns);
            (to - from) as f64 / (after.now_ns - before.now_ns) as f64
        });
        let is_split = (small / (small + large) - 0.25).abs() < 0.08;
        (is_split && small + large + apart > 1.1).then_some(())
    });
}

fn hard_jobs_each_get_an_instance(host: &Host) {
    let [small, large] = ["1g.10gb", "3g.40gb"].map(|name| host.uuids(name).remove(0));
    let first = host.job("--isolation hard");
    assert!(first.is_on(&small) && first.total_mib == 9984);
    let refused = |flags: &str, wanted: &str| {
        let finished = host.run(&format!("run {flags} -- true"));
        assert!(
            finished.status.code() == Some(125) && finished.stderr.contains(wanted),
            "{finished:?}"
        );
    };
    refused("--isolation hard --profile 1g.10gb", &format!("process {}", first.process.pid()));
    refused("--isolation hard --profile 4g.40gb", "gpufrac mig create 4g.40gb");
    refused("--isolation hard --memory 41GiB", "no MIG instance would do");
    refused("--isolation hard --fraction 0.5", "sized by --profile or --memory");
    refused(&format!("--gpu {small}"), "to itself");

    // It has no context, and holds its instance all the same.
    let mut idle = Process::start(&mut host.command("run --isolation hard --memory 1GiB -- cat"));
    assert_eq!(idle.ask("started"), "started");
    host.refused("mig destroy 3g.40gb", &format!("process {} (cat)", idle.pid()));
    let waiter = Process::start(&mut host.job_command("--isolation hard --wait"));
    eventually("it to wait", || waiter.stderr().contains("waiting").then_some(()));
    drop(idle);
    let waiter = Job::started(waiter);
    assert!(waiter.is_on(&large) && waiter.total_mib == 40_448);
    drop(first);
    assert!(host.job("--isolation hard").is_on(&small));
}

/// The compute instance is never a candidate, since it could share its memory.
const PROFILES: &str = "3g.40gb 1c.2g.20gb 1g.10gb";

#[test]
fn hard_isolation_needs_no_daemon_and_no_root() {
    let host = Host::with_instances("H100", PROFILES);
    hard_jobs_each_get_an_instance(&host);
    host.rig.machine.deny_privileges(true);
    assert_eq!(host.job("--isolation hard --memory 10GiB").total_mib, 40_448);
}

#[test]
fn the_daemon_keeps_other_jobs_off_a_hard_jobs_instance() {
    let host = Host::with_instances("H100", PROFILES);
    let _daemon = host.daemon("");
    hard_jobs_each_get_an_instance(&host);
    let _hard = host.job("--isolation hard");
    assert!(host.job("--memory 1GiB").is_on(&host.uuids("1c.2g.20gb")[0]));
}

#[test]
fn a_run_inside_a_hard_job_stays_on_its_instance() {
    let host = Host::with_instances("H100", PROFILES);
    let mut outer = host.command("run --isolation hard -- timeout 600");
    let inner = host.job_command("--memory 2GiB");
    let job = Job::started(Process::start(outer.arg(inner.get_program()).args(inner.get_args())));
    assert!(job.is_on(&host.uuids("1g.10gb")[0]) && job.total_mib == 2048);
}

#[test]
fn a_lost_gpu_is_named_and_keeps_no_hard_job_from_the_others() {
    let host = Host::with_instances("2xH100", "7g.80gb");
    let working = host.uuids("7g.80gb").remove(1);
    host.rig.machine.set_lost(0, true);
    assert!(host.job("--isolation hard").is_on(&working));
    host.refused("mig list", "GPU 0");
    host.refused("power", "GPU 0");
}

#[test]
fn a_cdi_device_names_its_instance_as_cuda_takes_it() {
    let host = Host::with_instances("H100", "3g.40gb");
    let _daemon = host.daemon("tenants.a.fraction = 0.5");
    host.ok("cdi --dir cdi");
    let spec = std::fs::read_to_string(host.rig.dir().join("cdi/gpufrac.json")).unwrap();
    let visible = format!("CUDA_VISIBLE_DEVICES={}", host.uuids("3g.40gb")[0]);
    assert!(spec.contains(&visible), "{spec}");
}
