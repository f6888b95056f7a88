//! A member's access to the scheduler's words, and its means of sleeping until it is wanted.

use crate::atomic::{AtomicU32, AtomicU64};
use crate::clock::now_ns;
use crate::futex;
use crate::layout::{MAX_PROCESSES, Schedule, SeatWords};
use crate::live::Live;
use crate::member::Member;
use crate::standing::Standing;
use gpufrac_policy::compute::{Board, Peer, Terms, Word};
use gpufrac_policy::{Mode, Tenant};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// Good for as long as the roster that it was made from.
pub struct Seat {
    standing: Arc<Standing>,
    schedule: &'static Schedule,
    is_shared: bool,
    account: usize,
    me: Peer,
    peers: Vec<Peer>,
}

fn peer(seat: usize, index: usize, tenant: &Tenant) -> Peer {
    let limits = &tenant.limits;
    let terms = Terms {
        share: tenant.entitled,
        limit: limits.limit(),
        priority: limits.priority(),
        is_enforced: limits.mode() == Mode::Enforce,
    };
    Peer { seat, tenant: index, terms }
}

impl Member {
    /// This process's seat as things stand. `earlier` is the one that it replaces.
    pub fn seat(&self, earlier: Option<&Seat>) -> Seat {
        let standing = self.standing();
        let (live, roster, key) = (standing.live, standing.roster(), standing.tenant().key);
        let mut peers = Vec::new();
        let mut me = peer(standing.slot, 0, standing.tenant());
        for (index, tenant) in roster.tenants.iter().enumerate() {
            for member in tenant.members.iter().map(|&seat| peer(seat, index, tenant)) {
                if member.seat == me.seat {
                    me = member;
                } else if tenant.limits.is_metered() {
                    peers.push(member);
                }
            }
        }
        let is_shared = live.has_our_scheduler();
        let (schedule, account) = if is_shared {
            (&live.layout().schedule, live.open_account(key, roster, now_ns()))
        } else {
            peers.clear();
            (
                earlier
                    .filter(|seat| !seat.is_shared)
                    .map_or_else(private_schedule, |seat| seat.schedule),
                0,
            )
        };
        if let Some(grant) = &standing.tenant().grant {
            schedule.accounts[account].follow_grant(
                grant,
                schedule.floor.clock.load(SeqCst),
                now_ns(),
            );
        }
        schedule.seats[me.seat].account.store(account as u64, SeqCst);
        self.lock().account = is_shared.then_some((account, key));
        Seat { standing, schedule, is_shared, account, me, peers }
    }
}

fn private_schedule() -> &'static Schedule {
    let layout = std::alloc::Layout::new::<Schedule>();
    // SAFETY: the layout isn't empty, a `Schedule` is all atomics, for which zeros are valid, and
    // the memory is never freed.
    unsafe { std::alloc::alloc_zeroed(layout).cast::<Schedule>().as_ref() }
        .unwrap_or_else(|| std::alloc::handle_alloc_error(layout))
}

impl Seat {
    /// One load. When false, [`Member::seat`] has a newer one.
    pub fn is_current(&self) -> bool {
        self.standing.is_current()
    }

    /// False if the tenant's launches are to be left alone.
    pub fn is_metered(&self) -> bool {
        self.standing.tenant().limits.is_metered()
    }

    /// False if the table's scheduler is of another version. A limit then holds for this process
    /// alone, and shares don't hold.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Take it before deciding to wait, so that a ring in between isn't missed.
    pub fn bell(&self) -> Bell {
        let futex = &self.schedule.seats[self.me.seat].bell;
        Bell { futex, seen: futex.load(SeqCst) }
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        let Schedule { floor, seats, accounts } = self.schedule;
        let seat = |seat: usize| &seats[seat % MAX_PROCESSES];
        let account = |of: usize| {
            let published = || usize::try_from(seat(of).account.load(SeqCst)).unwrap_or_default();
            &accounts[if of == self.me.seat { self.account } else { published() } % MAX_PROCESSES]
        };
        match word {
            Word::Turn => &floor.turn,
            Word::Clock => &floor.clock,
            Word::LightTime => &floor.light_time,
            Word::AskedAt => &floor.asked_at,
            Word::Want(of) => &seat(of).want,
            Word::ActiveAt(of) => &seat(of).active_at,
            Word::ServedAt(of) => &seat(of).served_at,
            Word::VirtualTime(of) => &account(of).virtual_time,
            Word::ShareBucket(of) => &account(of).share_bucket,
            Word::LimitBucket(of) => &account(of).limit_bucket,
            Word::GpuTime(of) => &account(of).gpu_time_ns,
            Word::Throttled(of) => &account(of).throttled_ns,
        }
    }
}

impl Board for Seat {
    fn me(&self) -> Peer {
        self.me
    }

    fn peers(&self) -> &[Peer] {
        &self.peers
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

    fn ring(&self, seat: usize) {
        self.schedule.seats[seat % MAX_PROCESSES].ring();
    }
}

impl SeatWords {
    fn ring(&self) {
        self.bell.fetch_add(1, SeqCst);
        futex::wake(&self.bell);
    }
}

impl Live {
    /// Wakes every launch that is waiting, so that it is judged again.
    pub(crate) fn ring_all(&self) {
        if self.has_our_scheduler() {
            let seats = self.slots().iter().zip(&self.layout().schedule.seats);
            seats.filter(|(slot, _)| slot.is_in_use()).for_each(|(_, seat)| seat.ring());
        }
    }
}

pub struct Bell {
    futex: &'static AtomicU32,
    seen: u32,
}

impl Bell {
    /// Sleeps until the seat is rung or `timeout` has passed. A signal can end it sooner.
    pub fn wait(self, timeout: Duration) {
        futex::wait(self.futex, self.seen, timeout);
    }
}
