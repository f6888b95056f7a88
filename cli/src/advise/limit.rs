//! The limit on a job's memory, by what its user would have to change to lift it.

use gpufrac_policy::{Bytes, Source, TenantName};
use gpufrac_settings::FILE;
use gpufrac_table::RefusalCause;
use serde::Serialize;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LimitKind {
    /// The quota of the user's own tenant.
    User,
    /// `--memory`, with or without a grant.
    Flag,
    /// The grant of the tenant that the settings file puts every program in.
    Tenant,
    File,
    /// Variables that the job set for itself, or that its container has.
    Variables,
    Grants,
    Card,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    pub kind: LimitKind,
    pub bytes: Bytes,
    pub tenant: TenantName,
}

impl Limit {
    /// `asked` is what `--memory` comes to on a card that has `usable`.
    pub fn new(
        (cause, bytes): (RefusalCause, Bytes),
        tenant: &TenantName,
        asked: Option<Bytes>,
        usable: Bytes,
    ) -> Self {
        // The table keeps a refusal's limit in whole MiB.
        let is = |other: Bytes| other.0 >> 20 == bytes.0 >> 20;
        let kind = match cause {
            RefusalCause::Card => LimitKind::Card,
            RefusalCause::Grants => LimitKind::Grants,
            RefusalCause::Quota(Source::File) => LimitKind::File,
            RefusalCause::Quota(Source::Grant) if tenant.login().is_some() => LimitKind::User,
            _ if asked.is_some_and(is) => LimitKind::Flag,
            RefusalCause::Quota(Source::Grant) => LimitKind::Tenant,
            _ if is(usable) => LimitKind::Card,
            _ => LimitKind::Variables,
        };
        Self { kind, bytes, tenant: tenant.clone() }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, bytes, tenant } = self;
        match kind {
            LimitKind::User => write!(
                f,
                "{bytes}, the quota of your own tenant {tenant}, set by `memory` for your group in \
                 the daemon's config unless an administrator has changed it"
            ),
            LimitKind::Flag => write!(f, "{bytes}, the quota set by --memory"),
            LimitKind::Tenant if tenant.slurm_job().is_some() => {
                write!(f, "{bytes}, the quota of the Slurm job's shards")
            }
            LimitKind::Tenant => {
                write!(f, "{bytes}, the quota of tenant {tenant}, set by the daemon's grant")
            }
            LimitKind::File => write!(f, "{bytes}, the quota set by {FILE}"),
            LimitKind::Variables => write!(
                f,
                "{bytes}, a quota set by variables such as GPUFRAC_MEMORY, inside the job or for \
                 its container"
            ),
            LimitKind::Grants => {
                write!(f, "{bytes}, which is what the daemon's grants to others leave it")
            }
            LimitKind::Card => write!(f, "{bytes}, which is all that the card had room for"),
        }
    }
}
