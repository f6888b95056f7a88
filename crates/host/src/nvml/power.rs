//! A GPU's power: its draw, its limit, and the limits that it accepts.

use super::device::WITHHELD;
use super::outputs::fetch;
use super::{Device, Nvml, Result, unless};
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
    pub fn power(self) -> Result<Power> {
        let Self { driver, handle } = self;
        let watts = |read| Ok(unless(&WITHHELD, read)?.map(|milli| Watts { milli }));
        let mut most = 0;
        // SAFETY: each writes one integer, and the last writes two.
        let [draw, limit, default, least] = unsafe {
            [
                fetch(|out| call!(driver, nvmlDeviceGetPowerUsage(handle, out))),
                fetch(|out| call!(driver, nvmlDeviceGetPowerManagementLimit(handle, out))),
                fetch(|out| call!(driver, nvmlDeviceGetPowerManagementDefaultLimit(handle, out))),
                fetch(|out| {
                    call!(
                        driver,
                        nvmlDeviceGetPowerManagementLimitConstraints(handle, out, &raw mut most)
                    )
                }),
            ]
        }
        .map(watts);
        let range = least?.map(|least| least..=Watts { milli: most }.max(least));
        Ok(Power { draw: draw?, limit: limit?, default: default?, range })
    }

    pub fn set_power_limit(self, limit: Watts) -> Result<()> {
        // SAFETY: it takes only numbers.
        unsafe { call!(self.driver, nvmlDeviceSetPowerManagementLimit(self.handle, limit.milli)) }
    }
}
