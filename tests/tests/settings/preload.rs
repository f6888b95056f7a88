//! `gpufrac preload`, on an `/etc` of the test's own.

use super::*;
use gpufrac_tests::{Finished, PrivateRoot, gpufrac, shim};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

const LIST: &str = "/etc/ld.so.preload";
const LIBRARY: &str = "/run/lib/libgpufrac.so";

struct Machine {
    lab: Lab,
    root: PrivateRoot,
}

impl Machine {
    /// With the shim at [`LIBRARY`].
    fn new() -> Option<Self> {
        let lab = Lab::new();
        let machine = Self { root: PrivateRoot::new(&lab.rig)?, lab };
        fs::create_dir(machine.root.outside("/run/lib")).unwrap();
        fs::copy(shim(), machine.root.outside(LIBRARY)).unwrap();
        ["/run", "/run/lib", LIBRARY].into_iter().for_each(|path| machine.chmod(path, 0o755));
        Some(machine)
    }

    /// To any other user's namespace, `/` belongs to a stranger.
    fn of_real_root() -> Option<Self> {
        let is_root = fs::metadata("/proc/self").unwrap().uid() == 0;
        is_root.then(Self::new).or_else(|| {
            eprintln!("skipped: enabling the preload needs root");
            None
        })?
    }

    fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.root.outside(path), Permissions::from_mode(mode)).unwrap();
    }

    fn preload(&self, words: &str) -> Finished {
        let mut command = self.lab.rig.bare(gpufrac());
        command.arg("preload").args(words.split(' '));
        Process::run(&mut self.root.enter_after("umask 077", &command))
    }

    fn enable(&self) -> Finished {
        self.preload(&format!("enable --library {LIBRARY}"))
    }

    fn list(&self) -> Option<String> {
        fs::read_to_string(self.root.outside(LIST)).ok()
    }

    fn total(&self) -> String {
        init(&mut self.root.enter(self.lab.command("MEMORY=1000M").env_remove("LD_PRELOAD")))
            .ask("total 0")
    }
}

#[test]
fn enabling_limits_programs_and_disabling_leaves_no_trace() {
    let Some(machine) = Machine::of_real_root() else { return };
    assert_eq!(machine.preload("status").succeeded().stdout, "disabled\n");
    machine.enable().succeeded();
    let written = fs::metadata(machine.root.outside(LIST)).unwrap();
    assert_eq!((written.mode() & 0o777, machine.total()), (0o644, "0 1000".into()));
    assert!(machine.enable().succeeded().stdout.contains("already"));
    assert_eq!(fs::metadata(machine.root.outside(LIST)).unwrap().ino(), written.ino());
    let state = machine.preload("status --json").succeeded().stdout;
    let wanted = serde_json::json!({ "enabled": true, "libraries": [LIBRARY], "problem": null });
    assert_eq!(serde_json::from_str::<serde_json::Value>(&state).unwrap(), wanted);
    for _ in 0..2 {
        machine.preload("disable").succeeded();
        assert_eq!((machine.list(), machine.total()), (None, "0 10000".into()));
    }
}

#[test]
fn other_entries_stay_and_an_old_one_of_ours_is_replaced() {
    let Some(machine) = Machine::of_real_root() else { return };
    fs::write(machine.root.outside(LIST), "# theirs\nlibm.so.6 /gone/libgpufrac.so").unwrap();
    machine.enable().succeeded();
    assert_eq!(machine.list().unwrap(), format!("# theirs\nlibm.so.6 \n{LIBRARY}\n"));
}

#[test]
fn an_entry_whose_library_has_gone_is_reported_and_can_be_removed() {
    let Some(machine) = Machine::new() else { return };
    fs::write(machine.root.outside(LIST), "/gone/libgpufrac.so\nlibm.so.6\n").unwrap();
    let status = machine.preload("status");
    assert!(!status.status.success() && status.stdout.starts_with("enabled, but cannot use"));
    machine.preload("disable").succeeded();
    assert_eq!(machine.list().unwrap(), "libm.so.6\n");
}

#[test]
fn a_library_that_is_unsafe_or_does_not_load_is_never_listed() {
    let Some(machine) = Machine::of_real_root() else { return };
    let assert_refused = |cause: &str| {
        let refused = machine.enable();
        assert_one_line(&refused.stderr, &[cause]);
        assert!(!refused.status.success() && machine.list().is_none());
    };
    let modes = [
        (LIBRARY, 0o775, "other than root"),
        ("/run", 0o777, "other than root"),
        (LIBRARY, 0o640, "closed to some users"),
        ("/run/lib", 0o750, "closed to some users"),
    ];
    for (path, mode, cause) in modes {
        machine.chmod(path, mode);
        assert_refused(cause);
        machine.chmod(path, 0o755);
    }
    let (library, sound) = (machine.root.outside(LIBRARY), fs::read(shim()).unwrap());
    for damaged in [&b"rubbish"[..], &sound[..8192]] {
        fs::write(&library, damaged).unwrap();
        assert_refused("does not load");
    }
    fs::write(&library, sound).unwrap();
    std::os::unix::fs::chown(&library, Some(1001), None).unwrap();
    assert_refused("other than root");
}
