//! What one tenant may use of one GPU, and how sources of authority combine.

use crate::{Bytes, Compute, Mode, Priority, Share, Swap};
use std::fmt;

/// Settings that a process can't shed by clearing its environment.
pub const SETTINGS_FILE: &str = "/etc/gpufrac/env";

/// Where a value was set. The higher authority sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Grant,
    File,
    Environment,
}

impl Source {
    pub const ALL: &[Self] = &[Self::Grant, Self::File, Self::Environment];
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Grant => "the daemon's grant",
            Self::File => SETTINGS_FILE,
            Self::Environment => "the environment",
        })
    }
}

/// Sorts by value, then by authority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sourced<T> {
    pub value: T,
    pub source: Source,
}

impl<T> Sourced<T> {
    pub const fn new(value: T, source: Source) -> Self {
        Self { value, source }
    }
}

/// `None` means that no source set that value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub memory_bytes: Option<Sourced<Bytes>>,
    /// Kept apart from `memory_bytes`, since what it is a part of can change. The smaller holds.
    pub memory_part: Option<Sourced<Share>>,
    pub compute: Option<Sourced<Compute>>,
    pub compute_limit: Option<Sourced<Share>>,
    pub priority: Option<Sourced<Priority>>,
    pub mode: Option<Sourced<Mode>>,
    pub swap: Option<Sourced<Swap>>,
}

/// The smaller of those that are set.
fn min_set<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.into_iter().chain(b).min()
}

impl Limits {
    /// A grant of that part of both the memory and the time.
    pub fn granted(fraction: Share) -> Self {
        Self {
            memory_part: Some(Sourced::new(fraction, Source::Grant)),
            compute: Some(Sourced::new(Compute::Share(fraction), Source::Grant)),
            ..Self::default()
        }
    }

    /// What holds for members of one tenant that disagree.
    #[must_use]
    pub fn strictest(self, other: Self) -> Self {
        // A member that sets no mode enforces, and one that sets no priority has the normal one.
        let mode = self.mode.zip(other.mode).map(|(a, b)| a.min(b));
        let priority = if self.priority() == other.priority() {
            min_set(self.priority, other.priority)
        } else {
            std::cmp::min_by_key(self, other, Self::priority).priority
        };
        Self {
            memory_bytes: min_set(self.memory_bytes, other.memory_bytes),
            memory_part: min_set(self.memory_part, other.memory_part),
            compute: min_set(self.compute, other.compute),
            compute_limit: min_set(self.compute_limit, other.compute_limit),
            priority,
            mode,
            swap: min_set(self.swap, other.swap),
        }
    }

    /// These limits, with what a source of lower authority may change: it can only ask for less.
    #[must_use]
    pub fn reduced_by(self, lower: Self) -> Self {
        if self == Self::default() {
            return lower;
        }
        let lower_priority = lower.priority.filter(|lower| lower.value < self.priority());
        let has_amount = self.has_amount();
        Self {
            priority: if has_amount || self.priority.is_some() {
                lower_priority.or(self.priority)
            } else {
                lower.priority
            },
            // `observe` from below would lift every limit set above.
            mode: self.mode.or(lower.mode.filter(|_| !has_amount)),
            // Memory that a grant has set aside stays so, whatever its processes ask.
            swap: self.swap.or(lower.swap.filter(|_| !self.is_memory_granted())),
            ..self.strictest(lower)
        }
    }

    /// These limits with launches left alone.
    #[must_use]
    pub fn unmetered(self) -> Self {
        let compute = Some(Sourced::new(Compute::Off, Source::Environment));
        Self { compute, compute_limit: None, ..self }
    }

    /// Whether any source set memory, compute or a compute limit.
    pub fn has_amount(&self) -> bool {
        Self { priority: None, mode: None, swap: None, ..*self } != Self::default()
    }

    /// The memory quota, where `card` is what a fraction is a part of.
    pub fn quota(&self, card: Bytes) -> Option<Sourced<Bytes>> {
        let part =
            self.memory_part.map(|part| Sourced::new(Bytes(part.value.of(card.0)), part.source));
        min_set(self.memory_bytes, part)
    }

    fn is_memory_granted(&self) -> bool {
        let sources = [self.memory_bytes.map(|it| it.source), self.memory_part.map(|it| it.source)];
        sources.contains(&Some(Source::Grant))
    }

    pub fn is_swappable(&self) -> bool {
        self.swap.is_some_and(|swap| swap.value == Swap::On)
    }

    /// The quota, unless the tenant is swappable: such tenants share what the others leave.
    pub fn fixed_quota(&self, card: Bytes) -> Option<Bytes> {
        self.quota(card).filter(|_| !self.is_swappable()).map(|quota| quota.value)
    }

    /// The share asked for, lowered to the limit.
    pub fn share(&self) -> Option<Share> {
        match self.compute?.value {
            Compute::Share(share) => min_set(Some(share), self.limit()),
            Compute::Off => None,
        }
    }

    pub fn limit(&self) -> Option<Share> {
        self.compute_limit.map(|limit| limit.value)
    }

    /// False if launches are to be left alone. A limit needs metering, so it outranks `off`.
    pub fn is_metered(&self) -> bool {
        self.compute_limit.is_some() || self.compute.is_none_or(|set| set.value != Compute::Off)
    }

    pub fn priority(&self) -> Priority {
        self.priority.map(|priority| priority.value).unwrap_or_default()
    }

    pub fn mode(&self) -> Mode {
        self.mode.map(|mode| mode.value).unwrap_or_default()
    }
}
