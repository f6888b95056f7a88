//! The daemon's TOML file. Values are read by the same parsers as the `GPUFRAC_*` variables.

mod file;
mod parsers;
mod source;
mod terms;
#[cfg(test)]
mod tests;
mod value;

pub use terms::Terms;

use crate::hardware::Hardware;
use crate::metrics::Listen;
use anyhow::{Context, Result, ensure};
use gpufrac_host::{InstanceSelector, users};
use gpufrac_policy::{
    Bytes, Expected, GpuSelector, Memory, Placement, Priority, TenantName, is_system_user,
};
use gpufrac_settings::Layer;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;
use toml::de::{DeTable, Deserializer};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// Memory on each card that is given to nobody.
    pub reserve: Bytes,
    /// Who may change anyone's grants, besides root and the daemon's own user.
    pub admins: Option<Members>,
    pub state_dir: Option<PathBuf>,
    /// For requests that don't say.
    pub placement: Placement,
    /// For how long a job has to wait to rise by one priority. `None` for the default.
    pub queue_ageing: Option<Duration>,
    pub metrics: Listen,
    pub hardware: Hardware,
    /// In the file's order.
    pub tenants: Vec<TenantConfig>,
    pub groups: Vec<GroupConfig>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TenantConfig {
    pub name: TenantName,
    /// Where the file introduces it.
    pub line: usize,
    pub owner_uid: Option<u32>,
    /// It is granted on those of these GPUs that `amounts` covers.
    pub gpus: Vec<GpuSelector>,
    /// Only on these MIG devices of theirs.
    pub instance: Option<InstanceSelector>,
    pub amounts: Layer,
    pub terms: Terms,
}

impl TenantConfig {
    pub fn has_amount(&self) -> bool {
        self.amounts.selectors().next().is_some()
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

/// A Unix group, and its members when they were last looked up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    pub group: String,
    /// Logins by user ID.
    pub users: BTreeMap<u32, String>,
}

impl Members {
    fn of(group: &str) -> Result<Self, Expected> {
        let users = users::members_of(group.trim())
            .ok_or(Expected("the name of a Unix group of this machine"))?;
        Ok(Self { group: group.trim().into(), users })
    }

    /// A directory service that is down changes nothing.
    fn refresh(&mut self) {
        if let Ok(found) = Self::of(&self.group) {
            *self = found;
        }
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "a config may be 1 MiB at most");
        Self::parse(str::from_utf8(&bytes).context("save it as UTF-8")?)
    }

    pub fn parse(text: &str) -> Result<Self> {
        let source = source::Source::new(text);
        let mut document = DeTable::parse(text).map_err(|error| source.syntax_error(&error))?;
        // A failed copy leaves an empty file, and that must not lift running tenants' limits.
        ensure!(!document.get_ref().is_empty(), "it is empty; to grant nothing, write [tenants]");
        document.get_mut().iter_mut().for_each(|(_, it)| value::to_text("", it.get_mut()));
        let file = file::File::deserialize(Deserializer::from(document));
        file.map_err(|error| source.schema_error(&error))?.into_config(&source)
    }

    /// The first table that names one of the user's groups, else the one for everyone.
    pub(crate) fn group_of(&self, uid: u32) -> Option<&GroupConfig> {
        let has_user = |members: &Members| members.users.contains_key(&uid);
        (self.groups.iter().find(|group| group.members.as_ref().is_some_and(has_user)))
            .or_else(|| self.groups.iter().find(|group| group.members.is_none()))
    }

    /// The IDs and logins of the people whom `group`'s table covers.
    pub(crate) fn users_of<'a>(&self, group: &'a GroupConfig) -> Vec<(&'a u32, &'a String)> {
        let members = group.members.iter().flat_map(|members| &members.users);
        let is_ours = |uid| self.group_of(uid).is_some_and(|first| std::ptr::eq(first, group));
        members.filter(|(uid, _)| !is_system_user(**uid) && is_ours(**uid)).collect()
    }

    pub(crate) fn tenant(&self, name: &TenantName) -> Option<&TenantConfig> {
        self.tenants.iter().find(|tenant| tenant.name == *name)
    }

    /// Whether any tenant or group has such terms.
    pub(crate) fn has_terms(&self, such: impl Fn(&Terms) -> bool) -> bool {
        let groups = self.groups.iter().map(|group| &group.tenant);
        self.tenants.iter().chain(groups).any(|tenant| such(&tenant.terms))
    }

    pub(crate) fn is_admin(&self, uid: u32) -> bool {
        let is_listed = self.admins.as_ref().is_some_and(|it| it.users.contains_key(&uid));
        uid == 0 || uid == gpufrac_table::current_uid() || is_listed
    }

    pub(crate) fn describe_admins(&self) -> String {
        self.admins.as_ref().map_or("root".into(), |it| format!("root or group {}", it.group))
    }

    pub(crate) fn refresh_members(&mut self) {
        let groups = self.groups.iter_mut().flat_map(|group| &mut group.members);
        groups.chain(&mut self.admins).for_each(Members::refresh);
    }
}
