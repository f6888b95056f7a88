//! A member's access to the scheduler's words, and its means of sleeping until it is wanted.

use crate::atomic::{AtomicU32, AtomicU64};
use crate::clock::now_ns;
use crate::futex;
use crate::layout::{MAX_PROCESSES, Schedule, SlotWords};
use crate::live::Live;
use crate::member::Member;
use crate::roster_snapshot::RosterSnapshot;
use gpufrac_policy::{Limits, Mode, Priority, Tenant};
use gpufrac_scheduler::{Entitlement, Peer, Relation, SharedState, Word};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// Good for as long as the roster that it was made from.
pub struct SchedulerSlot {
    snapshot: Arc<RosterSnapshot>,
    schedule: &'static Schedule,
    is_shared: bool,
    account: usize,
    me: Peer,
    peers: Vec<Peer>,
    /// Those of its subtenants that hold back its launches. Their numbers start at
    /// [`MAX_PROCESSES`], and go on with the index of their accounts.
    subtenants: Vec<Peer>,
    /// The statuses of the user's processes on other GPUs, as last read.
    pub relatives: Vec<(u64, Relation)>,
}

fn peer(slot: usize, index: usize, tenant: &Tenant) -> Peer {
    let limits = &tenant.limits;
    let entitlement = Entitlement {
        share: tenant.entitled,
        limit: limits.limit(),
        priority: limits.priority(),
        is_enforced: limits.mode() == Mode::Enforce,
    };
    Peer { slot, tenant: index, entitlement }
}

/// `None` if a subtenant with these `limits` may use the GPU's time as its tenant may.
fn nested_entitlement(tenant: Entitlement, limits: &Limits) -> Option<Entitlement> {
    let share = limits.share().filter(|&share| share < tenant.share);
    let borrows_last = share.is_some() || limits.priority() == Priority::Low;
    let priority = if borrows_last { Priority::Low } else { Priority::Normal };
    let (share, limit) = (share.unwrap_or(tenant.share), limits.limit());
    (borrows_last || limit.is_some()).then_some(Entitlement { share, limit, priority, ..tenant })
}

impl Member {
    /// This process's part of the scheduler's words as things stand. `earlier` is the one that it replaces.
    pub fn scheduler_slot(&self, earlier: Option<&SchedulerSlot>) -> SchedulerSlot {
        let snapshot = self.roster_snapshot();
        let (live, roster, key) = (snapshot.live, snapshot.roster(), snapshot.tenant().key);
        let whole = &roster.tenants[snapshot.tenant_index];
        let me = peer(snapshot.slot, snapshot.tenant_index, whole);
        let is_shared = live.has_our_scheduler();
        let mut peers = Vec::new();
        for (index, tenant) in roster.tenants.iter().enumerate() {
            if is_shared && tenant.limits.is_metered() {
                let others = tenant.members.iter().filter(|&&slot| slot != me.slot);
                peers.extend(others.map(|&slot| peer(slot, index, tenant)));
            }
        }
        let schedule = if is_shared {
            &live.layout().schedule
        } else {
            let earlier = earlier.filter(|slot| !slot.is_shared);
            earlier.map_or_else(private_schedule, |slot| slot.schedule)
        };
        let open = |key, private| match is_shared {
            true => live.open_account(key, roster, now_ns()),
            false => private,
        };
        let account = open(key, 0);
        let nested = self.process.declaration.subtenants.iter().zip(1..);
        let subtenants = nested.filter_map(|(subtenant, depth)| {
            let entitlement = nested_entitlement(me.entitlement, &subtenant.limits)?;
            Some(Peer { slot: MAX_PROCESSES + open(subtenant.key, depth), entitlement, ..me })
        });
        let subtenants: Vec<_> = subtenants.collect();
        if subtenants.is_empty() {
            schedule.slots[me.slot].borrows_until.store(0, SeqCst);
        }
        schedule.slots[me.slot].account.store(account as u64, SeqCst);
        self.lock().account = is_shared.then_some((account, key));
        let relatives = Vec::new();
        SchedulerSlot { snapshot, schedule, is_shared, account, me, peers, subtenants, relatives }
    }
}

fn private_schedule() -> &'static Schedule {
    let layout = std::alloc::Layout::new::<Schedule>();
    // SAFETY: the layout isn't empty, a `Schedule` is all atomics, for which zeros are valid, and
    // the memory is never freed.
    unsafe { std::alloc::alloc_zeroed(layout).cast::<Schedule>().as_ref() }
        .unwrap_or_else(|| std::alloc::handle_alloc_error(layout))
}

impl SchedulerSlot {
    /// One load. When false, [`Member::scheduler_slot`] has a newer one.
    pub fn is_current(&self) -> bool {
        self.snapshot.is_current()
    }

    /// False if the tenant's launches are to be left alone.
    pub fn is_metered(&self) -> bool {
        self.snapshot.tenant().limits.is_metered()
    }

    /// False if the table's scheduler is of another version. A limit then holds for this process
    /// alone, and shares don't hold.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Take it before deciding to wait, so that a wake-up in between isn't missed.
    pub fn futex(&self) -> Futex {
        Futex::of(&self.schedule.slots[self.me.slot].futex)
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        let Schedule { header, slots, accounts } = self.schedule;
        let slot = |slot: usize| &slots[slot % MAX_PROCESSES];
        let account = |of: usize| {
            let published = || usize::try_from(slot(of).account.load(SeqCst)).unwrap_or_default();
            let index = match of {
                MAX_PROCESSES.. => of,
                _ if of == self.me.slot => self.account,
                _ => published(),
            };
            &accounts[index % MAX_PROCESSES]
        };
        match word {
            Word::Lease => &header.lease,
            Word::MinVtime => &header.min_vtime,
            Word::Status(of) => &slot(of).status,
            Word::BusyUntil(of) => &slot(of).busy_until,
            Word::ServedAt(of) => &slot(of).served_at,
            Word::BorrowsUntil(of) => &slot(of).borrows_until,
            Word::Vtime(of) => &account(of).vtime,
            Word::ShareBucket(of) => &account(of).share_bucket,
            Word::LimitBucket(of) => &account(of).limit_bucket,
            Word::Rates(of) => &account(of).rates,
            Word::GpuTime(of) => &account(of).gpu_time_ns,
            Word::Throttled(of) => &account(of).throttled_ns,
        }
    }
}

impl SharedState for SchedulerSlot {
    fn me(&self) -> Peer {
        self.me
    }

    fn peers(&self) -> &[Peer] {
        &self.peers
    }

    fn subtenants(&self) -> &[Peer] {
        &self.subtenants
    }

    #[inline]
    fn load(&self, word: Word) -> u64 {
        self.word(word).load(SeqCst)
    }

    #[inline]
    fn store(&self, word: Word, value: u64) {
        self.word(word).store(value, SeqCst);
    }

    #[inline]
    fn update(&self, word: Word, change: impl Fn(u64) -> Option<u64>) -> bool {
        self.word(word).fetch_update(SeqCst, SeqCst, change).is_ok()
    }

    fn wake(&self, slot: usize) {
        self.schedule.slots[slot % MAX_PROCESSES].wake();
    }

    fn relatives(&self) -> &[(u64, Relation)] {
        &self.relatives
    }
}

impl SlotWords {
    fn wake(&self) {
        self.futex.fetch_add(1, SeqCst);
        futex::wake(&self.futex);
    }
}

impl Live {
    /// Wakes every launch that is waiting, so that it is judged again.
    pub(crate) fn wake_all(&self) {
        if self.has_our_scheduler() {
            let slots = self.slots().iter().zip(&self.layout().schedule.slots);
            slots.filter(|(slot, _)| slot.is_in_use()).for_each(|(_, words)| words.wake());
        }
    }
}

pub struct Futex {
    futex: &'static AtomicU32,
    seen: u32,
}

impl Futex {
    pub(crate) fn of(futex: &'static AtomicU32) -> Self {
        Self { futex, seen: futex.load(SeqCst) }
    }

    /// Sleeps until the word is woken or `timeout` has passed. A signal can end it sooner.
    pub fn wait(self, timeout: Duration) {
        futex::wait(self.futex, self.seen, timeout);
    }
}
