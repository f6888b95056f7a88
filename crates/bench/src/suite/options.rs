//! The arguments of `gpufrac bench`.

use super::crowd::{GPUS, MAX_TENANTS};
use super::replay::TraceArgument;
use clap::builder::{ArgPredicate, RangedU64ValueParser};
use gpufrac_sim::Timing;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args, Debug)]
pub struct Options {
    /// Run only these rows; "limit" also means every row that starts with "limit-"
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub(super) only: Vec<String>,
    /// Name the rows, and run nothing
    #[arg(long)]
    pub(super) list: bool,
    /// Instead of the rows, replay PyTorch profiler traces (.json or .json.gz) as tenants with these shares
    #[arg(long, value_name = "FILE=SHARE", num_args = 1.., value_parser = TraceArgument::parser())]
    #[arg(conflicts_with_all = ["only", "list", "tenants", "svg", "timings"])]
    pub(super) trace: Vec<TraceArgument>,
    /// With --trace, leave any remaining share unused; by default a saturating tenant takes it
    #[arg(long, requires = "trace")]
    pub(super) no_hog: bool,
    /// How long a run is measured for; some rows take a multiple; with --trace the default is 5
    #[arg(long, default_value = "1.5", value_parser = seconds)]
    #[arg(default_value_if("trace", ArgPredicate::IsPresent, "5"))]
    pub(super) seconds: Duration,
    /// How many tenants, of four processes each, the scale rows start; tenfold rows start ten times N
    #[arg(long, value_name = "N", default_value_t = MAX_TENANTS)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(GPUS as u64..=MAX_TENANTS as u64))]
    pub(super) tenants: usize,
    /// Use the simulated GPU even if there is a real one
    #[arg(long)]
    pub(super) simulate: bool,
    /// Also measure another preload, set up through HAMi's variables; may be repeated
    #[arg(long, value_name = "PATH")]
    pub(super) peer: Vec<PathBuf>,
    /// Run with no shim only where a figure is relative to that
    #[arg(long)]
    pub(super) skip_baseline: bool,
    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
    /// Draw share over time for the row shares-unlike
    #[arg(long, value_name = "FILE")]
    pub(super) svg: Option<PathBuf>,
    /// Measure the driver's own time slice, costs and sizes instead
    #[arg(long, conflicts_with_all = ["only", "list", "peer", "skip_baseline", "svg"])]
    pub(super) timings: bool,
    /// The simulator's time slice
    #[arg(long, value_name = "MICROSECONDS", value_parser = ns_within::<10, 1_000_000>)]
    time_slice_us: Option<u64>,
    /// The simulator's cost of a context switch
    #[arg(long, value_name = "MICROSECONDS", value_parser = ns_within::<0, 100_000>)]
    switch_us: Option<u64>,
    /// The simulator's CPU cost of a launch
    #[arg(long, value_name = "MICROSECONDS", value_parser = ns_within::<0, 1_000>)]
    launch_us: Option<u64>,
}

impl Options {
    pub(super) fn timing(&self) -> Timing {
        let default = Timing::default();
        Timing {
            time_slice_ns: self.time_slice_us.unwrap_or(default.time_slice_ns),
            context_switch_ns: self.switch_us.unwrap_or(default.context_switch_ns),
            launch_cpu_ns: self.launch_us.unwrap_or(default.launch_cpu_ns),
            ..default
        }
    }

    /// Asking for a simulated timing is asking for the simulator.
    pub(super) fn wants_simulator(&self) -> bool {
        self.simulate || self.time_slice_us.or(self.switch_us).or(self.launch_us).is_some()
    }
}

fn number_within(text: &str, min: f64, max: f64) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number| (min..=max).contains(number));
    number.ok_or_else(|| format!("expected a number from {min} to {max}"))
}

fn seconds(text: &str) -> Result<Duration, String> {
    number_within(text, 0.1, 600.0).map(Duration::from_secs_f64)
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "within the range")]
fn ns_within<const MIN_US: u32, const MAX_US: u32>(text_us: &str) -> Result<u64, String> {
    number_within(text_us, MIN_US.into(), MAX_US.into()).map(|us| (us * 1e3).round() as u64)
}
