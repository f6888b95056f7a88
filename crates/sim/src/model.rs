//! The GPU models that a machine can have.

use std::ops::RangeInclusive;

#[derive(Debug, PartialEq, Eq)]
pub struct Model {
    pub name: &'static str,
    /// As CUDA and NVML name it.
    pub product: &'static str,
    pub pci_id: u32,
    /// As NVML reports it.
    pub total_mib: u64,
    pub compute_capability: (i32, i32),
    pub multiprocessors: u32,
    pub idle_watts: u32,
    /// It boots with the highest.
    pub limit_watts: RangeInclusive<u32>,
    /// Empty for a card with no MIG.
    pub profiles: &'static [Profile],
}

/// A kind of GPU instance.
#[derive(Debug, PartialEq, Eq)]
pub struct Profile {
    pub name: &'static str,
    /// What queries take.
    pub index: u32,
    /// What creation takes.
    pub id: u32,
    pub compute_slices: u32,
    pub memory_slices: u32,
    pub memory_mib: u32,
    pub multiprocessors: u32,
    pub max_instances: u32,
    pub starts: &'static [u32],
}

impl Model {
    pub const ALL: &[Self] = MODELS;

    pub fn named(name: &str) -> Option<&'static Self> {
        Self::ALL.iter().find(|model| model.name == name)
    }

    pub fn compute_slices(&self) -> u32 {
        self.profiles.iter().map(|profile| profile.compute_slices).max().unwrap_or(0)
    }
}

impl Profile {
    /// Where a compute instance of `width` slices can start. Empty if there is no such profile.
    pub fn part_starts(&self, width: u32) -> &'static [u32] {
        match (self.compute_slices, width) {
            (slices, 1) => &[0, 1, 2, 3, 4, 5, 6][..slices as usize],
            (slices, width) if slices == width => &[0],
            (3, 2) | (7, 4) => &[0],
            (4, 2) => &[0, 2],
            (7, 2) => &[0, 2, 4],
            (7, 3) => &[0, 4],
            _ => &[],
        }
    }

    /// The size of its placement. As `nvidia-smi` shows them, one that fills its GPU instance is as
    /// large as that: 4 for a `3g.40gb`.
    pub fn part_span(&self, width: u32) -> u32 {
        if width == self.compute_slices { self.memory_slices } else { width }
    }

    /// The name of a compute instance of `width` slices.
    pub fn part_name(&self, width: u32) -> String {
        if width == self.compute_slices {
            self.name.into()
        } else {
            format!("{width}c.{}", self.name)
        }
    }

    pub fn part_multiprocessors(&self, width: u32) -> u32 {
        self.multiprocessors * width / self.compute_slices
    }
}

const fn row(name: &'static str, numbers: [u32; 7], starts: &'static [u32]) -> Profile {
    let [index, id, compute_slices, memory_slices, memory_mib, multiprocessors, max_instances] =
        numbers;
    Profile {
        name,
        index,
        id,
        compute_slices,
        memory_slices,
        memory_mib,
        multiprocessors,
        max_instances,
        starts,
    }
}

/// The first is the default.
const MODELS: &[Model] = &[
    Model {
        name: "H100-80",
        product: "NVIDIA H100 80GB HBM3 (simulated)",
        pci_id: 0x2330_10de,
        total_mib: 81_559,
        compute_capability: (9, 0),
        multiprocessors: 132,
        idle_watts: 70,
        limit_watts: 200..=700,
        profiles: &[
            row("1g.10gb", [0, 19, 1, 1, 9984, 16, 7], &[0, 1, 2, 3, 4, 5, 6]),
            row("1g.10gb+me", [7, 20, 1, 1, 9984, 16, 1], &[0, 1, 2, 3, 4, 5, 6]),
            row("1g.20gb", [9, 15, 1, 2, 20096, 26, 4], &[0, 2, 4, 6]),
            row("2g.20gb", [1, 14, 2, 2, 20096, 32, 3], &[0, 2, 4]),
            row("3g.40gb", [2, 9, 3, 4, 40448, 60, 2], &[0, 4]),
            row("4g.40gb", [3, 5, 4, 4, 40448, 64, 1], &[0]),
            row("7g.80gb", [4, 0, 7, 8, 81152, 132, 1], &[0]),
        ],
    },
    Model {
        name: "A100-40",
        product: "NVIDIA A100-SXM4-40GB (simulated)",
        pci_id: 0x20b0_10de,
        total_mib: 40_960,
        compute_capability: (8, 0),
        multiprocessors: 108,
        idle_watts: 50,
        limit_watts: 100..=400,
        profiles: &[
            row("1g.5gb", [0, 19, 1, 1, 4864, 14, 7], &[0, 1, 2, 3, 4, 5, 6]),
            row("1g.5gb+me", [7, 20, 1, 1, 4864, 14, 1], &[0, 1, 2, 3, 4, 5, 6]),
            row("1g.10gb", [9, 15, 1, 2, 9856, 14, 4], &[0, 2, 4, 6]),
            row("2g.10gb", [1, 14, 2, 2, 9856, 28, 3], &[0, 2, 4]),
            row("3g.20gb", [2, 9, 3, 4, 19968, 42, 2], &[0, 4]),
            row("4g.20gb", [3, 5, 4, 4, 19968, 56, 1], &[0]),
            row("7g.40gb", [4, 0, 7, 8, 40192, 98, 1], &[0]),
        ],
    },
    Model {
        name: "A100-80",
        product: "NVIDIA A100-SXM4-80GB (simulated)",
        pci_id: 0x20b2_10de,
        total_mib: 81_920,
        compute_capability: (8, 0),
        multiprocessors: 108,
        idle_watts: 60,
        limit_watts: 100..=400,
        profiles: &[
            row("1g.10gb", [0, 19, 1, 1, 9728, 14, 7], &[0, 1, 2, 3, 4, 5, 6]),
            row("1g.10gb+me", [7, 20, 1, 1, 9728, 14, 1], &[0, 1, 2, 3, 4, 5, 6]),
            row("1g.20gb", [9, 15, 1, 2, 19968, 14, 4], &[0, 2, 4, 6]),
            row("2g.20gb", [1, 14, 2, 2, 19968, 28, 3], &[0, 2, 4]),
            row("3g.40gb", [2, 9, 3, 4, 40192, 42, 2], &[0, 4]),
            row("4g.40gb", [3, 5, 4, 4, 40192, 56, 1], &[0]),
            row("7g.80gb", [4, 0, 7, 8, 80896, 98, 1], &[0]),
        ],
    },
    Model {
        name: "A30",
        product: "NVIDIA A30 (simulated)",
        pci_id: 0x20b7_10de,
        total_mib: 24_576,
        compute_capability: (8, 0),
        multiprocessors: 56,
        idle_watts: 30,
        limit_watts: 100..=165,
        profiles: &[
            row("1g.6gb", [0, 14, 1, 1, 5952, 14, 4], &[0, 1, 2, 3]),
            row("1g.6gb+me", [7, 21, 1, 1, 5952, 14, 1], &[0, 1, 2, 3]),
            row("2g.12gb", [1, 5, 2, 2, 11968, 28, 2], &[0, 2]),
            row("2g.12gb+me", [8, 6, 2, 2, 11968, 28, 1], &[0, 2]),
            row("4g.24gb", [3, 0, 4, 4, 24000, 56, 1], &[0]),
        ],
    },
    Model {
        name: "H200-141",
        product: "NVIDIA H200 (simulated)",
        pci_id: 0x2335_10de,
        total_mib: 143_771,
        compute_capability: (9, 0),
        multiprocessors: 132,
        idle_watts: 75,
        limit_watts: 200..=700,
        profiles: &[
            row("1g.18gb", [0, 19, 1, 1, 16384, 16, 7], &[0, 1, 2, 3, 4, 5, 6]),
            row("1g.18gb+me", [7, 20, 1, 1, 16384, 16, 1], &[0, 1, 2, 3, 4, 5, 6]),
            row("1g.35gb", [9, 15, 1, 2, 33024, 26, 4], &[0, 2, 4, 6]),
            row("2g.35gb", [1, 14, 2, 2, 33024, 32, 3], &[0, 2, 4]),
            row("3g.71gb", [2, 9, 3, 4, 71168, 60, 2], &[0, 4]),
            row("4g.71gb", [3, 5, 4, 4, 71168, 64, 1], &[0]),
            row("7g.141gb", [4, 0, 7, 8, 143360, 132, 1], &[0]),
        ],
    },
    Model {
        name: "B200",
        product: "NVIDIA B200 (simulated)",
        pci_id: 0x2901_10de,
        total_mib: 183_359,
        compute_capability: (10, 0),
        multiprocessors: 148,
        idle_watts: 140,
        limit_watts: 200..=1000,
        profiles: &[
            row("1g.23gb", [0, 19, 1, 1, 20992, 18, 7], &[0, 1, 2, 3, 4, 5, 6]),
            row("1g.23gb+me", [7, 20, 1, 1, 20992, 18, 1], &[0, 1, 2, 3, 4, 5, 6]),
            row("1g.45gb", [9, 15, 1, 2, 45312, 30, 4], &[0, 2, 4, 6]),
            row("2g.45gb", [1, 14, 2, 2, 45312, 36, 3], &[0, 2, 4]),
            row("3g.90gb", [2, 9, 3, 4, 91648, 70, 2], &[0, 4]),
            row("4g.90gb", [3, 5, 4, 4, 91648, 72, 1], &[0]),
            row("7g.180gb", [4, 0, 7, 8, 182784, 148, 1], &[0]),
        ],
    },
    Model {
        name: "RTX4090",
        product: "NVIDIA GeForce RTX 4090 (simulated)",
        pci_id: 0x2684_10de,
        total_mib: 24_564,
        compute_capability: (8, 9),
        multiprocessors: 128,
        idle_watts: 20,
        limit_watts: 150..=450,
        profiles: &[],
    },
];
