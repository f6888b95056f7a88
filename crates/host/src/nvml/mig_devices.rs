//! A GPU's MIG mode and its MIG devices, which anybody may see.

use super::outputs::fetch;
use super::{Device, Result, unless};
use gpufrac_driver::nvml::*;
use gpufrac_policy::Bytes;
use gpufrac_policy::mig::ProfileName;
use std::ptr::null_mut;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MigMode {
    pub is_enabled: bool,
    /// The other mode has been asked for, and waits for the GPU to be idle or reset.
    pub is_pending: bool,
}

/// A compute instance, as anybody may see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MigDevice {
    /// Its number under its GPU in `nvidia-smi -L`.
    pub number: u32,
    /// Its UUID, as `CUDA_VISIBLE_DEVICES` takes it.
    pub id: String,
    pub name: Option<ProfileName>,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    pub memory: Option<Bytes>,
    pub pids: Vec<u32>,
}

/// The profile at the end of a MIG device's name, such as `NVIDIA A30 MIG 1g.6gb`.
pub(super) fn profile_in(name: &str) -> Option<ProfileName> {
    name.rsplit_once("MIG ")?.1.parse().ok()
}

impl Device<'_> {
    /// `None` if it has no MIG.
    pub fn mig_mode(self) -> Result<Option<MigMode>> {
        let (mut current, mut pending) = (0, 0);
        // SAFETY: it writes two integers.
        let asked = unsafe {
            call!(
                self.driver,
                nvmlDeviceGetMigMode(self.handle, &raw mut current, &raw mut pending)
            )
        };
        let mode = MigMode {
            is_enabled: current == NVML_DEVICE_MIG_ENABLE,
            is_pending: pending != current,
        };
        unless(&[NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_FUNCTION_NOT_FOUND], asked.map(|()| mode))
    }

    /// Describes each MIG device on this GPU, given its number. Leaves out those that this process
    /// may not open, and those destroyed meanwhile.
    pub(super) fn each_mig_device<T>(
        self,
        describe: impl Fn(u32, Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        const GONE: [nvmlReturn_t; 3] =
            [NVML_ERROR_NOT_FOUND, NVML_ERROR_NO_PERMISSION, NVML_ERROR_INVALID_ARGUMENT];
        let Self { driver, handle: gpu } = self;
        // SAFETY: it writes one integer.
        let most = fetch(|out| unsafe { call!(driver, nvmlDeviceGetMaxMigDeviceCount(gpu, out)) })?;
        let described = |number| {
            let mut handle = null_mut();
            // SAFETY: it writes one handle.
            unsafe {
                call!(driver, nvmlDeviceGetMigDeviceHandleByIndex(gpu, number, &raw mut handle))
            }?;
            describe(number, Self { driver, handle })
        };
        (0..most).filter_map(|number| unless(&GONE, described(number)).transpose()).collect()
    }

    /// Of a MIG device.
    pub(super) fn gpu_instance_id(self) -> Result<u32> {
        // SAFETY: it writes one integer.
        fetch(|out| unsafe { call!(self.driver, nvmlDeviceGetGpuInstanceId(self.handle, out)) })
    }

    pub fn mig_devices(self) -> Result<Vec<MigDevice>> {
        self.each_mig_device(|number, device| {
            let Self { driver, handle } = device;
            // SAFETY: it writes one integer.
            let compute_instance =
                fetch(|out| unsafe { call!(driver, nvmlDeviceGetComputeInstanceId(handle, out)) })?;
            Ok(MigDevice {
                number,
                id: device.id()?,
                name: profile_in(&device.name()?),
                gpu_instance: device.gpu_instance_id()?,
                compute_instance,
                memory: device.cuda_total(),
                pids: device.pids()?,
            })
        })
    }
}
