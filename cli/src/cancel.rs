//! `gpufrac cancel`.

use crate::host;
use anyhow::Result;
use gpufrac_policy::TenantName;

#[derive(clap::Args)]
pub struct Args {
    /// The job, as `gpufrac queue` names it. It has to be yours, unless you are an administrator
    name: TenantName,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    args.host.open_for_caller()?.ask_daemon(|client| client.cancel(&args.name)).map(drop)
}
