//! The machine's GPUs, as NVML lists them.

use anyhow::{Context, Result, anyhow, bail};
use gpufrac_driver::nvml::{self, functions};
use gpufrac_policy::{Bytes, Gpu, GpuUuid, TenantName};
use libloading::Library;
use std::ffi::{CStr, OsStr, c_char, c_uint};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

/// The function's status, or `FUNCTION_NOT_FOUND` if this driver lacks it.
macro_rules! call {
    ($nvml:expr, $name:ident($($argument:expr),*)) => {
        match $nvml.library.get::<functions::$name>(stringify!($name).as_bytes()) {
            Ok(function) => function($($argument),*),
            Err(_) => nvml::NVML_ERROR_FUNCTION_NOT_FOUND,
        }
    };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    /// Its number in `nvidia-smi`.
    pub index: u32,
    pub uuid: GpuUuid,
    /// The UUID as `CUDA_VISIBLE_DEVICES` takes it, which may start with `MIG-`.
    pub id: String,
    pub name: String,
    /// The total that CUDA reports. `None` where NVML can't say, as with unified memory.
    pub memory: Option<Bytes>,
}

impl Card {
    pub fn gpu(&self) -> Gpu {
        Gpu { uuid: self.uuid, index: Some(self.index) }
    }
}

/// A process with a context on a GPU.
pub(crate) struct Listed {
    pub pid: u32,
    pub used: Option<Bytes>,
}

pub struct Nvml {
    /// Never unloaded: a driver's threads may outlast its shutdown.
    library: ManuallyDrop<Library>,
}

impl Nvml {
    /// Loads the NVML in `dir`, or the machine's own.
    pub fn open(dir: Option<&Path>) -> Result<Self> {
        let soname = OsStr::from_bytes(nvml::LIBRARY.to_bytes());
        // SAFETY: NVML's initialisers have no preconditions.
        let library = unsafe { Library::new(dir.unwrap_or(Path::new("")).join(soname)) }?;
        let nvml = Self { library: ManuallyDrop::new(library) };
        // SAFETY: it takes nothing.
        nvml.check(unsafe { call!(nvml, nvmlInit_v2()) }).context("NVML does not start")?;
        Ok(nvml)
    }

    fn check(&self, status: nvml::nvmlReturn_t) -> Result<()> {
        if status == nvml::NVML_SUCCESS {
            return Ok(());
        }
        // SAFETY: the signature is the header's, and the result is null or a static string.
        let text = unsafe {
            let describe = self.library.get::<functions::nvmlErrorString>(b"nvmlErrorString");
            let text = describe.ok().map(|describe| describe(status)).filter(|t| !t.is_null());
            text.map_or("failed".into(), |text| CStr::from_ptr(text).to_string_lossy())
        };
        bail!("{text} (NVML error {status})")
    }

    /// Leaves out GPUs that this process may not open, as under a device cgroup.
    pub fn cards(&self) -> Result<Vec<Card>> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        self.check(unsafe { call!(self, nvmlDeviceGetCount_v2(&raw mut count)) })?;
        let card = |index| self.card(index).with_context(|| format!("GPU {index}")).transpose();
        (0..count).filter_map(card).collect()
    }

    fn device(&self, index: u32) -> Result<Option<nvml::nvmlDevice_t>> {
        let mut device = null_mut();
        // SAFETY: it writes one handle.
        match unsafe { call!(self, nvmlDeviceGetHandleByIndex_v2(index, &raw mut device)) } {
            nvml::NVML_ERROR_NO_PERMISSION => Ok(None),
            status => self.check(status).map(|()| Some(device)),
        }
    }

    fn card(&self, index: u32) -> Result<Option<Card>> {
        let Some(device) = self.device(index)? else { return Ok(None) };
        // SAFETY: the handle is NVML's own, and `text` passes a buffer with its length.
        let (id, name) = unsafe {
            (
                self.text(|buffer, length| call!(self, nvmlDeviceGetUUID(device, buffer, length)))?,
                self.text(|buffer, length| call!(self, nvmlDeviceGetName(device, buffer, length))),
            )
        };
        let uuid = id.parse().map_err(|_| anyhow!("NVML gives {id:?} as its UUID"))?;
        let name = name.unwrap_or_default();
        Ok(Some(Card { index, uuid, id, name, memory: self.cuda_total(device) }))
    }

    fn text(&self, fill: impl FnOnce(*mut c_char, c_uint) -> nvml::nvmlReturn_t) -> Result<String> {
        const LENGTH: c_uint = nvml::NVML_DEVICE_UUID_V2_BUFFER_SIZE;
        let mut buffer = [0u8; LENGTH as usize];
        self.check(fill(buffer.as_mut_ptr().cast(), LENGTH))?;
        Ok(TenantName::lossy(&CStr::from_bytes_until_nul(&buffer)?.to_string_lossy()).to_string())
    }

    /// NVML's total includes what the driver keeps for itself, and CUDA's doesn't.
    fn cuda_total(&self, device: nvml::nvmlDevice_t) -> Option<Bytes> {
        let version = c_uint::try_from(size_of::<nvml::nvmlMemory_v2_t>()).ok()? | 2 << 24;
        let mut memory = nvml::nvmlMemory_v2_t { version, ..Default::default() };
        // SAFETY: the handle is NVML's own, and it fills a structure of the version given.
        let status = unsafe { call!(self, nvmlDeviceGetMemoryInfo_v2(device, &raw mut memory)) };
        (status == nvml::NVML_SUCCESS).then(|| Bytes(memory.total.saturating_sub(memory.reserved)))
    }

    pub(crate) fn processes(&self, card: &Card) -> Result<Vec<Listed>> {
        /// Several times what a table holds, so that one call is enough.
        const MOST: c_uint = 4096;
        let device = self.device(card.index)?.context("no permission")?;
        let mut infos = vec![nvml::nvmlProcessInfo_t::default(); MOST as usize];
        let (mut count, buffer) = (MOST, infos.as_mut_ptr());
        // SAFETY: the handle is NVML's own, and `buffer` has room for `count` entries.
        self.check(unsafe {
            call!(self, nvmlDeviceGetComputeRunningProcesses_v3(device, &raw mut count, buffer))
        })?;
        let listed = |info: &nvml::nvmlProcessInfo_t| Listed {
            pid: info.pid,
            used: (info.usedGpuMemory != u64::MAX).then_some(Bytes(info.usedGpuMemory)),
        };
        Ok(infos.iter().take(count as usize).map(listed).collect())
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: it takes nothing, and only reports an error if NVML never started.
        unsafe { call!(self, nvmlShutdown()) };
    }
}
