//! The results, as text for people and as JSON.

use super::finding::{Figure, Finding};
use super::tenant::Contender;
use gpufrac_sim::Timing;
use serde::Serialize;
use std::fmt;

/// Of what a contender wrote to stderr, the text shows this many different lines.
pub const STDERR_LINES: usize = 5;

#[derive(Serialize)]
pub struct Report {
    /// The real GPU's name, if one was used.
    pub gpu: Option<String>,
    pub simulator: SimulatorTiming,
    pub seconds: f64,
    pub rows: Vec<RowReport>,
}

#[derive(Serialize)]
pub struct SimulatorTiming {
    pub time_slice_ns: u64,
    pub context_switch_ns: u64,
    pub launch_cpu_ns: u64,
}

#[derive(Serialize)]
pub struct RowReport {
    pub name: String,
    pub about: String,
    pub simulated: bool,
    pub results: Vec<Cell>,
}

#[derive(Serialize)]
pub struct Cell {
    pub contender: String,
    pub verdict: Verdict,
    #[serde(flatten)]
    pub finding: Finding,
    pub error: Option<String>,
    pub stderr: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Met,
    Missed,
    /// The row has no target.
    Measured,
    Failed,
}

impl From<Timing> for SimulatorTiming {
    fn from(Timing { time_slice_ns, context_switch_ns, launch_cpu_ns, .. }: Timing) -> Self {
        Self { time_slice_ns, context_switch_ns, launch_cpu_ns }
    }
}

impl Cell {
    pub fn new(contender: String, result: anyhow::Result<Finding>, stderr: &[String]) -> Self {
        let verdict = match result.as_ref().map(Finding::met) {
            Ok(Some(true)) => Verdict::Met,
            Ok(Some(false)) => Verdict::Missed,
            Ok(None) => Verdict::Measured,
            Err(_) => Verdict::Failed,
        };
        let error = result.as_ref().err().map(|error| format!("{error:#}"));
        let stderr = stderr_lines(stderr);
        Self { contender, verdict, finding: result.unwrap_or_default(), error, stderr }
    }
}

impl Report {
    pub fn heading(&self) -> String {
        let SimulatorTiming { time_slice_ns, context_switch_ns, launch_cpu_ns } = self.simulator;
        let [slice_us, switch_us, launch_us] =
            [time_slice_ns, context_switch_ns, launch_cpu_ns].map(|ns| ns as f64 / 1e3);
        let gpu =
            self.gpu.as_ref().map_or("none in use".into(), |name| name.escape_debug().to_string());
        format!(
            "Real GPU: {gpu}\n\
             Simulated GPU: time slice {slice_us} µs, switch {switch_us} µs, launch {launch_us} µs\n\
             In brackets: each tenant's part of the wall-clock time.\n"
        )
    }

    /// A line for each contender, with the rows that it fell short on.
    pub fn summary(&self, contenders: &[Contender]) -> String {
        let lines = contenders.iter().map(Contender::name).filter_map(|name| {
            let verdict_in = |row: &RowReport| {
                row.results.iter().find(|cell| cell.contender == name).map(|cell| cell.verdict)
            };
            self.rows.iter().find_map(verdict_in)?;
            let rows = |verdict| {
                let rows = self.rows.iter().filter(|row| verdict_in(row) == Some(verdict));
                rows.map(|row| row.name.as_str()).collect::<Vec<_>>()
            };
            let (met, missed, failed) =
                (rows(Verdict::Met), rows(Verdict::Missed), rows(Verdict::Failed));
            let total = met.len() + missed.len() + failed.len();
            let mut line = format!("{} met {} of {total}", name.escape_debug(), met.len());
            for (label, names) in [("missed", missed), ("could not run", failed)] {
                if !names.is_empty() {
                    line += &format!("; {label}: {}", names.join(","));
                }
            }
            Some(line + "\n")
        });
        lines.collect()
    }
}

impl fmt::Display for RowReport {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let place = if self.simulated { "simulated" } else { "real" };
        writeln!(formatter, "{} ({place}): {}", self.name, self.about)?;
        let width = self.results.iter().map(|cell| cell.contender.len()).max().unwrap_or(0);
        let figures =
            self.results.iter().map(|cell| &cell.finding.figures).find(|all| !all.is_empty());
        let targets: Vec<_> = figures.into_iter().flatten().filter_map(Figure::target).collect();
        if !targets.is_empty() {
            writeln!(formatter, "  {:width$}  {:6}  {}", "target", "", targets.join(", "))?;
        }
        for Cell { contender, verdict, finding, error, stderr } in &self.results {
            let verdict = match verdict {
                Verdict::Met => "met",
                Verdict::Missed => "MISSED",
                Verdict::Measured => "",
                Verdict::Failed => "FAILED",
            };
            let figures: Vec<_> = finding.figures.iter().map(Figure::to_string).collect();
            let said = error.as_deref().map_or_else(|| figures.join(", "), printable);
            write!(formatter, "  {:width$}  {verdict:6}  {said}", printable(contender))?;
            if !finding.shares.is_empty() {
                write!(formatter, "  {:.3?}", finding.shares)?;
            }
            writeln!(formatter)?;
            for line in stderr.iter().take(STDERR_LINES) {
                writeln!(formatter, "  {:width$}  stderr  {}", "", printable(line))?;
            }
        }
        Ok(())
    }
}

/// What several processes wrote, without repeats.
pub fn stderr_lines(texts: &[String]) -> Vec<String> {
    let mut lines: Vec<_> = texts.iter().flat_map(|text| text.lines()).map(From::from).collect();
    lines.dedup();
    lines
}

pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
