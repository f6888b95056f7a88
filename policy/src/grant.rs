//! What the daemon promises, and to which processes.

use crate::{Bytes, Declaration, GpuUuid, Limits, TenantName};

/// Root, daemons and `nobody`, as every common distribution numbers them.
pub fn is_system_user(uid: u32) -> bool {
    const FIRST_PERSON: u32 = 1000;
    const NOBODY: u32 = 65_534;
    uid < FIRST_PERSON || uid == NOBODY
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
}

impl Grants {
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

    /// Whether `process` has a grant, but not on `gpu`.
    pub fn leave_out(&self, process: &Declaration, gpu: GpuUuid) -> bool {
        let mut covering = self.covering(process).peekable();
        covering.peek().is_some() && covering.all(|grant| grant.gpu != gpu)
    }

    pub fn has_users(&self) -> bool {
        self.entries.iter().any(|grant| grant.user().is_some())
    }
}
