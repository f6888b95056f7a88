//! Handles of GPUs and MIG devices, and the queries that need no privileges.

use super::{Driver, Result, Session, unless};
use anyhow::Context;
use gpufrac_driver::nvml::*;
use gpufrac_policy::mig::ProfileName;
use gpufrac_policy::{Bytes, TenantName};
use std::ffi::{CStr, CString, c_char, c_uint};
use std::ptr::null_mut;

/// How a driver answers what it can't tell, or won't tell this user.
pub(super) const WITHHELD: [nvmlReturn_t; 2] = [NVML_ERROR_NO_PERMISSION, NVML_ERROR_NOT_SUPPORTED];

/// A process with a context on a GPU.
pub(crate) struct Listed {
    pub pid: u32,
    pub used: Option<Bytes>,
}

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

/// A GPU or a MIG device. Its handle is NVML's own, which is what makes calls with it sound.
#[derive(Clone, Copy)]
pub(crate) struct Device<'a> {
    pub(super) driver: &'a Driver,
    pub(super) handle: nvmlDevice_t,
}

/// What a query writes to its last argument.
pub(super) fn fetch<T: Default>(query: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    query(&raw mut value).map(|()| value)
}

/// What a query lists that gives its count when it has no buffer.
pub(super) fn fetch_all<T: Default + Clone>(
    list: impl Fn(*mut T, *mut c_uint) -> Result<()>,
) -> Result<Vec<T>> {
    let mut count = fetch(|count| list(null_mut(), count))?;
    let mut all = vec![T::default(); count as usize];
    list(all.as_mut_ptr(), &raw mut count).map(|()| all)
}

/// The profile at the end of a MIG device's name, such as `NVIDIA A30 MIG 1g.6gb`.
pub(super) fn profile_in(name: &str) -> Option<ProfileName> {
    name.rsplit_once("MIG ")?.1.parse().ok()
}

impl Session<'_> {
    /// With their indices. Leaves out those that this process may not open, as under a cgroup.
    pub fn gpus(&self) -> anyhow::Result<Vec<(u32, Device<'_>)>> {
        let gpu = |index| {
            let gpu = self.gpu(index).map(|gpu| (index, gpu));
            unless(&[NVML_ERROR_NO_PERMISSION], gpu)
                .with_context(|| format!("GPU {index}"))
                .transpose()
        };
        (0..self.count()?).filter_map(gpu).collect()
    }

    pub fn count(&self) -> Result<u32> {
        // SAFETY: it writes one integer.
        fetch(|count| unsafe { call!(self.driver, nvmlDeviceGetCount_v2(count)) })
    }

    pub fn gpu(&self, index: u32) -> Result<Device<'_>> {
        let (driver, mut handle) = (self.driver, null_mut());
        // SAFETY: it writes one handle.
        unsafe { call!(driver, nvmlDeviceGetHandleByIndex_v2(index, &raw mut handle)) }?;
        Ok(Device { driver, handle })
    }

    pub fn device(&self, id: &str) -> Result<Device<'_>> {
        let (driver, mut handle) = (self.driver, null_mut());
        let id = CString::new(id).unwrap_or_default();
        // SAFETY: it reads a C string and writes one handle.
        unsafe { call!(driver, nvmlDeviceGetHandleByUUID(id.as_ptr(), &raw mut handle)) }?;
        Ok(Device { driver, handle })
    }
}

impl Device<'_> {
    pub fn id(self) -> Result<String> {
        // SAFETY: `text` passes a buffer with its length.
        text(|out, size| unsafe { call!(self.driver, nvmlDeviceGetUUID(self.handle, out, size)) })
    }

    pub fn name(self) -> Result<String> {
        // SAFETY: `text` passes a buffer with its length.
        text(|out, size| unsafe { call!(self.driver, nvmlDeviceGetName(self.handle, out, size)) })
    }

    /// The PCI device in the upper half, and its vendor in the lower. 0 if the driver won't say.
    pub fn pci_id(self) -> Result<u32> {
        // SAFETY: it fills one structure.
        let info =
            fetch(|out| unsafe { call!(self.driver, nvmlDeviceGetPciInfo_v3(self.handle, out)) });
        Ok(unless(&WITHHELD, info)?.map_or(0, |info| info.pciDeviceId))
    }

    pub(super) fn memory(self) -> Result<nvmlMemory_v2_t> {
        let size = c_uint::try_from(size_of::<nvmlMemory_v2_t>()).unwrap_or_default();
        let mut memory = nvmlMemory_v2_t { version: size | 2 << 24, ..Default::default() };
        // SAFETY: it fills a structure of the version given.
        unsafe { call!(self.driver, nvmlDeviceGetMemoryInfo_v2(self.handle, &raw mut memory)) }?;
        Ok(memory)
    }

    /// NVML's total includes what the driver keeps for itself, and CUDA's doesn't.
    pub fn cuda_total(self) -> Option<Bytes> {
        self.memory().ok().map(|memory| Bytes(memory.total.saturating_sub(memory.reserved)))
    }

    pub fn processes(self) -> Result<Vec<Listed>> {
        /// Several times what a table holds, so that one call is enough.
        const MOST: c_uint = 4096;
        let Self { driver, handle } = self;
        let mut infos = vec![nvmlProcessInfo_t::default(); MOST as usize];
        let (mut count, out) = (MOST, infos.as_mut_ptr());
        // SAFETY: `out` has room for `count` entries.
        unsafe {
            call!(driver, nvmlDeviceGetComputeRunningProcesses_v3(handle, &raw mut count, out))
        }?;
        let listed = |info: &nvmlProcessInfo_t| Listed {
            pid: info.pid,
            used: (info.usedGpuMemory != u64::MAX).then_some(Bytes(info.usedGpuMemory)),
        };
        Ok(infos.iter().take(count as usize).map(listed).collect())
    }

    /// Empty where this user may not know, or the driver can't say.
    pub fn pids(self) -> Result<Vec<u32>> {
        let listed = unless(&WITHHELD, self.processes())?;
        Ok(listed.iter().flatten().map(|process| process.pid).collect())
    }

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

/// Safe to print.
fn text(fill: impl FnOnce(*mut c_char, c_uint) -> Result<()>) -> Result<String> {
    const LENGTH: c_uint = NVML_DEVICE_UUID_V2_BUFFER_SIZE;
    let mut buffer = [0u8; LENGTH as usize];
    fill(buffer.as_mut_ptr().cast(), LENGTH)?;
    let text = CStr::from_bytes_until_nul(&buffer).unwrap_or_default();
    Ok(TenantName::lossy(&text.to_string_lossy()).to_string())
}
