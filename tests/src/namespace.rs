//! Running a program with an `/etc`, `/run`, `/dev/shm` and `/var/lib` of the test's own.

use crate::Rig;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

const PRIVATE: [&str; 4] = ["etc", "run", "dev/shm", "var/lib"];
const NAMESPACES: [&str; 3] = ["--map-root-user", "--mount", "--uts"];

/// Folders that stand in for the machine's. Each command gets new namespaces, as a container does.
pub struct PrivateRoot(PathBuf);

impl PrivateRoot {
    /// `None`, with a note, where this user can't make namespaces.
    pub fn new(rig: &Rig) -> Option<Self> {
        let root = Self(rig.dir().join("root"));
        for folder in PRIVATE.into_iter().chain(["etc/gpufrac"]) {
            fs::create_dir_all(root.0.join(folder)).unwrap();
        }
        let tried = root.enter(&Command::new("true")).stderr(Stdio::null()).status();
        if !tried.is_ok_and(|status| status.success()) {
            eprintln!("skipped: `unshare {}` is not allowed here", NAMESPACES.join(" "));
            return None;
        }
        Some(root)
    }

    /// Where the test finds what its programs see at `path`.
    pub fn outside(&self, path: &str) -> PathBuf {
        self.0.join(path.trim_start_matches('/'))
    }

    /// `command`, with its arguments and environment, as root of its own namespaces.
    pub fn enter(&self, command: &Command) -> Command {
        let mounts = PRIVATE.map(|folder| format!(r#"mount -n --bind "$0/{folder}" /{folder}"#));
        let script = format!(r#"{} && exec "$@""#, mounts.join(" && "));
        let mut entered = Command::new("unshare");
        entered.args(NAMESPACES).args(["sh", "-c", &script]).arg(&self.0);
        under(entered, command)
    }

    /// The same as another user. Its files outside are still the test's, so no user is added.
    pub fn enter_as(&self, uid: u32, command: &Command) -> Command {
        let mut user = Command::new("unshare");
        user.args([format!("--map-user={uid}"), format!("--map-group={uid}")]);
        self.enter(&under(user, command))
    }

    /// The same once the shell has run `script` there.
    pub fn enter_after(&self, script: &str, command: &Command) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!(r#"{script} && exec "$@""#), "sh"]);
        self.enter(&under(shell, command))
    }
}

/// `command` as the last arguments of `wrapper`, which gets its environment too.
fn under(mut wrapper: Command, command: &Command) -> Command {
    wrapper.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => wrapper.env(name, value),
            None => wrapper.env_remove(name),
        };
    }
    wrapper
}
