//! The manual's guides that need root, on a machine whose driver is the simulated one.

#[path = "../manual/runner.rs"]
mod runner;

use super::*;
use gpufrac_sim::{DIR_VARIABLE, Spec};

/// Puts the driver where NVIDIA's would be, and builds the guides' programs.
const SET_UP: &str = r#"
    chmod -R a+rwX gpu
    cp gpu/libcuda.so.1 gpu/libnvidia-ml.so.1 /usr/lib && ldconfig
    cc "$1/examples/greedy.c" -ldl -o /usr/local/bin/greedy
    cc "$1/examples/model.c" -ldl -o /usr/local/bin/model
"#;

/// Runs `page` once `script` has prepared the machine.
fn follow(page: &str, gpus: usize, script: &str) {
    let node = Node::with(Spec { gpus, ..Spec::default() });
    Process::run(node.sandbox.shell(&format!("{SET_UP}{script}")).arg(repository())).succeeded();
    runner::follow(page, |user| {
        let mut bash = node.sandbox.shell(
            r#"exec setpriv --reuid "$1" --regid "$(id -g "$1")" --init-groups env -i "$2" "$3" bash"#,
        );
        bash.arg(user).arg(format!("{DIR_VARIABLE}={}/gpu", node.sandbox.dir().display()));
        bash.arg("PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        bash
    });
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn the_guide_to_installing_runs_as_shown() {
    follow("docs/guides/install.md", 1, "release/install --remove && cp -R release/* .");
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn the_guide_to_a_labs_server_runs_as_shown() {
    // The wheel is a zip of the package, so unpacking it installs it.
    let script = format!(
        "groupadd students
        useradd --uid 2001 --groups students alice
        useradd --uid 2002 --groups students bob
        useradd --uid 2003 --groups students carol
        /usr/bin/python3 -m zipfile --extract {:?}/gpufrac-*.whl /usr/lib/python3/dist-packages",
        dist_dir()
    );
    follow("docs/guides/lab.md", 2, &script);
}

#[test]
#[ignore = "needs root, podman and scripts/package"]
fn the_guide_to_containers_runs_as_shown() {
    let script = r#"
        sed -i 's|simulated.test/gpu|nvidia.com/gpu|' /etc/cdi/gpu.json
        sed -i '/^\[containers\]/a env = ["GPUFRAC_SIM_DIR=/gpu"]' /etc/containers/containers.conf
        cp /usr/local/bin/greedy stock/bin
        tar c -C stock . | podman import --quiet --change ENV=PATH=/usr/bin:/bin - my-app
        cp -R release/* ."#;
    follow("docs/guides/containers.md", 1, script);
}
