//! The cluster driver: one on each node, beside the daemon.
//!
//! It publishes the daemon's GPUs as devices that several claims may share, and the stock scheduler
//! does the packing. When the kubelet prepares a claim, it asks the daemon for a grant and writes a
//! CDI device. It keeps no state of its own, so it can be killed at any moment.

mod allocation;
mod claims;
mod device;
mod kubelet;
mod node;
mod parameters;
mod quantity;
mod readiness;
mod slices;

use anyhow::{Context, Result, anyhow};
use claims::Claims;
use clap::Parser;
use gpufrac_cdi::Spec;
use gpufrac_policy::{Bytes, Expected, Memory};
use node::Node;
use readiness::Readiness;
use slices::Slices;
use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub const DRIVER: &str = "gpu.gpufrac.io";

/// In periods. A sweep reads every claim of the node from the API server.
const SWEEP_EVERY: u64 = 6;
/// Well within the 45 s that the kubelet waits for an answer.
const API_TIMEOUT: Duration = Duration::from_secs(10);
const REGISTRATION_TIME: Duration = Duration::from_secs(15);

/// Gives pods fractions of this node's GPUs. It runs in the DaemonSet of gpufrac's Helm chart.
#[derive(Parser)]
#[command(version)]
pub struct Args {
    /// This node's name in the cluster
    #[arg(long, env = "NODE_NAME")]
    node: String,
    /// The kubelet's folder, at the same path as on the node
    #[arg(long, env = "KUBELET_DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Where the container runtime looks for CDI specs, at the same path as on the node
    #[arg(long, default_value = Spec::DEFAULT_DIR)]
    cdi_dir: PathBuf,
    /// The kind in NVIDIA's CDI spec, whose devices are named by UUID
    #[arg(long, default_value = "nvidia.com/gpu")]
    gpu_kind: String,
    /// The library to copy to the node for pods
    #[arg(long, default_value = "/usr/lib/libgpufrac.so")]
    shim: PathBuf,
    /// The quota of a claim that asks for no memory
    #[arg(long, default_value = "4Gi", value_parser = size)]
    default_memory: Bytes,
    /// Seconds from one look at the GPUs to the next
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=3600))]
    period: u64,
    /// Say what keeps the running driver from publishing its GPUs, and fail if anything does
    #[arg(long)]
    ready: bool,
}

impl Args {
    fn plugin_dir(&self) -> PathBuf {
        self.kubelet_dir.join("plugins").join(DRIVER)
    }
}

fn size(text: &str) -> Result<Bytes, Expected> {
    match text.parse() {
        Ok(Memory::Bytes(bytes)) => Ok(bytes),
        _ => Err(Expected("a size such as 4Gi or 512Mi")),
    }
}

pub fn say(line: impl Display) {
    // A closed log is no reason to stop.
    let _ = writeln!(std::io::stderr(), "gpufrac: {line:#}");
}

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
    let _ = tokio::time::timeout(REGISTRATION_TIME, is_registered.changed()).await;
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
