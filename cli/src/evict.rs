//! `gpufrac evict`. The daemon does it if there is one, and otherwise this command does.

use crate::host::{self, Host};
use crate::text::{print, say};
use anyhow::{Result, bail, ensure};
use gpufrac_api::{Client, Evict, Unreachable, daemon_pid};
use gpufrac_host::eviction::{DEFAULT_GRACE, Eviction, MAX_GRACE, Target};
use gpufrac_host::users::parse_user;
use gpufrac_policy::TenantName;
use gpufrac_table::current_uid;
use std::time::{Duration, Instant};

pub const HELP: &str = "A job that `gpufrac run` started is ended whole. Of any other tenant, only the \
    processes\nthat use a GPU are ended, and its grant stays.";

const POLL: Duration = Duration::from_millis(100);
/// A process that outlasts SIGKILL for this long is stuck in the kernel.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
/// A shorter wait isn't worth a line.
const QUIET_WAIT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The tenant, as `gpufrac status` names it. It has to be yours, unless you are an administrator
    name: TenantName,
    /// The time from SIGTERM to SIGKILL, up to 1h [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = grace)]
    grace: Option<Duration>,
    /// End only this user's processes
    #[arg(long, value_name = "USER", value_parser = parse_user)]
    user: Option<u32>,
    #[command(flatten)]
    host: host::Choice,
}

fn grace(text: &str) -> Result<Duration, &'static str> {
    let time = if matches!(text, "0" | "0s") {
        Ok(Duration::ZERO)
    } else {
        crate::advise::parse_duration(text)
    };
    time.ok().filter(|time| *time <= MAX_GRACE).ok_or("expected a time from 0 to 1h, such as 30s")
}

pub fn run(args: &Args) -> Result<()> {
    let (host, name) = (args.host.open_for_caller()?, &args.name);
    let grace = args.grace.unwrap_or(DEFAULT_GRACE);
    if daemon_pid(&host.folder).is_some() {
        let client = Client::new(&host.folder);
        let asked = Evict { grace_seconds: Some(grace.as_secs_f64()), owner_uid: args.user };
        let first = client.evict(name, &asked)?.pids;
        return follow(name, grace, first, || match client.eviction(name) {
            Err(error) if error.is::<Unreachable>() => {
                Err(error.context("the eviction may be unfinished; run this again"))
            }
            left => Ok(left?.pids),
        });
    }
    let mut eviction = Eviction::start(&host.folder, find(&host, args)?, grace)?;
    follow(name, grace, eviction.pids(), || {
        eviction.advance()?;
        Ok(eviction.pids())
    })
}

/// With no daemon there is no `admin_group`, and no record of jobs.
fn find(host: &Host, Args { name, user, .. }: &Args) -> Result<Target> {
    let caller = Some(current_uid()).filter(|uid| *uid != 0);
    ensure!(
        caller.is_none() || user.is_none() || *user == caller,
        "without the daemon, only root can end another user's processes"
    );
    let grants = host.folder.grants()?.unwrap_or_default();
    let target = Target::find(&host.folder, &grants, name, caller.or(*user))?;
    ensure!(
        !target.members.is_empty() || grants.entries.iter().any(|grant| grant.name == *name),
        "there is no tenant {name}; `gpufrac status` lists the tenants{}",
        host.daemon_hint()
    );
    Ok(target)
}

/// Returns once no process is `left`.
fn follow(
    name: &TenantName,
    grace: Duration,
    first: Vec<u32>,
    mut left: impl FnMut() -> Result<Vec<u32>>,
) -> Result<()> {
    if first.is_empty() {
        return print(&[format!("Tenant {name} has no process to end.")]);
    }
    let (began, mut has_said, mut was_killed) = (Instant::now(), false, grace.is_zero());
    while let [pid, ..] = left()?[..] {
        let waited = began.elapsed();
        if waited > grace + KILL_TIMEOUT {
            bail!("process {pid} of tenant {name} has not ended; it may be stuck in the driver");
        } else if waited > QUIET_WAIT && waited < grace && !std::mem::replace(&mut has_said, true) {
            say(format_args!("tenant {name} has {} to end", humantime::format_duration(grace)));
        }
        was_killed |= waited + POLL >= grace;
        std::thread::sleep(POLL);
    }
    let noun = if first.len() == 1 { "process" } else { "processes" };
    let how = if was_killed { ", with SIGKILL" } else { "" };
    print(&[format!("Ended {} {noun} of tenant {name}{how}.", first.len())])
}
