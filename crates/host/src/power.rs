//! Power limits: one for each card, or a budget for all of them.

use super::choose;
use crate::Nvml;
use crate::nvml::{Power, Watts};
use anyhow::{Context, Result, anyhow, ensure};
use gpufrac_policy::{Expected, PerGpu};
use nvml_wrapper::error::NvmlError::NoPermission;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

#[derive(Clone, Debug)]
pub struct PoweredGpu {
    pub index: u32,
    pub id: String,
    pub name: String,
    pub power: Power,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Watts(Watts),
    /// Of the card's default, in thousandths of a percent. Some cards allow more than 100%.
    Percent(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Setting {
    Limits(PerGpu<Limit>),
    Budget(Watts),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    index: u32,
    from: Watts,
    to: Watts,
}

/// What a card whose limit can be set says about it.
struct Adjustable {
    index: u32,
    limit: Watts,
    default: Watts,
    range: RangeInclusive<Watts>,
}

pub fn survey(nvml: &Nvml) -> Result<Vec<PoweredGpu>> {
    let session = nvml.session()?;
    let read = |(index, gpu): (u32, crate::nvml::Device)| {
        Ok(PoweredGpu { index, id: gpu.id()?, name: gpu.name()?, power: gpu.power()? })
    };
    session.gpus()?.into_iter().map(read).collect()
}

impl PoweredGpu {
    pub fn identify(&self) -> (u32, &str) {
        (self.index, &self.id)
    }

    fn adjustable(&self) -> Result<Adjustable> {
        let (index, Power { limit, default, range, .. }) = (self.index, self.power.clone());
        let known = || Some(Adjustable { index, limit: limit?, default: default?, range: range? });
        known().with_context(|| format!("GPU {index} ({}) has no power limit to set", self.name))
    }
}

impl Adjustable {
    fn change_to(&self, to: Watts) -> Change {
        Change { index: self.index, from: self.limit, to }
    }

    /// This part of its default, in whole watts.
    fn part(&self, millionths: u64) -> Watts {
        let watts = u64::from(self.default.milli) * millionths / 1_000_000_000;
        Watts { milli: (watts * 1000).try_into().unwrap_or(u32::MAX) }
    }

    fn set_to(&self, limit: Limit) -> Result<Change> {
        let to = match limit {
            Limit::Watts(watts) => watts,
            Limit::Percent(100_000) => self.default,
            Limit::Percent(thousandths) => self.part(u64::from(thousandths) * 10),
        };
        let (index, min, max) = (self.index, self.range.start(), self.range.end());
        ensure!(
            self.range.contains(&to),
            "GPU {index} takes a limit from {min} to {max}, not {to}"
        );
        Ok(self.change_to(to))
    }
}

impl Setting {
    /// The limits that have to change.
    pub fn plan(&self, gpus: &[PoweredGpu]) -> Result<Vec<Change>> {
        let mut changes = match self {
            Self::Limits(limits) => {
                let selectors: Vec<_> = limits.selectors().collect();
                let limited = |gpu: &PoweredGpu| {
                    let named =
                        gpufrac_policy::Gpu { uuid: gpu.id.parse()?, index: Some(gpu.index) };
                    gpu.adjustable()?.set_to(limits.on(named).context("it has no limit")?)
                };
                let chosen = choose(gpus, &selectors, PoweredGpu::identify)?;
                chosen.into_iter().map(limited).collect::<Result<_>>()?
            }
            Self::Budget(total) => {
                let cards: Result<Vec<_>> = gpus.iter().map(PoweredGpu::adjustable).collect();
                divide(*total, &cards?)?
            }
        };
        changes.retain(|change| change.from != change.to);
        // Cuts come first, so that the total never passes through more than either end's.
        changes.sort_by_key(|change| change.to > change.from);
        Ok(changes)
    }
}

/// Each card gets the same part of its default, but no less than its minimum.
fn divide(budget: Watts, cards: &[Adjustable]) -> Result<Vec<Change>> {
    const STEPS: u64 = 10_000;
    let at = |step: u64| {
        let limit =
            move |card: &Adjustable| card.part(step * 1_000_000 / STEPS).max(*card.range.start());
        cards.iter().map(move |card| card.change_to(limit(card)))
    };
    let total = |step| Watts { milli: at(step).fold(0, |sum, it| it.to.milli.saturating_add(sum)) };
    let step = (0..=STEPS).rfind(|step| total(*step) <= budget).with_context(|| {
        format!("a budget of {budget} is too low: the cards' lowest limits add up to {}", total(0))
    })?;
    Ok(at(step).collect())
}

/// Makes all of the changes, or none.
pub fn apply(nvml: &Nvml, changes: &[Change]) -> Result<()> {
    let session = nvml.session()?;
    let set = |index, limit| session.gpu(index)?.set_power_limit(limit);
    for (made, Change { index, to, .. }) in changes.iter().enumerate() {
        let Err(error) = set(*index, *to) else { continue };
        let undone = changes[..made].iter().rev().map(|change| set(change.index, change.from));
        let outcome = match undone.filter(Result::is_err).count() {
            0 if error.is(NoPermission) => "run it as root",
            0 => "no limit has changed",
            _ => "some other limits could not be put back; `gpufrac power` shows them",
        };
        return Err(anyhow!("cannot set GPU {index}'s power limit to {to}: {error}; {outcome}"));
    }
    Ok(())
}

/// A plain decimal, times a thousand.
fn thousandths(text: &str, unit: f64) -> Option<u32> {
    let is_plain = |text: &&str| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let number: f64 = Some(text.trim()).filter(is_plain)?.parse().ok()?;
    format!("{:.0}", number * unit * 1000.0).parse().ok().filter(|count| *count > 0)
}

impl FromStr for Watts {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let text = text.trim().to_ascii_lowercase();
        let milli = match text.strip_suffix("kw") {
            Some(kilowatts) => thousandths(kilowatts, 1000.0),
            None => thousandths(text.strip_suffix('w').unwrap_or(&text), 1.0),
        };
        milli.map(|milli| Self { milli }).ok_or(Expected("watts, such as 1120W or 1.2kW"))
    }
}

impl FromStr for Limit {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let text = if text.trim().eq_ignore_ascii_case("default") { "100%" } else { text.trim() };
        match text.strip_suffix('%') {
            Some(percent) => {
                thousandths(percent, 1.0).filter(|it| *it <= 1_000_000).map(Self::Percent)
            }
            None => text.parse().ok().map(Self::Watts),
        }
        .ok_or(Expected("watts such as 300W, a part of the card's default such as 70%, or default"))
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}: change the power limit from {} to {}", self.index, self.from, self.to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn watts(count: u32) -> Watts {
        Watts { milli: count * 1000 }
    }

    /// Cards are given by their minimum and default limits.
    fn divided(budget: u32, cards: &[(u32, u32)]) -> Result<Vec<u32>> {
        let card = |&(min, default): &(u32, u32)| Adjustable {
            index: 0,
            limit: watts(default),
            default: watts(default),
            range: watts(min)..=watts(default + 50),
        };
        let changes = divide(watts(budget), &cards.iter().map(card).collect::<Vec<_>>())?;
        Ok(changes.iter().map(|change| change.to.milli / 1000).collect())
    }

    #[test]
    fn a_budget_is_divided_by_the_defaults_within_each_range() {
        assert_eq!(divided(1120, &[(100, 350); 4]).unwrap(), [280; 4]);
        assert_eq!(divided(550, &[(200, 700), (100, 400)]).unwrap(), [350, 200]);
        assert_eq!(divided(400, &[(200, 700), (100, 165)]).unwrap(), [300, 100]);
        assert_eq!(divided(1000, &[(100, 350); 3]).unwrap(), [333; 3]);
        assert_eq!(divided(9000, &[(100, 350); 2]).unwrap(), [350; 2]);
        assert!(divided(399, &[(200, 700); 2]).unwrap_err().to_string().ends_with("up to 400 W"));
    }

    #[test]
    fn limits_read_in_every_form() {
        for text in ["300", "300W", " 300 w", "0.3kW", "300.0"] {
            assert_eq!(text.parse(), Ok(Limit::Watts(watts(300))), "{text}");
        }
        assert_eq!("62.5 %".parse(), Ok(Limit::Percent(62_500)));
        assert_eq!("Default".parse(), Ok(Limit::Percent(100_000)));
        for text in ["", "W", "0", "0%", "-300", "1e3", "nan", "1,120W", "300mW", "99999999999"] {
            assert!(text.parse::<Limit>().is_err(), "{text}");
        }
    }
}
