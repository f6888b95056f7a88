//! Grants and requests in words, for the commands' output and the daemon's log.

use crate::{GpuGrantView, GrantView, Request};
use gpufrac_policy::{Bytes, Memory, Mode, Priority};
use std::fmt;

impl GpuGrantView {
    fn amounts(&self) -> String {
        let percent = |part: f64| format!("{:.1}%", part * 100.0);
        let size = self.memory_bytes.map(|bytes| Bytes(bytes).to_string());
        let (priority, mode) = (self.priority.0, self.mode.0);
        let parts = [
            size.or(self.memory_part.map(percent)).map(|memory| format!("memory {memory}")),
            self.swap.then(|| "swappable".into()),
            self.compute.map(|share| format!("share {}", percent(share))),
            (!self.is_metered).then(|| "compute off".into()),
            self.compute_limit.map(|limit| format!("limit {}", percent(limit))),
            (priority != Priority::Normal).then(|| format!("{priority} priority")),
            (mode == Mode::Observe).then(|| "observed only".into()),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        if parts.is_empty() { "no limit".into() } else { parts.join(", ") }
    }
}

impl GrantView {
    /// One line for all its GPUs, such as `memory 8 GiB on GPUs 0, 1`.
    pub fn summary(&self) -> String {
        let mut sets: Vec<(String, Vec<String>)> = Vec::new();
        for grant in &self.gpus {
            let gpu = grant.index.map_or(grant.uuid.clone(), |index| index.to_string());
            let amounts = grant.amounts();
            match sets.iter_mut().find(|(known, _)| *known == amounts) {
                // The MIG devices of one GPU have the same index.
                Some((_, gpus)) if gpus.contains(&gpu) => {}
                Some((_, gpus)) => gpus.push(gpu),
                None => sets.push((amounts, vec![gpu])),
            }
        }
        let phrase = |(amounts, gpus): &(String, Vec<String>)| {
            let noun = if gpus.len() == 1 { "GPU" } else { "GPUs" };
            format!("{amounts} on {noun} {}", gpus.join(", "))
        };
        Vec::from_iter(sets.iter().map(phrase)).join("; ")
    }
}

/// One line for each GPU.
impl fmt::Display for GrantView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let owner = self.owner_uid.map(|uid| format!(", for user {uid}")).unwrap_or_default();
        self.gpus.iter().try_for_each(|grant| {
            let gpu = grant.index.map_or(grant.uuid.clone(), |index| format!("GPU {index}"));
            writeln!(f, "{gpu}: {}: {}{owner}", self.name, grant.amounts())
        })
    }
}

impl Request {
    /// What it asks for, such as `memory 8 GiB, share 0.5, 2 GPUs`.
    pub fn summary(&self) -> String {
        let size = |memory| match memory {
            Memory::Bytes(bytes) => bytes.to_string(),
            Memory::Part(part) => part.to_string(),
        };
        let gpus = Vec::from_iter(self.gpu.iter().map(|gpu| gpu.0.to_string())).join(",");
        let parts = [
            self.fraction.as_ref().map(|it| format!("fraction {}", it.0)),
            self.profile.map(|it| format!("profile {}", it.0)),
            self.memory.as_ref().map(|it| format!("memory {}", it.0.map(size))),
            (self.swap == Some(true)).then(|| "swappable".into()),
            self.compute.as_ref().map(|it| format!("share {}", it.0)),
            self.compute_limit.as_ref().map(|it| format!("limit {}", it.0)),
            self.count.filter(|count| *count > 1).map(|count| format!("{count} GPUs")),
            (!gpus.is_empty()).then(|| format!("GPU {gpus}")),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        if parts.is_empty() { "a place in its tenant".into() } else { parts.join(", ") }
    }
}
