//! Setting up the cards themselves: MIG layouts and power limits, which no reboot keeps.

pub mod mig;
pub mod power;

use crate::config::value::Entry;
use crate::{Card, Log, Nvml};
use anyhow::{Context, Result, ensure};
use gpufrac_policy::mig::ProfileName;
use gpufrac_policy::{Expected, GpuSelector, GpuUuid};
use gpufrac_table::Folder;
use mig::{LayoutConfig, LayoutFile};
use std::path::Path;
use std::str::FromStr;

/// Which MIG devices a tenant of the config is on. Unlike a UUID, it outlasts a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstanceSelector {
    Profile(ProfileName),
    Number(u32),
}

impl InstanceSelector {
    pub fn matches(self, card: &Card) -> bool {
        match self {
            Self::Profile(name) => card.mig_profile() == Some(name),
            Self::Number(number) => card.mig_number == Some(number),
        }
    }
}

impl FromStr for InstanceSelector {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        (text.trim().parse().map(Self::Number).or_else(|_| text.parse().map(Self::Profile)))
            .map_err(|_| Expected("a MIG profile such as \"3g.40gb\", or a MIG device's number"))
    }
}

/// The config's `[mig]` and `[power]` tables.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    layout: Option<LayoutConfig>,
    power: Option<power::Setting>,
}

impl Hardware {
    pub(crate) fn read_mig(&mut self, table: &Entry) -> Result<()> {
        let (mut file, mut name) = (None, None);
        for entry in table.entries("a [mig] table with layout = \"/path/to/file.yaml\"")? {
            match entry.key {
                "layout" => file = Some(entry.parse_with(read_layout)?),
                "config" => name = Some(entry.parse_with(str::parse::<String>)?),
                _ => return Err(entry.unknown_key("layout or config")),
            }
        }
        let file = file.ok_or_else(|| table.invalid(Expected("a layout key below it")))?;
        self.layout = Some(file.select(name.as_deref()).map_err(|error| table.invalid(error))?);
        Ok(())
    }

    pub(crate) fn read_power(&mut self, table: &Entry) -> Result<()> {
        for entry in table.entries("a [power] table with a limit or a budget")? {
            let setting = match entry.key {
                "limit" => power::Setting::Limits(entry.per_gpu()?),
                "budget" => power::Setting::Budget(entry.parse_with(str::parse)?),
                _ => return Err(entry.unknown_key("limit or budget")),
            };
            if self.power.replace(setting).is_some() {
                return Err(entry.invalid(Expected("only one of limit and budget")));
            }
        }
        Ok(())
    }

    /// What [`Self::apply`] would do, a line for each step. Fails if the cards can't take it.
    pub fn check(&self, nvml: &Nvml) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        if let Some(setting) = &self.power {
            let planned = setting.plan(&power::survey(nvml)?).context("[power]")?;
            lines.extend(planned.iter().map(ToString::to_string));
        }
        if let Some(layout) = &self.layout {
            let gpus = mig::survey(nvml)?;
            lines.extend(
                layout.plan(&gpus, false).context("[mig]")?.iter().flat_map(mig::Change::lines),
            );
        }
        Ok(lines)
    }

    /// Whether the cards that tenants run on will be others once it is applied.
    pub fn changes_layout(&self, nvml: &Nvml) -> Result<bool> {
        let Some(layout) = &self.layout else { return Ok(false) };
        let changes = layout.plan(&mig::survey(nvml)?, false)?;
        Ok(changes.iter().any(|change| !change.steps().is_empty()))
    }

    /// What can't be done now is logged, since tenants need their daemon all the same.
    pub fn apply(&self, nvml: &Nvml, folder: &Folder, log: Log) {
        // The layout first: a change of mode may reset a card, and its power limit with it.
        if let Err(error) = self.apply_layout(nvml, folder, log) {
            format!("the config's MIG layout is not in force: {error:#}").lines().for_each(log);
        }
        if let Err(error) = self.apply_power(nvml, log) {
            log(&format!("the config's power limits are not in force: {error:#}"));
        }
    }

    fn apply_layout(&self, nvml: &Nvml, folder: &Folder, log: Log) -> Result<()> {
        let Some(layout) = &self.layout else { return Ok(()) };
        mig::rearrange(nvml, folder, |gpus| layout.plan(gpus, false))?
            .iter()
            .for_each(|it| log(it));
        Ok(())
    }

    fn apply_power(&self, nvml: &Nvml, log: Log) -> Result<()> {
        let Some(setting) = &self.power else { return Ok(()) };
        let changes = setting.plan(&power::survey(nvml)?)?;
        power::carry_out(nvml, &changes)?;
        changes.iter().for_each(|change| log(&change.to_string()));
        Ok(())
    }
}

fn read_layout(path: &str) -> Result<LayoutFile, String> {
    let read = || {
        ensure!(Path::new(path).is_absolute(), Expected("a path that starts with /"));
        LayoutFile::read(std::fs::File::open(path)?)
    };
    read().map_err(|error| format!("{error:#}"))
}

/// Those of `gpus` that `selectors` name, or all if there are none. `identify` gives a GPU's index
/// and UUID.
pub fn choose<'a, T>(
    gpus: &'a [T],
    selectors: &[GpuSelector],
    identify: impl Fn(&T) -> (u32, &str),
) -> Result<Vec<&'a T>> {
    let matches = |selector: &GpuSelector, gpu: &T| {
        let (index, id) = identify(gpu);
        let uuid = id.parse().unwrap_or(GpuUuid([0; 16]));
        selector.matches(gpufrac_policy::Gpu { uuid, index: Some(index) })
    };
    for selector in selectors.iter().filter(|selector| **selector != GpuSelector::Any) {
        let indices: Vec<_> = gpus.iter().map(|gpu| identify(gpu).0.to_string()).collect();
        ensure!(
            gpus.iter().any(|gpu| matches(selector, gpu)),
            "there is no GPU {selector}; this machine has {}",
            if indices.is_empty() { "none".into() } else { indices.join(", ") }
        );
    }
    let is_chosen = |gpu: &&T| selectors.is_empty() || selectors.iter().any(|it| matches(it, gpu));
    Ok(gpus.iter().filter(is_chosen).collect())
}
