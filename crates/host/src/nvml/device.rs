//! Handles of GPUs and MIG devices, and the queries that need no privileges.

use super::outputs::{fetch, fetch_growing, text};
use super::{Driver, Result, Session, unless};
use anyhow::Context;
use gpufrac_driver::nvml::*;
use gpufrac_policy::Bytes;
use std::ffi::{CString, c_uint};
use std::ptr::null_mut;

/// How a driver answers what it can't tell, or won't tell this user.
pub(super) const WITHHELD: [nvmlReturn_t; 2] = [NVML_ERROR_NO_PERMISSION, NVML_ERROR_NOT_SUPPORTED];

/// A process with a context on a GPU.
pub struct Listed {
    pub pid: u32,
    pub used: Option<Bytes>,
}

/// A GPU or a MIG device. Its handle is NVML's own, which is what makes calls with it sound.
#[derive(Clone, Copy)]
pub struct Device<'a> {
    pub(super) driver: &'a Driver,
    pub(super) handle: nvmlDevice_t,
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
        let Self { driver, handle } = self;
        // SAFETY: `out` has room for `count` entries.
        let infos = fetch_growing(|out, count| unsafe {
            call!(driver, nvmlDeviceGetComputeRunningProcesses_v3(handle, count, out))
        })?;
        let listed = |info: &nvmlProcessInfo_t| Listed {
            pid: info.pid,
            used: (info.usedGpuMemory != u64::MAX).then_some(Bytes(info.usedGpuMemory)),
        };
        Ok(infos.iter().map(listed).collect())
    }

    /// Empty where this user may not know, or the driver can't say.
    pub fn pids(self) -> Result<Vec<u32>> {
        let listed = unless(&WITHHELD, self.processes())?;
        Ok(listed.iter().flatten().map(|process| process.pid).collect())
    }
}
