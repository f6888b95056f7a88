//! The `[tenants.NAME]` tables.

use super::value::Entry;
use anyhow::{Context, Result, bail, ensure};
use gpufrac_host::InstanceSelector;
use gpufrac_host::users::parse_user;
use gpufrac_policy::{Expected, GpuSelector, PerGpu, Share, TenantName};
use gpufrac_settings::{Layer, TenantSetting};

const KEYS: &str = "fraction, slices, memory, compute, compute_limit, profile, priority, mode, gpu, instance or owner";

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
}

impl TenantConfig {
    pub(super) fn new(name: TenantName, line: usize) -> Self {
        let gpus = vec![GpuSelector::Any];
        Self { name, line, owner_uid: None, gpus, instance: None, amounts: Layer::default() }
    }

    pub fn has_amount(&self) -> bool {
        self.amounts.selectors().next().is_some()
    }

    /// Takes a key that tenants and groups have in common. `None` for any other.
    pub(super) fn read(&mut self, entry: &Entry, slices: Option<u32>) -> Result<Option<()>> {
        let amounts = &mut self.amounts;
        match entry.key {
            "fraction" | "slices" | "profile"
                if amounts.fraction.is_some() || amounts.profile.is_some() =>
            {
                return Err(entry.invalid(Expected("only one of fraction, slices and profile")));
            }
            "fraction" => amounts.fraction = Some(entry.per_gpu()?),
            "slices" => amounts.fraction = Some(entry.parse_with(|it| part_of(it, slices))?),
            "profile" => amounts.profile = Some(entry.parse_with(str::parse)?),
            "memory" => amounts.memory = Some(entry.per_gpu()?),
            "compute" => amounts.compute = Some(entry.per_gpu()?),
            "compute_limit" => amounts.compute_limit = Some(entry.per_gpu()?),
            "priority" => amounts.priority = Some(entry.parse_with(str::parse)?),
            "mode" => amounts.mode = Some(entry.parse_with(str::parse)?),
            "gpu" => self.gpus = entry.list()?,
            "instance" => self.instance = Some(entry.parse_with(str::parse)?),
            _ => return Ok(None),
        }
        Ok(Some(()))
    }
}

fn part_of(count: &str, total: Option<u32>) -> Result<PerGpu<Share>, Expected> {
    let total = total.ok_or(Expected("the total above the first table, as in slices = 20"))?;
    (count.trim().parse::<u32>().ok())
        .and_then(|count| format!("{count}/{total}").parse().ok())
        .ok_or(Expected("a whole number of slices, from 1 to the total"))
}

pub(super) fn tenants(section: &Entry, slices: Option<u32>) -> Result<Vec<TenantConfig>> {
    let entries = section.entries("a [tenants.NAME] table for each tenant")?;
    let tenants: Vec<_> = entries.iter().map(|it| tenant(it, slices)).collect::<Result<_>>()?;
    // TOML tells "a" from "a ", and names don't.
    let mut lines = std::collections::HashMap::new();
    for TenantConfig { name, line, .. } in &tenants {
        if let Some(first) = lines.insert(name, line) {
            bail!("line {line}: tenant {name} is already on line {first}");
        }
    }
    Ok(tenants)
}

fn tenant(table: &Entry, slices: Option<u32>) -> Result<TenantConfig> {
    let name = match table.key.parse() {
        Ok(TenantSetting::Named(name)) if name.login().is_none() => Ok(name),
        Ok(TenantSetting::Named(_)) => Err(Expected("another name; [groups] gives users theirs")),
        Ok(TenantSetting::Auto) => Err(Expected("another name, as auto stands for the host name")),
        Err(expected) => Err(expected),
    };
    let name = name.map_err(|expected| table.invalid(expected))?;
    let mut tenant = TenantConfig::new(name, table.line());
    for entry in table.entries("a [tenants.NAME] table with keys such as fraction = 0.2")? {
        match entry.key {
            "owner" => tenant.owner_uid = Some(entry.parse_with(parse_user)?),
            _ => tenant.read(&entry, slices)?.with_context(|| entry.unknown_key(KEYS))?,
        }
    }
    let TenantConfig { name, line, .. } = &tenant;
    ensure!(
        tenant.has_amount(),
        "line {line}: tenant {name} has no amount; give it fraction, memory, compute or compute_limit"
    );
    Ok(tenant)
}
