//! The daemon's TOML file. Values are read by the same parsers as the `GPUFRAC_*` variables.

mod group;
mod tenant;
#[cfg(test)]
mod tests;
pub(crate) mod value;

pub use group::{GroupConfig, Members};
pub use tenant::TenantConfig;

use crate::hardware::Hardware;
use crate::metrics::Listen;
use anyhow::{Context, Result, ensure};
use gpufrac_policy::{Bytes, Expected, Memory};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use toml::de::DeTable;
use value::{Entry, Source};

const MAX_FILE_BYTES: u64 = 1 << 20;
const KEYS: &str = "reserve, slices, admin_group, state_dir, or a [tenants.NAME], [groups.NAME], [metrics], [mig] or [power] table";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// Memory on each card that is given to nobody.
    pub reserve: Bytes,
    /// Who may change anyone's grants, besides root and the daemon's own user.
    pub admins: Option<Members>,
    pub state_dir: Option<PathBuf>,
    pub metrics: Listen,
    pub hardware: Hardware,
    /// In the file's order.
    pub tenants: Vec<TenantConfig>,
    pub groups: Vec<GroupConfig>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "a config may be 1 MiB at most");
        Self::parse(str::from_utf8(&bytes).context("save it as UTF-8")?)
    }

    pub fn parse(text: &str) -> Result<Self> {
        let source = Source::new(text);
        let document = DeTable::parse(text).map_err(|error| source.syntax_error(&error))?;
        // A failed copy leaves an empty file, and that must not lift running tenants' limits.
        ensure!(!document.get_ref().is_empty(), "it is empty; to grant nothing, write [tenants]");
        let entries = source.entries(document.get_ref());
        let slices = entries.iter().find(|entry| entry.key == "slices");
        let slices = slices.map(|entry| entry.parse_with(total_slices)).transpose()?;
        let mut config = Self::default();
        for entry in entries {
            match entry.key {
                "slices" => {}
                "reserve" => config.reserve = entry.parse_with(size_or_nothing)?,
                "admin_group" => config.admins = Some(entry.parse_with(Members::of)?),
                "state_dir" => config.state_dir = Some(entry.parse_with(absolute_path)?),
                "metrics" => config.metrics = metrics(&entry)?,
                "mig" => config.hardware.read_mig(&entry)?,
                "power" => config.hardware.read_power(&entry)?,
                "tenants" => config.tenants = tenant::tenants(&entry, slices)?,
                "groups" => config.groups = group::groups(&entry, slices)?,
                _ => return Err(entry.unknown_key(KEYS)),
            }
        }
        Ok(config)
    }

    /// The first table that names one of the user's groups, else the one for everyone.
    pub(crate) fn group_of(&self, uid: u32) -> Option<&GroupConfig> {
        let has_user = |members: &Members| members.users.contains_key(&uid);
        (self.groups.iter().find(|group| group.members.as_ref().is_some_and(has_user)))
            .or_else(|| self.groups.iter().find(|group| group.members.is_none()))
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

fn metrics(section: &Entry) -> Result<Listen> {
    let read = |_, entry: &Entry| match entry.key {
        "listen" => entry.parse_with(str::parse),
        _ => Err(entry.unknown_key("listen")),
    };
    section.entries("a [metrics] table")?.iter().try_fold(Listen::default(), read)
}

fn size_or_nothing(text: &str) -> Result<Bytes, Expected> {
    let is_zero = |number: &str| number.trim().parse() == Ok(0.0);
    match text.parse() {
        Ok(Memory::Bytes(bytes)) => Ok(bytes),
        _ if is_zero(text.trim().trim_end_matches(char::is_alphabetic)) => Ok(Bytes(0)),
        _ => Err(Expected("a size such as \"1GiB\" or \"512m\", or 0")),
    }
}

fn total_slices(text: &str) -> Result<u32, Expected> {
    (text.trim().parse().ok().filter(|total| *total > 0))
        .ok_or(Expected("how many slices make a GPU, such as 20"))
}

fn absolute_path(text: &str) -> Result<PathBuf, Expected> {
    (Some(PathBuf::from(text)).filter(|path| path.is_absolute()))
        .ok_or(Expected("a path that starts with /"))
}
