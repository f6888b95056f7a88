//! The profiles of known GPU models, for use where no such card can be asked.

use super::{ProfileName, Variant};
use crate::{Bytes, Expected};

/// A kind of GPU instance that a card offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuProfile {
    pub name: ProfileName,
    /// What `nvidia-smi mig -cgi` takes. It differs between models.
    pub id: u32,
    pub memory: Bytes,
    pub multiprocessors: u32,
    /// How many can exist at once.
    pub max_instances: u32,
    /// How many memory slices it covers.
    pub span: u32,
    /// Bit n is set if it can start at memory slice n.
    pub starts: u32,
}

impl GpuProfile {
    /// Whether `name` is this profile, or a compute instance that it can hold.
    pub fn offers(&self, name: ProfileName) -> bool {
        // A part is at most half of the instance, rounded up.
        self.name == name.whole() && (name.is_whole() || name.width <= name.slices.div_ceil(2))
    }

    /// The memory slices at which it can start.
    pub fn placements(&self) -> impl Iterator<Item = u32> + use<> {
        let starts = self.starts;
        (0..u32::BITS).filter(move |start| starts >> start & 1 == 1)
    }

    const fn media(mut self) -> Self {
        self.name.variant = Variant::Media;
        self.max_instances = 1;
        self
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Model {
    pub name: &'static str,
    pub memory: Bytes,
    /// The PCI device and vendor, as a layout's `device-filter` gives them.
    pub device_id: u32,
    /// In rising order of size. The last is the whole card.
    pub profiles: &'static [GpuProfile],
}

impl Model {
    pub const ALL: &[Self] = MODELS;

    /// By its name here, or by its family alone where that is unambiguous: `H100` for `H100-80`.
    pub fn named(text: &str) -> Result<&'static Self, Expected> {
        let text = text.trim();
        let mut named = Self::ALL.iter().filter(|model| {
            model.name.eq_ignore_ascii_case(text) || model.family().eq_ignore_ascii_case(text)
        });
        match (named.next(), named.next()) {
            (Some(model), None) => Ok(model),
            _ => Err(Expected("the GPU model A30, A100-40, A100-80, H100-80, H200-141 or B200")),
        }
    }

    /// The model of a card with this name and total memory, as CUDA or NVML report them. Cards of
    /// one family but another size, such as the H100 NVL, have other profiles and match nothing.
    pub fn of_card(name: &str, memory: Bytes) -> Option<&'static Self> {
        Self::ALL.iter().find(|model| {
            name.split([' ', '-']).any(|word| word == model.family())
                && memory.0.abs_diff(model.memory.0) <= model.memory.0 / 20
        })
    }

    fn family(&self) -> &'static str {
        self.name.split('-').next().unwrap_or(self.name)
    }

    /// The profile that is, or can hold, a device of this name.
    pub fn profile(&self, name: ProfileName) -> Option<&'static GpuProfile> {
        self.profiles.iter().find(|profile| profile.offers(name))
    }
}

/// The name is given as compute slices and gigabytes.
const fn profile(
    id: u32,
    (slices, gigabytes): (u8, u16),
    memory_mib: u64,
    multiprocessors: u32,
    span: u32,
    starts: &[u32],
) -> GpuProfile {
    GpuProfile {
        name: ProfileName { slices, gigabytes, variant: Variant::Plain, width: slices },
        id,
        memory: Bytes::mib(memory_mib),
        multiprocessors,
        max_instances: bits(starts).count_ones(),
        span,
        starts: bits(starts),
    }
}

const fn bits(numbers: &[u32]) -> u32 {
    match numbers {
        [] => 0,
        [first, rest @ ..] => 1 << *first | bits(rest),
    }
}

const MODELS: &[Model] = &[
    Model {
        name: "A100-40",
        memory: Bytes::mib(40_960),
        device_id: 0x20B0_10DE,
        profiles: &[
            profile(19, (1, 5), 4_864, 14, 1, &[0, 1, 2, 3, 4, 5, 6]),
            profile(20, (1, 5), 4_864, 14, 1, &[0, 1, 2, 3, 4, 5, 6]).media(),
            profile(15, (1, 10), 9_856, 14, 2, &[0, 2, 4, 6]),
            profile(14, (2, 10), 9_856, 28, 2, &[0, 2, 4]),
            profile(9, (3, 20), 19_968, 42, 4, &[0, 4]),
            profile(5, (4, 20), 19_968, 56, 4, &[0]),
            profile(0, (7, 40), 40_192, 98, 8, &[0]),
        ],
    },
    Model {
        name: "A100-80",
        memory: Bytes::mib(81_920),
        device_id: 0x20B2_10DE,
        profiles: &[
            profile(19, (1, 10), 9_728, 14, 1, &[0, 1, 2, 3, 4, 5, 6]),
            profile(20, (1, 10), 9_728, 14, 1, &[0, 1, 2, 3, 4, 5, 6]).media(),
            profile(15, (1, 20), 19_968, 14, 2, &[0, 2, 4, 6]),
            profile(14, (2, 20), 19_968, 28, 2, &[0, 2, 4]),
            profile(9, (3, 40), 40_192, 42, 4, &[0, 4]),
            profile(5, (4, 40), 40_192, 56, 4, &[0]),
            profile(0, (7, 80), 80_896, 98, 8, &[0]),
        ],
    },
    Model {
        name: "A30",
        memory: Bytes::mib(24_576),
        device_id: 0x20B7_10DE,
        profiles: &[
            profile(14, (1, 6), 5_952, 14, 1, &[0, 1, 2, 3]),
            profile(21, (1, 6), 5_952, 14, 1, &[0, 1, 2, 3]).media(),
            profile(5, (2, 12), 11_968, 28, 2, &[0, 2]),
            profile(6, (2, 12), 11_968, 28, 2, &[0, 2]).media(),
            profile(0, (4, 24), 24_000, 56, 4, &[0]),
        ],
    },
    Model {
        name: "H100-80",
        memory: Bytes::mib(81_559),
        device_id: 0x2330_10DE,
        profiles: &[
            profile(19, (1, 10), 9_984, 16, 1, &[0, 1, 2, 3, 4, 5, 6]),
            profile(20, (1, 10), 9_984, 16, 1, &[0, 1, 2, 3, 4, 5, 6]).media(),
            profile(15, (1, 20), 20_096, 26, 2, &[0, 2, 4, 6]),
            profile(14, (2, 20), 20_096, 32, 2, &[0, 2, 4]),
            profile(9, (3, 40), 40_448, 60, 4, &[0, 4]),
            profile(5, (4, 40), 40_448, 64, 4, &[0]),
            profile(0, (7, 80), 81_152, 132, 8, &[0]),
        ],
    },
    Model {
        name: "H200-141",
        memory: Bytes::mib(143_771),
        device_id: 0x2335_10DE,
        profiles: &[
            profile(19, (1, 18), 16_384, 16, 1, &[0, 1, 2, 3, 4, 5, 6]),
            profile(20, (1, 18), 16_384, 16, 1, &[0, 1, 2, 3, 4, 5, 6]).media(),
            profile(15, (1, 35), 33_024, 26, 2, &[0, 2, 4, 6]),
            profile(14, (2, 35), 33_024, 32, 2, &[0, 2, 4]),
            profile(9, (3, 71), 71_168, 60, 4, &[0, 4]),
            profile(5, (4, 71), 71_168, 64, 4, &[0]),
            profile(0, (7, 141), 143_360, 132, 8, &[0]),
        ],
    },
    Model {
        name: "B200",
        memory: Bytes::mib(183_359),
        device_id: 0x2901_10DE,
        profiles: &[
            profile(19, (1, 23), 20_992, 18, 1, &[0, 1, 2, 3, 4, 5, 6]),
            profile(20, (1, 23), 20_992, 18, 1, &[0, 1, 2, 3, 4, 5, 6]).media(),
            profile(15, (1, 45), 45_312, 30, 2, &[0, 2, 4, 6]),
            profile(14, (2, 45), 45_312, 36, 2, &[0, 2, 4]),
            profile(9, (3, 90), 91_648, 70, 4, &[0, 4]),
            profile(5, (4, 90), 91_648, 72, 4, &[0]),
            profile(0, (7, 180), 182_784, 148, 8, &[0]),
        ],
    },
];
