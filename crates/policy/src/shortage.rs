//! Whether a GPU has room for a user who arrives. Users' own grants may add up to more than the
//! card, since each is set aside only while its user is there.

use crate::placement::{Amount, room_beside};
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
        let (grant, others) = (user.grant?, others.filter_map(|other| other.grant.as_ref()));
        let taken = others.clone().map(|other| Amount::of(other, self.usable));
        let mut left = taken.fold(Amount::whole(self.usable), Amount::less);
        left.memory = room_beside(&grant, others, self.usable, left.memory);
        let Amount { memory, compute } = Amount::needed(&grant, self.usable);
        let memory = memory.min(self.usable);
        if memory > left.memory {
            return Some(Shortage::Memory { wanted: memory, left: left.memory });
        }
        (compute > left.compute).then_some(Shortage::Time { wanted: compute, left: left.compute })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Declaration, GpuUuid, Grant, Grants, Limits, Source, Sourced, Swap};
    use crate::{TenantKey, TenantName};

    /// What is left for a user who lacks memory on a card of 10,256 MiB, beside another user.
    fn left_mib(arriving: (u64, Swap), present: (u64, Swap)) -> Option<u64> {
        let gpu = GpuUuid([0; 16]);
        let grant = |uid: u32, (mib, swap)| {
            let memory_bytes = Some(Sourced::new(Bytes::mib(mib), Source::Grant));
            let swap = Some(Sourced::new(swap, Source::Grant));
            let limits = Limits { memory_bytes, swap, ..Limits::default() };
            Grant::for_user(&uid.to_string(), uid, gpu, limits)
        };
        let entries = vec![grant(0, arriving), grant(1, present)];
        let grants = Grants { entries, ..Grants::default() };
        let users =
            [0, 1].map(|uid| Declaration::new(TenantKey(0), TenantName::lossy("a"), uid, 7));
        let roster = Roster::new(gpu, Bytes::mib(10_256), &grants, users.iter().enumerate());
        match roster.shortage(&roster.tenants[0], |_| true)? {
            Shortage::Memory { left, .. } => Some(left.0 >> 20),
            other => panic!("{other}"),
        }
    }

    #[test]
    fn every_swappable_user_has_to_fit_beside_the_fixed_ones() {
        use Swap::{Off, On};
        assert_eq!(left_mib((10_000, On), (10_000, On)), None);
        assert_eq!(left_mib((4000, On), (6000, Off)), None);
        assert_eq!(left_mib((4001, On), (6000, Off)), Some(4000));
        assert_eq!(left_mib((4001, Off), (6000, On)), Some(4000));
    }
}
