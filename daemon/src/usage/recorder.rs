//! The thread that keeps the record.

use super::store;
use super::tracker::{Moment, Tracker};
use anyhow::{Context, Result};
use gpufrac_policy::GpuUuid;
use gpufrac_table::Folder;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// A look tests a lock for every process. A shorter stay may go unrecorded.
const LOOK_PERIOD: Duration = Duration::from_secs(2);
/// What a crash can lose of the stays that go on.
const SAVE_PERIOD: Duration = Duration::from_secs(30);

/// Records until it is dropped. A record that can't be kept is logged, and stops nothing else.
pub struct Recorder {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Recorder {
    /// Keeps the record of `folder`'s tenants in `dir`.
    pub fn start(folder: Folder, dir: PathBuf, log: impl Fn(&str) + Send + 'static) -> Self {
        let (stop, stopped) = channel();
        let thread = thread::spawn(move || {
            let mut was_failing = false;
            let mut report = |outcome: Result<()>| {
                if let (Err(error), false) = (&outcome, was_failing) {
                    log(&format!("usage is not being recorded: {error:#}"));
                }
                was_failing = outcome.is_err();
            };
            let mut book = Book { folder, dir, gpus: BTreeMap::new(), looked: None, saved: None };
            report(book.resume().and_then(|()| book.look()));
            while stopped.recv_timeout(LOOK_PERIOD) == Err(RecvTimeoutError::Timeout) {
                report(book.look());
            }
            book.saved = None;
            report(book.look());
        });
        Self { stop, thread: Some(thread) }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Book {
    folder: Folder,
    dir: PathBuf,
    gpus: BTreeMap<GpuUuid, Tracker>,
    looked: Option<Instant>,
    saved: Option<Instant>,
}

impl Book {
    fn resume(&mut self) -> Result<()> {
        for stay in store::read_running(&self.dir)? {
            if let Ok(gpu) = stay.gpu.parse() {
                self.gpus.entry(gpu).or_default().resume(stay);
            }
        }
        Ok(())
    }

    fn look(&mut self) -> Result<()> {
        let grants = self.folder.grants()?.unwrap_or_default();
        for gpu in self.folder.gpus()? {
            let is_new_table = self.looked.is_some();
            self.gpus.entry(gpu).or_insert_with(|| match is_new_table {
                true => Tracker::of_new_table(),
                false => Tracker::default(),
            });
        }
        let now = Moment {
            unix_ms: SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis().try_into()?,
            elapsed_seconds: (self.looked.replace(Instant::now()))
                .map_or(0.0, |then| then.elapsed().as_secs_f64()),
        };
        let (mut ended, mut unread) = (Vec::new(), Ok(()));
        for (&gpu, tracker) in &mut self.gpus {
            let table = self.folder.snapshot(gpu, None, &grants, None);
            match table.and_then(|table| Ok((table, self.folder.traces(gpu)?))) {
                Ok((table, traces)) => ended.extend(tracker.look(gpu, &table, traces, now)),
                Err(error) => unread = Err(error.into()),
            }
        }
        let unwritable = || format!("cannot write in {:?}", self.dir);
        if !ended.is_empty() {
            store::add_finished(&self.dir, &ended).with_context(unwritable)?;
        }
        if self.saved.is_none_or(|then| then.elapsed() >= SAVE_PERIOD) {
            let running = self.gpus.values().flat_map(Tracker::running);
            store::save_running(&self.dir, running).with_context(unwritable)?;
            self.saved = Some(Instant::now());
        }
        unread
    }
}
