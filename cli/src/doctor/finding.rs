//! What each check found, for people or as JSON.

use anyhow::Result;
use gpufrac_text::wrap;
use serde::Serialize;
use std::io::{self, Write};
use std::process::ExitCode;

const VERSION: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Something optional doesn't work here, or wasn't tried.
    Note,
    Warning,
    Failed,
    Skipped,
}

#[derive(Serialize)]
pub struct Finding {
    verdict: Verdict,
    found: String,
    /// What to do. Every warning and failure has it.
    advice: Option<String>,
}

impl Finding {
    pub fn ok(found: impl Into<String>) -> Self {
        Self { verdict: Verdict::Ok, found: found.into(), advice: None }
    }

    pub fn note(found: impl Into<String>) -> Self {
        Self { verdict: Verdict::Note, ..Self::ok(found) }
    }

    pub fn warning(found: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warning, found: found.into(), advice: Some(advice.into()) }
    }

    pub fn failed(found: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { verdict: Verdict::Failed, ..Self::warning(found, advice) }
    }

    pub fn skipped(found: impl Into<String>, advice: Option<&str>) -> Self {
        Self { verdict: Verdict::Skipped, found: found.into(), advice: advice.map(Into::into) }
    }

    /// A failure from one of our own errors, which say what to do after a semicolon.
    pub fn explained(error: impl std::fmt::Display) -> Self {
        let text = format!("{error:#}");
        let (found, advice) = text.rsplit_once("; ").unwrap_or((&text, "correct that"));
        Self::failed(found, advice)
    }
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

/// For people it is printed as it grows, so that a check that hangs can be told.
#[derive(Serialize)]
pub struct Report {
    version: u32,
    is_simulated: bool,
    /// Nothing failed, and both trials ran.
    is_proven: bool,
    checks: Vec<Check>,
    #[serde(skip)]
    is_json: bool,
}

impl Report {
    pub fn new(is_simulated: bool, is_json: bool) -> Self {
        Self { version: VERSION, is_simulated, is_proven: true, checks: Vec::new(), is_json }
    }

    /// Returns whether later checks can build on it.
    pub fn add(&mut self, name: &'static str, finding: Finding) -> bool {
        let (label, holds) = match finding.verdict {
            Verdict::Ok => ("ok", true),
            Verdict::Note => ("note", true),
            Verdict::Warning => ("warning", true),
            Verdict::Failed => ("FAILED", false),
            Verdict::Skipped => ("skipped", false),
        };
        if !self.is_json {
            let (first, rest) = (format!("{label:8} {name:8} "), " ".repeat(18));
            // Paths and drivers' messages are other people's text.
            let plain = |text: &str| text.replace(char::is_control, " ");
            let advice = (finding.advice.iter())
                .flat_map(|advice| wrap(&plain(advice), &format!("{:>18}", "to do: "), &rest));
            for line in wrap(&plain(&finding.found), &first, &rest).into_iter().chain(advice) {
                // The exit status counts even if the reader has gone.
                let _ = writeln!(io::stdout(), "{line}");
            }
        }
        self.is_proven &= holds;
        self.checks.push(Check { name, finding });
        holds
    }

    pub fn finish(self) -> Result<ExitCode> {
        let text = match (self.is_json, self.is_proven, self.is_simulated) {
            (true, ..) => serde_json::to_string_pretty(&self)?,
            (_, true, false) => "\nLimits hold on this machine.".into(),
            (_, true, true) => "\nLimits hold on the SIMULATED GPU. No real one was tried.".into(),
            (_, false, _) => "\nLimits are not proven here: see what to do above.".into(),
        };
        let _ = writeln!(io::stdout(), "{text}");
        Ok(if self.is_proven { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
