//! Whether a GPU has room for a user who arrives. Users' own grants may add up to more than the
//! card, since each is set aside only while its user is there.

use crate::placement::Amount;
use crate::{Bytes, Roster, Share, Tenant};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Memory { wanted: Bytes, left: Bytes },
    Time { wanted: Share, left: Share },
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory { wanted, left } => {
                write!(f, "its grant is {wanted}, and other grants leave {left}")
            }
            Self::Time { wanted, left } => {
                write!(f, "its grant is {wanted} of the time, and other grants leave {left}")
            }
        }
    }
}

impl Roster {
    /// What `user`'s grant would lack beside the named grants and the users that `counts` picks.
    pub fn shortage(&self, user: &Tenant, counts: impl Fn(&Tenant) -> bool) -> Option<Shortage> {
        let others = self.tenants.iter().filter(|other| other.key != user.key);
        let others = others.filter(|other| other.user.is_none() || counts(other));
        let taken = others.filter_map(|other| Some(Amount::of(&other.grant?, self.usable)));
        let left = taken.fold(Amount::whole(self.usable), Amount::less);
        let Amount { memory, compute } = Amount::of(&user.grant?, self.usable);
        let memory = memory.min(self.usable);
        if memory > left.memory {
            return Some(Shortage::Memory { wanted: memory, left: left.memory });
        }
        (compute > left.compute).then_some(Shortage::Time { wanted: compute, left: left.compute })
    }
}
