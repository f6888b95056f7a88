//! The command line.

use crate::names::DRIVER;
use gpufrac_cdi::Spec;
use gpufrac_policy::{Bytes, Expected, Memory};
use std::path::PathBuf;

/// Gives pods fractions of this node's GPUs. It runs in the DaemonSet of gpufrac's Helm chart.
#[derive(clap::Parser)]
#[command(version)]
pub struct Args {
    /// This node's name in the cluster
    #[arg(long, env = "NODE_NAME")]
    pub node: String,
    /// The kubelet's folder, at the same path as on the node
    #[arg(long, env = "KUBELET_DIR", default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,
    /// Where the container runtime looks for CDI specs, at the same path as on the node
    #[arg(long, default_value = Spec::DEFAULT_DIR)]
    pub cdi_dir: PathBuf,
    /// The kind in NVIDIA's CDI spec, whose devices are named by UUID
    #[arg(long, default_value = "nvidia.com/gpu")]
    pub gpu_kind: String,
    /// The library to copy to the node for pods
    #[arg(long, default_value = "/usr/lib/libgpufrac.so")]
    pub shim: PathBuf,
    /// The quota of a claim that asks for no memory
    #[arg(long, default_value = "4Gi", value_parser = size)]
    pub default_memory: Bytes,
    /// Seconds from one look at the GPUs to the next
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=3600))]
    pub period: u64,
    /// Say what keeps the running driver from publishing its GPUs, and fail if anything does
    #[arg(long)]
    pub ready: bool,
}

impl Args {
    pub fn plugin_dir(&self) -> PathBuf {
        self.kubelet_dir.join("plugins").join(DRIVER)
    }
}

fn size(text: &str) -> Result<Bytes, Expected> {
    match text.parse() {
        Ok(Memory::Bytes(bytes)) => Ok(bytes),
        _ => Err(Expected("a size such as 4Gi or 512Mi")),
    }
}
