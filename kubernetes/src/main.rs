//! The cluster driver: one on each node, beside the daemon.
//!
//! It publishes the daemon's GPUs as devices that several claims may share, and the stock scheduler
//! does the packing. When the kubelet prepares a claim, it asks the daemon for a grant and writes a
//! CDI device. It keeps no state of its own, so it can be killed at any moment.

mod allocation;
mod args;
mod claims;
mod device;
mod kubelet;
mod log;
mod messages;
mod names;
mod node;
mod parameters;
mod quantity;
mod readiness;
mod slices;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, anyhow};
use args::Args;
use claims::Claims;
use clap::Parser;
use log::say;
use node::Node;
use readiness::Readiness;
use slices::Slices;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

/// In periods. A sweep reads every claim of the node from the API server.
const SWEEP_EVERY: u64 = 6;
/// Well within the 45 s that the kubelet waits for an answer.
const API_TIMEOUT: Duration = Duration::from_secs(10);
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(15);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Args::parse();
    let outcome = if args.ready { readiness::check(&args.plugin_dir()) } else { run(args).await };
    outcome.map_err(say).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run(args: Args) -> Result<()> {
    let mut config = kube::Config::incluster()
        .context("this runs in a pod with a service account, as gpufrac's Helm chart starts it")?;
    (config.connect_timeout, config.read_timeout) = (Some(API_TIMEOUT), Some(API_TIMEOUT));
    let client = kube::Client::try_from(config)?;
    let node = Node::set_up(&args)?;
    let readiness = Readiness::new(&args.plugin_dir())?;
    let claims = Arc::new(Claims::new(client.clone(), node.clone()));
    let period = Duration::from_secs(args.period);
    let (registration, is_registered) = watch::channel(false);
    let mut stop = signal(SignalKind::terminate())?;
    // Slices stay when it stops, so that an upgrade holds up no scheduling. The kubelet removes
    // those of a driver that doesn't come back.
    tokio::select! {
        outcome = kubelet::serve(&args, Arc::clone(&claims), registration) => outcome,
        outcome = publish(Slices::new(client, &args), node, is_registered, readiness, period) => outcome,
        () = sweep(&claims, period) => Ok(()),
        _ = stop.recv() => Ok(()),
    }
}

async fn publish(
    mut slices: Slices,
    node: Node,
    mut is_registered: watch::Receiver<bool>,
    mut readiness: Readiness,
    period: Duration,
) -> Result<()> {
    // A restart is no reason to withdraw anything, so the kubelet gets time to call.
    let _ = tokio::time::timeout(REGISTRATION_TIMEOUT, is_registered.changed()).await;
    loop {
        // Without its kubelet or its daemon a node can start no pod, so it offers nothing.
        let is_registered = *is_registered.borrow();
        let offers = match is_registered {
            true => node.offers().await,
            false => {
                Err(anyhow!("the kubelet has not found this driver; is kubeletDir its folder?"))
            }
        };
        let published = slices.publish(offers.as_deref().unwrap_or_default()).await;
        let outcome = offers.and(published);
        let pause = if outcome.is_ok() { period } else { period.min(Duration::from_secs(2)) };
        readiness.report(outcome)?;
        tokio::time::sleep(pause).await;
    }
}

async fn sweep(claims: &Claims, period: Duration) {
    loop {
        claims.sweep().await;
        tokio::time::sleep(Duration::from_secs(period.as_secs() * SWEEP_EVERY)).await;
    }
}
