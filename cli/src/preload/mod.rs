//! `gpufrac preload`: the shim's entry in `/etc/ld.so.preload`.

mod library;
mod list;

use crate::libraries;
use anyhow::{Context, Result};
use list::{FILE, List};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add the shim to /etc/ld.so.preload
    Enable {
        /// A copy of libgpufrac.so, in place of the one that came with this program
        #[arg(long, value_name = "FILE")]
        library: Option<PathBuf>,
    },
    /// Take it out again, and leave other entries alone
    Disable,
    /// Say whether it is there, and fail if its library is unsafe or does not load
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(serde::Serialize)]
pub struct State {
    pub enabled: bool,
    /// The shim's entries. More than one is a problem.
    pub libraries: Vec<String>,
    pub problem: Option<String>,
}

pub fn state() -> Result<State> {
    let paths = List::read()?.shims();
    let problem = match &paths[..] {
        [] => None,
        [path] => library::check(path).err().map(|error| format!("{error:#}")),
        _ => Some("it is listed more than once; `gpufrac preload enable` keeps one".into()),
    };
    let libraries = paths.iter().map(|path| path.to_string_lossy().into()).collect();
    Ok(State { enabled: !paths.is_empty(), libraries, problem })
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let line = match &args.action {
        Action::Enable { library } => {
            let path = library.clone().map_or_else(libraries::working_shim, Ok)?;
            let path = path.canonicalize().with_context(|| format!("cannot use {path:?}"))?;
            library::check(&path)?;
            if List::change(Some(&path))? {
                format!("Programs that start from now on load {path:?}.")
            } else {
                format!("{FILE} already lists {path:?}.")
            }
        }
        Action::Disable if List::change(None)? => {
            "Programs that start from now on do not load the shim.".into()
        }
        Action::Disable => format!("{FILE} does not list the shim."),
        Action::Status { json } => return report(*json),
    };
    writeln!(io::stdout(), "{line}")?;
    Ok(ExitCode::SUCCESS)
}

fn report(json: bool) -> Result<ExitCode> {
    let state = state()?;
    let text = match (&state.libraries[..], &state.problem) {
        _ if json => serde_json::to_string_pretty(&state)?,
        ([], _) => "disabled".into(),
        ([path, ..], None) => format!("enabled: {path:?}"),
        (_, Some(problem)) => format!("enabled, but {problem}"),
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(if state.problem.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
