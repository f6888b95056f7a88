//! Where the daemon finds its config, and the folder that it serves.

use super::*;
use gpufrac_tests::PrivateRoot;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

#[test]
fn a_simulated_daemon_leaves_the_machines_config_alone() {
    let rig = Rig::default();
    let Some(root) = PrivateRoot::new(&rig) else { return };
    fs::write(root.outside("/etc/gpufrac/daemon.toml"), "no_such_key = 1").unwrap();
    // With a grant of this one's left behind, the next says where it looked and stops.
    let mut first = daemon_command(&rig, "off", "tenants.chat.fraction = 0.5");
    let first = Process::start(&mut root.enter(first.arg("--simulate")));
    eventually("the daemon", || first.stderr().contains("serving").then_some(()));
    drop(first);
    let said = |words| Process::run(&mut root.enter(&cli(&rig, words))).stderr;
    let simulated = said("daemon --simulate");
    assert!(simulated.contains("--simulate does not read /etc/gpufrac"), "{simulated}");
    assert!(said("daemon").contains("no_such_key"));
}

#[test]
fn it_refuses_a_folder_with_no_room_for_a_table() {
    let rig = Rig::default();
    let Some(root) = PrivateRoot::new(&rig) else { return };
    let mut daemon = daemon_command(&rig, "off", "");
    daemon.env("GPUFRAC_DIR", "/run/small");
    let mount = "mkdir /run/small && mount -n -t tmpfs -o size=64k none /run/small";
    let finished = Process::run(&mut root.enter_after(mount, &daemon));
    assert!(!finished.status.success() && finished.stderr.contains("space"), "{finished:?}");
}

#[test]
fn a_deleted_folder_gets_its_mode_back_even_if_a_job_makes_it_first() {
    let rig = Rig::default();
    let (dir, remade) = (rig.table_dir(), rig.dir().join("remade"));
    for (folder, mode) in [(&dir, 0o1777), (&remade, 0o755)] {
        fs::create_dir(folder).unwrap();
        fs::set_permissions(folder, Permissions::from_mode(mode)).unwrap();
    }
    let daemon = Daemon::start(&rig, "");
    daemon.process.signal(libc::SIGSTOP);
    fs::rename(&dir, rig.dir().join("gone")).unwrap();
    // It fails if the daemon made another before it stopped, which will do as well.
    _ = fs::rename(&remade, &dir);
    daemon.process.signal(libc::SIGCONT);
    eventually("the mode", || (dir.metadata().ok()?.mode() & 0o7777 == 0o1777).then_some(()));
}
