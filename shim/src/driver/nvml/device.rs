//! Queries about one GPU or MIG device.

use super::buffers::{fetch, version_word};
use super::init::InitGuard;
use gpufrac_driver::nvml::*;
use gpufrac_policy::GpuUuid;
use std::ffi::CString;
use std::ptr::null_mut;

/// One entry of a process list.
#[derive(Clone, Copy)]
pub struct ProcessInfo {
    pub pid: u32,
    pub bytes: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device(pub nvmlDevice_t);

// SAFETY: NVML is thread-safe, and a handle is only ever passed back to it.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Keeps NVML started for the rest of the process's life.
    pub fn open(uuid: GpuUuid) -> Option<Self> {
        let started = InitGuard::new()?;
        Self::find(uuid).inspect(|_| std::mem::forget(started))
    }

    pub fn find(uuid: GpuUuid) -> Option<Self> {
        let name = uuid.to_string();
        [name.clone(), name.replace("GPU-", "MIG-")].into_iter().find_map(|name| {
            let (name, mut handle) = (CString::new(name).ok()?, null_mut());
            // SAFETY: the name is a C string, and it writes one handle.
            unsafe { nvml!(nvmlDeviceGetHandleByUUID(name.as_ptr(), &raw mut handle)) }.ok()?;
            Some(Self(handle))
        })
    }

    /// The whole GPU that has this index. Its handle is null if it can't be reached just now.
    pub fn at(index: u32) -> Self {
        let mut handle = null_mut();
        // SAFETY: it writes one handle.
        _ = unsafe { nvml!(nvmlDeviceGetHandleByIndex_v2(index, &raw mut handle)) };
        Self(handle)
    }

    /// [`Self::at`] each index.
    pub fn all() -> Vec<Self> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        _ = unsafe { nvml!(nvmlDeviceGetCount_v2(&raw mut count)) };
        (0..count).map(Self::at).collect()
    }

    /// `None` unless it is a MIG device.
    fn parent(self) -> Option<Self> {
        let mut parent = null_mut();
        // SAFETY: it writes one handle.
        unsafe { nvml!(nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self.0, &raw mut parent)) }
            .ok()?;
        Some(Self(parent))
    }

    /// The number that `nvidia-smi` gives it here. A MIG instance has its parent's.
    pub fn index(self) -> Option<u32> {
        let (gpu, mut index) = (self.parent().unwrap_or(self), 0);
        // SAFETY: it writes one integer.
        unsafe { nvml!(nvmlDeviceGetIndex(gpu.0, &raw mut index)) }.ok()?;
        Some(index)
    }

    /// Whether it is a whole GPU in MIG mode, so that programs run only on its MIG devices.
    pub fn is_in_mig_mode(self) -> bool {
        let (mut current, mut pending) = (0, 0);
        // SAFETY: it writes two integers.
        let asked =
            unsafe { nvml!(nvmlDeviceGetMigMode(self.0, &raw mut current, &raw mut pending)) };
        asked.is_ok() && current == NVML_DEVICE_MIG_ENABLE && self.parent().is_none()
    }

    pub fn uuid(self) -> Option<GpuUuid> {
        let mut text = [0_u8; NVML_DEVICE_UUID_V2_BUFFER_SIZE as usize];
        let buffer = text.as_mut_ptr().cast();
        // SAFETY: the buffer is as long as we say.
        unsafe { nvml!(nvmlDeviceGetUUID(self.0, buffer, NVML_DEVICE_UUID_V2_BUFFER_SIZE)) }
            .ok()?;
        std::ffi::CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.parse().ok()
    }

    /// The card's total as CUDA reports it, which leaves out what the driver reserves, and its free bytes.
    pub fn total_and_free_bytes(self) -> Option<(u64, u64)> {
        let version = version_word::<nvmlMemory_v2_t>(2);
        let (mut old, mut new) =
            (nvmlMemory_t::default(), nvmlMemory_v2_t { version, ..Default::default() });
        // SAFETY: each writes one structure of its own version.
        unsafe {
            if nvml!(nvmlDeviceGetMemoryInfo_v2(self.0, &raw mut new)).is_ok() {
                return Some((new.total.saturating_sub(new.reserved), new.free));
            }
            nvml!(nvmlDeviceGetMemoryInfo(self.0, &raw mut old)).ok()?;
        }
        Some((old.total, old.free))
    }

    /// What the card has lost, to anybody.
    pub fn used_bytes(self) -> Option<u64> {
        self.total_and_free_bytes().map(|(total, free)| total.saturating_sub(free))
    }

    /// The processes that have a context, MPS clients included.
    pub fn processes(self) -> Option<Vec<ProcessInfo>> {
        // SAFETY: `fetch` passes a count and room for that many entries.
        let compute = |count, entries| unsafe {
            match nvml!(nvmlDeviceGetComputeRunningProcesses_v3(self.0, count, entries)) {
                Err(NVML_ERROR_FUNCTION_NOT_FOUND) => {
                    nvml!(nvmlDeviceGetComputeRunningProcesses_v2(self.0, count, entries))
                }
                status => status,
            }
        };
        let mut all = fetch(&compute).ok()?;
        if all.iter().all(|process| process.pid != std::process::id()) {
            // SAFETY: as above.
            let clients = fetch(&|count, entries| unsafe {
                nvml!(nvmlDeviceGetMPSComputeRunningProcesses_v3(self.0, count, entries))
            });
            let mut clients = clients.unwrap_or_default();
            clients.retain(|client| all.iter().all(|known| known.pid != client.pid));
            all.extend(clients);
        }
        let bytes = |it: &nvmlProcessInfo_t| Some(it.usedGpuMemory).filter(|&it| it != u64::MAX);
        Some(all.iter().map(|it| ProcessInfo { pid: it.pid, bytes: bytes(it) }).collect())
    }
}
