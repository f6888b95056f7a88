//! The stream captures that are open. While there is one, every launch asks whether it is part of it.

use super::device::{Context, Stream};
use super::streams::StreamKey;
use crate::Status;
use crate::memory::lock;
use crate::session::Session;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

#[derive(Default)]
pub struct Captures {
    /// Those that are about to open too.
    count: AtomicUsize,
    /// The stream that began each, which is the one that can end it.
    origins: Mutex<Vec<(StreamKey, Context)>>,
}

impl Captures {
    #[inline]
    pub fn are_open(&self) -> bool {
        self.count.load(SeqCst) > 0
    }

    #[inline]
    pub fn include(&self, stream: Stream) -> bool {
        self.are_open() && stream.is_capturing()
    }

    /// A capture also ends with its stream or its context.
    pub fn forget(&self, has_ended: impl Fn(StreamKey, Context) -> bool) {
        let mut origins = lock(&self.origins);
        let ended = origins.extract_if(.., |&mut (key, context)| has_ended(key, context)).count();
        self.count.fetch_sub(ended, SeqCst);
    }
}

pub fn begin(stream: Stream, pass: impl Fn() -> Status) -> Status {
    let Some(Session { compute, .. }) = Session::get()? else { return pass() };
    let (captures, origin) = (&compute.captures, (StreamKey::of(stream), stream.context()));
    captures.count.fetch_add(1, SeqCst);
    // The meter queries only under its lock, so this waits out any call in progress.
    compute.meters.iter().for_each(|meter| drop(meter.lock()));
    pass().inspect_err(|_| _ = captures.count.fetch_sub(1, SeqCst))?;
    lock(&captures.origins).push(origin);
    Ok(())
}

/// A capture can end with an error, and the call can fail without ending it, so the stream is asked.
pub fn end(stream: Stream, pass: impl Fn() -> Status) -> Status {
    let Some(Session { compute, .. }) = Session::get()? else { return pass() };
    let (status, key) = (pass(), StreamKey::of(stream));
    if status.is_ok() || !stream.is_capturing() {
        compute.captures.forget(|origin, _| origin == key);
    }
    status
}
