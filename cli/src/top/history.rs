//! The readings of the last few minutes.

use super::subject::{Key, Subject};
use gpufrac_host::snapshot::Snapshot;
use std::collections::{HashMap, VecDeque};

/// Enough for the chart on a wide terminal.
const LENGTH: usize = 300;

#[derive(Clone, Copy)]
pub struct Point {
    pub received: Option<f64>,
    pub promised: Option<f64>,
    pub fullness: Option<f64>,
}

#[derive(Default)]
pub struct History(HashMap<Key, VecDeque<Point>>);

impl History {
    /// Forgets whoever is not in `snapshot`.
    pub fn record(&mut self, snapshot: &Snapshot) {
        let subjects = snapshot.gpus.iter().flat_map(Subject::all_on).map(|subject| {
            let mut points = self.0.remove(&subject.key()).unwrap_or_default();
            points.truncate(LENGTH - 1);
            points.push_front(Point {
                received: subject.received(),
                promised: subject.promised(),
                fullness: subject.fullness(),
            });
            (subject.key(), points)
        });
        self.0 = subjects.collect();
    }

    /// Newest first.
    pub fn of(&self, subject: Subject) -> impl Iterator<Item = Point> {
        self.0.get(&subject.key()).into_iter().flatten().copied()
    }
}
