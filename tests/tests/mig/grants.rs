//! No change of layout takes a device from a tenant, and no sibling takes its memory.

use crate::{Host, Job};
use gpufrac_tests::{Process, eventually};

/// Allocates until less than 64 MiB is left, and returns the MiB that it got.
fn fill(job: &mut Job) -> u64 {
    let mut taken = 0;
    for mib in [4096, 512, 64] {
        while job.process.ask(&mib.to_string()) == "0" {
            taken += mib;
        }
    }
    taken
}

#[test]
fn turning_mig_on_names_the_tenants_that_it_would_strand_unless_forced() {
    let host = Host::new("2xH100");
    let daemon = host.daemon("tenants.listed = { gpu = 0, fraction = 0.1 }");
    host.ok("set chat --gpu 0 --memory 8GiB");
    let mut job = Process::start(&mut host.command("run --tenant idle --gpu 0 --memory 1GiB cat"));
    assert_eq!(job.ask("started"), "started");
    host.write_layout("layout", "7g.80gb: 1");
    let named = |words: &str| {
        let said = host.refused(words, "--force");
        assert_eq!(host.layout(0), "off");
        let is_named = |name: &&str| said.contains(&format!("tenant {name} has a grant on GPU 0"));
        Vec::from_iter(["chat", "idle", "listed"].into_iter().filter(is_named))
    };
    assert_eq!(named("mig enable"), ["chat", "idle", "listed"]);
    assert_eq!(named("mig apply -f layout"), ["chat", "idle", "listed"]);
    assert!(host.ok("mig plan -f layout").contains("blocked: tenant chat has a grant on GPU 0"));
    assert_eq!(host.layout(1), "off");
    host.ok("mig enable --gpu 1");

    drop(daemon);
    assert_eq!(named("mig enable"), ["chat", "idle", "listed"]);
    drop(job);
    assert_eq!(named("mig enable"), ["chat", "listed"]);
    // As after a reboot, which only the stored grants outlive.
    std::fs::remove_file(host.rig.table_dir().join("grants")).unwrap();
    assert_eq!(named("mig enable"), ["chat"]);
    assert!(host.run("mig enable --force").succeeded().stderr.contains("tenant chat"));
    assert_eq!(host.layout(0), "");
}

#[test]
fn a_granted_device_is_spared_where_another_will_do_and_named_where_none_will() {
    for nth in 0..3 {
        let host = Host::with_instances("A30", "1g.6gb 1g.6gb 1g.6gb");
        let granted = host.uuids("1g.6gb").remove(nth);
        let _daemon = host.daemon("");
        host.ok(&format!("set chat --gpu {granted} --fraction 0.5"));
        host.write_layout("two", "1g.6gb: 2");
        host.ok("mig apply -f two");
        host.ok("mig destroy 1g.6gb");
        assert_eq!(host.uuids("1g.6gb"), [granted.as_str()]);

        host.write_layout("whole", "4g.24gb: 1");
        let named = format!("tenant chat has a grant on 1g.6gb on GPU 0 ({granted})");
        for words in ["destroy 1g.6gb", "destroy --all", "disable", "apply -f whole"] {
            host.refused(&format!("mig {words}"), &named);
        }
        host.ok(["mig destroy --all --force", "mig apply -f whole --force", "remove chat"][nth]);
        host.ok("mig disable");
    }
}

#[test]
fn the_daemons_layout_strands_no_stored_grant_and_may_move_the_configs_tenants() {
    let host = Host::new("H100");
    let daemon = host.daemon("tenants.listed.fraction = 0.1");
    host.ok("set chat --memory 8GiB");
    drop(daemon);
    let layout = host.write_layout("layout", "7g.80gb: 1");
    let config = format!("mig.layout = {layout:?}\ntenants.listed.fraction = 0.1");
    let daemon = host.daemon(&config);
    assert!(daemon.stderr().contains("tenant chat has a grant on GPU 0"));
    assert!(host.ok("daemon --check --config daemon.toml").contains("blocked: tenant chat"));
    assert_eq!((host.layout(0).as_str(), host.job("--tenant chat").total_mib), ("off", 8192));
    host.ok("remove chat");
    drop(daemon);
    let _daemon = host.daemon(&config);
    assert!(host.job("--tenant listed").is_on(&host.uuids("7g.80gb")[0]));
}

#[test]
fn tenants_on_sibling_compute_instances_share_only_what_grants_leave() {
    const LEFT_MIB: u64 = 40_448 - 30 * 1024;
    let host = Host::with_instances("H100", "1c.3g.40gb 1c.3g.40gb 1c.3g.40gb 2g.20gb");
    let siblings = host.uuids("1c.3g.40gb");
    let daemon = host.daemon("");
    host.ok(&format!("set victim --gpu {} --memory 30GiB", siblings[0]));
    let start = |uuid: &String| host.job(&format!("--gpu {uuid} --compute 0.5"));
    let mut others = Vec::from_iter(siblings.iter().map(start));
    assert!(others.iter().all(|job| job.total_mib == LEFT_MIB));
    assert_eq!(start(&host.uuids("2g.20gb")[0]).total_mib, 20_096);
    drop(daemon);

    let taken: u64 = std::thread::scope(|scope| {
        let filling = Vec::from_iter(others.iter_mut().map(|job| scope.spawn(|| fill(job))));
        filling.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    // Each also has a context.
    assert!((LEFT_MIB - 3 * 600..LEFT_MIB - 3 * 500).contains(&taken), "{taken}");
    let mut victim = host.job("--tenant victim");
    assert!(fill(&mut victim) > 30 * 1024 - 600);

    // What the killed ones held is free again, though nobody on their devices has noticed.
    others.truncate(1);
    let mut last = others.remove(0);
    fill(&mut last);
    let record = host.rig.machine.record();
    let instance = record.instances.iter().find(|it| it.uuid == siblings[0]).unwrap();
    let held = record.process(last.process.pid(), instance.device).bytes >> 20;
    assert!((LEFT_MIB - 64..=LEFT_MIB).contains(&held), "{held}");
}

#[test]
fn a_compute_instance_that_is_added_later_keeps_off_its_siblings_grant() {
    let host = Host::with_instances("H100", "1c.7g.80gb");
    let daemon = host.daemon("");
    host.ok("set victim --memory 30GiB");
    host.ok("mig create 2c.7g.80gb");
    let added = host.uuids("2c.7g.80gb").remove(0);
    eventually("the daemon to notice", || daemon.stderr().contains(&added).then_some(()));
    let whole =
        host.json("status --interval-ms 0")["gpus"][0]["memory_bytes"].as_u64().unwrap() >> 20;
    assert_eq!(host.job(&format!("--gpu {added} --compute 1")).total_mib, whole - 30 * 1024);
}

#[test]
fn grants_from_set_follow_their_devices_through_a_reboot() {
    let host = Host::new("2xA30");
    let config = format!("mig.layout = {:?}", host.write_layout("layout", "2g.12gb: 1, 1g.6gb: 2"));
    let daemon = host.daemon(&config);
    let before = host.uuids("1g.6gb");
    let tenants = [("a", 3, 3000), ("b", 3, 2000), ("c", 2, 5000), ("d", 1, 4000)];
    for (name, nth, mib) in tenants {
        host.ok(&format!("set {name} --gpu {} --memory {mib}MiB", before[nth]));
    }
    drop(daemon);
    host.rig.machine.reboot();
    let _daemon = host.daemon(&config);
    let after = host.uuids("1g.6gb");
    assert!(after.iter().all(|uuid| !before.contains(uuid)));
    for (name, nth, mib) in tenants {
        let job = host.job(&format!("--tenant {name}"));
        assert!(job.is_on(&after[nth]) && job.total_mib == mib, "{name}");
    }
}
