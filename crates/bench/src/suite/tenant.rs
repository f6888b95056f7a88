//! Who takes part in a run, and how each shim is told about them.

use crate::load::Shape;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    pub processes: Vec<Shape>,
    /// Without any, it runs with no shim.
    pub settings: Option<Settings>,
    /// Has a context and launches nothing.
    pub idle: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Settings {
    pub share: Option<f64>,
    pub limit: Option<f64>,
    pub quota_mib: Option<u64>,
    pub high_priority: bool,
    pub swap: bool,
}

impl Tenant {
    pub fn new(settings: Settings, shape: Shape) -> Self {
        Self { processes: vec![shape], settings: Some(settings), idle: false }
    }

    pub fn sharing(share: f64, shape: Shape) -> Self {
        Self::new(Settings { share: Some(share), ..Settings::default() }, shape)
    }

    pub fn limited(limit: f64, shape: Shape) -> Self {
        Self::new(Settings { limit: Some(limit), ..Settings::default() }, shape)
    }

    /// Saturates the GPU with 1 ms kernels.
    pub fn hog(share: f64) -> Self {
        Self::sharing(share, Shape::default())
    }

    pub fn unmanaged(self) -> Self {
        Self { settings: None, ..self }
    }
}

/// What is preloaded into the tenants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contender {
    NoShim,
    Ours(PathBuf),
    /// Any library that reads HAMi's variables.
    Peer(PathBuf),
}

impl Contender {
    pub fn name(&self) -> String {
        match self {
            Self::NoShim => "no shim".into(),
            Self::Ours(_) => "gpufrac".into(),
            Self::Peer(path) => path.file_name().unwrap_or_default().to_string_lossy().into(),
        }
    }

    /// How long loads run before they are measured.
    pub fn warm_up(&self) -> Duration {
        Duration::from_millis(match self {
            Self::NoShim => 150,
            // Buckets start full.
            Self::Ours(_) => 400,
            // Limiters that steer by NVML's samples need many of them to settle.
            Self::Peer(_) => 4000,
        })
    }

    /// The variables for each process of one tenant. Shared state goes in `dir`.
    pub fn env(&self, name: &str, settings: Settings, dir: &Path) -> Vec<(&'static str, OsString)> {
        let Settings { share, limit, quota_mib, high_priority, swap } = settings;
        let text = |value: &str| Some(OsString::from(value));
        let fraction = |value: f64| format!("{value:.6}").into();
        let quota = quota_mib.map(|mib| format!("{mib}m").into());
        let variables = match self {
            Self::NoShim => vec![],
            Self::Ours(library) => vec![
                ("LD_PRELOAD", Some(library.into())),
                ("GPUFRAC_DIR", Some(dir.join("table").into())),
                ("GPUFRAC_TENANT", text(name)),
                ("GPUFRAC_COMPUTE", share.map(fraction)),
                ("GPUFRAC_COMPUTE_LIMIT", limit.map(fraction)),
                ("GPUFRAC_MEMORY", quota),
                ("GPUFRAC_PRIORITY", text("high").filter(|_| high_priority)),
                ("GPUFRAC_SWAP", text("on").filter(|_| swap)),
            ],
            Self::Peer(library) => vec![
                ("LD_PRELOAD", Some(library.into())),
                ("CUDA_DEVICE_MEMORY_SHARED_CACHE", Some(dir.join(format!("{name}.cache")).into())),
                (
                    "CUDA_DEVICE_SM_LIMIT",
                    limit.or(share).map(|part| format!("{:.0}", part * 100.0).into()),
                ),
                ("GPU_CORE_UTILIZATION_POLICY", limit.and(text("force"))),
                ("CUDA_DEVICE_MEMORY_LIMIT", quota),
                ("CUDA_TASK_PRIORITY", text(if high_priority { "0" } else { "1" })),
                ("LIBCUDA_LOG_LEVEL", text("0")),
            ],
        };
        variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// Whether a variable of the caller's would change what a contender is told.
pub fn is_setting(variable: &str) -> bool {
    let prefixes =
        ["GPUFRAC_", "CUDA_DEVICE_MEMORY_", "CUDA_DEVICE_SM_", "GPU_CORE_", "LD_PRELOAD"];
    variable != "GPUFRAC_LOG" && prefixes.iter().any(|prefix| variable.starts_with(prefix))
}
