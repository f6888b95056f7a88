//! `plan`, `apply`, `assert` and `export`.

use crate::Host;
use gpufrac_tests::{Process, repository};
use serde_json::json;

#[test]
fn compute_instances_on_an_h200_apply_assert_and_export() {
    let host = Host::new("H200");
    host.write_layout("layout", "1c.3g.71gb: 1, 2c.3g.71gb: 1, 1g.18gb: 4");
    host.refused("mig assert -f layout", "GPU 0 has MIG off");
    host.ok("mig apply -f layout");
    assert_eq!(host.layout(0), "1g.18gb 1g.18gb 1g.18gb 1g.18gb 3g.71gb[1, 2]");
    host.ok("mig assert -f layout");
    for format in ["yaml", "json"] {
        host.write("exported", &host.ok(&format!("mig export -o {format}")));
        host.ok("mig assert -f exported -c current");
    }
    host.ok("mig destroy 1g.18gb");
    host.refused("mig assert -f exported", "3 x 1g.18gb");
    host.ok("mig assert -f exported --mode-only");
}

#[test]
fn apply_keeps_what_matches_and_names_what_blocks_it() {
    let host = Host::with_instances("A100-40", "3g.20gb 2g.10gb 1g.5gb 1g.5gb");
    let before = host.rig.machine.record().instances;
    host.write_layout("same", "1g.5gb: 2, 2g.10gb: 1, 3c.3g.20gb: 1, 7g.40gb: 0");
    assert_eq!(host.ok("mig apply -f same"), "");
    assert_eq!(host.rig.machine.record().instances, before);

    let small = host.uuids("1g.5gb");
    let job = host.job(&format!("--gpu {}", small[1]));
    let blocker = format!("process {} (cli_tenant) uses 1g.5gb on GPU 0", job.process.pid());
    host.write_layout("halves", "3g.20gb: 2");
    assert!(host.ok("mig plan -f halves").contains(&format!("blocked: {blocker}")));
    host.refused("mig apply -f halves", &blocker);

    let large = host.uuids("3g.20gb");
    host.write_layout("fewer", "3g.20gb: 1, 1g.10gb: 1, 1g.5gb: 1");
    host.ok("mig apply -f fewer");
    assert_eq!(host.layout(0), "1g.10gb 1g.5gb 3g.20gb");
    assert_eq!((host.uuids("3g.20gb"), &host.uuids("1g.5gb")[..]), (large, &small[1..]));
}

#[test]
fn a_set_that_cannot_fit_one_gpu_changes_none() {
    let host = Host::new("2xA100-40");
    host.write(
        "layout",
        "version: v1\nmig-configs:\n\
         - {devices: [0], mig-enabled: true, mig-devices: {7g.40gb: 1}}\n\
         - {devices: [1], mig-enabled: true, mig-devices: {2g.10gb: 4}}",
    );
    host.refused("mig apply -f layout", "won't fit GPU 1");
    assert_eq!([host.layout(0), host.layout(1)], ["off", "off"]);
}

#[test]
fn entries_choose_gpus_by_index_and_filter_and_the_last_wins() {
    let host = Host::new("3xA30");
    let file = "\u{feff}version: v1\r\nmig-configs:\r\n\
        - {devices: all, mig-enabled: true, mig-devices: {2g.12gb: 2}, device-filter: 0x20B710DE}\r\n\
        - {devices: all, mig-enabled: false, device-filter: ['0x233010DE', '0x20b010de']}\r\n\
        - {devices: [1, 7], mig-enabled: false}";
    let mut apply = Process::start(&mut host.command("mig apply -f -"));
    apply.send(file);
    assert!(apply.finish().succeeded().stderr.contains("there is no GPU 7"));
    assert_eq!(
        [0, 1, 2].map(|gpu| host.layout(gpu)),
        ["2g.12gb 2g.12gb", "off", "2g.12gb 2g.12gb"]
    );
    let entries = json!([
        {"devices": [0, 2], "mig-enabled": true, "mig-devices": {"2g.12gb": 2}},
        {"devices": [1], "mig-enabled": false},
    ]);
    assert_eq!(
        host.json("mig export -l mine"),
        json!({"version": "v1", "mig-configs": {"mine": entries}})
    );
}

#[test]
fn a_plan_changes_nothing_and_is_what_apply_then_does() {
    let host = Host::new("H100");
    host.write_layout("layout", "3g.40gb: 1, 1g.20gb: 2");
    let plan = host.json("mig plan -f layout")["gpus"][0]["steps"].clone();
    assert_eq!(host.layout(0), "off");
    let mut offline = host.command("mig plan -f layout --model H100 --json");
    let offline = Process::run(offline.env_remove("LD_LIBRARY_PATH")).succeeded().stdout;
    assert_eq!(offline.parse::<serde_json::Value>().unwrap()["gpus"][0]["steps"], plan);
    let done = host.ok("mig apply -f layout").replace("GPU 0: ", "");
    assert_eq!(json!(Vec::from_iter(done.lines())), plan);
    host.refused("mig plan -f layout --model A30", "has no profile 1g.20gb");
}

#[test]
fn every_config_of_the_example_file_applies() {
    let host = Host::new("2xH100");
    std::fs::copy(repository().join("deploy/mig.yaml"), host.rig.dir().join("example")).unwrap();
    host.ok("mig assert -a -f example");
    host.refused("mig apply -f example", "several configs, so choose one of mixed, off, sevenths");
    host.refused("mig assert -a -f example -c none", "no config \"none\"");
    for (name, first) in [
        ("sevenths", ["1g.10gb"; 7].join(" ")),
        ("mixed", "1g.10gb 1g.10gb 2g.20gb 3g.40gb".into()),
        ("off", "off".into()),
    ] {
        host.ok(&format!("mig apply -f example -c {name}"));
        assert_eq!(host.layout(0), first);
    }
}

#[test]
fn mistakes_in_a_file_are_named() {
    let host = Host::new("A30");
    let entries = [
        ("{devices: all, mig-enabled: true}", "needs mig-devices"),
        ("{devices: all, mig-enabled: false, mig-devices: {1g.6gb: 1}}", "needs mig-enabled: true"),
        ("{devices: all, mig_enabled: false}", "unknown field `mig_enabled`"),
        ("{devices: 0, mig-enabled: false}", "list of indices"),
        ("{devices: all, mig-enabled: false, device-filter: A30}", "PCI id"),
        ("{devices: all, mig-enabled: true, mig-devices: {1g.6gb: 1, 1g.6gb: 2}}", "duplicate"),
        ("{devices: all, mig-enabled: true, mig-devices: {1g.6: 1}}", "a MIG profile such as"),
        ("{devices: all, mig-enabled: true, mig-devices: {1g.6gb: -1}}", "line 3"),
        ("devices: all\n\tmig-enabled: false", "\\tmig-enabled"),
    ];
    let file = |(entry, wanted)| (format!("version: v1\nmig-configs:\n- {entry}"), wanted);
    let files = [
        (String::new(), "it is empty"),
        ("version: v2\nmig-configs: {}".into(), "expected `v1`"),
        ("#".repeat((1 << 20) + 1), "1 MiB at most"),
    ];
    for (text, wanted) in entries.map(file).into_iter().chain(files) {
        host.write("layout", &text);
        host.refused("mig assert -a -f layout", wanted);
    }
    host.refused("mig apply -f missing", "No such file");
}
