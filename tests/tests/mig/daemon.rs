//! The daemon's own layout and limits, and changes made while it runs.

use crate::Host;
use gpufrac_tests::eventually;

const TENANTS: &str = "[tenants]\n\
    a = { instance = '3g.40gb', fraction = 0.25 }\n\
    b = { gpu = 1, instance = 0, fraction = 0.5 }";

fn config(host: &Host) -> String {
    let layout = host.write_layout("layout.yaml", "3g.40gb: 1, 2g.20gb: 1");
    format!("mig.layout = {layout:?}\npower.budget = '1000W'\n{TENANTS}")
}

#[test]
fn the_configured_layout_and_limits_come_back_after_a_reboot() {
    let host = Host::new("2xH100");
    let machine = &host.rig.machine;
    for _ in 0..2 {
        assert_eq!((host.layout(1).as_str(), machine.power_limit_mw(1)), ("off", 700_000));
        let daemon = host.daemon(&config(&host));
        assert_eq!([host.layout(0), host.layout(1)], ["2g.20gb 3g.40gb"; 2]);
        assert_eq!([0, 1].map(|gpu| machine.power_limit_mw(gpu)), [500_000; 2]);
        let [a, b] = ["a", "b"].map(|name| host.job(&format!("--tenant {name}")));
        assert!(a.is_on(&host.uuids("3g.40gb")[0]) && a.total_mib == 40_448 / 4);
        assert!(b.is_on(&host.uuids("2g.20gb")[1]) && b.total_mib == 20_096 / 2);
        drop((a, b, daemon));
        machine.reboot();
    }
}

#[test]
fn a_restart_disturbs_no_job_and_a_blocked_layout_is_logged() {
    let host = Host::with_instances("A30", "4g.24gb");
    let (job, before) = (host.job(""), host.uuids("4g.24gb"));
    for (devices, is_blocked) in [("4g.24gb: 1", false), ("2g.12gb: 2", true)] {
        let daemon =
            host.daemon(&format!("mig.layout = {:?}", host.write_layout("layout", devices)));
        assert_eq!(daemon.stderr().contains(&format!("process {}", job.process.pid())), is_blocked);
        assert_eq!(host.uuids("4g.24gb"), before);
    }
}

#[test]
fn check_shows_the_steps_and_finds_mistakes() {
    let host = Host::new("2xH100");
    host.write("good.toml", &config(&host));
    let steps = host.ok("daemon --check --config good.toml");
    assert!(
        steps.contains("GPU 1: turn MIG on") && steps.contains("from 700 W to 500 W"),
        "{steps}"
    );
    assert_eq!((host.layout(0).as_str(), host.rig.machine.power_limit_mw(0)), ("off", 700_000));
    let layout = host.write_layout("large", "4g.40gb: 2");
    for (config, wanted) in [
        (format!("mig.layout = {layout:?}"), "won't fit GPU 0"),
        (format!("mig = {{ layout = {layout:?}, config = 'other' }}"), "no config \"other\""),
        ("mig.layout = 'large'".into(), "a path that starts with /"),
        ("power.limit.1 = '10%'".into(), "GPU 1 takes a limit from 200 W"),
        ("power = { limit = 300, budget = 900 }".into(), "only one of limit and budget"),
        (TENANTS.into(), "no MIG device is the instance of tenant a"),
    ] {
        host.write("bad.toml", &config);
        host.refused("daemon --check --config bad.toml", wanted);
    }
}

#[test]
fn a_running_daemon_lets_the_mode_change_and_follows_the_instances() {
    let host = Host::new("H100");
    let daemon = host.daemon("tenants.a.fraction = 0.5");
    let whole = host.rig.machine.record().gpus[0].uuid.clone();
    let follows = |uuid: &str| {
        let heard = format!("the GPUs are now 0 ({uuid})");
        eventually("the daemon to notice", || daemon.stderr().contains(&heard).then_some(()));
        let job = host.job("--tenant a");
        assert!(job.is_on(uuid));
        job.total_mib
    };
    host.ok("mig enable --force");
    host.ok("mig create 2g.20gb");
    assert_eq!(follows(&host.uuids("2g.20gb")[0]), 20_096 / 2);
    host.ok("mig disable --force");
    assert_eq!(follows(&whole), 81_079 / 2);
}

#[test]
fn a_lost_gpu_does_not_hide_the_others() {
    let host = Host::new("2xH100");
    host.rig.machine.set_lost(0, true);
    let _daemon = host.daemon("");
    assert!(host.job("--fraction 0.5").is_on(&host.rig.machine.record().gpus[1].uuid));
}

#[test]
fn grants_on_sibling_compute_instances_fit_their_one_memory() {
    let host = Host::with_instances("H100", "1c.3g.40gb 2c.3g.40gb 1c.2g.20gb");
    let [one, two, apart] =
        ["1c.3g.40gb", "2c.3g.40gb", "1c.2g.20gb"].map(|name| host.uuids(name).remove(0));
    let a = "tenants.a = { instance = '1c.3g.40gb', fraction = 0.75 }";
    let b = |part: f64| format!("tenants.b = {{ instance = '2c.3g.40gb', fraction = {part} }}");
    host.write("over.toml", &format!("{a}\n{}", b(0.5)));
    host.refused("daemon --check --config over.toml", "share its memory");
    host.write("full.toml", &format!("{a}\n{}", b(0.25)));
    host.ok("daemon --check --config full.toml");

    let _daemon = host.daemon(a);
    host.refused(&format!("set b --gpu {two} --memory 10113MiB"), "siblings share the memory");
    host.refused(&format!("set b --gpu {one},{two} --memory 5057MiB"), "no room");
    host.ok(&format!("set c --gpu {apart} --fraction 1"));
    // Its time is its own.
    let job = host.job("--memory 10112MiB --compute 1");
    assert!(job.is_on(&two) && job.total_mib == 10_112);
    host.refused(&format!("set b --gpu {one} --memory 1GiB"), "no room");
}
