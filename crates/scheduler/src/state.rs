//! A process's states, and the one function that moves it between them.

/// The [crate's introduction](crate) has the diagram.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Launches without the lease, and wants none.
    #[default]
    Free,
    /// Wants the lease, and launches meanwhile.
    Preempting,
    /// Its launches wait for the lease.
    Waiting,
    /// Has the lease, and launches.
    Holding,
    /// Has the lease, and lets its work run out before it hands over.
    Draining,
    /// Its launches wait until it has earned more time. It wants no lease.
    Throttled,
}

/// Everything that decides the state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Inputs {
    pub has_lease: bool,
    /// It saturates the GPU, is lagging or has urgent work, and there is someone to share with.
    pub needs_lease: bool,
    /// The share lets it queue more work.
    pub is_window_open: bool,
    pub is_over_limit: bool,
    /// It has work on the GPU that can be expected to end.
    pub can_drain: bool,
}

impl State {
    pub(crate) fn next(inputs: Inputs) -> Self {
        let Inputs { has_lease, needs_lease, is_window_open, is_over_limit, can_drain } = inputs;
        let may_launch = is_window_open && !is_over_limit;
        match (needs_lease, has_lease) {
            (true, true) if may_launch => Self::Holding,
            (true, true) if can_drain => Self::Draining,
            (true, false) if may_launch => Self::Preempting,
            (true, _) if !is_over_limit => Self::Waiting,
            (false, _) if may_launch => Self::Free,
            _ => Self::Throttled,
        }
    }

    pub(crate) fn has_lease(self) -> bool {
        matches!(self, Self::Holding | Self::Draining)
    }

    pub(crate) fn is_contending(self) -> bool {
        !matches!(self, Self::Free | Self::Throttled)
    }

    pub(crate) fn may_launch(self) -> bool {
        matches!(self, Self::Free | Self::Preempting | Self::Holding)
    }
}
