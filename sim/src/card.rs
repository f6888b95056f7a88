//! How the simulated cards identify themselves, the same through CUDA and NVML.

use crate::Spec;

pub const NAME: &str = "NVIDIA H100 80GB HBM3 (simulated)";
pub const COMPUTE_CAPABILITY: (i32, i32) = (9, 0);
pub const MULTIPROCESSORS: u32 = 132;
pub const THREADS_PER_MULTIPROCESSOR: u32 = 2048;

fn ordinal(gpu: usize) -> u8 {
    u8::try_from(gpu).unwrap_or(u8::MAX)
}

/// The same on every machine. The index comes early so that short prefixes tell GPUs apart.
pub fn uuid_bytes(gpu: usize) -> [u8; 16] {
    let mut bytes = 0x5100_a7ed_6f1c_4b2e_9d30_c0de_5eed_0000_u128.to_be_bytes();
    bytes[1] = ordinal(gpu);
    bytes[15] = ordinal(gpu);
    bytes
}

/// The UUID as NVML and `CUDA_VISIBLE_DEVICES` spell it.
pub fn uuid(spec: &Spec, gpu: usize) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid_bytes(gpu)));
    let kind = if spec.mig_uuid { "MIG" } else { "GPU" };
    [kind, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

pub fn pci_bus(gpu: usize) -> u8 {
    0x18 + 0x10 * ordinal(gpu)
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
        12021..13000 => "575.57.08",
        13000..13010 => "580.178.04",
        13010..13020 => "590.48.01",
        13020.. => "595.45.04",
    }
}
