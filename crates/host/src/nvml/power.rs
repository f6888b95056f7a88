//! A GPU's power: its draw, its limit, and the limits that it accepts.

use super::device::UNAVAILABLE;
use super::{Device, Nvml, Result, none_if};
use std::fmt;
use std::ops::RangeInclusive;

/// Kept in milliwatts, as NVML counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Watts {
    pub milli: u32,
}

impl Watts {
    pub fn as_f64(self) -> f64 {
        f64::from(self.milli) / 1000.0
    }
}

impl fmt::Display for Watts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} W", self.as_f64()))
    }
}

/// Each is `None` where the card can't say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Power {
    pub draw: Option<Watts>,
    pub limit: Option<Watts>,
    /// The limit that it boots with.
    pub default: Option<Watts>,
    pub range: Option<RangeInclusive<Watts>>,
}

impl Nvml {
    /// Of the whole GPU with this index, which its MIG devices share.
    pub fn power(&self, index: u32) -> Result<Power> {
        self.session()?.gpu(index)?.power()
    }
}

impl Device<'_> {
    pub fn power(&self) -> Result<Power> {
        let watts = |milli| Watts { milli };
        let range = none_if(UNAVAILABLE, self.0.power_management_limit_constraints())?;
        Ok(Power {
            draw: none_if(UNAVAILABLE, self.0.power_usage())?.map(watts),
            limit: none_if(UNAVAILABLE, self.0.power_management_limit())?.map(watts),
            default: none_if(UNAVAILABLE, self.0.power_management_limit_default())?.map(watts),
            range: range.map(|it| watts(it.min_limit)..=watts(it.max_limit.max(it.min_limit))),
        })
    }

    pub fn set_power_limit(mut self, limit: Watts) -> Result<()> {
        Ok(self.0.set_power_management_limit(limit.milli)?)
    }
}
