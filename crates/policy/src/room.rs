//! Whether a GPU has room for a user who arrives. Users' own grants may add up to more than the
//! card, since each is set aside only while its user is there.

use crate::{Bytes, Limits, Roster, Share, Tenant};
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
        let (grant, others): (_, Vec<_>) =
            (user.grant?, others.filter_map(|it| it.grant).collect());

        let memory = |grant: &Limits| grant.quota(self.usable).map_or(Bytes(0), |it| it.value);
        let wanted = memory(&grant).min(self.usable);
        let left = self.usable.saturating_sub(others.iter().map(memory).sum());
        if wanted > left {
            return Some(Shortage::Memory { wanted, left });
        }
        let shares = others.iter().filter_map(Limits::share).map(Share::billionths);
        let left =
            Share::from_billionths(shares.fold(Share::WHOLE.billionths(), u32::saturating_sub));
        grant.share().filter(|&wanted| wanted > left).map(|wanted| Shortage::Time { wanted, left })
    }
}
