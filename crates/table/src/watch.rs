//! How members that have stopped their upkeep, the *sleepers*, hear of damage to the table.
//!
//! They wait on one futex in the header, and whoever finds damage wakes them all. A newcomer can't
//! do that for a file that has been deleted, so one sleeper, the *watcher*, waits on the file itself.
//! There is only one, because a user may have as few as 128 inotify instances.
//!
//! The futex holds the watcher's thread ID, so when the watcher dies the kernel wakes a sleeper to
//! take its place. One that is stopped is replaced once its term has run out.

use crate::clock::now_ms;
use crate::futex::{self, RobustThread};
use crate::layout::Header;
use crate::member::Member;
use crate::notifier::Notifier;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How often a member that is in use does its upkeep.
pub const UPKEEP_PERIOD: Duration = Duration::from_secs(1);
/// How often a sleeper does, if nothing wakes it.
pub const SLEEP_PERIOD: Duration = Duration::from_secs(60);
/// Leaves the watcher time to renew it.
const TERM_MS: u64 = (SLEEP_PERIOD.as_secs() + 5) * 1000;
/// Lets a deletion or a copy finish, and keeps a storm of damage from being one of wake-ups.
const SETTLE_TIME: Duration = Duration::from_millis(100);

impl Member {
    /// Does the upkeep whenever the table may have been damaged, and otherwise once a minute. It
    /// needs a thread that holds no robust mutex.
    pub fn keep_watch(&self) -> ! {
        let (mut thread, mut own_term) = (RobustThread::new(), None);
        loop {
            // First, since touching a truncated file may be fatal.
            _ = self.upkeep();
            let live = self.live();
            let header = &live.layout().header;
            let seen = header.watcher.load(SeqCst);
            own_term = header.take_watch(seen, thread.adopt(&header.watcher), own_term);
            let notifier = own_term.and_then(|_| Notifier::new(live.mapping.path()));
            // Again, for damage that came before anyone was listening.
            let is_sound = self.upkeep().is_ok() && std::ptr::eq(live, self.live());
            match notifier {
                Some(notifier) if is_sound => {
                    if !notifier.wait(SLEEP_PERIOD) {
                        continue;
                    }
                    sleep(SETTLE_TIME);
                    _ = live.mapping.repair();
                    live.layout().header.wake_sleepers();
                }
                None if is_sound && own_term.is_none() => {
                    let since = Instant::now();
                    futex::wait(&header.watcher, seen, SLEEP_PERIOD);
                    if since.elapsed() >= SLEEP_PERIOD {
                        continue;
                    }
                }
                _ => {
                    sleep(UPKEEP_PERIOD);
                    continue;
                }
            }
            sleep(SETTLE_TIME);
        }
    }
}

impl Header {
    /// Makes `owner` the watcher, unless `seen` is another whose term is running. Returns the end of
    /// the new term. That tells watchers apart, since containers' threads may have the same ID.
    fn take_watch(&self, seen: u32, owner: u32, own_term: Option<u64>) -> Option<u64> {
        let (until, now) = (self.watched_until.load(SeqCst), now_ms());
        let is_running = (now..=now + TERM_MS).contains(&until);
        if futex::has_owner(seen) && is_running && own_term != Some(until) {
            return None;
        }
        self.watcher.compare_exchange(seen, owner, SeqCst, SeqCst).ok()?;
        self.watched_until.store(now + TERM_MS, SeqCst);
        Some(now + TERM_MS)
    }
}
