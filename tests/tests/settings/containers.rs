//! A container's limits reach the processes that didn't inherit its variables.

use super::trees::Parent;
use super::*;
use gpufrac_tests::{PrivateRoot, gpufrac, shim};
use std::fs;

/// A container whose first process is a shell with these `variables`, and a command that enters it
/// with none, as sshd or cron would start a job.
fn container<'a>(
    lab: &'a Lab,
    root: &PrivateRoot,
    variables: &str,
    own_pids: bool,
) -> (Parent<'a>, Command) {
    fs::write(root.outside("/etc/ld.so.preload"), shim().to_str().unwrap()).unwrap();
    let mut first = lab.rig.bare("unshare");
    first.args(["--pid", "--kill-child", "--mount-proc"].iter().filter(|_| own_pids));
    first.arg("env").args(variables.split_whitespace()).arg("sh").env_remove("GPUFRAC_DIR");
    let mut first = Parent::new(lab, &mut root.enter(&first));
    assert_eq!(first.shell.ask("echo up"), "up");
    let pid = first.shell.pid();
    let mut login = lab.rig.bare("nsenter");
    login.args(["--user", "--mount", "--uts", "--preserve-credentials", "--target"]);
    login
        .arg(pid.to_string())
        .args(own_pids.then(|| format!("--pid=/proc/{pid}/ns/pid_for_children")));
    login.args(["unshare", "--map-user=1001"]).arg(&lab.probe).env_remove("GPUFRAC_DIR");
    (first, login)
}

#[test]
fn a_login_and_an_empty_environment_get_the_containers_limits_ours_or_hamis() {
    for (file, variables) in [
        ("GPUFRAC_TENANT=auto", "GPUFRAC_MEMORY=3000M"),
        ("", "CUDA_DEVICE_MEMORY_LIMIT_0=3000m"),
        ("", "CUDA_DEVICE_MEMORY_LIMIT=3000m CUDA_DEVICE_MEMORY_SHARED_CACHE=/run/a.cache"),
        ("GPUFRAC_TENANT=auto", "GPU_PORTION=0.3"),
    ] {
        for own_pids in [true, false] {
            let lab = Lab::new();
            let Some(root) = PrivateRoot::new(&lab.rig) else { return };
            fs::write(root.outside("/etc/gpufrac/env"), file).unwrap();
            let (mut first, mut login) = container(&lab, &root, variables, own_pids);
            let mut server = first.open("PROBE");
            expect(&mut server, &[("alloc 1000", "0")]);
            let driver = lab
                .rig
                .machine
                .env()
                .into_iter()
                .map(|it| format!("{}={:?}", it.0.display(), it.1));
            let cleared = format!("env -i {} PROBE", driver.collect::<Vec<_>>().join(" "));
            let mut others = [first.open(&cleared), open(&mut login)];
            for process in &mut others {
                expect(process, &[("total 0", "0 3000"), ("alloc 502", "2")]);
            }
            expect(&mut others[1], &[("alloc 500", "0")]);
        }
    }
}

#[test]
fn a_command_given_less_does_not_shrink_its_container() {
    for (file, variables) in [("", "GPUFRAC_MEMORY=4000M"), ("GPUFRAC_MEMORY=4000M", "")] {
        let lab = Lab::new();
        let Some(root) = PrivateRoot::new(&lab.rig) else { return };
        fs::write(root.outside("/etc/gpufrac/env"), format!("GPUFRAC_TENANT=auto\n{file}"))
            .unwrap();
        let (mut first, mut login) = container(&lab, &root, variables, true);
        let mut by_run =
            first.open(&format!("{} run --memory 1000M -- PROBE", gpufrac().display()));
        let mut by_exec = open(login.env("GPUFRAC_MEMORY", "1200M"));
        expect_info(&mut by_run, "quota=1000 used=500");
        expect_info(&mut by_exec, "quota=1200 used=500");
        expect_info(&mut first.open("PROBE"), "quota=4000 used=1500");
    }
}

#[test]
fn in_a_container_with_no_limits_only_programs_with_the_same_amounts_share_them() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    fs::write(root.outside("/etc/gpufrac/env"), "GPUFRAC_TENANT=auto").unwrap();
    let (mut first, _) = container(&lab, &root, "", true);
    let by_run = format!("{} run --memory 2000M --", gpufrac().display());
    let starts =
        ["GPUFRAC_MEMORY=2000M", "GPUFRAC_MEMORY=2000M", "GPUFRAC_MEMORY=3000M", &by_run, ""];
    let mut programs = starts.map(|start| first.open(&format!("{start} PROBE")));
    let wanted =
        ["2000 used=1000", "2000 used=1000", "3000 used=500", "2000 used=500", "10000 used=500"];
    for (program, wanted) in programs.iter_mut().zip(wanted) {
        expect_info(program, &format!("quota={wanted}"));
    }
}

#[test]
fn a_later_container_does_not_inherit_an_earlier_ones_limits() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    fs::write(root.outside("/etc/gpufrac/env"), "GPUFRAC_TENANT=auto").unwrap();
    let _earlier = container(&lab, &root, "GPUFRAC_MEMORY=1000M", false);
    let record = fs::read_dir(root.outside("/dev/shm")).unwrap().next().unwrap().unwrap().path();
    let (later, mut login) = container(&lab, &root, "", false);
    // As if the kernel had given it the same number.
    let namespace = fs::metadata(format!("/proc/{}/ns/mnt", later.shell.pid())).unwrap();
    let name = format!("gpufrac-container-{}", std::os::unix::fs::MetadataExt::ino(&namespace));
    fs::rename(&record, record.with_file_name(name)).unwrap();
    expect(&mut open(&mut login), &[("total 0", "0 10000")]);
}
