//! What keeps the driver from publishing, for its log and for the pod's readiness probe, whose
//! output Kubernetes shows as an event.

use crate::log::say;
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};

/// Empty while all is well.
const FILE: &str = "trouble";

pub struct Readiness {
    path: PathBuf,
    trouble: String,
}

impl Readiness {
    pub fn new(dir: &Path) -> Result<Self> {
        let readiness = Self { path: dir.join(FILE), trouble: "starting".into() };
        readiness.save().map(|()| readiness)
    }

    /// Says only what has changed.
    pub fn report(&mut self, outcome: Result<()>) -> Result<()> {
        let trouble = outcome.err().map(|error| format!("{error:#}")).unwrap_or_default();
        if trouble == self.trouble {
            return Ok(());
        }
        say(if trouble.is_empty() { "ready" } else { &trouble });
        self.trouble = trouble;
        self.save()
    }

    fn save(&self) -> Result<()> {
        let staged = self.path.with_extension("new");
        (fs::write(&staged, &self.trouble).and_then(|()| fs::rename(&staged, &self.path)))
            .with_context(|| format!("cannot write {:?}", self.path))
    }
}

pub fn check(dir: &Path) -> Result<()> {
    let trouble = fs::read_to_string(dir.join(FILE)).context("the driver has not started")?;
    ensure!(trouble.is_empty(), trouble);
    Ok(())
}
