//! A throw-away view of this machine, in which root may install things and start containers.

use super::*;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use tempfile::TempDir;

/// Changes to the system land in memory, and every process dies with the first.
const SET_UP: &str = r#"
    layers=$PWD/layers && mkdir "$layers" && mount -t tmpfs layers "$layers"
    for dir in etc usr var; do
        mkdir "$layers/$dir" "$layers/$dir-work"
        mount -t overlay -o "lowerdir=/$dir,upperdir=$layers/$dir,workdir=$layers/$dir-work" "$dir" "/$dir"
    done
    mount -t tmpfs -o mode=755 run /run
    mount -t tmpfs shm /dev/shm
    tar xzf "$0/gpufrac-$1-$(uname -m).tar.gz" && mv "gpufrac-$1-"* release
    cp "$0/gpufrac_$1_$(dpkg --print-architecture).deb" gpufrac.deb
    echo ready
    # As the first process it must reap orphans, which a shell does while it waits.
    cat; exit
"#;

/// Its working folder holds the unpacked tarball as `release`, and `gpufrac.deb`.
pub struct Sandbox {
    holder: Process,
    dir: TempDir,
    /// Some of these tests measure time.
    _alone: MutexGuard<'static, ()>,
}

impl Sandbox {
    pub fn new() -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        let dir = TempDir::with_prefix_in("gpufrac-test-", "/tmp").unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
        let mut command = Command::new("unshare");
        command.args(["--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", SET_UP]);
        let mut holder = Process::start(command.arg(dist_dir()).arg(VERSION).current_dir(&dir));
        assert_eq!(holder.line(), "ready");
        Self { holder, dir, _alone }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Runs `script` there, with any arguments that the caller adds as `"$@"`.
    pub fn shell(&self, script: &str) -> Command {
        let namespaces = format!("/proc/{}/ns", self.holder.pid());
        let mut command = Command::new("nsenter");
        command.arg(format!("--mount={namespaces}/mnt"));
        command.arg(format!("--pid={namespaces}/pid_for_children"));
        command.args(["sh", "-ec", &format!("cd \"$0\"\n{script}")]).arg(self.dir());
        command
    }

    pub fn attempt(&self, script: &str) -> Finished {
        Process::run(&mut self.shell(script))
    }

    /// Its output, trimmed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.attempt(script).succeeded().stdout.trim().into()
    }

    pub fn hide_checkout(&self) {
        Process::run(self.shell(r#"mount -t tmpfs gone "$1""#).arg(repository())).succeeded();
    }
}
