//! What CUDA and NVML can both say about a GPU.

use super::cuda::card_bytes;
use super::nvml;
use gpufrac_driver::cuda::*;
use gpufrac_policy::mig::Model;
use gpufrac_policy::{Bytes, GpuUuid};
use std::ffi::CStr;

/// A GPU in whichever library the program is using. The other may not be there.
#[derive(Clone, Copy)]
pub enum AnyDevice {
    Cuda(CUdevice),
    Nvml(nvml::Device),
}

impl AnyDevice {
    /// Its memory, as the driver reports it.
    pub fn card(self) -> Option<Bytes> {
        match self {
            Self::Cuda(device) => card_bytes(device).ok(),
            Self::Nvml(device) => device.total_and_free_bytes().map(|(total, _)| Bytes(total)),
        }
    }

    fn name(self) -> Option<String> {
        const NAME_BYTES: u8 = 96;
        let mut name = [0_u8; NAME_BYTES as usize];
        let buffer = name.as_mut_ptr().cast();
        // SAFETY: the buffer is as long as we say.
        let named = unsafe {
            match self {
                Self::Cuda(it) => retry!(cuDeviceGetName(buffer, NAME_BYTES.into(), it)),
                Self::Nvml(it) => real!(nvml::nvmlDeviceGetName(it.0, buffer, NAME_BYTES.into())),
            }
        };
        Some(named.ok().and(CStr::from_bytes_until_nul(&name).ok())?.to_str().ok()?.into())
    }

    pub fn model(self) -> Option<&'static Model> {
        // Half of an A100-80 has the name and size of an A100-40, and no profiles of its own.
        Model::of_card(&self.name().filter(|name| !is_mig(name))?, self.card()?)
    }

    /// As `nvidia-smi -L` prints it.
    pub fn id(self, uuid: GpuUuid) -> String {
        let mut id = uuid.to_string();
        if self.name().is_some_and(|name| is_mig(&name)) {
            id.replace_range(.."GPU".len(), "MIG");
        }
        id
    }
}

fn is_mig(name: &str) -> bool {
    name.contains("MIG")
}
