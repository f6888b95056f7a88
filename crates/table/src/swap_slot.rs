//! The words of a slot that say where its process's memory is. All zeros is a process that stays
//! resident, which is also what a shim that doesn't know these words leaves there.
//!
//! | word | bits, from the lowest |
//! |---|---|
//! | `swap_state` | the goal of a wait (40), a heartbeat in seconds (16), the obstacle (5), the residence (3) |
//! | `swap_times` | `idle_at` (32), `turn_began_at` (32) |
//! | `swap_queue` | when the wait began (32), a [`SwapRequest`] (32), which others write |
//!
//! A time is the low half of the clock's milliseconds, and is read as the nearest such time to now.

use crate::encoding::nth;
use crate::layout::Slot;
use gpufrac_policy::Bytes;
use gpufrac_policy::swap::{Ms, Obstacle, Residence, Status, Wait};
use std::sync::atomic::Ordering::SeqCst;

const HEARTBEAT_SHIFT: u32 = 40;
const OBSTACLE_SHIFT: u32 = 56;
const RESIDENCE_SHIFT: u32 = 61;
const MAX_GOAL: u64 = (1 << HEARTBEAT_SHIFT) - 1;
const NO_OBSTACLE: u64 = 31;
const LOW_HALF: u64 = u32::MAX as u64;
/// Older times are stored as this old, so that they never wrap.
const MAX_AGE: Ms = 1 << 30;
/// A living process rewrites its slot every second.
const STOPPED_AFTER_SECONDS: u64 = 4;

/// What a person asks of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SwapRequest {
    Out,
    In,
}

impl SwapRequest {
    /// Stray bytes are unlikely to spell either.
    fn code(request: Option<Self>) -> u64 {
        let text = request.map(|it| if it == Self::Out { *b"out!" } else { *b"in!!" });
        u32::from_le_bytes(text.unwrap_or_default()).into()
    }
}

fn pack_time(time: Ms, now: Ms) -> u64 {
    time.max(now.saturating_sub(MAX_AGE)) & LOW_HALF
}

fn unpack_time(bits: u64, now: Ms) -> Ms {
    let ahead = (bits.wrapping_sub(now) << u32::BITS).cast_signed() >> u32::BITS;
    now.saturating_add_signed(ahead)
}

fn heartbeat(now: Ms) -> u64 {
    now / 1000 % (1 << 16)
}

impl Slot {
    /// Whether its process has ever said anything of swapping.
    pub(crate) fn has_swap_status(&self) -> bool {
        self.swap_state.load(SeqCst) != 0
    }

    pub(crate) fn write_swap_status(&self, status: &Status, now: Ms) {
        let Wait { goal, since } = status.wait.unwrap_or(Wait { goal: Bytes(0), since: now });
        let with_wait = |word| Some(word & !LOW_HALF | pack_time(since, now));
        _ = self.swap_queue.fetch_update(SeqCst, SeqCst, with_wait);
        let (idle_at, turn) =
            (pack_time(status.idle_at, now), pack_time(status.turn_began_at, now));
        self.swap_times.store(idle_at | turn << u32::BITS, SeqCst);
        let state = goal.0.clamp(status.wait.is_some().into(), MAX_GOAL)
            | heartbeat(now) << HEARTBEAT_SHIFT
            | status.obstacle.map_or(NO_OBSTACLE, |it| it as u64) << OBSTACLE_SHIFT
            | (status.residence as u64) << RESIDENCE_SHIFT;
        self.swap_state.store(state, SeqCst);
    }

    /// With whether its process has written it lately.
    pub(crate) fn swap_status(&self, now: Ms) -> (Status, bool) {
        let state = self.swap_state.load(SeqCst);
        if state == 0 {
            return (Status::default(), true);
        }
        let (times, queue) = (self.swap_times.load(SeqCst), self.swap_queue.load(SeqCst));
        let wait = Wait { goal: Bytes(state & MAX_GOAL), since: unpack_time(queue, now) };
        let obstacle = Some(state >> OBSTACLE_SHIFT & NO_OBSTACLE).filter(|&it| it != NO_OBSTACLE);
        let status = Status {
            residence: nth(Residence::ALL, state >> RESIDENCE_SHIFT).unwrap_or_default(),
            obstacle: obstacle.map(|it| nth(Obstacle::ALL, it).unwrap_or(Obstacle::DriverError)),
            wait: Some(wait).filter(|wait| wait.goal.0 > 0),
            idle_at: unpack_time(times, now),
            turn_began_at: unpack_time(times >> u32::BITS, now),
        };
        // It may have been written a moment after `now` was read.
        let silence = (heartbeat(now) + 1).wrapping_sub(state >> HEARTBEAT_SHIFT) % (1 << 16);
        (status, silence <= STOPPED_AFTER_SECONDS)
    }

    pub(crate) fn swap_request(&self) -> Option<SwapRequest> {
        let code = self.swap_queue.load(SeqCst) >> u32::BITS;
        [SwapRequest::Out, SwapRequest::In]
            .into_iter()
            .find(|&it| SwapRequest::code(Some(it)) == code)
    }

    pub(crate) fn set_swap_request(&self, request: Option<SwapRequest>) {
        let with_request = |word| Some(word & LOW_HALF | SwapRequest::code(request) << u32::BITS);
        _ = self.swap_queue.fetch_update(SeqCst, SeqCst, with_request);
    }
}
