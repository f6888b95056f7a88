//! Checks of the table's folder, and of the daemon that serves it.

use super::Finding;
use crate::host::Host;
use anyhow::Result;
use gpufrac_api::Client;
use gpufrac_host::Card;
use gpufrac_host::snapshot::Observer;
use gpufrac_table::{DAEMON_GRANTS, Folder};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::channel;
use std::time::Duration;

const DAEMON_TIMEOUT: Duration = Duration::from_secs(5);
const OTHERS_WRITE: u32 = 0o002;
const STICKY: u32 = 0o1000;

pub fn check(folder: &Folder, cards: &[Card]) -> Result<Finding> {
    folder.check_joinable(cards.iter().map(|card| card.uuid).chain(folder.gpus()?))?;
    let (path, mode) = (folder.path(), fs::metadata(folder.path())?.mode());
    let grants = path.join(DAEMON_GRANTS);
    Ok(if grants.exists() && folder.grants_in(DAEMON_GRANTS)?.is_none() {
        Finding::failed(
            format!("{grants:?} is ignored, since others could have written it"),
            "remove it and restart the daemon; it must belong to root or the folder's owner, with \
             mode 644",
        )
    } else if mode & OTHERS_WRITE != 0 && mode & STICKY == 0 {
        Finding::warning(
            format!("any user can delete the table and the grants in {path:?}"),
            format!("`chmod +t {path:?}`"),
        )
    } else if let Some(others) = other_private_folders(folder) {
        Finding::warning(
            format!(
                "shares don't hold between users, since each has a folder of their own: {path:?}, \
                 and {others}"
            ),
            format!("`sudo install -d -m 1777 {}`, then restart the GPU's jobs", Folder::SYSTEM),
        )
    } else if mode & 0o077 == 0 {
        Finding::ok(format!("{path:?}, where only this user's tenants meet"))
    } else {
        Finding::ok(format!("{path:?}, mode {:o}", mode & 0o7777))
    })
}

/// Other users' folders, if `ours` is one of the kind that is used for want of the machine's.
fn other_private_folders(ours: &Folder) -> Option<String> {
    let is_default = |path: &PathBuf| path.parent() == Some(Path::new("/dev/shm")) && path.is_dir();
    let others = ours.other_private_folders().into_iter().map(|(_, path)| path);
    let others: Vec<_> = others.filter(is_default).collect();
    let first = others.iter().min()?;
    Some(match others.len() {
        1 => format!("{first:?}"),
        count => format!("{count} such as {first:?}"),
    })
}

pub fn check_daemon(host: &Host) -> Finding {
    const START: &str = "start it: `systemctl start gpufrac`, or `gpufrac daemon`";
    let mut observer = Observer::new(host.folder.clone(), Err(anyhow::anyhow!("not needed")));
    let Ok(snapshot) = observer.snapshot() else {
        return Finding::skipped("needs the folder", None);
    };
    let Some(daemon) = snapshot.daemon else {
        let grants = host.folder.grants_in(DAEMON_GRANTS).ok().flatten().unwrap_or_default();
        let is_configured =
            host.simulator.is_none() && Path::new(gpufrac_store::CONFIG_PATH).exists();
        return if !grants.entries.is_empty() {
            Finding::warning("it has stopped; its grants hold, but none can change", START)
        } else if is_configured {
            let found =
                format!("none serves this folder, so {} does nothing", gpufrac_store::CONFIG_PATH);
            Finding::warning(found, START)
        } else {
            Finding::ok("none is running, and limits need none")
        };
    };
    // The client's own timeout is made for a job that waits in the queue.
    let (client, (sender, answer)) = (Client::new(&host.folder), channel());
    std::thread::spawn(move || sender.send(client.gpus()));
    match answer.recv_timeout(DAEMON_TIMEOUT).map_err(anyhow::Error::from).and_then(|it| it) {
        Ok(_) => Finding::ok(format!("PID {} answers", daemon.pid)),
        Err(error) => Finding::failed(
            format!("PID {} does not answer: {}", daemon.pid, error.root_cause()),
            "read its log and restart it; running jobs keep their limits",
        ),
    }
}
