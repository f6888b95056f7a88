//! `gpufrac queue`, and the queue's lines in `status`.

use crate::host;
use crate::status::words::{self, age};
use crate::text::{print, print_json};
use anyhow::{Context, Result};
use gpufrac_api::Wait;
use gpufrac_host::snapshot::{QueuedJob, queue};
use gpufrac_text::{Table, display_width, left, right, wrap};

const NAME_WIDTH: u16 = 18;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    let host = args.host.open_for_caller()?;
    // Any request makes the daemon drop the jobs that have ended, and start those that fit.
    host.ask_daemon(|client| client.grants())?;
    let jobs = queue::read(&host.folder)
        .context("the daemon publishes no queue; restart it, if it is of an earlier version")?;
    match (args.json, &jobs[..]) {
        (true, _) => print_json(&jobs),
        (false, []) => print(&["No job is waiting.".into()]),
        (false, _) => print(&lines(&jobs, "", true)),
    }
}

pub fn waiting_for(job: &QueuedJob) -> &'static str {
    match job.waiting_for {
        Wait::Room => "room",
        Wait::Turn => "a job ahead",
        Wait::Allowance => "its allowance",
        Wait::Resume => "`fg`",
        Wait::Config => "the config",
    }
}

/// A table, with each job's amounts and command under its row.
pub fn lines(jobs: &[QueuedJob], indent: &str, with_reasons: bool) -> Vec<String> {
    let columns = [
        right("#"),
        left("JOB").at_least(NAME_WIDTH),
        left("USER").at_least(10),
        left("PRIORITY"),
        right("WAITED").at_least(7),
        left("WAITING FOR"),
    ];
    let is_long = |job: &QueuedJob| display_width(&job.name) > NAME_WIDTH.into();
    let cells = |job: &QueuedJob| {
        vec![
            job.position.to_string(),
            words::cut(&job.name, NAME_WIDTH.into()),
            words::cut(&job.user, 16),
            job.priority.0.to_string(),
            age(job.waited_seconds),
            waiting_for(job).into(),
        ]
    };
    let mut rows = Table::new(&columns, 2, jobs.iter().map(cells)).lines(indent).into_iter();
    let mut lines = Vec::from_iter(rows.next());
    let (first, rest) = (format!("{indent}   "), format!("{indent}     "));
    for (job, row) in jobs.iter().zip(rows) {
        let facts = [
            is_long(job).then(|| format!("name: {}", job.name)),
            Some(format!("asks for: {}", job.request.summary())),
            job.command_line.as_deref().map(|it| format!("command: {}", words::job_command(it))),
            with_reasons.then(|| job.waiting_because.clone()),
        ];
        lines.push(row);
        lines.extend(facts.into_iter().flatten().flat_map(|fact| wrap(&fact, &first, &rest)));
    }
    lines
}
