//! The folder, the files in it, and grants.

use super::*;
use gpufrac_tests::PrivateRoot;
use std::fs;
use std::os::unix::fs::MetadataExt;

impl Lab {
    /// Grants 3000 MiB of the first GPU to `name`, as the daemon would.
    fn grant(&self, name: &str) {
        publish(&self.rig.table_dir(), [self.grant_of(name, None, "MEMORY=3000M")]);
    }

    fn live_file(&self) -> PathBuf {
        self.rig.table_dir().join(format!("{}.live", self.rig.machine.record().gpus[0].uuid))
    }
}

#[test]
fn a_relative_folder_is_created_and_stays_put_when_the_program_moves() {
    let lab = Lab::new();
    let mut command = lab.command("MEMORY=2000M TENANT=a DIR=some/where");
    command.current_dir(lab.rig.dir());
    let (mut first, mut moved) = (open(&mut command), init(&mut command));
    expect(
        &mut moved,
        &[(&format!("chdir {}", lab.rig.driver_dir().display()), "0"), ("open 0", "0")],
    );
    expect(&mut first, &[("alloc 800", "0")]);
    expect(&mut moved, &[("alloc 800", "2")]);
    assert!(lab.rig.dir().join("some/where").is_dir());
}

#[test]
fn a_damaged_or_newer_file_fails_cuinit_with_one_line() {
    let lab = Lab::new();
    lab.grant("a");
    lab.open("TENANT=a").finish().succeeded();
    for path in [lab.live_file(), lab.rig.table_dir().join("grants")] {
        let sound = fs::read(&path).unwrap();
        let newer = [&sound[..8], &99u64.to_le_bytes(), &sound[16..]].concat();
        let cases = [(&sound[..100], "cut short"), (&newer, "newer gpufrac")];
        // A live file that is cut short is repaired.
        for (bytes, cause) in cases.into_iter().skip((path == lab.live_file()).into()) {
            fs::write(&path, bytes).unwrap();
            assert_cannot_start(&mut lab.command("TENANT=a"), &[path.to_str().unwrap(), cause]);
        }
        fs::write(&path, sound).unwrap();
    }
    expect_info(&mut lab.open("TENANT=a"), "quota=3000");
}

#[test]
fn a_folder_that_cannot_be_used_fails_cuinit_with_one_line() {
    let lab = Lab::new();
    fs::write(lab.rig.table_dir(), "").unwrap();
    assert_cannot_start(&mut lab.command("FRACTION=0.2"), &["cannot use", "GPUFRAC_DIR"]);
}

/// Root may open anything, so this mounts the folder read-only.
#[test]
fn a_table_that_cannot_be_written_fails_cuinit_with_one_line() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    let assert_refused = |path: &Path| {
        let mut command = lab.rig.tenant("sh", "FRACTION=0.2");
        command.args(["-c", r#"mount -n --bind -r "$GPUFRAC_DIR" "$GPUFRAC_DIR" && exec "$0""#]);
        let mut command = root.enter(command.arg(&lab.probe));
        assert_cannot_start(&mut command, &[path.to_str().unwrap(), "Read-only"]);
    };
    fs::create_dir(lab.rig.table_dir()).unwrap();
    assert_refused(&lab.rig.table_dir());
    lab.open("FRACTION=0.2");
    assert_refused(&lab.live_file());
}

const SMALL_FILE_SYSTEM: &str =
    "mkdir -p /run/small && mount -n -t tmpfs -o size=2m none /run/small";

#[test]
fn a_full_file_system_fails_cuinit_with_one_line() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    for left_kib in [0, 512] {
        let fill = format!("head -c {}k /dev/zero > /run/small/filler", 2048 - left_kib);
        let script = format!("{SMALL_FILE_SYSTEM} && {fill}");
        let mut command = root.enter_after(&script, &lab.command("FRACTION=0.2 DIR=/run/small"));
        assert_cannot_start(&mut command, &["/run/small", "No space left"]);
    }
}

#[test]
fn a_file_system_that_fills_up_later_harms_no_running_job() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    let command = lab.command("MEMORY=2000M DIR=/run/small");
    let mut job = open(&mut root.enter_after(SMALL_FILE_SYSTEM, &command));
    let dir = PathBuf::from(format!("/proc/{}/root/run/small", job.pid()));
    // A hole would be a SIGBUS for whoever first touched it.
    let live = dir.join(lab.live_file().file_name().unwrap());
    let found = live.metadata().unwrap();
    assert!(found.blocks() * 512 >= found.len());
    assert!(fs::write(dir.join("filler"), vec![1; 2 << 20]).is_err());
    expect(&mut job, &[("alloc 1000", "0"), ("alloc 1000", "2")]);
    // With no room for a new table, it keeps to the deleted one.
    fs::remove_file(live).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(1500));
    expect(&mut job, &[("alloc 1000", "2"), ("alloc 500", "0")]);
    job.finish().succeeded();
}

#[test]
fn a_grant_outranks_the_environment_and_names_the_only_gpus() {
    let lab = Lab::new();
    lab.grant("a");
    let mut process = lab.open("TENANT=a MEMORY=9000M MODE=observe");
    expect(&mut process, &[("alloc 2502", "2"), ("alloc 2500", "0"), ("open 1", "46")]);
    assert_eq!((lab.held_mib(&process, 0), lab.held_mib(&process, 1)), (3000, 0));
}

#[test]
fn a_name_with_no_grant_and_no_limit_gets_one_warning_where_there_are_grants() {
    let lab = Lab::new();
    assert_eq!(lab.open("TENANT=trian").stderr(), "");
    lab.grant("train");
    let mut misspelt = lab.open("TENANT=trian");
    expect(&mut misspelt, &[("open 1", "0"), ("total 0", "0 7000")]);
    assert_one_line(&misspelt.finish().stderr, &["tenant trian has no grant"]);
    for settings in ["TENANT=train", "TENANT=trian MEMORY=1G", "PRIORITY=low"] {
        assert_eq!(lab.open(settings).stderr(), "", "{settings}");
    }
}

#[test]
fn a_limit_on_file_sizes_gives_one_line_and_no_signal() {
    let lab = Lab::new();
    let mut command = lab.rig.tenant("prlimit", "MEMORY=1000M");
    let mut process = init(command.arg("--fsize=50000").arg(&lab.probe));
    expect(&mut process, &[("open 0", "304")]);
    assert_one_line(&process.stderr(), &["ulimit -f"]);
    drop(lab.open("MEMORY=1000M"));
    open(&mut command);
}
