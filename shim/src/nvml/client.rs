//! The shim's own use of NVML, which may be missing or unable to answer.
//!
//! NVML counts initialisations. Starting it takes milliseconds, so a process with a context keeps
//! one of its own, and the hooks here stop the program's shutdowns from using that one up.

use crate::Status;
use crate::loader::real::libraries;
use crate::memory::lock;
use crate::session::Session;
use gpufrac_driver::nvml::*;
use gpufrac_policy::GpuUuid;
use std::ffi::{CString, c_char, c_uint};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

// Not part of the session, because NVML's own count survives a fork too.
static PROGRAM_INITS: AtomicU64 = AtomicU64::new(0);
static IS_HELD: AtomicBool = AtomicBool::new(false);

hooks! {
    nvml::[nvmlInit, nvmlInit_v2]() => |call| init(|| call.pass());
    nvml::[nvmlInitWithFlags](flags: c_uint) => |call| init(|| call.pass());
    nvml::[nvmlShutdown]() => |call| shut_down(|| call.pass());
    nvml::[nvmlDeviceGetCount, nvmlDeviceGetCount_v2](count: *mut c_uint)
        => |call| if_started(|| call.pass());
    nvml::[nvmlDeviceGetHandleByIndex, nvmlDeviceGetHandleByIndex_v2](
        index: c_uint, device: *mut nvmlDevice_t,
    ) => |call| if_started(|| call.pass());
    nvml::[
        nvmlDeviceGetHandleByUUID, nvmlDeviceGetHandleByPciBusId, nvmlDeviceGetHandleByPciBusId_v2,
    ](name: *const c_char, device: *mut nvmlDevice_t) => |call| if_started(|| call.pass());
    nvml::[nvmlSystemGetDriverVersion](version: *mut c_char, length: c_uint)
        => |call| if_started(|| call.pass());
}

/// Runs `call` unless NVML is up for our sake alone. The queries that we hook go through this, as
/// do those that a program starts with, which is how it learns that it has to initialise.
pub(super) fn if_started(call: impl FnOnce() -> Status) -> Status {
    let is_ours_alone = IS_HELD.load(SeqCst) && PROGRAM_INITS.load(SeqCst) == 0;
    if is_ours_alone { Err(NVML_ERROR_UNINITIALIZED) } else { call() }
}

fn init(pass: impl FnOnce() -> Status) -> Status {
    _ = Session::get();
    pass().map(|()| _ = PROGRAM_INITS.fetch_add(1, SeqCst))
}

fn shut_down(pass: impl FnOnce() -> Status) -> Status {
    match PROGRAM_INITS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)) {
        Ok(_) => pass().inspect_err(|_| _ = PROGRAM_INITS.fetch_add(1, SeqCst)),
        Err(_) => if_started(pass),
    }
}

/// Loads the library, if the machine has it.
pub fn load() -> bool {
    libraries::nvml.load()
}

fn start() -> Option<()> {
    // SAFETY: it takes nothing.
    load().then(|| unsafe { real!(nvml::nvmlInit_v2()) })?.ok()
}

fn stop() {
    // SAFETY: it takes nothing.
    _ = unsafe { real!(nvml::nvmlShutdown()) };
}

/// The number that `nvidia-smi` gives a GPU here. A MIG instance has its parent's.
pub fn nvidia_smi_index(uuid: GpuUuid) -> Option<u32> {
    let indices = Session::running().map(|session| &session.memory.nvml.indices);
    if let Some(known) = indices.and_then(|indices| lock(indices).get(&uuid).copied()) {
        return known;
    }
    start()?;
    let index = Device::find(uuid).and_then(Device::index);
    stop();
    indices.inspect(|indices| _ = lock(indices).insert(uuid, index));
    index
}

/// One entry of a process list.
#[derive(Clone, Copy)]
pub struct Listed {
    pub pid: u32,
    pub bytes: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct Device(pub nvmlDevice_t);

// SAFETY: NVML is thread-safe, and a handle is only ever passed back to it.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Keeps NVML started for the rest of the process's life.
    pub fn open(uuid: GpuUuid) -> Option<Self> {
        start()?;
        let device = Self::find(uuid);
        if device.is_some() {
            IS_HELD.store(true, SeqCst)
        } else {
            stop()
        }
        device
    }

    fn find(uuid: GpuUuid) -> Option<Self> {
        let name = uuid.to_string();
        [name.clone(), name.replace("GPU-", "MIG-")].into_iter().find_map(|name| {
            let (name, mut handle) = (CString::new(name).ok()?, null_mut());
            // SAFETY: the name is a C string, and it writes one handle.
            unsafe { real!(nvml::nvmlDeviceGetHandleByUUID(name.as_ptr(), &raw mut handle)) }
                .ok()?;
            Some(Self(handle))
        })
    }

    fn index(self) -> Option<u32> {
        let (mut parent, mut index) = (null_mut(), 0);
        // SAFETY: the handles are NVML's, and each call writes one local.
        unsafe {
            let is_mig =
                real!(nvml::nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self.0, &raw mut parent));
            real!(nvml::nvmlDeviceGetIndex(is_mig.map_or(self.0, |()| parent), &raw mut index))
                .ok()?;
        }
        Some(index)
    }

    pub(super) fn uuid(self) -> Option<GpuUuid> {
        let mut text = [0_u8; NVML_DEVICE_UUID_V2_BUFFER_SIZE as usize];
        let buffer = text.as_mut_ptr().cast();
        // SAFETY: the buffer is as long as we say.
        unsafe { real!(nvml::nvmlDeviceGetUUID(self.0, buffer, NVML_DEVICE_UUID_V2_BUFFER_SIZE)) }
            .ok()?;
        std::ffi::CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.parse().ok()
    }

    /// The card's total as CUDA reports it, which leaves out what the driver reserves, and its free bytes.
    pub fn total_and_free_bytes(self) -> Option<(u64, u64)> {
        // NVML's version word is the structure's size, with the version in the top byte.
        let version = u32::try_from(size_of::<nvmlMemory_v2_t>()).ok()? | 2 << 24;
        let (mut old, mut new) =
            (nvmlMemory_t::default(), nvmlMemory_v2_t { version, ..Default::default() });
        // SAFETY: each writes one structure of its own version.
        unsafe {
            if real!(nvml::nvmlDeviceGetMemoryInfo_v2(self.0, &raw mut new)).is_ok() {
                return Some((new.total.saturating_sub(new.reserved), new.free));
            }
            real!(nvml::nvmlDeviceGetMemoryInfo(self.0, &raw mut old)).ok()?;
        }
        Some((old.total, old.free))
    }

    /// What the card has lost, to anybody.
    pub fn used_bytes(self) -> Option<u64> {
        self.total_and_free_bytes().map(|(total, free)| total.saturating_sub(free))
    }

    /// The processes that have a context, MPS clients included.
    pub fn processes(self) -> Option<Vec<Listed>> {
        let listed =
            |pid, bytes| Listed { pid, bytes: Some(bytes).filter(|&bytes| bytes != u64::MAX) };
        let from_new = |it: nvmlProcessInfo_t| listed(it.pid, it.usedGpuMemory);
        // SAFETY: `fetch` passes a count and room for that many entries.
        unsafe {
            let all = fetch(|count, entries| {
                real!(nvml::nvmlDeviceGetComputeRunningProcesses_v3(self.0, count, entries))
                    .or_else(|error| match error {
                        NVML_ERROR_FUNCTION_NOT_FOUND => {
                            real!(nvml::nvmlDeviceGetComputeRunningProcesses_v2(
                                self.0, count, entries
                            ))
                        }
                        error => Err(error),
                    })
            });
            let mut all: Vec<_> = all.ok()?.into_iter().map(from_new).collect();
            if all.iter().all(|process| process.pid != std::process::id()) {
                let clients = fetch(|count, entries| {
                    real!(nvml::nvmlDeviceGetMPSComputeRunningProcesses_v3(self.0, count, entries))
                });
                let is_new = |client: &Listed| all.iter().all(|known| known.pid != client.pid);
                let clients: Vec<_> =
                    clients.into_iter().flatten().map(from_new).filter(is_new).collect();
                all.extend(clients);
            }
            Some(all)
        }
    }
}

/// Runs one of NVML's list queries, with more room each time that the list has outgrown it.
pub(super) fn fetch<Entry: Default + Clone>(
    query: impl Fn(*mut c_uint, *mut Entry) -> Status,
) -> Status<Vec<Entry>> {
    const MOST_ENTRIES: c_uint = 1 << 16;
    let mut room: c_uint = 128;
    loop {
        let (mut count, mut entries) = (room, vec![Entry::default(); room as usize]);
        match query(&raw mut count, entries.as_mut_ptr()) {
            Err(NVML_ERROR_INSUFFICIENT_SIZE) if room < MOST_ENTRIES => {
                room = count.max(room).saturating_mul(2).min(MOST_ENTRIES);
            }
            result => {
                entries.truncate(count as usize);
                return result.map(|()| entries);
            }
        }
    }
}
