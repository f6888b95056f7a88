//! Layout files, in nvidia-mig-parted's format.

use super::explain::join;
use super::{LayoutConfig, yaml};
use anyhow::{Context, Result, bail, ensure};
use gpufrac_policy::mig::{Counts, ProfileName};
use serde::{Deserialize, Serialize};
use serde_norway::Value;
use std::collections::BTreeMap;
use std::io::Read;

const MAX_FILE_BYTES: usize = 1 << 20;

/// Named configs, or one without a name.
#[derive(Clone, Debug)]
pub enum LayoutFile {
    Named(BTreeMap<String, LayoutConfig>),
    Bare(LayoutConfig),
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "the keys version and mig-configs")]
struct Document<Configs> {
    version: Version,
    #[serde(rename = "mig-configs")]
    configs: Configs,
}

#[derive(Deserialize, Serialize)]
enum Version {
    #[serde(rename = "v1")]
    V1,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
#[serde(expecting = "an entry with the keys devices, mig-enabled and mig-devices")]
pub(super) struct Entry {
    #[serde(default, skip_serializing)]
    device_filter: Option<Filter>,
    devices: Devices,
    pub mig_enabled: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    mig_devices: Option<BTreeMap<Name, u32>>,
}

/// Indices, or `None` for `all`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "Value", into = "Value")]
struct Devices(Option<Vec<u32>>);

/// PCI ids.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
struct Filter(Vec<u32>);

/// With its spelling, since `3c.3g.20gb` and `3g.20gb` are two keys for one profile.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
struct Name(ProfileName, String);

impl LayoutFile {
    pub fn read(file: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_FILE_BYTES, "a layout file may be 1 MiB at most");
        let text =
            str::from_utf8(&bytes).context("save it as UTF-8")?.trim_start_matches('\u{feff}');
        yaml::check_cost(text, MAX_FILE_BYTES)?;
        // A first reading finds repeated keys, which the second would pass over.
        let shape: Value = yaml::read(text).context("it is not valid YAML")?;
        ensure!(!shape.is_null(), "it is empty; `gpufrac mig export` prints a file to start from");
        let file = match shape["mig-configs"].is_sequence() {
            true => Self::Bare(yaml::read::<Document<_>>(text)?.configs),
            false => Self::Named(yaml::read::<Document<_>>(text)?.configs),
        };
        match &file {
            Self::Bare(config) => check(config).context("mig-configs")?,
            Self::Named(configs) => {
                ensure!(!configs.is_empty(), "mig-configs has no config");
                let named =
                    |(name, config)| check(config).with_context(|| format!("config {name:?}"));
                configs.iter().try_for_each(named)?;
            }
        }
        Ok(file)
    }

    /// The name may be left out where there is one config.
    pub fn select(&self, name: Option<&str>) -> Result<LayoutConfig> {
        let configs = match self {
            Self::Bare(config) => return Ok(config.clone()),
            Self::Named(configs) => configs,
        };
        let names = || join(configs.keys().map(|name| name.escape_debug()), ", ");
        let config = match name {
            Some(name) => configs
                .get(name)
                .with_context(|| format!("it has no config {name:?}, only {}", names())),
            None => (configs.values().next().filter(|_| configs.len() == 1))
                .with_context(|| format!("it has several configs, so choose one of {}", names())),
        };
        config.cloned()
    }
}

impl LayoutConfig {
    /// A file that holds this config under `name`.
    pub fn to_file(&self, name: &str, is_json: bool) -> Result<String> {
        let document = Document { version: Version::V1, configs: BTreeMap::from([(name, self)]) };
        Ok(match is_json {
            true => serde_json::to_string_pretty(&document)? + "\n",
            false => serde_norway::to_string(&document)?,
        })
    }
}

fn check(config: &LayoutConfig) -> Result<()> {
    ensure!(!config.0.is_empty(), "it has no entry");
    for (number, entry) in (1..).zip(&config.0) {
        match (entry.mig_enabled, &entry.mig_devices) {
            (true, None) => {
                bail!("entry {number} turns MIG on, so it needs mig-devices, or mig-devices: {{}}")
            }
            (false, Some(devices)) if !devices.is_empty() => {
                bail!("entry {number} has mig-devices, so it needs mig-enabled: true")
            }
            _ => {}
        }
    }
    Ok(())
}

impl Entry {
    /// `counts` is `None` for MIG off, and `indices` for all GPUs.
    pub fn new(indices: Option<Vec<u32>>, counts: Option<&Counts>) -> Self {
        let named = |(name, count): (&ProfileName, &u32)| (Name(*name, name.to_string()), *count);
        Self {
            device_filter: None,
            devices: Devices(indices),
            mig_enabled: counts.is_some(),
            mig_devices: counts.map(|counts| counts.iter().map(named).collect()),
        }
    }

    /// Empty if it is for all GPUs.
    pub fn indices(&self) -> &[u32] {
        self.devices.0.as_deref().unwrap_or_default()
    }

    pub fn covers(&self, index: u32, pci_id: u32) -> bool {
        let filter = self.device_filter.as_ref().map_or(&[][..], |filter| &filter.0);
        (filter.is_empty() || filter.contains(&pci_id))
            && self.devices.0.as_ref().is_none_or(|indices| indices.contains(&index))
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::new();
        for (Name(name, _), count) in self.mig_devices.iter().flatten().filter(|it| *it.1 > 0) {
            let total = counts.entry(*name).or_default();
            *total = total.saturating_add(*count);
        }
        counts
    }
}

impl TryFrom<Value> for Devices {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, &'static str> {
        if value.as_str() == Some("all") {
            return Ok(Self(None));
        }
        let indices = serde_norway::from_value(value).ok().filter(|it: &Vec<_>| !it.is_empty());
        indices
            .map(|it| Self(Some(it)))
            .ok_or("devices must be all, or a list of indices such as [0, 1]")
    }
}

impl From<Devices> for Value {
    fn from(devices: Devices) -> Self {
        devices.0.map_or("all".into(), Self::from)
    }
}

impl TryFrom<Value> for Filter {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, &'static str> {
        // Without quotes, YAML reads 0x233010DE as a number.
        let id = |value: &Value| match value.as_str() {
            Some(text) => {
                u32::from_str_radix(text.trim().to_lowercase().strip_prefix("0x")?, 16).ok()
            }
            None => value.as_u64()?.try_into().ok(),
        };
        let values = value.as_sequence().map_or(std::slice::from_ref(&value), Vec::as_slice);
        (values.iter().map(id).collect::<Option<_>>().map(Self))
            .ok_or("device-filter must be a PCI id such as \"0x233010DE\", or a list of them")
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = text.parse().map_err(|expected| format!("{text:?} is not valid: {expected}"))?;
        Ok(Self(name, text))
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.1
    }
}
