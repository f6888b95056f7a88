//! What the daemon promises, and to which processes.

use crate::{Bytes, Declaration, GpuUuid, Limits, TenantName};

/// Root, daemons and `nobody`, as every common distribution numbers them.
pub fn is_system_user(uid: u32) -> bool {
    const FIRST_PERSON: u32 = 1000;
    const NOBODY: u32 = 65_534;
    uid < FIRST_PERSON || uid == NOBODY
}

/// Whether a grant is that of a Slurm job that has the GPU to itself. It has no amount, so that
/// nothing limits the job.
pub fn is_whole_gpu(name: &TenantName, limits: &Limits) -> bool {
    name.slurm_job().is_some() && !limits.has_amount()
}

/// What the daemon promises one tenant on one GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub name: TenantName,
    pub gpu: GpuUuid,
    /// The only user whose processes it covers, if it isn't for anyone who gives the name.
    pub owner_uid: Option<u32>,
    pub limits: Limits,
}

impl Grant {
    /// A user's own grant. It covers their processes unasked, and sets its amounts aside only
    /// while they hold memory on `gpu`.
    pub fn for_user(login: &str, uid: u32, gpu: GpuUuid, limits: Limits) -> Self {
        Self { name: TenantName::of_user(login), gpu, owner_uid: Some(uid), limits }
    }

    /// The user, if this is a user's own grant.
    pub fn user(&self) -> Option<u32> {
        self.owner_uid.filter(|_| self.name.login().is_some())
    }

    fn answers(&self, name: &TenantName, uid: u32) -> bool {
        self.name == *name && self.owner_uid.is_none_or(|owner| owner == uid)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grants {
    /// Memory on each card that is given to nobody.
    pub reserve: Bytes,
    pub entries: Vec<Grant>,
    /// Each set is the compute instances of one MIG GPU instance, which share its memory.
    pub siblings: Vec<Vec<GpuUuid>>,
}

impl Grants {
    /// Adds the grants of Slurm's jobs. Each hides any other of its name, which a user could have
    /// made in advance.
    pub fn add_allocations(&mut self, allocations: Vec<Grant>) {
        let is_hidden = |name: &TenantName| {
            name.slurm_job().is_some() && allocations.iter().any(|it| it.name == *name)
        };
        self.entries.retain(|grant| !is_hidden(&grant.name));
        self.entries.extend(allocations);
    }

    /// The granted tenant of a process of `uid`: the one it `asked` for if it may join that, else
    /// its user's own.
    pub fn tenant_for(&self, uid: u32, asked: Option<&TenantName>) -> Option<&TenantName> {
        let named = asked.and_then(|name| self.entries.iter().find(|it| it.answers(name, uid)));
        let own = || self.entries.iter().find(|grant| grant.user() == Some(uid));
        named.or_else(own).map(|grant| &grant.name)
    }

    /// The grants that hold `process`, one for each GPU that it may use.
    pub fn covering(&self, process: &Declaration) -> impl Iterator<Item = &Grant> {
        let uid = process.owner_uid;
        let name = self.tenant_for(uid, process.is_named.then_some(&process.name));
        self.entries.iter().filter(move |grant| name.is_some_and(|name| grant.answers(name, uid)))
    }

    /// Whether `process` has a grant, but not on `gpu`. A Slurm job with whole GPUs is left alone.
    pub fn leave_out(&self, process: &Declaration, gpu: GpuUuid) -> bool {
        let mut covering =
            self.covering(process).filter(|it| !is_whole_gpu(&it.name, &it.limits)).peekable();
        covering.peek().is_some() && covering.all(|grant| grant.gpu != gpu)
    }

    pub fn on(&self, gpu: GpuUuid) -> GpuGrants<'_> {
        GpuGrants { all: self, here: self.entries.iter().filter(|it| it.gpu == gpu).collect() }
    }

    /// The other devices that draw on `gpu`'s memory.
    pub fn siblings_of(&self, gpu: GpuUuid) -> impl Iterator<Item = GpuUuid> {
        let set = self.siblings.iter().find(|set| set.contains(&gpu));
        set.into_iter().flatten().copied().filter(move |other| *other != gpu)
    }

    /// What is left of `gpu`'s `usable` memory beside the named grants on its siblings.
    pub fn left_by_siblings(&self, gpu: GpuUuid, usable: Bytes) -> Bytes {
        let taken = self.siblings_of(gpu).map(|other| self.on(other).named_memory(usable));
        usable.saturating_sub(taken.sum())
    }

    pub fn has_users(&self) -> bool {
        self.entries.iter().any(|grant| grant.user().is_some())
    }
}

/// The grants on one GPU. Finding its tenants among these costs the same on any size of machine.
pub struct GpuGrants<'a> {
    all: &'a Grants,
    here: Vec<&'a Grant>,
}

impl<'a> GpuGrants<'a> {
    pub fn iter(&self) -> impl Iterator<Item = &'a Grant> {
        self.here.iter().copied()
    }

    /// What is set aside whoever is there, which is all but users' own grants and swappable ones.
    pub fn named_memory(&self, usable: Bytes) -> Bytes {
        let named = self.iter().filter(|grant| grant.user().is_none());
        named.filter_map(|grant| grant.limits.fixed_quota(usable)).sum()
    }

    /// The one of [`Grants::covering`] that is on this GPU.
    pub fn holding(&self, process: &Declaration) -> Option<&'a Grant> {
        let uid = process.owner_uid;
        let is_named = |grant: &Grant| process.is_named && grant.answers(&process.name, uid);
        self.iter().find(|grant| is_named(grant)).or_else(|| {
            let own = self.iter().find(|grant| grant.user() == Some(uid))?;
            // A named grant on another GPU takes the process out of its user's tenant.
            (!process.is_named || !self.all.entries.iter().any(is_named)).then_some(own)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TenantKey;
    use proptest::prelude::*;

    /// Names 0 and 1 are those users' own.
    fn name(number: u32) -> TenantName {
        TenantName::lossy(&format!("{}{number}", if number < 2 { "user:" } else { "" }))
    }

    proptest! {
        #[test]
        fn one_gpus_grants_hold_a_process_as_all_of_them_do(
            grants in prop::collection::vec((0u32..4, 0u8..2, prop::option::of(0u32..2)), 0..6),
            (owner_uid, named, is_named) in (0u32..3, 0u32..5, any::<bool>()),
        ) {
            let grant = |(number, gpu, owner)| Grant {
                name: name(number),
                gpu: GpuUuid([gpu; 16]),
                owner_uid: if number < 2 { Some(number) } else { owner },
                limits: Limits::default(),
            };
            let entries = grants.into_iter().map(grant).collect();
            let (grants, gpu) = (Grants { entries, ..Grants::default() }, GpuUuid([0; 16]));
            let process = Declaration::new(TenantKey(0), name(named), owner_uid, 7);
            let process = Declaration { is_named, is_present: true, ..process };
            let wanted = grants.covering(&process).find(|grant| grant.gpu == gpu);
            prop_assert_eq!(grants.on(gpu).holding(&process), wanted);
        }
    }
}
