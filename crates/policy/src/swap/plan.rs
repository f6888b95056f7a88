//! Who goes out, who comes in, and when.

use super::room::{Card, Claimant, Process, signed};
use super::{Ms, Residence};
use crate::{Bytes, Share};
use std::collections::BTreeMap;

/// Turns add up to this many times the swaps between them, which then take under a tenth of the time.
const TURNS_PER_SWAP: u64 = 10;
/// However uneven the shares, no turn is longer than this many of the shortest rounds.
const MAX_ROUNDS: u64 = 4;

/// What a waiting process is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The room is there. `is_first` is false if it goes ahead of one that has waited longer.
    Go { is_first: bool },
    /// The room will come, once these members have made way.
    Wait(Vec<usize>),
    /// Swapping can't make the room as things stand.
    Hopeless,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The members that are to swap themselves out now.
    pub out: Vec<usize>,
    /// Swappable tenants are on their way out of a fixed tenant's quota.
    pub is_clearing: bool,
    /// By member.
    pub verdicts: BTreeMap<usize, Verdict>,
}

impl Plan {
    pub fn new(card: &Card, now: Ms) -> Self {
        let mut planner = Planner {
            card,
            now,
            plan: Self::default(),
            promised: 0,
            served: Vec::new(),
            is_blocked: false,
            may_restore: !card.processes.iter().any(Process::is_moving),
        };
        planner.clear_fixed_quotas();
        let mut waiters: Vec<_> = card.processes.iter().filter(|it| it.is_waiting()).collect();
        waiters.sort_unstable_by_key(|it| {
            let is_swappable = card.tenant_of(it).limits.is_swappable();
            (is_swappable, it.status.wait.map(|wait| wait.since), it.member)
        });
        for waiter in waiters {
            let verdict = planner.serve(waiter);
            planner.plan.verdicts.insert(waiter.member, verdict);
        }
        planner.plan
    }
}

struct Planner<'a> {
    card: &'a Card<'a>,
    now: Ms,
    plan: Plan,
    /// Room that earlier waiters are about to take.
    promised: i64,
    /// Those waiters.
    served: Vec<usize>,
    /// An earlier waiter needs a turn to end. Later ones may end none, so they can't starve it.
    is_blocked: bool,
    /// A card restores one process at a time, and only while its free memory stands still.
    may_restore: bool,
}

impl<'a> Planner<'a> {
    fn is_going(&self, process: &Process) -> bool {
        process.is_leaving() || self.plan.out.contains(&process.member)
    }

    fn going(&self) -> Vec<usize> {
        let going = self.card.processes.iter().filter(|it| self.is_going(it));
        going.map(|it| it.member).collect()
    }

    /// What the table leaves once those that are going have gone.
    fn left_soon(&self, claimant: Claimant) -> i64 {
        self.card.left_for(claimant, |it| if self.is_going(it) { Bytes(0) } else { it.on_card() })
    }

    fn can_swap(&self, process: &Process) -> bool {
        let is_swappable = Claimant::of(self.card.tenant_of(process)) == Claimant::Swappable;
        is_swappable && process.is_responsive && process.status.obstacle.is_none()
    }

    fn is_busy(&self, process: &Process) -> bool {
        process.status.idle_at > self.now || process.status.residence != Residence::Resident
    }

    /// Those that could make room, in the order that they should: the idle before the busy, then
    /// low priority first, then the longest idle or the longest in its turn.
    fn candidates(&self) -> Vec<&'a Process> {
        let has_room = |it: &&Process| self.can_swap(it) && it.on_card().0 > 0;
        let processes = self.card.processes.iter().filter(has_room);
        let mut candidates: Vec<_> = processes.filter(|it| !self.is_going(it)).collect();
        candidates.sort_unstable_by_key(|it| {
            let (is_busy, priority) = (self.is_busy(it), self.card.tenant_of(it).limits.priority());
            let since = if is_busy { it.status.turn_began_at } else { it.status.idle_at };
            (is_busy, priority, since, it.member)
        });
        candidates
    }

    /// A fixed tenant that has just arrived gets its quota at once, whoever's turn it is.
    fn clear_fixed_quotas(&mut self) {
        if self.card.left_for(Claimant::Swappable, Process::on_card) >= 0 {
            return;
        }
        let (excess, candidates) = (-self.left_soon(Claimant::Swappable), self.candidates());
        let all = || candidates.iter().map(|it| it.member).collect();
        self.plan.out = choose(&candidates, excess).unwrap_or_else(all);
        self.plan.is_clearing = !self.going().is_empty();
    }

    fn serve(&mut self, waiter: &Process) -> Verdict {
        if self.is_going(waiter) {
            return Verdict::Wait(Vec::new());
        }
        let is_out = waiter.status.residence == Residence::SwappedOut;
        let goal = waiter.status.wait.map_or(waiter.held, |wait| wait.goal.max(waiter.held));
        let claimant = Claimant::of(self.card.tenant_of(waiter));
        let is_restore = waiter.status.residence != Residence::Resident && goal == waiter.held;
        let more = signed(goal.saturating_sub(waiter.on_card()));
        let needed = more + self.card.headroom(claimant, is_restore);
        let is_fixed = claimant != Claimant::Swappable;
        let promised = if is_fixed { 0 } else { self.promised };

        let lack = needed + promised - self.left_soon(claimant);
        if lack > 0 {
            let mut others = self.candidates();
            // A fixed tenant can ask only for what is set aside for it, and waits for no turn.
            let may_ask = !is_fixed || self.card.is_set_aside(waiter.member);
            others.retain(|it| may_ask && it.tenant != waiter.tenant);
            let Some(in_the_end) = choose(&others, lack - promised) else {
                return Verdict::Hopeless;
            };
            others.retain(|it| is_fixed || self.may_evict(it));
            let Some(victims) = choose(&others, lack) else {
                self.is_blocked = true;
                return Verdict::Wait([in_the_end, self.served.clone()].concat());
            };
            self.plan.out.extend(victims);
        }
        self.promised += more;
        self.served.push(waiter.member);
        if needed + promised > self.card.left_for(claimant, Process::on_card) {
            return Verdict::Wait(self.going());
        }
        if is_out && !std::mem::take(&mut self.may_restore) {
            let moving = self.card.processes.iter().filter(|it| it.is_moving());
            return Verdict::Wait(moving.map(|it| it.member).collect());
        }
        Verdict::Go { is_first: !self.is_blocked }
    }

    fn may_evict(&self, process: &Process) -> bool {
        let turn_ends_at = || process.status.turn_began_at.saturating_add(self.turn());
        process.status.residence == Residence::Resident
            && !self.served.contains(&process.member)
            && (!self.is_busy(process) || (!self.is_blocked && self.now >= turn_ends_at()))
    }

    /// How long those that are busy on the card may stay. It is in proportion to their shares. A
    /// round has two turns at least, so it is long enough if the two smallest shares' turns are.
    fn turn(&self) -> Ms {
        let (mut swaps, mut shares, mut resident) = (0, BTreeMap::new(), BTreeMap::new());
        for process in self.card.processes.iter().filter(|it| self.can_swap(it)) {
            let is_running = process.status.residence != Residence::SwappedOut
                && process.status.wait.is_none()
                && self.is_busy(process);
            if is_running || process.status.wait.is_some() {
                let goal = process.status.wait.map(|wait| wait.goal).unwrap_or_default();
                let bytes = process.held.max(goal).min(self.card.roster.usable);
                swaps += self.card.speed.round_trip(bytes);
                let share = self.card.tenant_of(process).entitled.max(Share::from_billionths(1));
                shares.insert(process.tenant, u64::from(share.billionths()));
            }
            resident.extend(is_running.then(|| (process.tenant, shares[&process.tenant])));
        }
        let mut shares: Vec<_> = shares.into_values().collect();
        shares.sort_unstable();
        let shortest_round = shares.iter().take(2).sum::<u64>().max(1);
        let resident = resident.values().sum::<u64>().min(shortest_round * MAX_ROUNDS);
        (TURNS_PER_SWAP * swaps).saturating_mul(resident) / shortest_round
    }
}

/// The first of `candidates` that free `lack` between them, less any that the later ones make
/// needless. `None` if all of them together free too little.
fn choose(candidates: &[&Process], mut lack: i64) -> Option<Vec<usize>> {
    let mut chosen = Vec::new();
    let mut rest = candidates.iter();
    while lack > 0 {
        let next = rest.next()?;
        lack -= signed(next.on_card());
        chosen.push(next);
    }
    let is_needed = |process: &&&Process| {
        let is_needless = lack + signed(process.on_card()) <= 0;
        lack += if is_needless { signed(process.on_card()) } else { 0 };
        !is_needless
    };
    Some(chosen.into_iter().rev().filter(is_needed).map(|it| it.member).collect())
}
