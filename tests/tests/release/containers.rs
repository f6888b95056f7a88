//! The image and its layer, under podman and runc.

use super::*;
use gpufrac_bench::load::Shape;
use gpufrac_sim::DIR_VARIABLE;
use node::{CARD_GIB, Job, shapes};
use serde_json::json;

/// Starts `a`, `b` and `c`, the first not as root. `words` gets each name and its tenths.
fn three(node: &Node, words: impl Fn(&str, u64) -> String) -> [Job; 3] {
    let (roles, shapes) = ([("a", 2, 1000), ("b", 5, 0), ("c", 3, 0)], shapes());
    let jobs = std::array::from_fn(|index| {
        let (name, tenths, user) = roles[index];
        let flags = format!("--name {name} --hostname {name} --user {user}");
        node.run(&format!("{flags} {}", words(name, tenths)), &shapes[index])
    });
    assert_eq!(node.pids(), [1, 1, 1], "each has its own PID namespace");
    jobs
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn three_containers_get_their_fractions_and_a_killed_one_frees_its_own() {
    let node = Node::new();
    let table = node.table_mounts();
    let words = |_: &str, tenths| format!("{table} -e GPUFRAC_FRACTION=0.{tenths} gpufrac /app");
    let mut jobs = three(&node, words);
    node.assert_fractions(&mut jobs);
    assert_eq!(node.tenant_names(), ["a", "b", "c"]);

    node.sandbox.run("podman kill b && podman wait b");
    assert_eq!(node.usage(jobs[1].index).bytes, 0);
    node.assert_shares(&[(jobs[0].index, 0.4), (jobs[2].index, 0.6)]);
    assert_eq!(node.tenant_names(), ["a", "c"]);
    let mut next = node.run(&words("", 5), &Shape::default());
    node.assert_quota(&mut [&mut next], CARD_GIB / 2);
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn containers_that_started_before_the_daemon_get_its_grants() {
    let node = Node::new();
    let table = node.table_mounts();
    let mut jobs = three(&node, |_, _| format!("{table} gpufrac /app"));
    let _daemon =
        node.start_daemon("[tenants]\na.fraction = 0.2\nb.fraction = 0.5\nc.fraction = 0.3");
    for job in &mut jobs {
        let total = |job: &mut Job| job.load.memory().unwrap().total_bytes as u64;
        eventually("a grant", || (total(job) <= CARD_GIB * GIB / 2).then_some(()));
    }
    node.assert_fractions(&mut jobs);
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn with_hamis_variables_and_mounts_containers_get_their_shares_and_quotas() {
    let node = Node::new();
    node.sandbox.run(
        "rm -r /run/gpufrac
         install -d -m 777 vgpulock cache-a cache-b cache-c
         echo /usr/local/vgpu/libvgpu.so >ld.so.preload",
    );
    let mut jobs = three(&node, |name, tenths| {
        format!(
            "-v ./cache-{name}:/usr/local/vgpu -v ./vgpulock:/tmp/vgpulock \
             -v ./release/lib/libgpufrac.so:/usr/local/vgpu/libvgpu.so:ro \
             -v ./ld.so.preload:/etc/ld.so.preload:ro \
             -e CUDA_DEVICE_MEMORY_LIMIT_0={}m -e CUDA_DEVICE_SM_LIMIT={tenths}0 \
             -e CUDA_DEVICE_MEMORY_SHARED_CACHE=/usr/local/vgpu/{name}.cache stock /app",
            CARD_GIB * 1024 * tenths / 10
        )
    });
    node.assert_fractions(&mut jobs);
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn a_read_only_container_with_no_folder_is_one_tenant_whoever_enters_it() {
    let node = Node::new();
    node.write("stock/Containerfile", "FROM stock\nCOPY --from=gpufrac-layer / /\n");
    node.sandbox.run("podman build --quiet --tag copied stock");
    // As under docker, not even /run and /tmp can be written.
    let flags = "--read-only --read-only-tmpfs=false -e GPUFRAC_MEMORY=4GiB";
    let shape = Shape::default();
    let mut first = node.run(&format!("--name a --user 1000 {flags} copied /app"), &shape);
    let mut shell = node.start(r#"podman exec -i a sh -c '/app "$@"' sh"#, &shape);
    let mut root = node.start("podman exec -i --user 0 a /app", &shape);
    shell.load.fill(1 << 30, 1).unwrap();
    node.assert_quota(&mut [&mut first, &mut shell, &mut root], 4);
    node.assert_quota(&mut [&mut root, &mut first, &mut shell], 4);

    // As sshd or cron would start it: another user, and none of the container's variables.
    let cleared = format!("--user 2000 a env -i {}=/gpu /app", gpufrac_sim::DIR_VARIABLE);
    let index = shell.index;
    drop(shell);
    eventually("it to leave", || (node.usage(index).bytes == 0).then_some(()));
    node.assert_quota(
        &mut [&mut node.start(&format!("podman exec -i {cleared}"), &shape), &mut first, &mut root],
        4,
    );

    let mut other = node.run(&format!("{flags} copied /app"), &shape);
    node.assert_quota(&mut [&mut other], 4);
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn the_image_has_the_library_on_the_loaders_path_and_runs_the_demo() {
    let node = Node::new();
    let bare = "-v /dev/null:/etc/ld.so.preload -e LD_PRELOAD=libgpufrac.so";
    let mut job =
        node.run(&format!("{bare} -e GPUFRAC_MEMORY=4GiB gpufrac /app"), &Shape::default());
    node.assert_quota(&mut [&mut job], 4);
    install::assert_demo_plays(
        &node.sandbox,
        "podman run -v /dev/null:/etc/gpufrac/env gpufrac gpufrac",
    );
}

#[test]
#[ignore = "needs root, podman, docker-compose and scripts/package"]
fn the_compose_example_gives_its_shares() {
    let node = Node::new();
    // Only the way to the GPU differs from the example.
    let volumes = node.driver_mounts().map(|(from, to)| format!("{}:{to}", from.display()));
    let gpu = json!({ "volumes": volumes, "environment": { DIR_VARIABLE: "/gpu" } });
    let services = json!({ "services": { "notebook": gpu, "training": gpu, "serving": gpu } });
    node.write("gpu.json", &services.to_string());
    let _engine = Process::start(
        &mut node.sandbox.shell("podman system service --time 0 unix:///run/test.sock"),
    );
    eventually("podman", || {
        node.sandbox.attempt("test -S /run/test.sock").status.success().then_some(())
    });

    node.table_mounts();
    let uuid = node.uuid(0);
    for (index, service) in ["notebook", "training", "serving"].into_iter().enumerate() {
        node.sandbox.run(&format!(
            "GPU={uuid} DOCKER_HOST=unix:///run/test.sock docker-compose \
             -f release/share/doc/gpufrac/compose.yaml -f gpu.json up --detach {service}"
        ));
        eventually(service, || {
            (node.pids().len() > index && node.usage(index).kernels > 0).then_some(())
        });
    }
    node.assert_shares(&[(0, 0.2), (1, 0.5), (2, 0.3)]);
    assert_eq!(node.tenant_names(), ["notebook", "serving", "training"]);
    let forge = "podman exec gpufrac-training-1 sh -c 'echo >/run/gpufrac/grants'";
    assert!(node.sandbox.attempt(forge).stderr.contains("Read-only"));
}
