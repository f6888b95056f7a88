//! Finding a tenant's account with the scheduler, and opening one.

use crate::atomic::AtomicU64;
use crate::layout::{Account, MAX_PROCESSES};
use crate::live::{Live, bounded};
use gpufrac_policy::compute::is_in_debt;
use gpufrac_policy::{Limits, Roster, Share, TenantKey};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// What an account has counted since it was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub gpu_time_ns: u64,
    pub throttled_ns: u64,
    pub refusals: u64,
}

impl Live {
    pub(crate) fn accounts(&self) -> &[Account] {
        let layout = self.layout();
        &layout.schedule.accounts[..bounded(&layout.header.accounts_used)]
    }

    /// If two processes of a tenant each opened an account at once, the first in the file counts.
    pub(crate) fn find_account(&self, key: TenantKey) -> Option<usize> {
        self.accounts().iter().position(|account| account.key.load(SeqCst) == key.0)
    }

    pub(crate) fn totals(&self) -> BTreeMap<TenantKey, Totals> {
        // Of two accounts with one key, the first counts.
        let totals = self.accounts().iter().rev().map(|account| {
            let totals = Totals {
                gpu_time_ns: account.gpu_time_ns.load(Relaxed),
                throttled_ns: account.throttled_ns.load(Relaxed),
                refusals: account.refusals.load(Relaxed),
            };
            (TenantKey(account.key.load(Relaxed)), totals)
        });
        totals.filter(|(key, _)| key.0 != 0).collect()
    }

    /// The account of `key`, opened if need be.
    ///
    /// The account of a tenant that has left is reused only once its debts are paid, or there is
    /// no other, so that a job can't shed them by restarting.
    pub(crate) fn open_account(&self, key: TenantKey, roster: &Roster, now: u64) -> usize {
        if let Some(found) = self.find_account(key) {
            return found;
        }
        let layout = self.layout();
        let present = roster.tenants.iter().filter(|tenant| !tenant.members.is_empty());
        let present: BTreeSet<_> = present.map(|tenant| tenant.key.0).collect();
        for needs_no_debt in [true, false] {
            for (index, account) in layout.schedule.accounts.iter().enumerate() {
                // Read first: if a sibling takes this account, one of the next two steps notices.
                let former = account.key.load(SeqCst);
                let is_taken = present.contains(&former) || (needs_no_debt && account.owes(now));
                if is_taken && former != key.0 {
                    continue;
                }
                layout.header.accounts_used.fetch_max(index as u64 + 1, SeqCst);
                if let Some(found) = self.find_account(key) {
                    return found;
                }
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
    fn owes(&self, now: u64) -> bool {
        [&self.limit_bucket, &self.share_bucket].iter().any(|it| is_in_debt(it.load(SeqCst), now))
    }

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
        self.spare.iter().for_each(|word| word.store(0, SeqCst));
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
