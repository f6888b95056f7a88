//! What root in a container can do to the host's table and daemon.

use super::*;
use gpufrac_bench::load::Shape;
use gpufrac_sim::Spec;
use node::Job;

const CONFIG: &str =
    "[tenants]\nchat = { gpu = 0, memory = '6GiB' }\nother = { gpu = 1, memory = '2GiB' }";

fn two_gpus() -> (Node, Process) {
    let node = Node::with(Spec { gpus: 2, ..Spec::default() });
    let daemon = node.start_daemon(CONFIG);
    for words in ["set made --gpu 1 --memory 1GiB", "cdi"] {
        Process::run(&mut node.gpufrac(words)).succeeded();
    }
    (node, daemon)
}

#[track_caller]
fn await_total(job: &mut Job, gib: u64) {
    eventually("its quota", || {
        (job.load.memory().unwrap().total_bytes as u64 == gib * GIB).then_some(())
    });
}

/// What `status` on the host says that the first GPU's tenant holds.
fn used_bytes(node: &Node) -> u64 {
    let status = Process::run(&mut node.gpufrac("status --json --interval-ms 0")).succeeded();
    let status: serde_json::Value = status.stdout.parse().unwrap();
    status["gpus"][0]["tenants"][0]["used_bytes"].as_u64().unwrap()
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn root_in_a_container_reads_the_grants_and_writes_only_its_own_gpus_live_file() {
    let (node, _daemon) = two_gpus();
    let other = node.uuid(1);
    let by_hand = format!("--hostname chat {}", node.table_mounts());
    for (gib, flags) in [(4, "--device gpufrac.io/tenant=chat"), (5, &by_hand)] {
        let mut job = node.run(&format!("--name a {flags} gpufrac /app"), &Shape::default());
        let inside = |words: &str| node.sandbox.attempt(&format!("podman exec a {words}"));
        for name in ["grants", "new", &format!("{other}.live"), &format!("{other}.export/live")] {
            let tried = inside(&format!("sh -c ': >/run/gpufrac/{name}'"));
            assert!(tried.stderr.contains("Read-only"), "{name}: {tried:?}");
        }
        for words in ["set chat --memory 30GiB", "set new --memory 1GiB", "remove made"] {
            let tried = inside(&format!("gpufrac {words}"));
            assert!(tried.stderr.contains("can't change grants"), "{words}: {tried:?}");
        }
        inside("gpufrac status --interval-ms 0").succeeded();
        inside("gpufrac run -- sleep 0").succeeded();

        Process::run(&mut node.gpufrac(&format!("set chat --memory {gib}GiB"))).succeeded();
        await_total(&mut job, gib);
        node.assert_quota(&mut [&mut job], gib);
        node.sandbox.run("podman rm --force --time 0 a");
    }
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn a_devices_container_rejoins_a_live_file_that_is_truncated_or_deleted() {
    let (node, _daemon) = two_gpus();
    let shape = Shape::default();
    let mut first = node.run("--name a --device gpufrac.io/tenant=chat stock /app", &shape);
    first.load.fill(1 << 30, 2).unwrap();
    let held = used_bytes(&node);
    for harm in ["truncate --size 0", "rm"] {
        node.sandbox.run(&format!("{harm} /run/gpufrac/{}.live", node.uuid(0)));
        eventually("it to rejoin", || (used_bytes(&node) == held).then_some(()));
    }
    let mut later = node.start("podman exec -i --user 1000 a /app", &shape);
    node.assert_quota(&mut [&mut later, &mut first], 6);

    node.sandbox.run("podman rm --force --time 0 a; rm -r /run/gpufrac/GPU-*");
    let has_export = format!("test -f /run/gpufrac/{}.export/live", node.uuid(0));
    eventually("a new export", || node.sandbox.attempt(&has_export).status.success().then_some(()));
    let mut next = node.run("--device gpufrac.io/tenant=chat stock /app", &shape);
    node.assert_quota(&mut [&mut next], 6);
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn a_confined_service_and_a_container_that_can_write_the_folder_are_administrators() {
    let (node, _daemon) = two_gpus();
    // As systemd's ProtectSystem=strict and PrivateTmp do.
    node.sandbox.run(
        "unshare --mount sh -ec 'mount --bind -r /run/gpufrac /run/gpufrac
             mount -t tmpfs private /tmp; gpufrac remove made'",
    );
    node.sandbox.run(
        "podman run --cap-drop all -v /run/gpufrac:/table -v /dev/null:/etc/gpufrac/env \
         -e GPUFRAC_DIR=/table gpufrac gpufrac set new --gpu 1 --memory 1GiB",
    );
    let listed = Process::run(&mut node.gpufrac("cdi")).succeeded().stdout;
    assert!(listed.contains("=new") && !listed.contains("=made"), "{listed}");
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn a_caller_that_the_daemon_cannot_see_may_only_read() {
    let node = Node::new();
    let mut daemon = node
        .sandbox
        .shell("exec unshare --pid --kill-child --mount-proc gpufrac daemon --config none.toml");
    node.write("none.toml", "metrics.listen = 'off'");
    let in_gpu = node.gpufrac("");
    let daemon = Process::start(
        daemon.envs(in_gpu.get_envs().filter_map(|(name, value)| Some((name, value?)))),
    );
    eventually("the daemon to serve", || daemon.stderr().contains("serving").then_some(()));
    let refused = Process::run(&mut node.gpufrac("set a --memory 1GiB"));
    assert!(refused.stderr.contains("host's PID namespace"), "{refused:?}");
    Process::run(&mut node.gpufrac("pick")).succeeded();
}
