//! From the device files that Slurm knows a GPU by to the GPU that programs will get.

use anyhow::{Context, Result};
use gpufrac_host::{Card, Nvml};
use gpufrac_policy::mig::Model;
use serde::{Deserialize, Serialize};
use std::fs;

/// A line for each MIG capability, such as `gpu0/gi1/ci0/access 13` for `nvidia-cap13`.
const MIG_MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";

/// A whole GPU or a MIG device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// As `CUDA_VISIBLE_DEVICES` takes it.
    pub id: String,
    /// As in `nvidia-smi`.
    pub index: u32,
    pub name: String,
    pub memory_bytes: Option<u64>,
    /// The name of its card's [`Model`], if that has MIG.
    pub model: Option<String>,
    /// A MIG device's, such as `3g.40gb`.
    pub profile: Option<String>,
    minor: Option<u32>,
    /// A MIG device's GPU instance and compute instance.
    instances: Option<(u32, u32)>,
}

pub fn read_gpus(nvml: &Nvml) -> Result<Vec<Gpu>> {
    let (cards, session) = (nvml.cards()?, nvml.session()?);
    let describe = |card: Card| {
        let whole = session.gpu(card.index)?;
        let parts = if card.mig_number.is_some() { whole.mig_devices()? } else { Vec::new() };
        let part = parts.iter().find(|part| part.id == card.id);
        let model = whole.cuda_total().and_then(|memory| Model::of_card(&card.name, memory));
        Ok(Gpu {
            index: card.index,
            memory_bytes: card.memory.map(|memory| memory.0),
            model: model.map(|model| model.name.into()),
            profile: card.mig_profile().map(|name| name.to_string()),
            minor: whole.minor_number(),
            instances: part.map(|part| (part.gpu_instance, part.compute_instance)),
            id: card.id,
            name: card.name,
        })
    };
    cards.into_iter().map(describe).collect()
}

fn number_in(file: &str, stem: &str) -> Option<u32> {
    file.rsplit('/').next()?.strip_prefix(stem)?.parse().ok()
}

/// The minor number of the card, and the instances, that a capability's number stands for.
fn compute_instance(mig_minors: &str, capability: u32) -> Option<(u32, (u32, u32))> {
    let suffix = format!("/access {capability}");
    let mut names = mig_minors.lines().find_map(|line| line.strip_suffix(&suffix))?.split('/');
    let mut next = |stem| number_in(names.next()?, stem);
    Some((next("gpu")?, (next("gi")?, next("ci")?)))
}

/// The GPU whose files these are, with commas between them.
pub fn by_files<'a>(gpus: &'a [Gpu], files: &str) -> Result<&'a Gpu> {
    let numbers = |stem| files.split(',').filter_map(move |file| number_in(file, stem));
    let place = if numbers("nvidia-cap").next().is_some() {
        let minors = fs::read_to_string(MIG_MINORS).context(MIG_MINORS)?;
        let found = numbers("nvidia-cap").find_map(|number| compute_instance(&minors, number));
        found.map(|(minor, instances)| (Some(minor), Some(instances)))
    } else {
        numbers("nvidia").next().map(|minor| (Some(minor), None))
    };
    let found = gpus.iter().find(|gpu| Some((gpu.minor, gpu.instances)) == place);
    found.with_context(|| format!("NVML knows no GPU by {files:?}"))
}

/// The GPU that `CUDA_VISIBLE_DEVICES` names by this number.
pub fn by_number(gpus: &[Gpu], number: usize) -> Result<&Gpu> {
    let found = gpus.iter().find(|gpu| gpu.index as usize == number && gpu.instances.is_none());
    found.with_context(|| format!("NVML knows no whole GPU {number}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_compute_instances_capability_names_a_device() {
        let minors =
            "config 1\ngpu1/gi2/access 156\ngpu1/gi2/ci0/access 157\ngpu0/gi1/ci2/access 15";
        let found = [1, 156, 157, 15].map(|number| compute_instance(minors, number));
        assert_eq!(found, [None, None, Some((1, (2, 0))), Some((0, (1, 2)))]);
    }
}
