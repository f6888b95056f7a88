//! Ending the Slurm jobs whose epilog never ran. It has a thread, since the controller may be slow.

use crate::log;
use anyhow::{Context, Result};
use gpufrac_slurm::Sweeper;
use gpufrac_table::Folder;
use std::thread;
use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(5);

/// It runs until the process exits.
pub fn start(folder: Folder) -> Result<()> {
    let sweep = move || {
        let (mut sweeper, mut last_error) = (Sweeper::default(), String::new());
        loop {
            thread::sleep(PERIOD);
            match sweeper.sweep(&folder).map_err(|error| format!("{error:#}")) {
                Err(error) if error != last_error => {
                    log(format_args!("cannot tell whether Slurm's jobs have ended: {error}"));
                    last_error = error;
                }
                _ => {}
            }
        }
    };
    thread::Builder::new().name("sweep".into()).spawn(sweep).context("cannot start a thread")?;
    Ok(())
}
