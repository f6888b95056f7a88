//! The stream captures that are open. While there is one, every launch asks whether it is part of it.

use super::cuda::{Stream, StreamKey};
use crate::lock;
use gpufrac_scheduler::ContextId;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

#[derive(Default)]
pub struct Captures {
    /// Those that are about to open too.
    pub count: AtomicUsize,
    /// The stream that began each, which is the one that can end it.
    pub origins: Mutex<Vec<(StreamKey, ContextId)>>,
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
    pub fn forget(&self, has_ended: impl Fn(StreamKey, ContextId) -> bool) {
        let mut origins = lock(&self.origins);
        let ended = origins.extract_if(.., |&mut (key, context)| has_ended(key, context)).count();
        self.count.fetch_sub(ended, SeqCst);
    }
}
