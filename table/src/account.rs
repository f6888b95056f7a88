//! Finding a tenant's account with the scheduler, and opening one.

use crate::layout::{Account, MAX_PROCESSES};
use crate::live::{Live, bounded};
use gpufrac_policy::{Limits, Roster, Share, TenantKey};
use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

impl Live {
    pub(crate) fn accounts(&self) -> &[Account] {
        let layout = self.layout();
        &layout.schedule.accounts[..bounded(&layout.header.accounts_used)]
    }

    /// If two processes of a tenant each opened an account at once, the first in the file counts.
    pub(crate) fn find_account(&self, key: TenantKey) -> Option<usize> {
        self.accounts().iter().position(|account| account.key.load(SeqCst) == key.0)
    }

    /// The account of `key`, opened if need be.
    ///
    /// The account of a tenant that has left is reused only once its debts are paid, or there is
    /// no other, so that a job can't shed them by restarting.
    pub(crate) fn open_account(&self, key: TenantKey, roster: &Roster, now: u64) -> usize {
        let layout = self.layout();
        let present = roster.tenants.iter().filter(|tenant| !tenant.members.is_empty());
        let present: BTreeSet<_> = present.map(|tenant| tenant.key.0).collect();
        for needs_no_debt in [true, false] {
            for (index, account) in layout.schedule.accounts.iter().enumerate() {
                // Read first: if a sibling takes this account, one of the next two steps notices.
                let former = account.key.load(SeqCst);
                if let Some(found) =
                    (former == key.0).then_some(index).or_else(|| self.find_account(key))
                {
                    return found;
                }
                let has_debt =
                    account.limit_bucket.load(SeqCst).max(account.share_bucket.load(SeqCst)) > now;
                if present.contains(&former) || (needs_no_debt && has_debt) {
                    continue;
                }
                layout.header.accounts_used.fetch_max(index as u64 + 1, SeqCst);
                if account.key.compare_exchange(former, key.0, SeqCst, SeqCst).is_ok() {
                    account.reset(layout.schedule.floor.clock.load(SeqCst), now);
                    // Our roster may be stale, and the account a newcomer's. It will open another.
                    self.announce_change();
                    return index;
                }
            }
        }
        // Only a table full of garbage has no room, and sharing an account is better than none.
        self.find_account(key).unwrap_or(MAX_PROCESSES - 1)
    }
}

impl Account {
    /// Debts are kept as time to wait, so a grant that has grown must shorten them. At the old
    /// rate they could put off the change for many seconds.
    pub(crate) fn follow_grant(&self, grant: &Limits, clock: u64, now: u64) {
        if let Some(scale) = growth(&self.granted_share, grant.share().unwrap_or(Share::NONE)) {
            shorten(&self.share_bucket, now, scale);
            shorten(&self.virtual_time, clock, scale);
        }
        if let Some(scale) = growth(&self.granted_limit, grant.limit().unwrap_or(Share::WHOLE)) {
            shorten(&self.limit_bucket, now, scale);
        }
    }

    /// A newcomer starts level with the others, and with no burst saved up under its limit.
    fn reset(&self, clock: u64, now: u64) {
        self.gpu_time_ns.store(0, SeqCst);
        self.throttled_ns.store(0, SeqCst);
        self.refusals.store(0, SeqCst);
        self.granted_share.store(0, SeqCst);
        self.granted_limit.store(0, SeqCst);
        self.virtual_time.store(clock, SeqCst);
        self.share_bucket.store(0, SeqCst);
        self.limit_bucket.store(now, SeqCst);
    }
}

/// Records `rate`. The one process that finds a lower one there gets the old over the new.
fn growth(recorded: &AtomicU64, rate: Share) -> Option<Share> {
    let new = rate.billionths().into();
    let old = recorded.swap(new, SeqCst);
    (1..new).contains(&old).then(|| Share::ratio(old, new))
}

/// Scales the distance by which `word` is ahead of `origin`.
fn shorten(word: &AtomicU64, origin: u64, scale: Share) {
    _ = word.fetch_update(SeqCst, SeqCst, |value| {
        let ahead = u64::try_from(value.wrapping_sub(origin).cast_signed()).ok()?;
        Some(origin.wrapping_add(scale.of(ahead)))
    });
}
