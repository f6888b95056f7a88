//! The keys of the file, and the rules that span more than one of them.

use super::source::{Source, Unparsed};
use super::value::{Amounts, Parsed};
use super::{Config, GroupConfig, Members, TenantConfig, Terms, parsers};
use crate::hardware::Hardware;
use crate::metrics::Listen;
use anyhow::{Result, bail, ensure};
use gpufrac_host::{InstanceSelector, nvml::Watts, power, users};
use gpufrac_policy::mig::Profile;
use gpufrac_policy::{
    Compute, Expected, GpuSelector, Memory, Mode, OnIdle, Placement, Priority, Share, TenantName,
};
use gpufrac_settings::Layer;
use serde::Deserialize;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use toml::Spanned;

const EVERYONE: &str = "*";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    reserve: Unparsed,
    slices: Unparsed,
    admin_group: Unparsed,
    state_dir: Unparsed,
    placement: Option<Parsed<Placement>>,
    queue_ageing: Unparsed,
    tenants: Option<Tables>,
    groups: Option<Tables>,
    metrics: Option<Metrics>,
    mig: Option<Spanned<Mig>>,
    power: Option<Power>,
}

type Key = Spanned<String>;
type Tables = BTreeMap<Key, Table>;

/// A tenant's or a group's. serde's `flatten` would lose the spans, so one struct has the keys of both.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [tenants.NAME] or [groups.NAME] table of amounts")]
struct Table {
    fraction: Option<Spanned<Amounts<Share>>>,
    slices: Unparsed,
    memory: Option<Amounts<Memory>>,
    compute: Option<Amounts<Compute>>,
    compute_limit: Option<Amounts<Share>>,
    profile: Option<Spanned<Parsed<Profile>>>,
    priority: Option<Parsed<Priority>>,
    mode: Option<Parsed<Mode>>,
    swap: Unparsed,
    idle_timeout: Unparsed,
    on_idle: Option<Spanned<Parsed<OnIdle>>>,
    max_time: Unparsed,
    max_jobs: Unparsed,
    gpu: Option<Parsed<parsers::Gpus, GpuSelector>>,
    instance: Option<Parsed<InstanceSelector>>,
    owner: Unparsed,
    max_memory: Unparsed,
    max_compute: Unparsed,
    max_priority: Unparsed,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [metrics] table")]
struct Metrics {
    listen: Option<Parsed<Listen>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [mig] table with layout = \"/path/to/file.yaml\"")]
struct Mig {
    layout: Unparsed,
    config: Option<Parsed<String>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [power] table with a limit or a budget")]
struct Power {
    limit: Option<Spanned<Amounts<power::Limit>>>,
    budget: Option<Spanned<Parsed<Watts>>>,
}

impl File {
    pub fn into_config(self, source: &Source) -> Result<Config> {
        let slices = source.parse(self.slices, parsers::total_slices)?;
        let Power { limit, budget } = self.power.unwrap_or_default();
        only_one(source, "limit and budget", &[span(&limit), span(&budget)])?;
        let power = (limit.map(|it| power::Setting::Limits(it.into_inner().0)))
            .or(budget.map(|it| power::Setting::Budget(it.into_inner().0)));
        let layout = self.mig.map(|mig| {
            let (span, Mig { layout, config }) = (mig.span(), mig.into_inner());
            let file = source.parse(layout, parsers::layout_file)?;
            let file = file.ok_or(Expected("a layout key below it")).map_err(Into::into);
            let layout = file.and_then(|file| file.select(config.map(|it| it.0).as_deref()));
            layout.map_err(|error| source.invalid(span, error))
        });
        let config = Config {
            reserve: source.parse(self.reserve, parsers::size_or_nothing)?.unwrap_or_default(),
            admins: source.parse(self.admin_group, Members::of)?,
            state_dir: source.parse(self.state_dir, parsers::absolute_path)?,
            placement: self.placement.map(|it| it.0).unwrap_or_default(),
            queue_ageing: source.parse(self.queue_ageing, parsers::duration)?,
            metrics: self.metrics.and_then(|it| it.listen).map(|it| it.0).unwrap_or_default(),
            hardware: Hardware { layout: layout.transpose()?, power },
            tenants: in_order(self.tenants, |name, table| table.tenant(source, name, slices))?,
            groups: in_order(self.groups, |name, table| table.group(source, name, slices))?,
        };
        // TOML tells "a" from "a ", and names don't.
        let mut lines = HashMap::new();
        for TenantConfig { name, line, .. } in &config.tenants {
            if let Some(first) = lines.insert(name, line) {
                bail!("line {line}: tenant {name} is already on line {first}");
            }
        }
        Ok(config)
    }
}

impl Table {
    fn tenant(self, source: &Source, key: Key, slices: Option<u32>) -> Result<TenantConfig> {
        let name = parsers::tenant_name(key.get_ref());
        let name = name.map_err(|expected| source.invalid(key.span(), expected))?;
        let group_keys = [&self.max_memory, &self.max_compute, &self.max_priority];
        if let Some(span) = group_keys.into_iter().find_map(span) {
            return Err(source.invalid(span, Expected("this key only in a [groups.NAME] table")));
        }
        let tenant = TenantConfig { name, ..self.common(source, &key, slices)? };
        let TenantConfig { name, line, .. } = &tenant;
        ensure!(
            tenant.has_amount(),
            "line {line}: tenant {name} has no amount; give it fraction, memory, compute or compute_limit"
        );
        Ok(tenant)
    }

    fn group(mut self, source: &Source, key: Key, slices: Option<u32>) -> Result<GroupConfig> {
        let (name, line) = (key.get_ref(), source.line(key.span()));
        let members = (name != EVERYONE).then(|| Members::of(name)).transpose();
        if let Some(span) = span(&self.owner) {
            return Err(source.invalid(span, Expected("this key only in a [tenants.NAME] table")));
        }
        let group = GroupConfig {
            members: members.map_err(|expected| source.invalid(key.span(), expected))?,
            max_memory: source.parse(self.max_memory.take(), parsers::max_memory)?,
            max_compute: source.parse(self.max_compute.take(), parsers::max_compute)?,
            max_priority: source.parse(self.max_priority.take(), str::parse)?,
            tenant: self.common(source, &key, slices)?,
        };
        ensure!(
            group.members.is_some() || !group.tenant.has_amount(),
            "line {line}: only a Unix group's members get tenants, so [groups.\"*\"] takes gpu, \
             swap, idle_timeout, on_idle and the max_ keys alone"
        );
        Ok(group)
    }

    fn common(self, source: &Source, key: &Key, slices: Option<u32>) -> Result<TenantConfig> {
        let parts = [span(&self.fraction), span(&self.slices), span(&self.profile)];
        only_one(source, "fraction, slices and profile", &parts)?;
        let sliced = source.parse(self.slices, |count| parsers::slices(count, slices))?;
        if let Some(span) = span(&self.on_idle).filter(|_| self.idle_timeout.is_none()) {
            return Err(source.invalid(span, Expected("an idle_timeout beside it")));
        }
        Ok(TenantConfig {
            terms: Terms {
                idle_timeout: source.parse(self.idle_timeout, parsers::duration)?,
                on_idle: self.on_idle.map(|it| it.into_inner().0).unwrap_or_default(),
                max_time: source.parse(self.max_time, parsers::duration)?,
                max_jobs: source.parse(self.max_jobs, parsers::max_jobs)?,
            },
            name: TenantName::lossy(key.get_ref()),
            line: source.line(key.span()),
            owner_uid: source.parse(self.owner, users::parse_user)?,
            gpus: self.gpu.map_or(vec![GpuSelector::Any], |it| it.0.0),
            instance: self.instance.map(|it| it.0),
            amounts: Layer {
                fraction: self.fraction.map(|it| it.into_inner().0).or(sliced),
                profile: self.profile.map(|it| it.into_inner().0),
                memory: self.memory.map(|it| it.0),
                compute: self.compute.map(|it| it.0),
                compute_limit: self.compute_limit.map(|it| it.0),
                priority: self.priority.map(|it| it.0),
                mode: self.mode.map(|it| it.0),
                swap: source.parse(self.swap, parsers::swap)?,
                ..Layer::default()
            },
        })
    }
}

/// Reads `tables` in the file's order.
fn in_order<T>(tables: Option<Tables>, read: impl Fn(Key, Table) -> Result<T>) -> Result<Vec<T>> {
    let mut tables = Vec::from_iter(tables.unwrap_or_default());
    tables.sort_by_key(|(name, _)| name.span().start);
    tables.into_iter().map(|(name, table)| read(name, table)).collect()
}

fn span<T>(value: &Option<Spanned<T>>) -> Option<Range<usize>> {
    value.as_ref().map(Spanned::span)
}

/// Blames the last in the file.
fn only_one(source: &Source, keys: &str, spans: &[Option<Range<usize>>]) -> Result<()> {
    let spans = spans.iter().flatten();
    match spans.clone().max_by_key(|span| span.start).filter(|_| spans.count() > 1) {
        Some(span) => Err(source.invalid(span.clone(), format!("expected only one of {keys}"))),
        None => Ok(()),
    }
}
