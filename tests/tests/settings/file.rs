//! What depends on the machine's own folders, tested in namespaces with private ones.

use super::*;
use gpufrac_tests::{PrivateRoot, shim};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

const FILE: &str = "/etc/gpufrac/env";
/// The test's user is root inside its namespaces.
const OWN_FOLDER: &str = "/dev/shm/gpufrac-0";

#[test]
fn the_environment_can_only_reduce_what_the_file_sets() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    let text = "\u{feff}# The team's part.\r\nexport GPUFRAC_FRACTION = \"20 %\"\r\nGPUFRAC_TENANT=team\r\n";
    fs::write(root.outside(FILE), text).unwrap();
    let greedy = "MEMORY=9000M COMPUTE=off PRIORITY=high MODE=observe TENANT=mine";
    let mut process = open(&mut root.enter(&lab.command(greedy)));
    expect_info(&mut process, "quota=2000 share=0.2 priority=0 observing=0 tenant=team");
    expect(&mut process, &[("alloc 1502", "2")]);
    assert_one_line(&process.finish().stderr, &[FILE]);
    let mut modest = open(&mut root.enter(&lab.command("FRACTION=0.1 PRIORITY=low")));
    expect_info(&mut modest, "quota=1000 share=0.1 priority=-1");
}

#[test]
fn with_the_system_preload_the_file_survives_an_empty_environment() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    fs::write(root.outside(FILE), "GPUFRAC_MEMORY=1000M\nGPUFRAC_DIR=/run/team").unwrap();
    fs::write(root.outside("/etc/ld.so.preload"), shim().to_str().unwrap()).unwrap();
    let mut command = Command::new("env");
    command.args(["-i", "GPUFRAC_DIR=/run/mine"]);
    for (name, value) in lab.rig.machine.env() {
        command.arg([name, value].join("=".as_ref()));
    }
    let mut process = open(&mut root.enter(command.arg(&lab.probe)));
    expect(&mut process, &[("alloc 502", "2"), ("alloc 500", "0")]);
    assert_eq!(lab.held_mib(&process, 0), 1000);
    assert!(root.outside("/run/team").exists() && !root.outside("/run/mine").exists());
}

#[test]
fn a_file_that_cannot_be_understood_fails_cuinit_with_one_line() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    let cases: [(&[u8], &str); 5] = [
        (b"\nGPUFRAC_MEMROY=4G", "line 2: GPUFRAC_MEMROY=4G"),
        (b"GPUFRAC_FRACTION 0.2", "expected NAME=value"),
        (b"GPUFRAC_DIR=$HOME/table", "starts with /"),
        (b"\xff\xfeG\0P\0", "UTF-8"),
        (&[b'#'; 70_000], "larger than 64 KiB"),
    ];
    for (text, cause) in cases {
        fs::write(root.outside(FILE), text).unwrap();
        assert_cannot_start(&mut root.enter(&lab.command("")), &[FILE, cause]);
    }
}

#[test]
fn the_default_folder_is_the_machines_if_it_exists_else_the_users_own() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    let command = || root.enter(&lab.command("FRACTION=0.2 DIR="));
    open(&mut command());
    let own = root.outside(OWN_FOLDER);
    assert_eq!(own.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert_eq!(own.read_dir().unwrap().count(), 1);

    fs::set_permissions(&own, Permissions::from_mode(0o777)).unwrap();
    assert_cannot_start(&mut command(), &[OWN_FOLDER, "only this user"]);
    fs::remove_dir_all(&own).and_then(|()| std::os::unix::fs::symlink("/run", &own)).unwrap();
    assert_cannot_start(&mut command(), &[OWN_FOLDER, "only this user"]);

    let system = root.outside("/run/gpufrac");
    fs::create_dir(&system).unwrap();
    open(&mut command());
    assert_eq!(system.read_dir().unwrap().count(), 1);
}

#[test]
fn auto_is_one_tenant_per_container_shown_by_host_name() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    let command = || lab.command("TENANT=auto MEMORY=2000M");
    let [mut first, mut sibling] = [(); 2].map(|()| open(&mut command()));
    let mut contained = open(&mut root.enter(&command()));
    expect(&mut first, &[("alloc 800", "0")]);
    expect(&mut sibling, &[("alloc 800", "2")]);
    expect(&mut contained, &[("alloc 1500", "0")]);
    let host_name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    expect_info(&mut contained, &format!("tenant={}", host_name.trim()));
}

#[test]
fn auto_holds_every_user_of_a_container_with_nothing_mounted_or_writable() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    let read_only = "mount -n -o remount,bind,ro /etc && mount -n -o remount,bind,ro /run";
    let command = lab.command("TENANT=auto MEMORY=2000M DIR=");
    let mut first = open(&mut root.enter_after(read_only, &command));
    // As `exec` does: the container's namespaces, and no descent from its first process.
    let mut exec = lab.rig.tenant("nsenter", "TENANT=auto MEMORY=2000M DIR=");
    exec.args(["--user", "--mount", "--uts", "--preserve-credentials", "--target"]);
    exec.arg(first.pid().to_string()).args(["unshare", "--map-user=1001"]).arg(&lab.probe);
    let mut second = open(&mut exec);
    expect(&mut first, &[("alloc 800", "0")]);
    expect(&mut second, &[("alloc 202", "2"), ("alloc 200", "0")]);
    assert_eq!(lab.held_mib(&first, 0) + lab.held_mib(&second, 0), 2000);
}
