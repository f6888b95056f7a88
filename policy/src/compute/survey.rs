//! One look at everyone else on the GPU, and who is next.

use super::SECOND;
use super::board::{Board, Peer, Want, Word};
use crate::Priority;

/// A process counts as active this long after its last work, so that a server between two requests
/// still finds its neighbours' queues short.
const ACTIVE_NS: u64 = 2 * SECOND;

/// The earlier is served first, whatever the leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    /// High priority, and within its share.
    Urgent,
    /// Light until now and within its share, or starved.
    Due,
    Ordinary,
    /// Low priority, and beyond its share.
    Last,
}

/// The least has the next turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub class: Class,
    pub lead_ns: i64,
    /// Rotates the turn among a tenant's processes.
    served_at: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Contender {
    pub peer: Peer,
    pub want: Want,
    pub rank: Rank,
}

impl Contender {
    pub fn new(board: &impl Board, peer: Peer, want: Want, now: u64) -> Self {
        let class = match (peer.terms.priority, peer.share_debt_ns(board, now) == 0) {
            (Priority::High, true) => Class::Urgent,
            (_, true) if want == Want::Asking => Class::Due,
            _ if want == Want::Starved => Class::Due,
            (Priority::Low, false) => Class::Last,
            _ => Class::Ordinary,
        };
        let served_at = served_at(board, peer, now);
        Self { peer, want, rank: Rank { class, lead_ns: peer.lead_ns(board), served_at } }
    }
}

/// A time well in the future is garbage, and would keep it behind its siblings for ever.
fn served_at(board: &impl Board, peer: Peer, now: u64) -> u64 {
    Some(board.load(Word::ServedAt(peer.seat))).filter(|&at| at < now + SECOND).unwrap_or(0)
}

/// This tenant's other processes that have had work lately.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Siblings {
    pub count: u64,
    /// One of them launches without the turn.
    pub has_free: bool,
    /// One of them waits, and is before this process.
    pub has_earlier: bool,
    /// When one last had the turn.
    pub served_at: u64,
}

impl Siblings {
    fn count(&mut self, board: &impl Board, now: u64, sibling: Peer, want: Option<Want>) {
        let place = |peer: Peer| (served_at(board, peer, now), peer.seat);
        self.count += 1;
        self.has_free |= matches!(want, None | Some(Want::Loose));
        self.has_earlier |=
            want.is_some_and(|want| !want.has_work()) && place(sibling) < place(board.me());
        self.served_at = self.served_at.max(place(sibling).0);
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Survey {
    /// The clock that the leads here are measured from.
    pub clock: u64,
    /// Whether what this process does can matter to anybody's share or limit.
    pub is_contended: bool,
    pub has_high_priority_neighbour: bool,
    /// The first among the others who want or hold the turn.
    pub best: Option<Contender>,
    pub contenders: u64,
    /// The least lead among them, leaving out those that only borrow last.
    pub least_lead_ns: Option<i64>,
    /// Those of them whose work is on the GPU now.
    pub running: u64,
    /// Others whose work may be on the GPU, turn or no turn.
    pub crowd: u64,
    pub siblings: Siblings,
}

impl Survey {
    pub fn take(board: &impl Board, now: u64) -> Self {
        let (me, mut survey) =
            (board.me(), Self { clock: board.load(Word::Clock), ..Self::default() });
        for &peer in board.peers() {
            let is_neighbour = peer.tenant != me.tenant;
            survey.has_high_priority_neighbour |=
                is_neighbour && peer.terms.priority > me.terms.priority.max(Priority::Normal);
            if now.abs_diff(board.load(Word::ActiveAt(peer.seat))) > ACTIVE_NS {
                continue;
            }
            // Siblings that overlap would be billed for each other, which matters under a limit.
            survey.is_contended |= is_neighbour || me.terms.limit.is_some();
            let want = Want::of(board, peer.seat, now);
            survey.crowd += u64::from(want.is_none_or(Want::has_work));
            if !is_neighbour {
                survey.siblings.count(board, now, peer, want);
            }
            if let Some(want) = want {
                survey.count(Contender::new(board, peer, want, now));
            }
        }
        survey.is_contended |= survey.has_high_priority_neighbour;
        survey
    }

    /// The clock has moved on by `step_ns`.
    pub fn rebase(&mut self, step_ns: i64) {
        let leads = self.best.iter_mut().map(|best| &mut best.rank.lead_ns);
        leads.chain(&mut self.least_lead_ns).for_each(|lead_ns| *lead_ns -= step_ns);
    }

    fn count(&mut self, contender: Contender) {
        self.contenders += 1;
        self.running += u64::from(contender.want.has_work());
        if self.best.is_none_or(|best| contender.rank < best.rank) {
            self.best = Some(contender);
        }
        if contender.rank.class != Class::Last {
            let lead_ns = contender.rank.lead_ns;
            self.least_lead_ns =
                Some(self.least_lead_ns.map_or(lead_ns, |least| least.min(lead_ns)));
        }
    }
}
