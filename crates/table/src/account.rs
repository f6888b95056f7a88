//! Finding a tenant's account with the scheduler, and opening one.

use crate::error::Error;
use crate::folder::Folder;
use crate::layout::{Account, MAX_PROCESSES};
use crate::live::{Live, bounded};
use crate::refusal::Refusal;
use gpufrac_policy::{Bytes, GpuUuid, Roster, TenantKey};
use gpufrac_scheduler::is_in_debt;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// What an account has counted since it was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub gpu_time_ns: u64,
    pub throttled_ns: u64,
    pub refusals: u64,
    /// `None` too where a shim that doesn't keep it has used the account since.
    pub last_refusal: Option<Refusal>,
    /// Only for a Slurm job, whose report comes after its processes have gone.
    pub peak: Bytes,
    pub swap_outs: u64,
    pub swap_ins: u64,
    /// The time that those swaps took, both ways.
    pub swap_ns: u64,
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
                refusals: account.refusals.load(SeqCst),
                last_refusal: account.last_refusal(),
                peak: Bytes(account.peak_bytes.load(Relaxed)),
                swap_outs: account.swap_outs.load(Relaxed),
                swap_ins: account.swap_ins.load(Relaxed),
                swap_ns: account.swap_ns.load(Relaxed),
            };
            (TenantKey(account.key.load(Relaxed)), totals)
        });
        totals.filter(|(key, _)| key.0 != 0).collect()
    }

    /// The account of `key`, opened if need be.
    ///
    /// The account of a tenant that has left is reused only once its debts are paid, so that a job
    /// can't shed them by restarting, and once its grant has gone, so that its totals last as long.
    /// Or else when there is no other.
    pub(crate) fn open_account(&self, key: TenantKey, roster: &Roster, now: u64) -> usize {
        if let Some(found) = self.find_account(key) {
            return found;
        }
        let layout = self.layout();
        let present = roster.tenants.iter().filter(|tenant| !tenant.members.is_empty());
        let subtenants =
            present.clone().flat_map(|tenant| &tenant.subtenants).map(|(key, _)| key.0);
        let present: BTreeSet<_> = present.map(|tenant| tenant.key.0).chain(subtenants).collect();
        let granted: BTreeSet<_> = roster.tenants.iter().map(|tenant| tenant.key.0).collect();
        for is_choosy in [true, false] {
            for (index, account) in layout.schedule.accounts.iter().enumerate() {
                // Read first: if a sibling takes this account, one of the next two steps notices.
                let former = account.key.load(SeqCst);
                let is_taken = present.contains(&former)
                    || (is_choosy && (granted.contains(&former) || account.owes(now)));
                if is_taken && former != key.0 {
                    continue;
                }
                layout.header.accounts_used.fetch_max(index as u64 + 1, SeqCst);
                if let Some(found) = self.find_account(key) {
                    return found;
                }
                if account.key.compare_exchange(former, key.0, SeqCst, SeqCst).is_ok() {
                    account.reset();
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

impl Folder {
    /// Starts the totals of a tenant that has no process on `gpu` from zero.
    pub fn reset_account(&self, gpu: GpuUuid, key: TenantKey) -> Result<(), Error> {
        let Some(live) = Live::open(self, gpu, true)? else { return Ok(()) };
        live.find_account(key).inspect(|at| live.layout().schedule.accounts[*at].reset());
        Ok(())
    }
}

impl Account {
    fn owes(&self, now: u64) -> bool {
        let buckets = [&self.limit_bucket, &self.share_bucket];
        buckets.iter().any(|bucket| is_in_debt(bucket.load(SeqCst), now.cast_signed()))
    }

    /// The scheduler takes zeros for a newcomer.
    fn reset(&self) {
        let Self { gpu_time_ns, throttled_ns, refusals, .. } = self;
        let Self { vtime, share_bucket, limit_bucket, rates, .. } = self;
        let words = [gpu_time_ns, throttled_ns, refusals, vtime, share_bucket, limit_bucket, rates];
        let swaps = [&self.swap_outs, &self.swap_ins, &self.swap_ns];
        let rest = self.retired.iter().chain(&self.last_refusal).chain([&self.peak_bytes]);
        words.into_iter().chain(swaps).chain(rest).for_each(|word| word.store(0, SeqCst));
    }
}
