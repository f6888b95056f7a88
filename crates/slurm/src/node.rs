//! This node's GPUs in Slurm's order, and how many shards each has.
//!
//! `slurmd -G` prints what slurmd makes of `gres.conf` and of what it detects. That and NVML can take
//! seconds, so the answer is kept until slurmd or its configuration changes.

use crate::devices::{self, Gpu};
use crate::{Slurm, hostlist};
use anyhow::{Context, Result};
use gpufrac_host::Nvml;
use serde::{Deserialize, Serialize};
use std::fs;
use std::time::SystemTime;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub slurm: Slurm,
    /// When `slurm.conf`, `gres.conf` and `cgroup.conf` were last changed.
    modified: [Option<SystemTime>; 3],
    /// By the numbers in `SLURM_JOB_GPUS`.
    pub devices: Vec<Device>,
    pub gpus: Vec<Gpu>,
}

/// What Slurm counts as one GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    /// With commas between them. A MIG device has three.
    pub files: String,
    pub shards: u32,
    /// The id of one of [`Node::gpus`], or why it is none of them.
    pub gpu: Result<String, String>,
}

fn modified(slurm: &Slurm) -> [Option<SystemTime>; 3] {
    let files = [slurm.conf().into(), slurm.conf_file("gres.conf"), slurm.conf_file("cgroup.conf")];
    files.map(|file| file.metadata().ok()?.modified().ok())
}

/// The files and the shards of each GPU, from lines such as `Gres Name=shard Count=8 File=…`.
fn parse_gres(text: &str) -> Vec<(String, u32)> {
    let (mut gpus, mut shards) = (Vec::new(), Vec::new());
    for (_, line) in text.lines().filter_map(|line| line.split_once("Gres ")) {
        let field = |key| line.split(' ').find_map(|word| word.strip_prefix(key));
        let count = field("Count=").and_then(|count| count.parse().ok());
        let Some((files, count)) = field("File=").zip(count) else { continue };
        match field("Name=") {
            Some("gpu") if count == 1 => gpus.push(files.to_owned()),
            Some("gpu") => gpus.extend(hostlist::expand(files).unwrap_or_default()),
            Some("shard") => shards.push((files, count)),
            _ => {}
        }
    }
    let shards_on = |gpu: &str| shards.iter().find(|(files, _)| *files == gpu).map_or(0, |it| it.1);
    gpus.into_iter().map(|files| (files.clone(), shards_on(&files))).collect()
}

fn constrains_devices(cgroup_conf: &str) -> bool {
    let lines = cgroup_conf.lines().filter_map(|line| line.split('#').next());
    let is_on = |line: &str| {
        let line = line.replace(|it: char| !it.is_ascii_graphic() || it == '"', "").to_lowercase();
        let value = line.strip_prefix("constraindevices=")?;
        Some(["yes", "up", "true", "1"].contains(&value))
    };
    lines.filter_map(is_on).next_back() == Some(true)
}

impl Node {
    pub fn read(slurm: Slurm) -> Result<Self> {
        let modified = modified(&slurm);
        let name = slurm.node.iter().flat_map(|name| ["-N", name]);
        let output = slurm.output("slurmd", &Vec::from_iter(name.chain(["-G"])))?;
        let listed = parse_gres(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
        let read_gpus = || devices::read_gpus(&Nvml::open(None)?);
        let gpus = if listed.is_empty() { Ok(Vec::new()) } else { read_gpus() };
        // A job that can open every GPU is told its own by Slurm's number for it, which needn't be
        // that of its file. On a node with MIG it is told a UUID.
        let cgroup_conf = fs::read(slurm.conf_file("cgroup.conf"));
        let goes_by_file = listed.iter().any(|(files, _)| files.contains(','))
            || constrains_devices(&String::from_utf8_lossy(&cgroup_conf.unwrap_or_default()));
        let device = |(number, (files, shards)): (usize, (String, u32))| {
            let gpu = match &gpus {
                Ok(gpus) if goes_by_file => devices::by_files(gpus, &files),
                Ok(gpus) => devices::by_number(gpus, number),
                Err(error) => Err(anyhow::anyhow!("cannot list the GPUs: {error:#}")),
            };
            let gpu = gpu.map(|gpu| gpu.id.clone()).map_err(|error| format!("{error:#}"));
            Device { files, shards, gpu }
        };
        let devices = listed.into_iter().enumerate().map(device).collect();
        Ok(Self { slurm, modified, devices, gpus: gpus.unwrap_or_default() })
    }

    /// Whether reading it again would give the same.
    pub fn is_current(&self, slurm: &Slurm) -> bool {
        let is_known = |device: &Device| device.gpu.is_ok() || !self.has_shards();
        self.slurm == *slurm
            && self.modified == modified(slurm)
            && self.devices.iter().all(is_known)
    }

    pub fn has_shards(&self) -> bool {
        self.devices.iter().any(|device| device.shards > 0)
    }

    pub fn device(&self, number: usize) -> Result<&Device> {
        self.devices.get(number).with_context(|| format!("`slurmd -G` lists no GPU {number}"))
    }

    pub fn gpu(&self, id: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.id == id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_has_the_shards_of_its_files() {
        let text = "slurmd: Node configuration differs from hardware: CPUs=16:2(hw)
            slurmd: Gres Name=shard Type=a Count=4 Index=1 ID=19 File=/dev/nvidia1 Links=(null)
            slurmd: Gres Name=gpu Type=a Count=1 Index=1 ID=76 File=/dev/nvidia1 Links=(null)
            Gres Name=gpu Type=b Count=2 ID=76 File=/dev/nvidia[2-3] Flags=HAS_FILE
            Gres Name=nic Type=(null) Count=1 ID=5 File=/dev/mlx0
            Gres Name=shard Type=c Count=7 Index=13 ID=19 File=/dev/nvidia0,/dev/c12,/dev/c13
            Gres Name=gpu Type=c Count=1 Index=13 ID=76 File=/dev/nvidia0,/dev/c12,/dev/c13";
        let wanted = [
            ("/dev/nvidia1", 4),
            ("/dev/nvidia2", 0),
            ("/dev/nvidia3", 0),
            ("/dev/nvidia0,/dev/c12,/dev/c13", 7),
        ];
        assert_eq!(parse_gres(text), wanted.map(|(files, shards)| (files.into(), shards)));
    }

    #[test]
    fn cgroup_conf_reads_as_people_write_it() {
        for text in ["ConstrainDevices=yes", "\u{feff}constraindevices = \"YES\" # GPUs\r\nA=b\r\n"]
        {
            assert!(constrains_devices(text), "{text}");
        }
        for text in ["", "#ConstrainDevices=yes", "ConstrainDevices=no", "ConstrainCores=yes"] {
            assert!(!constrains_devices(text), "{text}");
        }
    }
}
