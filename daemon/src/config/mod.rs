//! The daemon's TOML file. Values are read by the same parsers as the `GPUFRAC_*` variables.

#[cfg(test)]
mod tests;
mod value;

use crate::users;
use anyhow::{Context, Result, bail, ensure};
use gpufrac_policy::settings::{Layer, TenantSetting};
use gpufrac_policy::{Bytes, Expected, GpuSelector, Memory, TenantName};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use toml::de::DeTable;
use value::{Entry, Source};

const MAX_FILE_BYTES: u64 = 1 << 20;
const TENANT_KEYS: &str = "fraction, memory, compute, compute_limit, priority, mode, gpu or owner";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// Memory on each card that is given to nobody.
    pub reserve: Bytes,
    /// In the file's order.
    pub tenants: Vec<TenantConfig>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TenantConfig {
    pub name: TenantName,
    /// Where the file introduces it.
    pub line: usize,
    pub owner_uid: Option<u32>,
    /// It is granted on those of these GPUs that `amounts` covers.
    pub gpus: Vec<GpuSelector>,
    pub amounts: Layer,
}

impl Config {
    pub const DEFAULT_PATH: &str = "/etc/gpufrac/daemon.toml";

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
        let mut config = Self::default();
        for entry in source.entries(document.get_ref()) {
            match entry.key {
                "reserve" => config.reserve = entry.parse_with(reserve)?,
                "tenants" => config.tenants = tenants(&entry)?,
                _ => return Err(entry.unknown_key("reserve, or a [tenants.NAME] table")),
            }
        }
        Ok(config)
    }
}

fn reserve(text: &str) -> Result<Bytes, Expected> {
    let is_zero = |number: &str| number.trim().parse() == Ok(0.0);
    match text.parse() {
        Ok(Memory::Bytes(bytes)) => Ok(bytes),
        _ if is_zero(text.trim().trim_end_matches(char::is_alphabetic)) => Ok(Bytes(0)),
        _ => Err(Expected("a size such as \"1GiB\" or \"512m\", or 0")),
    }
}

fn tenants(section: &Entry) -> Result<Vec<TenantConfig>> {
    let entries = section.entries("a [tenants.NAME] table for each tenant")?;
    let tenants: Vec<_> = entries.iter().map(tenant).collect::<Result<_>>()?;
    // TOML tells "a" from "a ", and names don't.
    let mut lines = std::collections::HashMap::new();
    for TenantConfig { name, line, .. } in &tenants {
        if let Some(first) = lines.insert(name, line) {
            bail!("line {line}: tenant {name} is already on line {first}");
        }
    }
    Ok(tenants)
}

fn tenant(table: &Entry) -> Result<TenantConfig> {
    let name = match table.key.parse().map_err(|expected| table.invalid(expected))? {
        TenantSetting::Named(name) => name,
        TenantSetting::Auto => {
            return Err(table.invalid(Expected("another name, as auto stands for the host name")));
        }
    };
    let (mut amounts, mut gpus, mut owner_uid) = (Layer::default(), vec![GpuSelector::Any], None);
    for entry in table.entries("a [tenants.NAME] table with keys such as fraction = 0.2")? {
        match entry.key {
            "fraction" => amounts.fraction = Some(entry.per_gpu()?),
            "memory" => amounts.memory = Some(entry.per_gpu()?),
            "compute" => amounts.compute = Some(entry.per_gpu()?),
            "compute_limit" => amounts.compute_limit = Some(entry.per_gpu()?),
            "priority" => amounts.priority = Some(entry.parse_with(str::parse)?),
            "mode" => amounts.mode = Some(entry.parse_with(str::parse)?),
            "gpu" => gpus = entry.list()?,
            "owner" => owner_uid = Some(entry.parse_with(owner)?),
            _ => return Err(entry.unknown_key(TENANT_KEYS)),
        }
    }
    let line = table.line();
    ensure!(
        amounts.selectors().next().is_some(),
        "line {line}: tenant {name} has no amount; give it fraction, memory, compute or compute_limit"
    );
    Ok(TenantConfig { name, line, owner_uid, gpus, amounts })
}

fn owner(text: &str) -> Result<u32, Expected> {
    (text.trim().parse().ok().or_else(|| users::uid_of(text.trim())))
        .ok_or(Expected("the name of a user of this machine, or a numeric user ID"))
}
