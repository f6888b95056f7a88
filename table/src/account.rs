//! Finding a tenant's account with the scheduler, and opening one.

use crate::layout::{Account, MAX_PROCESSES};
use crate::live::{Live, bounded};
use gpufrac_policy::{Roster, TenantKey};
use std::collections::BTreeSet;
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
    /// A newcomer starts level with the others, and with no burst saved up under its limit.
    fn reset(&self, clock: u64, now: u64) {
        self.gpu_time_ns.store(0, SeqCst);
        self.throttled_ns.store(0, SeqCst);
        self.virtual_time.store(clock, SeqCst);
        self.share_bucket.store(0, SeqCst);
        self.limit_bucket.store(now, SeqCst);
    }
}
