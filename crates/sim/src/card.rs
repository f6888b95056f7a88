//! How the simulated cards identify themselves, the same through CUDA and NVML.

use crate::mig::ComputeInstance;
use crate::{Machine, Spec};

pub const THREADS_PER_MULTIPROCESSOR: u32 = 2048;

/// A whole GPU, or a MIG device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub gpu: usize,
    pub part: Option<ComputeInstance>,
}

impl Card {
    pub fn whole(gpu: usize) -> Self {
        Self { gpu, part: None }
    }

    /// Its place in the machine's accounts of time and memory.
    pub fn device(self) -> usize {
        self.part.map_or(self.gpu, ComputeInstance::device)
    }

    /// A GPU's is the same on every machine, and its index comes early so that short prefixes tell
    /// GPUs apart. A MIG device's is new each time, since NVML promises no more than that.
    pub fn uuid_bytes(self) -> [u8; 16] {
        let mut bytes = 0x5100_a7ed_6f1c_4b2e_9d30_c0de_5eed_0000_u128.to_be_bytes();
        bytes[1] = ordinal(self.gpu);
        bytes[15] = ordinal(self.gpu);
        if let Some(part) = self.part {
            bytes[..8].copy_from_slice(&crate::fault::scramble(part.serial).to_be_bytes());
        }
        bytes
    }

    /// The UUID as NVML and `CUDA_VISIBLE_DEVICES` spell it.
    pub fn uuid(self, spec: &Spec) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid_bytes()));
        let kind = if spec.mig_uuid || self.part.is_some() { "MIG" } else { "GPU" };
        [kind, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
    }

    pub fn name(self, spec: &Spec) -> String {
        let product = spec.model.product;
        self.part.map_or(product.into(), |part| format!("{product} MIG {}", part.name()))
    }

    pub fn memory_bytes(self, spec: &Spec) -> u64 {
        self.part.map_or(spec.memory_bytes, |part| part.parent.memory_bytes())
    }

    pub fn multiprocessors(self, spec: &Spec) -> u32 {
        let of_part = |part: ComputeInstance| part.parent.profile.part_multiprocessors(part.width);
        self.part.map_or(spec.model.multiprocessors, of_part)
    }
}

impl Machine {
    /// What programs can run on: the GPU itself, or in MIG mode its devices.
    pub fn cards_on(&self, gpu: usize) -> impl Iterator<Item = Card> {
        let whole = (!self.mig_mode(gpu).current).then_some(Card::whole(gpu));
        let parts = self.compute_instances(gpu).map(move |part| Card { gpu, part: Some(part) });
        whole.into_iter().chain(parts)
    }

    pub fn cards(&self) -> impl Iterator<Item = Card> {
        (0..self.spec().gpus).flat_map(|gpu| self.cards_on(gpu))
    }
}

fn ordinal(gpu: usize) -> u8 {
    u8::try_from(gpu).unwrap_or(u8::MAX)
}

/// Spaced out as on a real board, and different for each of 256 GPUs.
pub fn pci_bus(gpu: usize) -> u8 {
    ordinal(gpu).rotate_left(4).wrapping_add(0x18)
}

/// The GPU at `[domain:]bus:device[.function]`.
pub fn at_pci_address(spec: &Spec, address: &str) -> Option<usize> {
    let address = address.strip_suffix(".0").unwrap_or(address);
    let parts: Option<Vec<u32>> =
        address.split(':').map(|part| u32::from_str_radix(part, 16).ok()).collect();
    let ([0, bus, 0] | [bus, 0]) = parts?[..] else { return None };
    (0..spec.gpus).find(|&gpu| u32::from(pci_bus(gpu)) == bus)
}

/// A release of the kernel driver that has the machine's CUDA version.
pub fn driver_release(spec: &Spec) -> &'static str {
    match spec.driver_version {
        ..=12020 => "535.104.05",
        12021..12080 => "565.57.01",
        12080..13000 => "575.57.08",
        13000..13010 => "580.178.04",
        13010..13020 => "590.48.01",
        13020.. => "595.45.04",
    }
}
