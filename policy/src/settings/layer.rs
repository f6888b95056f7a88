//! The settings of one source.

use super::LeftOut;
use crate::mig::{Model, Profile};
use crate::{
    Compute, Expected, Gpu, GpuSelector, Limits, LogLevel, Memory, Mode, PerGpu, Priority, Share,
    Source, Sourced, TenantName,
};
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

pub const VARIABLES: [&str; 10] = [
    "GPUFRAC_FRACTION",
    "GPUFRAC_MEMORY",
    "GPUFRAC_COMPUTE",
    "GPUFRAC_COMPUTE_LIMIT",
    "GPUFRAC_PRIORITY",
    "GPUFRAC_PROFILE",
    "GPUFRAC_TENANT",
    "GPUFRAC_MODE",
    "GPUFRAC_DIR",
    "GPUFRAC_LOG",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TenantSetting {
    Named(TenantName),
    /// One tenant per container.
    Auto,
}

impl FromStr for TenantSetting {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        if text.trim().eq_ignore_ascii_case("auto") {
            Ok(Self::Auto)
        } else {
            text.parse().map(Self::Named)
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadSetting {
    /// The line of the settings file, if that is where it stands.
    pub line: Option<usize>,
    /// `NAME=value` as it was written.
    pub assignment: String,
    pub expected: Expected,
}

impl fmt::Display for BadSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_CHARACTERS: usize = 200;
        if let Some(line) = self.line {
            write!(f, "{} line {line}: ", super::FILE)?;
        }
        let shown: String = self.assignment.chars().take(SHOWN_CHARACTERS).collect();
        write!(f, "{} is not valid: {}", shown.escape_debug(), self.expected)
    }
}

impl std::error::Error for BadSetting {}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layer {
    pub fraction: Option<PerGpu<Share>>,
    pub profile: Option<Profile>,
    pub memory: Option<PerGpu<Memory>>,
    pub compute: Option<PerGpu<Compute>>,
    pub compute_limit: Option<PerGpu<Share>>,
    pub priority: Option<Priority>,
    pub tenant: Option<TenantSetting>,
    pub mode: Option<Mode>,
    pub dir: Option<PathBuf>,
    pub log: Option<LogLevel>,
}

impl Layer {
    /// Reads each of [`VARIABLES`] through `lookup`.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, BadSetting> {
        let mut layer = Self::default();
        for name in VARIABLES {
            if let Some(value) = lookup(name) {
                layer.set(name, &value).map_err(|expected| BadSetting {
                    line: None,
                    assignment: format!("{name}={value}"),
                    expected,
                })?;
            }
        }
        Ok(layer)
    }

    pub(super) fn set(&mut self, name: &str, value: &str) -> Result<(), Expected> {
        let value = Some(value.trim()).filter(|value| !value.is_empty());
        match name {
            "GPUFRAC_FRACTION" => self.fraction = value.map(str::parse).transpose()?,
            "GPUFRAC_MEMORY" => self.memory = value.map(str::parse).transpose()?,
            "GPUFRAC_COMPUTE" => self.compute = value.map(str::parse).transpose()?,
            "GPUFRAC_COMPUTE_LIMIT" => self.compute_limit = value.map(str::parse).transpose()?,
            "GPUFRAC_PRIORITY" => self.priority = value.map(str::parse).transpose()?,
            "GPUFRAC_TENANT" => self.tenant = value.map(str::parse).transpose()?,
            "GPUFRAC_MODE" => self.mode = value.map(str::parse).transpose()?,
            "GPUFRAC_DIR" => self.dir = value.map(PathBuf::from),
            "GPUFRAC_LOG" => self.log = value.map(str::parse).transpose()?,
            "GPUFRAC_PROFILE" => self.profile = value.map(str::parse).transpose()?,
            _ => return Err(Expected("a gpufrac setting, such as GPUFRAC_FRACTION=0.2")),
        }
        if self.fraction.is_some() && self.profile.is_some() {
            return Err(Expected("GPUFRAC_FRACTION or GPUFRAC_PROFILE, not both"));
        }
        Ok(())
    }

    pub fn is_active(&self) -> bool {
        *self != Self { dir: self.dir.clone(), log: self.log, ..Self::default() }
    }

    /// Every GPU that a list names.
    pub fn selectors(&self) -> impl Iterator<Item = GpuSelector> {
        (self.fraction.iter().chain(&self.compute_limit).flat_map(PerGpu::selectors))
            .chain(self.memory.iter().flat_map(PerGpu::selectors))
            .chain(self.compute.iter().flat_map(PerGpu::selectors))
            .chain(self.profile.map(|_| GpuSelector::Any))
    }

    /// On a GPU of no known model, where a bare profile stands for its nominal size.
    pub fn limits_on(&self, gpu: Gpu, source: Source) -> Result<Limits, LeftOut> {
        self.limits_on_model(gpu, None, source)
    }

    pub fn limits_on_model(
        &self,
        gpu: Gpu,
        model: Option<&Model>,
        source: Source,
    ) -> Result<Limits, LeftOut> {
        fn on<T: Copy>(
            list: &Option<PerGpu<T>>,
            gpu: Gpu,
            source: Source,
        ) -> Result<Option<T>, LeftOut> {
            list.as_ref().map(|list| list.on(gpu).ok_or(LeftOut(source))).transpose()
        }
        let fraction = on(&self.fraction, gpu, source)?;
        let slice = self.profile.map(|profile| profile.on(model));
        let share = fraction.or(slice.map(|slice| slice.compute));
        let compute = on(&self.compute, gpu, source)?.or(share.map(Compute::Share));
        // A MIG instance borrows nothing.
        let profile_limit = match compute {
            Some(Compute::Share(share)) => slice.and(Some(share)),
            _ => None,
        };
        let (bytes, part) = match on(&self.memory, gpu, source)? {
            Some(Memory::Bytes(bytes)) => (Some(bytes), None),
            Some(Memory::Part(part)) => (None, Some(part)),
            None => (slice.map(|slice| slice.memory), fraction),
        };
        Ok(Limits {
            memory_bytes: bytes.map(|value| Sourced::new(value, source)),
            memory_part: part.map(|value| Sourced::new(value, source)),
            compute: compute.map(|value| Sourced::new(value, source)),
            compute_limit: on(&self.compute_limit, gpu, source)?
                .or(profile_limit)
                .map(|value| Sourced::new(value, source)),
            priority: self.priority.map(|value| Sourced::new(value, source)),
            mode: self.mode.map(|value| Sourced::new(value, source)),
        })
    }
}
