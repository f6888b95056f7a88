//! A GPU's MIG mode and its MIG devices, which anybody may see.

use super::outputs::fetch;
use super::{Device, Error, Result, none_if};
use gpufrac_policy::Bytes;
use gpufrac_policy::mig::ProfileName;
use nvml_wrapper::error::NvmlError::{
    FunctionNotFound, InvalidArg, NoPermission, NotFound, NotSupported,
};
use nvml_wrapper_sys::bindings::NVML_DEVICE_MIG_ENABLE;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    pub fn mig_mode(&self) -> Result<Option<MigMode>> {
        let mode = none_if([NotSupported, FunctionNotFound], self.0.mig_mode())?;
        Ok(mode.map(|mode| MigMode {
            is_enabled: mode.current == NVML_DEVICE_MIG_ENABLE,
            is_pending: mode.pending != mode.current,
        }))
    }

    /// Describes each MIG device on this GPU, given its number. Leaves out those that this process
    /// may not open, and those destroyed meanwhile.
    pub(super) fn each_mig_device<T>(
        &self,
        describe: impl Fn(u32, Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let described = |number| {
            let device = self.0.mig_device_by_index(number).map_err(Error::from);
            let described = device.and_then(|device| describe(number, Self(device)));
            none_if([NotFound, NoPermission, InvalidArg], described).transpose()
        };
        (0..self.0.mig_device_count()?).filter_map(described).collect()
    }

    /// Of a MIG device.
    pub(super) fn gpu_instance_id(&self) -> Result<u32> {
        let (lib, handle) = self.raw();
        // SAFETY: it writes one integer.
        fetch(|out| unsafe { call!(lib, nvmlDeviceGetGpuInstanceId(handle, out)) })
    }

    pub fn mig_devices(&self) -> Result<Vec<MigDevice>> {
        self.each_mig_device(|number, device| {
            let (lib, handle) = device.raw();
            // SAFETY: it writes one integer.
            let compute_instance =
                fetch(|out| unsafe { call!(lib, nvmlDeviceGetComputeInstanceId(handle, out)) })?;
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
