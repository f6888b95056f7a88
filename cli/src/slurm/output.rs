//! Adding the report to a batch job's output, as its user. Slurm discards what a task epilog prints.

use super::report::Report;
use super::{folder, job_id, variable};
use anyhow::{Context, Result, ensure};
use gpufrac_slurm::{State, host_name};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

pub fn append_report() -> Result<()> {
    let (folder, job) = (folder()?, job_id()?);
    let state = State::read(&folder)?;
    let report = Report::of(&folder, &state, job)?.filter(Report::is_worth_adding);
    let Some((report, node)) = report.zip(state.node) else { return Ok(()) };
    let described = node.slurm.ask("scontrol", &["--all", "show", "job", &job.to_string()])?;
    // An array's or a heterogeneous job's own id shows its other jobs too.
    let mut own = described.lines().skip_while(|line| !line.starts_with(&format!("JobId={job} ")));
    let path = own.find_map(|line| line.trim_start().strip_prefix("StdErr="));
    let path = path.context("Slurm names no output file")?;
    let open = |path: &str| File::options().append(true).custom_flags(libc::O_NONBLOCK).open(path);
    let mut file = open(path).or_else(|_| open(&fill_in(path, |letter| value_of(letter, job))))?;
    ensure!(file.metadata()?.is_file(), "{path:?} is not a plain file");
    Ok(file.write_all(format!("\n{}\n", report.lines().join("\n")).as_bytes())?)
}

/// What a letter of a filename pattern stands for in a batch script's step.
fn value_of(letter: char, job: u32) -> Option<String> {
    match letter {
        'j' | 'J' => Some(job.to_string()),
        'A' => variable("SLURM_ARRAY_JOB_ID").or(Some(job.to_string())),
        'a' => variable("SLURM_ARRAY_TASK_ID"),
        'n' | 't' => Some("0".into()),
        's' => Some("batch".into()),
        'N' => Some(host_name()),
        'u' => variable("SLURM_JOB_USER"),
        'x' => variable("SLURM_JOB_NAME"),
        _ => None,
    }
}

/// Replaces those parts of a pattern, such as `%4j`, that `scontrol` has left.
fn fill_in(pattern: &str, value_of: impl Fn(char) -> Option<String>) -> String {
    const MAX_WIDTH: usize = 10;
    let mut pieces = pattern.split('%');
    let first = pieces.next().unwrap_or_default().to_owned();
    let filled = |piece: &str| {
        let rest = piece.trim_start_matches(|it: char| it.is_ascii_digit());
        let width = piece[..piece.len() - rest.len()].parse().unwrap_or(0).min(MAX_WIDTH);
        let mut rest = rest.chars();
        let value = value_of(rest.next()?)?;
        let value = value.parse::<u32>().map_or(value, |number| format!("{number:0width$}"));
        Some(value + rest.as_str())
    };
    pieces.fold(first, |path, piece| path + &filled(piece).unwrap_or(format!("%{piece}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_padded_and_what_is_unknown_stays() {
        let filled = fill_in("/é/%J-%4j.%s-%2n-%z-%é%", |letter| value_of(letter, 12));
        assert_eq!(filled, "/é/12-0012.batch-00-%z-%é%");
    }
}
