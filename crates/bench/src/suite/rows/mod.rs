//! The benchmark's rows: who runs, which figures come of it, and their targets.

mod faults;
mod limits;
mod mixes;
mod overhead;
mod promptness;
mod scale;
mod shares;
mod swap;

pub use shares::{UNLIKE_LEGEND, unlike_tenants};

use super::finding::{Figure, Finding};
use super::lab::Trial;
use crate::percentile;
use anyhow::{Result, ensure};

const US: u64 = 1_000;
const MS: u64 = 1_000_000;
/// "No worse than with no shim" compares two runs, so it allows for their noise.
const NO_WORSE: f64 = 0.97;

type Measure = dyn Fn(&Trial) -> Result<Finding>;

pub struct Row {
    pub name: String,
    pub about: String,
    /// It needs two GPUs, the simulator's record, or a driver whose calls cost nothing.
    pub needs_simulator: bool,
    /// It measures gpufrac's commands or its swapping, which no other contender has.
    pub is_ours_only: bool,
    /// It takes so much of a machine that it runs only when it is named.
    pub is_on_request: bool,
    /// How long it is measured for, relative to other rows.
    pub stretch: f64,
    pub measure: Box<Measure>,
}

impl Row {
    fn new(
        name: impl Into<String>,
        about: impl Into<String>,
        measure: impl Fn(&Trial) -> Result<Finding> + 'static,
    ) -> Self {
        let (name, about, measure) = (name.into(), about.into(), Box::new(measure));
        Self {
            name,
            about,
            needs_simulator: false,
            is_ours_only: false,
            is_on_request: false,
            stretch: 1.0,
            measure,
        }
    }

    fn simulated(self) -> Self {
        Self { needs_simulator: true, ..self }
    }

    fn ours_only(self) -> Self {
        Self { is_ours_only: true, ..self }
    }

    fn on_request(self) -> Self {
        Self { is_on_request: true, ..self }
    }

    fn stretched(self, stretch: f64) -> Self {
        Self { stretch, ..self }
    }

    fn answers_to(&self, name: &str) -> bool {
        self.name.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    }
}

/// The median, which has a target, and the worst.
fn times(all_ms: &[f64], most_ms: f64) -> Vec<Figure> {
    let at = |percent| percentile(all_ms, percent).unwrap_or(f64::NAN);
    vec![Figure::new("ms", at(50)).at_most(most_ms), Figure::new("ms at worst", at(100))]
}

/// The rows with these names, or all of them. `crowd` is the tenants of the scale rows.
pub fn select(names: &[String], crowd: usize) -> Result<Vec<Row>> {
    let groups = [
        shares::rows(),
        limits::rows(),
        mixes::rows(),
        faults::rows(),
        overhead::rows(),
        promptness::rows(),
        swap::rows(),
        scale::rows(crowd),
    ];
    let mut rows: Vec<Row> = groups.into_iter().flatten().collect();
    for name in names {
        let is_known = rows.iter().any(|row| row.answers_to(name));
        ensure!(is_known, "there is no row called {name:?}; `gpufrac bench --list` names them");
    }
    rows.retain(|row| names.is_empty() || names.iter().any(|name| row.answers_to(name)));
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(wanted: &[&str]) -> Result<Vec<String>> {
        let wanted: Vec<String> = wanted.iter().map(|&name| name.into()).collect();
        Ok(select(&wanted, 8)?.into_iter().map(|row| row.name).collect())
    }

    #[test]
    fn each_row_can_be_chosen_alone() {
        for name in names(&[]).unwrap() {
            assert_eq!(names(&[&name]).unwrap(), [name]);
        }
    }

    #[test]
    fn a_prefix_chooses_a_group_only_at_a_hyphen() {
        assert_eq!(names(&["neighbour"]).unwrap(), ["neighbour-stopped", "neighbour-killed"]);
        assert!(names(&["neigh"]).is_err());
        assert!(names(&[""]).is_err());
    }
}
