//! `gpufrac daemon`.

use crate::host::{self, Host};
use crate::text::{percent, say};
use anyhow::{Context, Result, ensure};
use gpufrac_daemon::{Card, Config, Daemon, Signals, admit};
use gpufrac_policy::{Grant, Grants, Mode, Priority};
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Args {
    /// The TOML file of tenants [default: /etc/gpufrac/daemon.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the grants that the file would make, and publish nothing
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    host::drop_own_limits();
    let host = args.host.open(&host::read_settings()?)?;
    let path = args.config.as_deref().unwrap_or(Path::new(Config::DEFAULT_PATH));
    let config = if args.config.is_some() || args.check || path.exists() {
        Config::read(path).with_context(|| format!("{path:?}"))?
    } else {
        without_config(&host)?
    };
    let signals = Signals::hold(&[libc::SIGTERM, libc::SIGINT]);
    let cards = (host.nvml().and_then(|nvml| nvml.cards()))
        .context("cannot list the GPUs (without NVIDIA's driver, try --simulate)")?;
    ensure!(!cards.is_empty(), "NVML lists no GPU; without one, try --simulate");
    let grants = admit(&config, &cards).with_context(|| format!("{path:?}"))?;
    let described = describe(&grants, &cards);
    if args.check {
        return Ok(described.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}"))?);
    }
    let daemon = Daemon::start(host.folder.clone(), grants)?;
    described.iter().for_each(say);
    let simulated = if host.simulator.is_some() { " for simulated GPUs" } else { "" };
    say(format_args!("serving {:?}{simulated}", host.folder.path()));
    daemon.serve(&signals, |message| say(message))?;
    say("stopped; the grants stay in force");
    Ok(())
}

/// A forgotten `--config` must not lift the limits of running tenants.
fn without_config(host: &Host) -> Result<Config> {
    ensure!(
        host.folder.grants()?.is_none_or(|grants| grants == Grants::default()),
        "{:?} has grants and there is no {}; give --config FILE",
        host.folder.path(),
        Config::DEFAULT_PATH
    );
    say(format_args!("there is no {}, so nothing is granted", Config::DEFAULT_PATH));
    Ok(Config::default())
}

fn describe(grants: &Grants, cards: &[Card]) -> Vec<String> {
    let on = |card: &Card| -> Vec<_> {
        let here = grants.entries.iter().filter(|grant| grant.gpu == card.uuid);
        here.map(|grant| describe_one(grant, grants, card)).collect()
    };
    cards.iter().flat_map(on).collect()
}

fn describe_one(grant: &Grant, grants: &Grants, card: &Card) -> String {
    let limits = grant.limits;
    let memory = match card.memory {
        Some(memory) => {
            limits.quota(memory.saturating_sub(grants.reserve)).map(|q| q.value.to_string())
        }
        None => limits.memory_part.map(|part| percent(part.value.as_f64())),
    };
    let parts = [
        memory.map(|memory| format!("memory {memory}")),
        limits.share().map(|share| format!("share {}", percent(share.as_f64()))),
        (!limits.is_metered()).then(|| "compute off".into()),
        limits.limit().map(|limit| format!("limit {}", percent(limit.as_f64()))),
        (limits.priority() != Priority::Normal).then(|| format!("{} priority", limits.priority())),
        (limits.mode() == Mode::Observe).then(|| "observed only".into()),
        grant.owner_uid.map(|uid| format!("for user {uid}")),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    format!("GPU {}: {}: {}", card.index, grant.name, parts.join(", "))
}
