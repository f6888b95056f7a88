//! One entry of a layout's config: which GPUs it is for, and what they are to have.

use super::yaml::{Node, NodeError, Value};
use gpufrac_policy::mig::{Counts, ProfileName};
use serde::ser::{Serialize, SerializeMap, Serializer};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    /// PCI ids. Empty if it is for any model.
    filter: Vec<u32>,
    /// Empty if it is for all GPUs.
    pub indices: Vec<u32>,
    /// `None` for MIG off.
    pub counts: Option<Counts>,
}

impl Entry {
    pub fn new(indices: Vec<u32>, counts: Option<Counts>) -> Self {
        Self { filter: Vec::new(), indices, counts }
    }

    pub fn read(node: &Node) -> Result<Self, NodeError> {
        let [devices, filter, mode, profiles] =
            node.fields("an entry", ["devices", "device-filter", "mig-enabled", "mig-devices"])?;
        let missing = |what: &str| node.error(format!("this entry needs {what}"));
        let indices = indices(devices.ok_or_else(|| missing("devices: all, or devices: [0, 1]"))?)?;
        let filter = filter.map_or(Ok(Vec::new()), pci_ids)?;
        let mode = mode.ok_or_else(|| missing("mig-enabled: true, or mig-enabled: false"))?;
        let Value::Bool(is_enabled) = mode.value else {
            return Err(mode.error("mig-enabled must be true or false, without quotes"));
        };
        let counts = profiles.map(counts).transpose()?;
        let is_empty = |node: &Node| matches!(&node.value, Value::Mapping(it) if it.is_empty());
        match profiles {
            None if is_enabled => {
                Err(mode.error("with MIG on, an entry needs mig-devices, or mig-devices: {}"))
            }
            Some(profiles) if !is_enabled && !is_empty(profiles) => {
                Err(mode.error("an entry with mig-devices needs mig-enabled: true"))
            }
            _ => Ok(Self { filter, indices, counts: counts.filter(|_| is_enabled) }),
        }
    }

    pub fn covers(&self, index: u32, pci_id: u32) -> bool {
        (self.filter.is_empty() || self.filter.contains(&pci_id))
            && (self.indices.is_empty() || self.indices.contains(&index))
    }
}

fn number(node: &Node) -> Option<u32> {
    if let Value::Number(number) = node.value { number } else { None }
}

fn indices(node: &Node) -> Result<Vec<u32>, NodeError> {
    const EXPECTED: &str = "devices must be all, or a list of indices such as [0, 1]";
    match &node.value {
        Value::Text(text) if text == "all" => Ok(Vec::new()),
        Value::List(items) if !items.is_empty() => {
            items.iter().map(|item| number(item).ok_or_else(|| item.error(EXPECTED))).collect()
        }
        _ => Err(node.error(EXPECTED)),
    }
}

fn pci_ids(node: &Node) -> Result<Vec<u32>, NodeError> {
    const EXPECTED: &str =
        "device-filter must be a PCI id such as \"0x233010DE\", or a list of them";
    // Without quotes, YAML reads 0x233010DE as a number.
    let id = |node: &Node| match node.text() {
        Some(text) => u32::from_str_radix(text.trim().to_lowercase().strip_prefix("0x")?, 16).ok(),
        None => number(node),
    };
    let items = match &node.value {
        Value::List(items) => items,
        _ => std::slice::from_ref(node),
    };
    items.iter().map(|item| id(item).ok_or_else(|| item.error(EXPECTED))).collect()
}

/// `3c.3g.20gb` and `3g.20gb` are two keys for one profile, and add up.
fn counts(node: &Node) -> Result<Counts, NodeError> {
    let mut counts = Counts::new();
    for (key, value) in node.pairs("mig-devices must be a mapping such as 1g.10gb: 2")? {
        let name: ProfileName = (key.text().unwrap_or_default().parse())
            .map_err(|expected| key.error(format!("`{}` is not valid: {expected}", key.shown())))?;
        let count = number(value).ok_or_else(|| {
            value.error(format!(
                "the count of {name} must be a whole number such as 2, without quotes"
            ))
        })?;
        let total = counts.entry(name).or_default();
        *total = total.saturating_add(count);
    }
    counts.retain(|_, count| *count > 0);
    Ok(counts)
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        struct ByName<'a>(&'a Counts);
        impl Serialize for ByName<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_map(self.0.iter().map(|(name, count)| (name.to_string(), count)))
            }
        }
        let mut entry = serializer.serialize_map(None)?;
        match self.indices.is_empty() {
            true => entry.serialize_entry("devices", "all")?,
            false => entry.serialize_entry("devices", &self.indices)?,
        }
        entry.serialize_entry("mig-enabled", &self.counts.is_some())?;
        if let Some(counts) = &self.counts {
            entry.serialize_entry("mig-devices", &ByName(counts))?;
        }
        entry.end()
    }
}
