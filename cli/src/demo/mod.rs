//! `gpufrac demo`: three tenants share a GPU, one meets its quota, and one lends its time. Then two
//! swappable ones take turns in memory that can't hold both.

mod models;
mod screen;
mod script;
mod stage;

use crate::{host, interrupt};
use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    /// Use a simulated GPU even if there is a real one
    #[arg(long)]
    simulate: bool,
}

pub fn run(args: &Args) -> Result<()> {
    // Ctrl-C also reaches the tenants, whose deaths may end the play before it sees the signal.
    interrupt::deferred(|signals| {
        host::drop_own_limits();
        script::play(&mut stage::Stage::set(args.simulate, *signals)?, signals)
    })
}
