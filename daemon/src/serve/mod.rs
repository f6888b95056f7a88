//! The daemon's life: answering requests, and keeping its files in place.

pub(crate) mod connections;
mod folder_lock;

pub use folder_lock::FolderLock;

use crate::api::Server;
use crate::registry::{Scan, Shared};
use crate::{Config, log};
use anyhow::{Result, ensure};
use folder_lock::move_foreign_files;
use gpufrac_api::{GrantView, Kind};
use gpufrac_host::snapshot::{login, queue};
use gpufrac_host::{Signals, users};
use gpufrac_policy::GpuUuid;
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use tokio::runtime::Runtime;

/// How long a deleted table goes without grants, and how soon a job's end is noticed.
const TICK_PERIOD: Duration = Duration::from_millis(250);
/// In periods. `gpufrac mig enable` waits 6 s for the daemon to let go of the GPU.
const CARDS_EVERY: u64 = 8;
/// In periods.
const NORMAL_SCAN_EVERY: u64 = 4;
/// In periods.
const FULL_SCAN_EVERY: u64 = 16;
/// In periods. A directory service doesn't say when a group changes.
const GROUPS_EVERY: u64 = 240;

/// Its grants stay in force after it is dropped, or dies.
pub struct Daemon {
    lock: FolderLock,
    registry: Shared,
    server: Server,
    state_dir: PathBuf,
    /// The grants file when it was last found right: its inode and the time of its last change.
    grants_stamp: Option<(u64, i64, i64)>,
    users_stamp: [Option<SystemTime>; 2],
    /// CDI specs name these GPUs' exports, so one that is deleted is made again.
    exported: BTreeSet<GpuUuid>,
    runtime: Option<Runtime>,
}

impl Daemon {
    /// Opens the control socket.
    pub fn start(lock: FolderLock, registry: Shared, state_dir: PathBuf) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self {
            server: runtime.block_on(async { Server::start(&lock.folder, &registry) })?,
            lock,
            registry,
            state_dir,
            grants_stamp: None,
            users_stamp: users::files_stamp(),
            exported: BTreeSet::new(),
            runtime: Some(runtime),
        })
    }

    /// Logs what is granted, but for users, who may be thousands.
    pub fn report(&self) {
        let registry = self.registry.lock();
        let (users, named): (Vec<_>, Vec<_>) = registry
            .views()
            .into_iter()
            .filter(|it| it.kind != Kind::Slurm)
            .partition(|grant| grant.kind == Kind::User);
        named.iter().map(GrantView::to_string).collect::<String>().lines().for_each(log);
        if !users.is_empty() {
            log(format_args!("users with a tenant of their own: {}", users.len()));
        }
        for name in registry.overridden() {
            log(format_args!("`set` overrides the config for {name}, until `gpufrac remove`"));
        }
    }

    /// Calls `reread` on SIGHUP, and returns on any other of `signals`. Fails when another daemon
    /// has taken the folder.
    pub fn serve(mut self, signals: Signals, reread: impl Fn() -> Result<Config>) -> Result<()> {
        let (sender, mut received) = tokio::sync::mpsc::channel(1);
        std::thread::spawn(move || {
            let arrivals =
                std::iter::repeat_with(|| signals.wait_for_sender(Duration::MAX)).flatten();
            arrivals.into_iter().try_for_each(|signal| sender.blocking_send(signal))
        });
        let Some(runtime) = self.runtime.take() else { return Ok(()) };
        runtime.block_on(async {
            let mut was_failing = false;
            for period in 1u64.. {
                match tokio::time::timeout(TICK_PERIOD, received.recv()).await {
                    Ok(Some((libc::SIGHUP, sender))) => self.reload(&reread, sender),
                    Ok(_) => break,
                    Err(_) => {}
                }
                let outcome = self.tick(period);
                match &outcome {
                    Err(_) if self.lock.is_lost() => return outcome,
                    Err(error) if !was_failing => {
                        log(format_args!("{error:#}; trying again until it works"));
                    }
                    _ => {}
                }
                was_failing = outcome.is_err();
            }
            Ok(())
        })
    }

    fn reload(&mut self, reread: impl Fn() -> Result<Config>, sender: u32) {
        let outcome = reread().and_then(|config| {
            ensure!(
                gpufrac_store::choose_state_dir(config.state_dir.as_deref(), &self.lock.folder)
                    == self.state_dir,
                "state_dir can't change while the daemon runs; stop it, and move the folder"
            );
            let mut registry = self.registry.reconciled();
            if config.metrics != registry.config().metrics {
                log("the change to [metrics] takes effect at the next start");
            }
            if config.hardware != registry.config().hardware {
                log("the change to [mig] or [power] takes effect at the next start");
            }
            registry.configure(config)
        });
        match outcome {
            Ok(()) => {
                self.report();
                log(format_args!("{} reloaded the config", login(sender)));
            }
            Err(error) => log(format_args!("the old config stays in force: {error:#}")),
        }
    }

    fn tick(&mut self, period: u64) -> Result<()> {
        let was_held = self.lock.renew()?;
        let folder = &self.lock.folder;
        if !was_held || !self.server.is_current() {
            move_foreign_files(folder)?;
            self.server = Server::start(folder, &self.registry)?;
        }
        let mut registry = self.registry.lock();
        let stamp = fs::symlink_metadata(folder.path().join(gpufrac_table::DAEMON_GRANTS)).ok();
        let stamp = stamp.map(|found| (found.ino(), found.ctime(), found.ctime_nsec()));
        let is_lost = (stamp.is_none() || stamp != self.grants_stamp) && !registry.is_published();
        let has_rest = self.state_dir.exists() && folder.path().join(queue::FILE_NAME).exists();
        if is_lost || registry.is_stale() || !has_rest {
            move_foreign_files(folder)?;
            registry.rewrite()?;
        }
        if is_lost {
            log("the grants were deleted or changed, and are published again");
        }
        self.grants_stamp = stamp;
        let scan = match (period % FULL_SCAN_EVERY, period % NORMAL_SCAN_EVERY) {
            (0, _) => Scan::Full,
            (_, 0) => Scan::Normal,
            _ => Scan::Quick,
        };
        if period.is_multiple_of(CARDS_EVERY) {
            registry.refresh_cards();
        }
        registry.tick(scan);
        let users_stamp = users::files_stamp();
        if users_stamp != self.users_stamp || period.is_multiple_of(GROUPS_EVERY) {
            registry.refresh_members()?;
            self.users_stamp = users_stamp;
        }
        self.exported.extend(folder.exported_gpus()?);
        // One that fails doesn't stop the others.
        let exports: Vec<_> = self.exported.iter().map(|&gpu| folder.export(gpu)).collect();
        Ok(exports.into_iter().try_for_each(|export| export.map(drop))?)
    }
}
