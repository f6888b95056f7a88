//! What one job has on this node.

use gpufrac_policy::{GpuUuid, Grant, Limits, Share, TenantName};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    pub job: u32,
    /// The first component's id, if it is a component of a heterogeneous job.
    pub leader: Option<u32>,
    pub uid: u32,
    pub account: Option<String>,
    /// On the table's clock. It tells a requeued job's runs apart.
    pub since_ms: u64,
    /// It can't borrow idle time.
    pub is_ceiling: bool,
    /// Empty if its GPUs are divided by something else, such as MPS.
    pub parts: Vec<Part>,
}

/// What a job has of one GPU or MIG device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    /// As `CUDA_VISIBLE_DEVICES` takes it.
    pub gpu: String,
    /// `None` if it has the whole GPU.
    pub shards: Option<u32>,
    /// How many shards the GPU has.
    pub of: u32,
}

impl Part {
    pub fn uuid(&self) -> Option<GpuUuid> {
        self.gpu.parse().ok()
    }

    /// `None` for a whole GPU, which has no limit.
    pub fn fraction(&self) -> Option<Share> {
        Some(Share::ratio(self.shards?.into(), self.of.into()))
    }
}

impl Allocation {
    pub fn tenant(&self) -> TenantName {
        TenantName::of_slurm_job(self.job)
    }

    pub fn has_shards(&self) -> bool {
        self.parts.iter().any(|part| part.shards.is_some())
    }

    /// For its metrics.
    pub fn labels(&self) -> BTreeMap<String, String> {
        let account = self.account.clone().map(|account| ("slurm_account".into(), account));
        account.into_iter().chain([("slurm_job_id".into(), self.job.to_string())]).collect()
    }

    pub fn grants(&self) -> impl Iterator<Item = Grant> {
        self.parts.iter().filter_map(|part| {
            let mut limits = part.fraction().map(Limits::granted).unwrap_or_default();
            limits.compute_limit = limits.memory_part.filter(|_| self.is_ceiling);
            Some(Grant {
                name: self.tenant(),
                gpu: part.uuid()?,
                owner_uid: Some(self.uid),
                limits,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_of_a_gpus_shards_fit_on_it_together() {
        for of in [1, 3, 6, 7, 81_079, 1 << 20] {
            let shard = Part { gpu: String::new(), shards: Some(1), of }.fraction().unwrap();
            let all = u64::from(shard.billionths()) * u64::from(of);
            assert!((998_000_000..=1_000_000_000).contains(&all), "{of}: {all}");
        }
    }
}
