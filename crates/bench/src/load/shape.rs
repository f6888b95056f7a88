//! What a load does: the same step over and over.
//!
//! A step is a burst of launches, then an optional collective and copy, then a wait, then a rest.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// Grids grow with length, as real kernels' do. Limiters that count blocks need that to work.
const NS_PER_BLOCK: u64 = 16;
const MAX_GRID: u32 = 65536;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shape {
    pub length: Length,
    /// Blocks of 32 threads. A cooperative launch has only as many as any GPU can hold at once.
    pub grid: u32,
    pub launch: Launch,
    /// Calls the `_ptsz` twins, for which stream 0 is the thread's own.
    pub per_thread: bool,
    /// Streams to create on each GPU. With none, the default stream is used.
    pub streams: usize,
    /// Launches on each stream in a step.
    pub burst: u32,
    pub collective: Option<Collective>,
    /// Copied from pinned memory to the GPU in each step, behind the kernels.
    pub copy_bytes: usize,
    pub wait: Wait,
    pub rest: Rest,
    /// One more kernel, on a stream of its own, runs from the first step on and never ends.
    pub persistent: bool,
    /// CUDA's ordinals of the GPUs, all driven from one thread.
    pub gpus: Vec<i32>,
}

/// How long kernels compute. The function and the grid give no hint of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Length {
    Fixed {
        ns: u64,
    },
    /// Drawn anew for each launch, evenly on a logarithmic scale.
    Varied {
        min_ns: u64,
        max_ns: u64,
        seed: u64,
    },
    /// `after_ns` counts from the first step.
    Changing {
        first_ns: u64,
        then_ns: u64,
        after_ns: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Launch {
    Kernel,
    Ex,
    Cooperative,
    /// A captured chain of kernels.
    Graph {
        nodes: u32,
    },
}

/// A kernel that spins until its peers have started theirs, as an all-reduce does.
///
/// It is `sim_rendezvous`, which only the simulated driver can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Collective {
    /// The same in all ranks of one job, and in no other.
    pub job: u32,
    /// One for each GPU of each process in the job.
    pub ranks: u64,
    /// Its length once all have arrived.
    pub ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Wait {
    /// Sleeps on events, keeping about this much work, and at least three steps, in each stream.
    Behind { queued_ns: u64 },
    /// Only the driver's full queue holds it back.
    Never,
    /// Waits for each step, and records how long it took.
    Each(Synchronise),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Synchronise {
    Stream,
    Context,
    Event,
    PollStream,
    PollEvent,
    /// A blocking copy of a few bytes to the host.
    Copy,
}

/// Time on the host after a step. It is never shortened to make up for time lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Rest {
    None,
    /// Exact, but takes a core.
    Spin {
        ns: u64,
    },
    Sleep {
        ns: u64,
    },
    /// Sleeps from half to one and a half times the mean, so as not to fall in step with leases.
    Think {
        mean_ns: u64,
    },
}

impl Default for Shape {
    fn default() -> Self {
        Self::saturating(1_000_000)
    }
}

impl Shape {
    /// Always has kernels waiting, and uses little CPU.
    pub fn saturating(kernel_ns: u64) -> Self {
        Self {
            length: Length::Fixed { ns: kernel_ns },
            grid: (kernel_ns / NS_PER_BLOCK).try_into().unwrap_or(MAX_GRID).clamp(1, MAX_GRID),
            launch: Launch::Kernel,
            per_thread: false,
            streams: 1,
            burst: 1,
            collective: None,
            copy_bytes: 0,
            wait: Wait::Behind { queued_ns: 16_000_000 },
            rest: Rest::None,
            persistent: false,
            gpus: vec![0],
        }
    }

    /// Saturating, with lengths from 20 µs to 10 ms in an order that only the seed predicts.
    pub fn unpredictable(seed: u64) -> Self {
        Self::varying(Length::Varied { min_ns: 20_000, max_ns: 10_000_000, seed })
    }

    /// Saturating, on a grid that an H100 gets through in about 10 µs.
    pub fn varying(length: Length) -> Self {
        Self { length, grid: 16384, ..Self::default() }
    }

    /// Saturating, with graphs.
    pub fn graphs(nodes: u32, kernel_ns: u64) -> Self {
        Self { launch: Launch::Graph { nodes }, ..Self::saturating(kernel_ns) }
    }

    /// Waits for every kernel before it launches the next.
    pub fn synchronising(kernel_ns: u64, how: Synchronise) -> Self {
        Self { wait: Wait::Each(how), ..Self::saturating(kernel_ns) }
    }

    /// Computes on the host between launches and never waits, like an eager framework.
    pub fn launch_bound(kernel_ns: u64, gap_ns: u64) -> Self {
        Self { wait: Wait::Never, rest: Rest::Spin { ns: gap_ns }, ..Self::saturating(kernel_ns) }
    }

    /// Serves one request of several kernels at a time.
    pub fn requests(kernels: u32, kernel_ns: u64, think_ns: u64) -> Self {
        let rest = Rest::Think { mean_ns: think_ns };
        Self { burst: kernels, rest, ..Self::synchronising(kernel_ns, Synchronise::Stream) }
    }

    /// Alternates between a burst on the GPU and a fixed time away from it.
    pub fn phases(kernels: u32, kernel_ns: u64, host_ns: u64) -> Self {
        Self { rest: Rest::Sleep { ns: host_ns }, ..Self::requests(kernels, kernel_ns, 0) }
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.gpus.is_empty(), "a load needs a GPU");
        ensure!(self.grid > 0 && self.burst > 0, "the grid and the burst must be at least 1");
        if let Length::Varied { min_ns, max_ns, .. } = self.length {
            ensure!((1..=max_ns).contains(&min_ns), "min_ns must be from 1 to max_ns");
        }
        if let Launch::Graph { nodes } = self.launch {
            ensure!(nodes > 0, "a graph needs a node");
            ensure!(matches!(self.length, Length::Fixed { .. }), "a graph's length is fixed");
        }
        ensure!(
            !(self.persistent && self.wait == Wait::Each(Synchronise::Context)),
            "a context with a persistent kernel can't be synchronised"
        );
        ensure!(
            !(self.per_thread && self.streams > 0 && self.wait == Wait::Each(Synchronise::Copy)),
            "a per-thread copy doesn't wait for created streams"
        );
        Ok(())
    }
}

impl Length {
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "within the range")]
    pub(super) fn draw_ns(self, random: &mut fastrand::Rng, elapsed_ns: u64) -> u64 {
        match self {
            Self::Fixed { ns } => ns,
            Self::Varied { min_ns, max_ns, .. } => {
                (min_ns as f64 * (max_ns as f64 / min_ns as f64).powf(random.f64())) as u64
            }
            Self::Changing { first_ns, after_ns, .. } if elapsed_ns < after_ns => first_ns,
            Self::Changing { then_ns, .. } => then_ns,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn varied_lengths_span_their_range_and_follow_the_seed() {
        let draws = |seed| {
            let (length, mut random) =
                (Shape::unpredictable(0).length, fastrand::Rng::with_seed(seed));
            (0..2000).map(|_| length.draw_ns(&mut random, 0)).collect::<Vec<_>>()
        };
        let lengths_ns = draws(1);
        assert!((20_000..21_000).contains(lengths_ns.iter().min().unwrap()));
        assert!((9_500_000..=10_000_000).contains(lengths_ns.iter().max().unwrap()));
        assert_eq!(lengths_ns, draws(1));
        assert_ne!(lengths_ns, draws(2));
    }

    #[test]
    fn a_shape_names_only_what_differs_from_the_default() {
        let shape: Shape = serde_json::from_str(r#"{"length": {"fixed": {"ns": 5}}}"#).unwrap();
        assert_eq!(shape, Shape { length: Length::Fixed { ns: 5 }, ..Shape::default() });
        assert!(serde_json::from_str::<Shape>(r#"{"gird": 2}"#).is_err());
    }
}
