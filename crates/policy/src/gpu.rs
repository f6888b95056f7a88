//! Naming a GPU, and amounts that differ from one GPU to the next.

use crate::Expected;
use std::fmt;
use std::str::FromStr;

/// The most GPUs of one machine or process, where each MIG device counts as one.
pub const MAX_GPUS: usize = 128;

/// The one name of a GPU that is the same in every process and container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GpuUuid(pub [u8; 16]);

impl FromStr for GpuUuid {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let text = text.trim().to_ascii_lowercase();
        let bare = text.strip_prefix("gpu-").or(text.strip_prefix("mig-")).unwrap_or(&text);
        let digits = bare.replace('-', "");
        u128::from_str_radix(&digits, 16)
            .ok()
            .filter(|_| digits.len() == 32 && !digits.starts_with('+'))
            .map(|number| Self(number.to_be_bytes()))
            .ok_or(Expected("a GPU's whole UUID, as `nvidia-smi -L` prints it"))
    }
}

impl fmt::Display for GpuUuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = format!("{:032x}", u128::from_be_bytes(self.0));
        let groups = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
        f.pad(&format!("GPU-{}", groups.join("-")))
    }
}

/// A GPU as the caller sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpu {
    pub uuid: GpuUuid,
    /// Its number in the caller's `nvidia-smi`, where that is known.
    pub index: Option<u32>,
}

/// The more specific sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GpuSelector {
    Uuid(GpuUuid),
    Index(u32),
    Any,
}

impl GpuSelector {
    pub fn matches(self, gpu: Gpu) -> bool {
        match self {
            Self::Uuid(uuid) => uuid == gpu.uuid,
            Self::Index(index) => Some(index) == gpu.index,
            Self::Any => true,
        }
    }
}

impl FromStr for GpuSelector {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let text = text.trim();
        (text.parse().ok().map(Self::Uuid))
            .or(text.parse().ok().map(Self::Index))
            .or((text == "*").then_some(Self::Any))
            .ok_or(Expected("a GPU's nvidia-smi index, its whole UUID, or *"))
    }
}

impl fmt::Display for GpuSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uuid(uuid) => uuid.fmt(f),
            Self::Index(index) => index.fmt(f),
            Self::Any => f.pad("*"),
        }
    }
}

/// One amount for every GPU, or a list such as `0=4GiB,1=8GiB,*=1GiB`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PerGpu<T>(Vec<(GpuSelector, T)>);

impl<T: Copy + Ord> PerGpu<T> {
    /// `amounts` by index, and `rest` on every other GPU.
    pub fn by_index(amounts: impl IntoIterator<Item = (u32, T)>, rest: T) -> Self {
        // An index takes NVML to resolve, so one that changes nothing is left out.
        let own = amounts.into_iter().filter(|(_, amount)| *amount != rest);
        let own = own.map(|(index, amount)| (GpuSelector::Index(index), amount));
        Self(own.chain([(GpuSelector::Any, rest)]).collect())
    }

    /// Each GPU's own amount, and the least of them on any other. `None` if there is none.
    pub fn or_least(amounts: Vec<(GpuUuid, T)>) -> Option<Self> {
        let min = amounts.iter().map(|(_, amount)| *amount).min()?;
        let own = amounts.into_iter().filter(|(_, amount)| *amount != min);
        let own = own.map(|(uuid, amount)| (GpuSelector::Uuid(uuid), amount));
        Some(Self(own.chain([(GpuSelector::Any, min)]).collect()))
    }
}

impl<T: Copy> PerGpu<T> {
    /// `None` if the list leaves this GPU out.
    pub fn on(&self, gpu: Gpu) -> Option<T> {
        let matching = self.0.iter().filter(|(selector, _)| selector.matches(gpu));
        matching.min_by_key(|(selector, _)| selector).map(|(_, amount)| *amount)
    }

    pub fn map<U>(&self, convert: impl Fn(T) -> U) -> PerGpu<U> {
        PerGpu(self.0.iter().map(|&(selector, amount)| (selector, convert(amount))).collect())
    }

    pub fn selectors(&self) -> impl Iterator<Item = GpuSelector> {
        self.0.iter().map(|(selector, _)| *selector)
    }
}

impl<T: FromStr<Err = Expected>> FromStr for PerGpu<T> {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        const LIST: Expected = Expected("a list such as 0=0.2,1=0.5,*=0.1 that names no GPU twice");
        if !text.contains('=') {
            return Ok(Self(vec![(GpuSelector::Any, text.parse()?)]));
        }
        let mut entries = Vec::new();
        for entry in text.split(',').filter(|entry| !entry.trim().is_empty()) {
            let (selector, amount) = entry.split_once('=').ok_or(LIST)?;
            let selector: GpuSelector = selector.parse()?;
            if entries.iter().any(|(earlier, _)| *earlier == selector) {
                return Err(LIST);
            }
            entries.push((selector, amount.parse()?));
            let has_rest = entries.iter().any(|(selector, _)| *selector == GpuSelector::Any);
            if entries.len() > MAX_GPUS + usize::from(has_rest) {
                return Err(Expected("a list that names 128 GPUs at most"));
            }
        }
        Ok(Self(entries))
    }
}

impl<T: fmt::Display> fmt::Display for PerGpu<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let [(GpuSelector::Any, amount)] = &self.0[..] {
            return amount.fmt(f);
        }
        let entries: Vec<_> =
            self.0.iter().map(|(gpu, amount)| format!("{gpu}={amount}")).collect();
        f.pad(&entries.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Share;

    const UUID: &str = "GPU-01020304-0506-0708-090a-0b0c0d0e0f10";

    fn on(list: &str, index: u32) -> Option<String> {
        let gpu = Gpu { uuid: UUID.parse().unwrap(), index: Some(index) };
        list.parse::<PerGpu<Share>>().unwrap().on(gpu).map(|share| share.to_string())
    }

    #[test]
    fn uuids_read_in_any_case_and_print_back() {
        assert_eq!(UUID.to_uppercase().parse::<GpuUuid>().unwrap().to_string(), UUID);
        assert_eq!(UUID.replace("GPU", "MIG").parse::<GpuUuid>(), UUID.parse());
        assert!("GPU-0102".parse::<GpuUuid>().is_err());
    }

    #[test]
    fn the_most_specific_entry_wins() {
        assert_eq!(on("*=0.1, 1 = 0.5,", 1).as_deref(), Some("0.5"));
        assert_eq!(on("*=0.1,1=0.5", 0).as_deref(), Some("0.1"));
        assert_eq!(on(&format!("1=0.5,{UUID}=0.7"), 1).as_deref(), Some("0.7"));
        assert_eq!(on("1=0.5", 0), None);
    }

    #[test]
    fn broken_lists_are_refused() {
        for list in ["0=0.2,0.5", "0=0.2,0=0.3", "x=0.2", "0=", "=0.2"] {
            assert!(list.parse::<PerGpu<Share>>().is_err(), "{list}");
        }
    }

    #[test]
    fn a_list_names_no_more_gpus_than_a_machine_may_have() {
        let list = |count| String::from_iter((0..count).map(|index| format!("{index}=1,")));
        assert_eq!(on(&(list(MAX_GPUS) + "*=0.5"), 127).as_deref(), Some("1"));
        for count in [MAX_GPUS + 1, 100_000] {
            let error = list(count).parse::<PerGpu<Share>>().unwrap_err().to_string();
            assert_eq!(error, format!("expected a list that names {MAX_GPUS} GPUs at most"));
        }
    }
}
