//! The `[groups.NAME]` tables: members' own tenants, and what they may be granted besides.

use super::value::Entry;
use super::{TenantConfig, size_or_nothing};
use anyhow::{Context, Result, ensure};
use gpufrac_host::users;
use gpufrac_policy::{Bytes, Expected, Memory, Priority, Share, TenantName};
use std::collections::BTreeMap;

const KEYS: &str = "fraction, slices, memory, compute, compute_limit, profile, priority, mode, gpu, instance, \
                    max_memory, max_compute or max_priority";
const EVERYONE: &str = "*";

/// A Unix group, and its members when they were last looked up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    pub group: String,
    /// Logins by user ID.
    pub users: BTreeMap<u32, String>,
}

impl Members {
    pub(super) fn of(group: &str) -> Result<Self, Expected> {
        let users = users::members_of(group.trim())
            .ok_or(Expected("the name of a Unix group of this machine"))?;
        Ok(Self { group: group.trim().into(), users })
    }

    /// A directory service that is down changes nothing.
    pub(super) fn refresh(&mut self) {
        if let Ok(found) = Self::of(&self.group) {
            *self = found;
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupConfig {
    /// `None` for everyone whom no other table covers.
    pub members: Option<Members>,
    /// What each member gets, under the group's name. It may have no amount.
    pub tenant: TenantConfig,
    /// Over all the grants that a member makes, on all GPUs.
    pub max_memory: Option<Memory>,
    /// The same, in billionths of one GPU.
    pub max_compute: Option<u64>,
    pub max_priority: Option<Priority>,
}

pub(super) fn groups(section: &Entry, slices: Option<u32>) -> Result<Vec<GroupConfig>> {
    let entries = section.entries("a [groups.NAME] table for each Unix group")?;
    entries.iter().map(|table| group(table, slices)).collect()
}

fn group(table: &Entry, slices: Option<u32>) -> Result<GroupConfig> {
    let members = (table.key != EVERYONE).then(|| Members::of(table.key)).transpose();
    let mut group = GroupConfig {
        members: members.map_err(|expected| table.invalid(expected))?,
        tenant: TenantConfig::new(TenantName::lossy(table.key), table.line()),
        max_memory: None,
        max_compute: None,
        max_priority: None,
    };
    for entry in table.entries("a [groups.NAME] table with keys such as memory = \"8GiB\"")? {
        match entry.key {
            "max_memory" => group.max_memory = Some(entry.parse_with(max_memory)?),
            "max_compute" => group.max_compute = Some(entry.parse_with(max_compute)?),
            "max_priority" => group.max_priority = Some(entry.parse_with(str::parse)?),
            _ => group.tenant.read(&entry, slices)?.with_context(|| entry.unknown_key(KEYS))?,
        }
    }
    ensure!(
        group.members.is_some() || !group.tenant.has_amount(),
        "line {}: only a Unix group's members get tenants, so [groups.\"*\"] takes gpu and the \
         max_ keys alone",
        table.line()
    );
    Ok(group)
}

fn max_memory(text: &str) -> Result<Memory, Expected> {
    let is_nothing = size_or_nothing(text) == Ok(Bytes(0));
    if is_nothing { Ok(Memory::Bytes(Bytes(0))) } else { text.parse() }
}

fn max_compute(text: &str) -> Result<u64, Expected> {
    const MOST_GPUS: f64 = 1024.0;
    let of_many = || {
        let gpus = text.trim().parse().ok().filter(|gpus| (0.0..=MOST_GPUS).contains(gpus))?;
        format!("{:.0}", gpus * f64::from(Share::WHOLE.billionths())).parse().ok()
    };
    (text.parse().ok().map(|share: Share| share.billionths().into()).or_else(of_many))
        .ok_or(Expected("a part of one GPU such as \"50%\", a number of GPUs such as 1.5, or 0"))
}
