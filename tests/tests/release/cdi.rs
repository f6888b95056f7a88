//! `gpufrac cdi`, and its devices on an image that knows nothing of gpufrac.

use super::*;
use gpufrac_bench::load::Shape;
use gpufrac_sim::DIR_VARIABLE;
use gpufrac_tests::{Rig, gpufrac};
use serde_json::{Value, json};

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn a_device_limits_a_stock_image_whatever_its_environment_or_user() {
    let node = Node::new();
    let _daemon = node.start_daemon("[tenants]\nchat.memory = '6GiB'\nx.memory = '2GiB'");
    let listed = Process::run(&mut node.gpufrac("cdi")).succeeded().stdout;
    assert_eq!(listed, "gpufrac.io/tenant=chat\ngpufrac.io/tenant=x\n");
    let shape = Shape::default();
    let mut first = node.run("--name a --device gpufrac.io/tenant=chat stock /app", &shape);
    first.load.fill(1 << 30, 1).unwrap();
    let escapes = [
        format!("env -i {DIR_VARIABLE}=/gpu"),
        "setpriv --reuid 1000 --regid 1000 --clear-groups".into(),
        "env LD_PRELOAD= GPUFRAC_TENANT=other GPUFRAC_DIR=/tmp/mine GPUFRAC_MEMORY=30GiB \
         GPUFRAC_MODE=observe"
            .into(),
    ];
    for escape in escapes {
        let mut job = node.start(&format!("podman exec -i a {escape} /app"), &shape);
        node.assert_quota(&mut [&mut job, &mut first], 6);
        let index = job.index;
        drop(job);
        eventually("it to leave", || (node.usage(index).bytes == 0).then_some(()));
    }
    // An image that has the layer takes a device too.
    let mut layered = node.run("--read-only --device gpufrac.io/tenant=x gpufrac /app", &shape);
    node.assert_quota(&mut [&mut layered], 2);
    assert_eq!(node.tenant_names(), ["chat", "x"]);

    // A container keeps its amounts when its grant goes, even one that starts afterwards.
    Process::run(&mut node.gpufrac("set brief --memory 3GiB")).succeeded();
    Process::run(&mut node.gpufrac("cdi")).succeeded();
    Process::run(&mut node.gpufrac("remove brief")).succeeded();
    node.assert_quota(
        &mut [&mut node.run("--device gpufrac.io/tenant=brief stock /app", &shape)],
        3,
    );
}

#[test]
fn it_needs_grants_and_says_which_tenants_get_no_device() {
    let rig = Rig::default();
    let dir = rig.dir().join("cdi");
    let cdi = || Process::run(rig.bare(gpufrac()).args(["cdi", "--json", "--dir"]).arg(&dir));
    let refused = cdi();
    assert!(refused.stderr.contains("start `gpufrac daemon` first"), "{refused:?}");
    assert!(!refused.status.success() && !dir.exists());

    let config = rig.dir().join("daemon.toml");
    let tenants = "chat.fraction = 0.1\n'a b'.fraction = 0.1\nown = { fraction = 0.1, owner = 0 }";
    std::fs::write(&config, format!("[tenants]\n{tenants}")).unwrap();
    let daemon = Process::start(rig.bare(gpufrac()).args(["daemon", "--config"]).arg(config));
    eventually("the daemon to serve", || daemon.stderr().contains("serving").then_some(()));
    let report: Value = serde_json::from_str(&cdi().succeeded().stdout).unwrap();
    assert_eq!(report["spec"], json!(dir.join("gpufrac.json")));
    assert_eq!(report["devices"], json!(["gpufrac.io/tenant=chat"]));
    assert!(report["left_out"]["a b"].as_str().unwrap().contains("letters, digits"), "{report}");
    assert!(report["left_out"]["own"].as_str().unwrap().contains("has an owner"), "{report}");
}
