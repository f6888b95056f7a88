//! A row's figures for one contender, each with its target.

use serde::Serialize;
use std::fmt;

#[derive(Debug, Default, Serialize)]
pub struct Finding {
    pub figures: Vec<Figure>,
    /// Each tenant's part of the wall-clock time.
    pub shares: Vec<f64>,
}

#[derive(Debug, Serialize)]
pub struct Figure {
    pub name: &'static str,
    pub value: f64,
    pub at_least: Option<f64>,
    pub at_most: Option<f64>,
}

impl Finding {
    pub fn new(figures: impl Into<Vec<Figure>>) -> Self {
        Self { figures: figures.into(), shares: Vec::new() }
    }

    /// Nothing if no figure has a target.
    pub fn met(&self) -> Option<bool> {
        let targeted = self.figures.iter().filter(|figure| figure.target().is_some());
        targeted.map(Figure::is_met).reduce(|all, this| all && this)
    }
}

impl Figure {
    pub fn new(name: &'static str, value: f64) -> Self {
        Self { name, value, at_least: None, at_most: None }
    }

    pub fn at_least(self, bound: f64) -> Self {
        Self { at_least: Some(bound), ..self }
    }

    pub fn at_most(self, bound: f64) -> Self {
        Self { at_most: Some(bound), ..self }
    }

    /// A figure that isn't finite comes from a run in which nothing happened, so it meets nothing.
    pub fn is_met(&self) -> bool {
        self.value.is_finite()
            && self.at_least.is_none_or(|bound| self.value >= bound)
            && self.at_most.is_none_or(|bound| self.value <= bound)
    }

    pub fn target(&self) -> Option<String> {
        let name = self.name;
        match (self.at_least, self.at_most) {
            (Some(low), Some(high)) => Some(format!("{name} {low} to {high}")),
            (Some(low), None) => Some(format!("{name} ≥ {low}")),
            (None, Some(high)) => Some(format!("{name} ≤ {high}")),
            (None, None) => None,
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let decimals = if self.value.abs() < 2.0 { 3 } else { 1 };
        write!(formatter, "{} {:.decimals$}", self.name, self.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_target_must_hold() {
        let met = |value| {
            let bounded = Figure::new("share", value).at_least(0.295).at_most(0.305);
            Finding::new([Figure::new("busy", 1.0).at_least(0.9), bounded]).met()
        };
        assert_eq!([0.29, 0.3, 0.31].map(met), [Some(false), Some(true), Some(false)]);
        assert_eq!(Finding::new([Figure::new("cores", 0.5)]).met(), None);
    }

    #[test]
    fn a_ratio_to_nothing_meets_no_target() {
        assert!(!Figure::new("speed", f64::INFINITY).at_least(0.98).is_met());
        assert!(!Figure::new("speed", f64::NAN).at_most(1.0).is_met());
    }
}
