//! The settings of one source.

use crate::misspelt::meant_for;
use crate::variables::{AMOUNTS, FALLBACK, SWAP};
use crate::{LeftOut, TREE, Variables};
use gpufrac_policy::mig::{Model, Profile};
use gpufrac_policy::{
    Compute, Expected, Gpu, GpuSelector, Grant, Limits, LogLevel, Memory, Mode, PerGpu, Priority,
    Scope, Share, Source, Sourced, Swap, TenantName,
};
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

/// The [`AMOUNTS`] come first.
pub const VARIABLES: [&str; 15] = [
    "GPUFRAC_FRACTION",
    "GPUFRAC_MEMORY",
    "GPUFRAC_COMPUTE",
    "GPUFRAC_COMPUTE_LIMIT",
    "GPUFRAC_PRIORITY",
    "GPUFRAC_PROFILE",
    "GPUFRAC_TENANT",
    "GPUFRAC_SCOPE",
    "GPUFRAC_MODE",
    SWAP,
    "GPUFRAC_DIR",
    "GPUFRAC_LOG",
    "GPUFRAC_SYSROOT",
    FALLBACK,
    TREE,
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

impl BadSetting {
    pub fn variable(name: &str, value: &str, expected: Expected) -> Self {
        Self { line: None, assignment: format!("{name}={value}"), expected }
    }

    /// If `name` is a near miss of one of ours.
    pub fn misspelt(name: &str, value: &str) -> Option<Self> {
        let meant = meant_for(name, value).filter(|_| !value.trim().is_empty())?;
        Some(Self::variable(name, value, Expected(meant)))
    }
}

impl fmt::Display for BadSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_CHARACTERS: usize = 200;
        if let Some(line) = self.line {
            write!(f, "{} line {line}: ", super::FILE)?;
        }
        let shown: String = self.assignment.chars().take(SHOWN_CHARACTERS).collect();
        let shown = shown.escape_debug();
        match self.expected {
            Expected(name) if VARIABLES.contains(&name) => {
                write!(f, "{shown} is not a setting; did you mean {name}?")
            }
            expected => write!(f, "{shown} is not valid: {expected}"),
        }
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
    pub scope: Option<Scope>,
    pub mode: Option<Mode>,
    pub swap: Option<Swap>,
    pub dir: Option<PathBuf>,
    pub log: Option<LogLevel>,
    pub sysroot: Option<PathBuf>,
    /// Amounts that hold while no grant does.
    pub fallback: Option<Box<Layer>>,
}

impl Layer {
    /// Reads each of [`VARIABLES`] through `lookup`.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, BadSetting> {
        let mut layer = Self::default();
        for name in VARIABLES.into_iter().filter(|name| *name != TREE) {
            if let Some(value) = lookup(name) {
                layer.set(name, &value).map_err(|it| BadSetting::variable(name, &value, it))?;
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
            SWAP => self.swap = value.map(str::parse).transpose()?,
            "GPUFRAC_SYSROOT" => self.sysroot = value.map(PathBuf::from),
            "GPUFRAC_DIR" => self.dir = value.map(PathBuf::from),
            "GPUFRAC_LOG" => self.log = value.map(str::parse).transpose()?,
            "GPUFRAC_PROFILE" => self.profile = value.map(str::parse).transpose()?,
            "GPUFRAC_SCOPE" => self.scope = value.map(str::parse).transpose()?,
            FALLBACK => self.fallback = value.map(Self::from_fallback).transpose()?,
            _ => {
                let meant = meant_for(name, value.unwrap_or_default());
                let any = "a gpufrac setting, such as GPUFRAC_FRACTION=0.2";
                return Err(Expected(meant.unwrap_or(any)));
            }
        }
        if self.fraction.is_some() && self.profile.is_some() {
            return Err(Expected("GPUFRAC_FRACTION or GPUFRAC_PROFILE, not both"));
        }
        Ok(())
    }

    fn from_fallback(text: &str) -> Result<Box<Self>, Expected> {
        const AMOUNT_WORDS: Expected = Expected("amounts as `gpufrac run` writes them");
        let variables = Variables::decode(text).ok_or(AMOUNT_WORDS)?;
        let amount = |name: &str| Some(variables.get(name).filter(|_| name != FALLBACK)?.into());
        let layer = Self::from_variables(amount).ok().filter(Self::is_active);
        layer.map(Box::new).ok_or(AMOUNT_WORDS)
    }

    /// Its amounts and its priority, as the variable for each and its value.
    pub fn amounts(&self) -> impl Iterator<Item = (&'static str, Option<String>)> {
        AMOUNTS.into_iter().zip([
            self.fraction.as_ref().map(ToString::to_string),
            self.memory.as_ref().map(ToString::to_string),
            self.compute.as_ref().map(ToString::to_string),
            self.compute_limit.as_ref().map(ToString::to_string),
            self.priority.as_ref().map(ToString::to_string),
            self.profile.as_ref().map(ToString::to_string),
        ])
    }

    /// These amounts as the value of [`FALLBACK`].
    pub fn to_fallback(&self) -> String {
        let mode = ("GPUFRAC_MODE", self.mode.map(|mode| mode.to_string()));
        let swap = (SWAP, self.swap.map(|swap| swap.to_string()));
        let all = self.amounts().chain([mode, swap]);
        Variables::from_iter(all.filter_map(|(name, value)| Some((name, value?)))).to_string()
    }

    /// The amounts of one tenant's grants, in a form that holds on any machine's GPUs.
    pub fn of_grants<'a>(grants: impl Iterator<Item = &'a Grant> + Clone) -> Self {
        fn list<'a, T: Copy + Ord>(
            grants: impl Iterator<Item = &'a Grant>,
            amount: fn(&Limits) -> Option<T>,
        ) -> Option<PerGpu<T>> {
            PerGpu::or_least(grants.filter_map(|it| Some((it.gpu, amount(&it.limits)?))).collect())
        }
        let memory = |limits: &Limits| {
            let part = limits.memory_part.map(|part| Memory::Part(part.value));
            limits.memory_bytes.map(|bytes| Memory::Bytes(bytes.value)).or(part)
        };
        let first = grants.clone().next().map(|grant| grant.limits).unwrap_or_default();
        Self {
            memory: list(grants.clone(), memory),
            compute: list(grants.clone(), |limits| Some(limits.compute?.value)),
            compute_limit: list(grants, Limits::limit),
            priority: first.priority.map(|priority| priority.value),
            mode: first.mode.map(|mode| mode.value),
            swap: first.swap.map(|swap| swap.value),
            ..Self::default()
        }
    }

    pub fn is_active(&self) -> bool {
        let inert = Self {
            dir: self.dir.clone(),
            log: self.log,
            sysroot: self.sysroot.clone(),
            scope: self.scope,
            swap: self.swap.filter(|&swap| swap == Swap::Off),
            ..Self::default()
        };
        *self != inert
    }

    /// The same as [`Self::has_limit`], counting amounts that hold only while no grant does.
    pub fn has_limit_or_fallback(&self) -> bool {
        self.has_limit() || self.fallback.is_some()
    }

    /// Whether it holds a tenant to anything. A priority, or `off` alone, doesn't.
    pub fn has_limit(&self) -> bool {
        let has_share = self.compute.is_some() && self.compute != "off".parse().ok();
        let has_both = self.fraction.is_some() || self.profile.is_some();
        has_share || has_both || self.memory.is_some() || self.compute_limit.is_some()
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
        let compute_limit = on(&self.compute_limit, gpu, source)?.or(match compute {
            Some(Compute::Share(share)) if slice.is_some() => Some(share),
            _ => None,
        });
        let (bytes, part) = match on(&self.memory, gpu, source)? {
            Some(Memory::Bytes(bytes)) => (Some(bytes), None),
            Some(Memory::Part(part)) => (None, Some(part)),
            None => (slice.map(|slice| slice.memory), fraction),
        };
        Ok(Limits {
            memory_bytes: bytes.map(|value| Sourced::new(value, source)),
            memory_part: part.map(|value| Sourced::new(value, source)),
            compute: compute.map(|value| Sourced::new(value, source)),
            compute_limit: compute_limit.map(|value| Sourced::new(value, source)),
            priority: self.priority.map(|value| Sourced::new(value, source)),
            mode: self.mode.map(|value| Sourced::new(value, source)),
            swap: self.swap.map(|value| Sourced::new(value, source)),
        })
    }
}
