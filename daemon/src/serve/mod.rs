//! The daemon's life: answering requests, and keeping its files in place.

mod claim;
pub(crate) mod connections;

pub use claim::Claim;

use crate::api::server::Server;
use crate::ledger::{Ledger, Look, Shared};
use crate::{Config, Log};
use anyhow::{Result, ensure};
use claim::evict_squatters;
use gpufrac_api::{GrantView, Kind};
use gpufrac_host::snapshot::Monitor;
use gpufrac_host::{Nvml, Signals, users};
use gpufrac_policy::GpuUuid;
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use tokio::runtime::Runtime;

/// How long a deleted table goes without grants, and how soon a job's end is noticed.
const UPKEEP_PERIOD: Duration = Duration::from_millis(250);
/// In periods. `gpufrac mig enable` waits 6 s for the daemon to let go of the GPU.
const CARDS_EVERY: u64 = 8;
/// In periods.
const USUAL_EVERY: u64 = 4;
/// In periods.
const THOROUGH_EVERY: u64 = 16;
/// In periods. A directory service doesn't say when a group changes.
const GROUPS_EVERY: u64 = 240;

/// Its grants stay in force after it is dropped, or dies.
pub struct Daemon {
    claim: Claim,
    ledger: Shared,
    server: Server,
    state_dir: PathBuf,
    /// The grants file when it was last found right: its inode and the time of its last change.
    grants_stamp: Option<(u64, i64, i64)>,
    users_stamp: [Option<SystemTime>; 2],
    /// CDI specs name these GPUs' exports, so one that is deleted is made again.
    exported: BTreeSet<GpuUuid>,
    log: Log,
    runtime: Option<Runtime>,
}

impl Daemon {
    /// Publishes the config's grants and the stored ones, and opens the control socket.
    pub fn start(claim: Claim, config: Config, nvml: Nvml, log: Log) -> Result<Self> {
        let folder = &claim.folder;
        let state_dir = gpufrac_store::choose_state_dir(config.state_dir.as_deref(), folder);
        gpufrac_store::prepare(&state_dir, folder)?;
        let ledger = Ledger::open(folder.clone(), nvml, config, &state_dir, log)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let server = runtime.block_on(async { Server::start(folder, &ledger) })?;
        let (users_stamp, runtime) = (users::files_stamp(), Some(runtime));
        Ok(Self {
            claim,
            ledger,
            server,
            state_dir,
            grants_stamp: None,
            users_stamp,
            exported: BTreeSet::new(),
            log,
            runtime,
        })
    }

    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }

    /// Keeps `monitor` told of the grants' labels.
    pub fn label(&self, monitor: Monitor) {
        self.ledger.lock().label(monitor);
    }

    /// Logs what is granted, but for users, who may be thousands.
    pub fn report(&self) {
        let ledger = self.ledger.lock();
        let (users, named): (Vec<_>, Vec<_>) =
            ledger.views().into_iter().partition(|grant| grant.kind == Kind::User);
        named.iter().map(GrantView::to_string).collect::<String>().lines().for_each(self.log);
        if !users.is_empty() {
            (self.log)(&format!("users with a tenant of their own: {}", users.len()));
        }
        for name in ledger.overridden() {
            (self.log)(&format!("`set` overrides the config for {name}, until `gpufrac remove`"));
        }
    }

    /// Calls `reread` on SIGHUP, and returns on any other of `signals`. Fails when another daemon
    /// has taken the folder.
    pub fn serve(mut self, signals: Signals, reread: impl Fn() -> Result<Config>) -> Result<()> {
        let (sender, mut received) = tokio::sync::mpsc::channel(1);
        std::thread::spawn(move || {
            let arrivals = std::iter::repeat_with(|| signals.wait(Duration::MAX)).flatten();
            arrivals.into_iter().try_for_each(|signal| sender.blocking_send(signal))
        });
        let Some(runtime) = self.runtime.take() else { return Ok(()) };
        runtime.block_on(async {
            let mut was_failing = false;
            for period in 1u64.. {
                match tokio::time::timeout(UPKEEP_PERIOD, received.recv()).await {
                    Ok(Some(libc::SIGHUP)) => self.reload(&reread),
                    Ok(_) => break,
                    Err(_) => {}
                }
                let outcome = self.upkeep(period);
                match &outcome {
                    Err(_) if self.claim.is_lost() => return outcome,
                    Err(error) if !was_failing => {
                        (self.log)(&format!("{error:#}; trying again until it works"));
                    }
                    _ => {}
                }
                was_failing = outcome.is_err();
            }
            Ok(())
        })
    }

    fn reload(&mut self, reread: impl Fn() -> Result<Config>) {
        let outcome = reread().and_then(|config| {
            ensure!(
                gpufrac_store::choose_state_dir(config.state_dir.as_deref(), &self.claim.folder)
                    == self.state_dir,
                "state_dir can't change while the daemon runs; stop it, and move the folder"
            );
            let mut ledger = self.ledger.settled();
            if config.metrics != ledger.config().metrics {
                (self.log)("the change to [metrics] takes effect at the next start");
            }
            if config.hardware != ledger.config().hardware {
                (self.log)("the change to [mig] or [power] takes effect at the next start");
            }
            ledger.configure(config)
        });
        match outcome {
            Ok(()) => {
                self.report();
                (self.log)("reloaded the config");
            }
            Err(error) => (self.log)(&format!("the old config stays in force: {error:#}")),
        }
    }

    fn upkeep(&mut self, period: u64) -> Result<()> {
        let was_claimed = self.claim.keep()?;
        let folder = &self.claim.folder;
        if !was_claimed || !self.server.is_current() {
            evict_squatters(folder)?;
            self.server = Server::start(folder, &self.ledger)?;
        }
        let mut ledger = self.ledger.lock();
        let stamp = fs::symlink_metadata(folder.path().join("grants")).ok();
        let stamp = stamp.map(|found| (found.ino(), found.ctime(), found.ctime_nsec()));
        let is_lost = (stamp.is_none() || stamp != self.grants_stamp) && !ledger.is_published();
        if is_lost || ledger.is_stale() || !self.state_dir.exists() {
            evict_squatters(folder)?;
            ledger.rewrite()?;
        }
        if is_lost {
            (self.log)("the grants were deleted or changed, and are published again");
        }
        self.grants_stamp = stamp;
        let look = match (period % THOROUGH_EVERY, period % USUAL_EVERY) {
            (0, _) => Look::Thorough,
            (_, 0) => Look::Usual,
            _ => Look::Glance,
        };
        if period.is_multiple_of(CARDS_EVERY) {
            ledger.refresh_cards();
        }
        ledger.settle(look);
        let users_stamp = users::files_stamp();
        if users_stamp != self.users_stamp || period.is_multiple_of(GROUPS_EVERY) {
            ledger.refresh_members()?;
            self.users_stamp = users_stamp;
        }
        self.exported.extend(folder.exported_gpus()?);
        // One that fails doesn't stop the others.
        let exports: Vec<_> = self.exported.iter().map(|&gpu| folder.export(gpu)).collect();
        Ok(exports.into_iter().try_for_each(|export| export.map(drop))?)
    }
}
