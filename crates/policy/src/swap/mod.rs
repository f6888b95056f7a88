//! Swapping: which processes have their memory on the card, and when.
//!
//! There is no arbiter. Each process publishes a [`Status`], makes the same [`Plan`] from everyone's,
//! and carries out its own part: it swaps itself out if the plan says so, and it takes room only
//! when the plan gives it some.
//!
//! ```text
//!                  the plan needs its room
//!     Resident ──────────────────────────▶ SwappingOut
//!        ▲                                      │
//!        │         a call waits, and the        ▼
//!   SwappingIn ◀────── plan gives it room ── SwappedOut
//! ```
//!
//! Processes that wait for room are served in the order they came. An idle process gives up its room
//! at once. A busy one keeps it for a *turn*, which is long enough to pay for the swaps around it.

mod activity;
mod obstacle;
mod plan;
mod room;
mod speed;

pub use activity::Activity;
pub use obstacle::Obstacle;
pub use plan::{Plan, Verdict};
pub use room::{Card, Process};
pub use speed::Speed;

use crate::Bytes;

/// Swappable tenants leave this much of the card free, for what the driver takes unannounced.
pub const MARGIN: Bytes = Bytes::mib(256);
/// A restore needs this much free beyond what the process held. It is the smaller margin, so that a
/// process that has filled the card can still come back.
pub const RESTORE_MARGIN: Bytes = Bytes::mib(128);
/// What is set aside for the child that tries a round trip. It makes one context.
pub const TRIAL_BYTES: Bytes = Bytes::mib(1024);

/// A time on the machine's monotonic clock, or a length of time, in milliseconds.
pub type Ms = u64;

/// Where a process's memory is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Residence {
    #[default]
    Resident,
    /// Resident, and its child is trying a round trip.
    OnTrial,
    SwappingOut,
    SwappedOut,
    SwappingIn,
}

impl Residence {
    pub const ALL: &[Self] =
        &[Self::Resident, Self::OnTrial, Self::SwappingOut, Self::SwappedOut, Self::SwappingIn];

    /// The card's free memory is changing under it, so no restore may start.
    pub fn is_moving(self) -> bool {
        !matches!(self, Self::Resident | Self::SwappedOut)
    }
}

/// A process's wish for room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// All that it wants to have on the card, with what it holds already.
    pub goal: Bytes,
    pub since: Ms,
}

/// What one process says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub residence: Residence,
    pub obstacle: Option<Obstacle>,
    pub wait: Option<Wait>,
    /// When it will count as idle, unless it makes another call.
    pub idle_at: Ms,
    pub turn_began_at: Ms,
}

impl Default for Status {
    fn default() -> Self {
        let (residence, obstacle) = (Residence::Resident, Some(Obstacle::StartedFixed));
        Self { residence, obstacle, wait: None, idle_at: 0, turn_began_at: 0 }
    }
}

impl Status {
    /// Whether it wants room that it hasn't been given yet.
    pub fn lacks_room(&self) -> bool {
        self.wait.is_some() && self.residence != Residence::SwappingIn
    }

    /// What a process that holds `held` takes of the card.
    pub fn on_card(&self, held: Bytes) -> Bytes {
        match self.residence {
            Residence::SwappedOut => Bytes(0),
            Residence::OnTrial => held.saturating_add(TRIAL_BYTES),
            _ => held,
        }
    }
}
