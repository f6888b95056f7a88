//! `gpufrac completions`.

use anyhow::Result;
use clap::CommandFactory;
use std::io::Write;

pub fn run(shell: clap_complete::Shell) -> Result<()> {
    // The generators offer hidden commands too.
    let all = crate::Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command =
        clap::Command::new("gpufrac").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    // Into memory, since they panic when a reader has gone.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "gpufrac", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
