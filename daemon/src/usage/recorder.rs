//! Keeping the record, from one sample of the table to the next.

use super::slurm::allocated_on;
use super::tracker::{SampleTime, Tracker};
use anyhow::{Context, Result, anyhow};
use gpufrac_host::Nvml;
use gpufrac_host::snapshot::{Recent, Tables};
use gpufrac_policy::GpuUuid;
use gpufrac_slurm::State;
use gpufrac_store::usage;
use gpufrac_table::Folder;
use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// What a crash can lose of the intervals that go on.
const SAVE_PERIOD: Duration = Duration::from_secs(30);

pub struct Recorder {
    folder: Folder,
    dir: PathBuf,
    nvml: Nvml,
    gpus: BTreeMap<GpuUuid, Tracker>,
    sampled: Option<Instant>,
    saved: Option<Instant>,
}

impl Recorder {
    /// Keeps the record of `folder`'s tenants in `dir`.
    pub fn new(folder: Folder, dir: PathBuf, nvml: Nvml) -> Self {
        Self { folder, dir, nvml, gpus: BTreeMap::new(), sampled: None, saved: None }
    }

    /// Carries on with the intervals that an earlier daemon saved.
    pub fn resume(&mut self) -> Result<()> {
        for interval in usage::read_running(&self.dir)? {
            if let Ok(gpu) = interval.gpu.parse() {
                self.gpus.entry(gpu).or_default().resume(interval);
            }
        }
        Ok(())
    }

    pub fn record(&mut self, mut tables: Tables, recent: &Recent, is_last: bool) -> Result<()> {
        let (slurm, mut allocated) =
            (State::read(&self.folder).unwrap_or_default(), BTreeMap::new());
        let cards = LazyCell::new(|| self.nvml.cards().unwrap_or_default());
        for (&gpu, table) in &mut tables {
            self.gpus.entry(gpu).or_insert_with(|| Tracker::new(self.sampled.is_some()));
            let Ok(table) = table else { continue };
            // The idle time that `status` shows, which knows of work that the table has forgotten.
            let activity = recent.activity(gpu, &table.tenants);
            table.tenants.iter_mut().zip(activity).for_each(|(entry, it)| entry.idle = it.idle);
            let processes = || self.nvml.processes(cards.iter().find(|it| it.uuid == gpu)?).ok();
            allocated.insert(gpu, allocated_on(gpu, table, &slurm, processes));
        }
        let now = SampleTime {
            unix_ms: SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis().try_into()?,
            elapsed_seconds: (self.sampled.replace(Instant::now()))
                .map_or(0.0, |then| then.elapsed().as_secs_f64()),
        };
        let (mut ended, mut unread) = (Vec::new(), Ok(()));
        for (&gpu, tracker) in &mut self.gpus {
            let table = tables.get(&gpu).map(Result::as_ref).transpose();
            let table = table.map_err(|error| anyhow!("{error}"));
            let jobs = allocated.remove(&gpu).unwrap_or_default();
            match table.and_then(|table| Ok((table, self.folder.counters(gpu)?))) {
                Ok((table, counters)) => {
                    ended.extend(tracker.record(gpu, table, counters, &jobs, now))
                }
                Err(error) => unread = Err(error),
            }
        }
        let unwritable = || format!("cannot write in {:?}", self.dir);
        if !ended.is_empty() {
            usage::add_finished(&self.dir, &ended).with_context(unwritable)?;
        }
        if is_last || self.saved.is_none_or(|then| then.elapsed() >= SAVE_PERIOD) {
            let running = self.gpus.values().flat_map(Tracker::running);
            usage::save_running(&self.dir, running).with_context(unwritable)?;
            self.saved = Some(Instant::now());
        }
        unread
    }
}
