//! Handles of GPUs and MIG devices, and the queries that need no privileges.

use super::outputs::fetch_growing;
use super::{Result, Session, none_if};
use anyhow::Context;
use gpufrac_policy::{Bytes, TenantName};
use nvml_wrapper::error::NvmlError::{self, NoPermission, NotSupported, Utf8Error};
use nvml_wrapper_sys::bindings::{NvmlLib, nvmlDevice_t, nvmlProcessInfo_t};

/// How a driver answers what it can't tell, or won't tell this user.
pub(super) const UNAVAILABLE: [NvmlError; 2] = [NoPermission, NotSupported];

/// A process with a context on a GPU.
pub struct GpuProcess {
    pub pid: u32,
    pub used: Option<Bytes>,
}

/// A GPU or a MIG device.
pub struct Device<'a>(pub(super) nvml_wrapper::Device<'a>);

impl Session<'_> {
    /// With their indices. Leaves out those that this process may not open, as under a cgroup.
    pub fn gpus(&self) -> anyhow::Result<Vec<(u32, Device<'_>)>> {
        let gpu = |index| {
            let gpu = self.gpu(index).map(|gpu| (index, gpu));
            none_if([NoPermission], gpu).with_context(|| format!("GPU {index}")).transpose()
        };
        (0..self.count()?).filter_map(gpu).collect()
    }

    pub fn count(&self) -> Result<u32> {
        Ok(self.0.library.device_count()?)
    }

    pub fn gpu(&self, index: u32) -> Result<Device<'_>> {
        Ok(Device(self.0.library.device_by_index(index)?))
    }

    pub fn device(&self, id: &str) -> Result<Device<'_>> {
        Ok(Device(self.0.library.device_by_uuid(id)?))
    }
}

/// A name or a UUID, safe to print.
fn printable(text: std::result::Result<String, NvmlError>) -> Result<String> {
    match text {
        Err(Utf8Error(_)) => Ok("?".into()),
        text => Ok(TenantName::lossy(&text?).to_string()),
    }
}

impl<'a> Device<'a> {
    /// For `call!`. The handle is NVML's own, which is what makes calls with it sound.
    pub(super) fn raw(&self) -> (&'a NvmlLib, nvmlDevice_t) {
        // SAFETY: it only copies the handle.
        (self.0.nvml().lib(), unsafe { self.0.handle() })
    }

    pub fn id(&self) -> Result<String> {
        printable(self.0.uuid())
    }

    pub fn name(&self) -> Result<String> {
        printable(self.0.name())
    }

    /// The PCI device in the upper half, and its vendor in the lower. 0 if the driver won't say.
    pub fn pci_id(&self) -> Result<u32> {
        Ok(none_if(UNAVAILABLE, self.0.pci_info())?.map_or(0, |info| info.pci_device_id))
    }

    /// The number of its file in `/dev`.
    pub fn minor_number(&self) -> Option<u32> {
        self.0.minor_number().ok()
    }

    /// NVML's total includes what the driver keeps for itself, and CUDA's doesn't.
    pub fn cuda_total(&self) -> Option<Bytes> {
        self.0.memory_info().ok().map(|memory| Bytes(memory.total.saturating_sub(memory.reserved)))
    }

    /// `running_compute_processes` asks the driver twice, and fails if six processes start between.
    pub fn free_memory(&self) -> Option<Bytes> {
        self.0.memory_info().ok().map(|memory| Bytes(memory.free))
    }

    pub fn processes(&self) -> Result<Vec<GpuProcess>> {
        let (lib, handle) = self.raw();
        // SAFETY: `out` has room for `count` entries.
        let infos = fetch_growing(|out, count| unsafe {
            call!(lib, nvmlDeviceGetComputeRunningProcesses_v3(handle, count, out))
        })?;
        let process = |info: &nvmlProcessInfo_t| GpuProcess {
            pid: info.pid,
            used: (info.usedGpuMemory != u64::MAX).then_some(Bytes(info.usedGpuMemory)),
        };
        Ok(infos.iter().map(process).collect())
    }

    /// Empty where this user may not know, or the driver can't say.
    pub fn pids(&self) -> Result<Vec<u32>> {
        let processes = none_if(UNAVAILABLE, self.processes())?;
        Ok(processes.iter().flatten().map(|process| process.pid).collect())
    }
}
