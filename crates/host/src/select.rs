//! Naming some of a machine's GPUs or MIG devices.

use crate::Card;
use anyhow::{Result, ensure};
use gpufrac_policy::mig::ProfileName;
use gpufrac_policy::{Expected, GpuSelector, GpuUuid};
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

/// Whether `entry` of `CUDA_VISIBLE_DEVICES`, an index or the start of a UUID, names `card`.
pub fn is_named_by(card: &Card, entry: &str) -> bool {
    let entry = entry.trim();
    let start = card.id.get(..entry.len()).filter(|start| start.len() > "GPU-".len());
    entry.parse() == Ok(card.index) || start.is_some_and(|it| it.eq_ignore_ascii_case(entry))
}

pub fn is_among(card: &Card, among: Option<&Vec<String>>) -> bool {
    among.is_none_or(|among| among.iter().any(|entry| is_named_by(card, entry)))
}

/// The cards by index and UUID.
pub fn list_cards(cards: &[Card]) -> String {
    let present: Vec<_> = cards.iter().map(|it| format!("{} ({})", it.index, it.id)).collect();
    if present.is_empty() { "none".into() } else { present.join(", ") }
}
