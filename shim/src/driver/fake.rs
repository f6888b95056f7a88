//! A driver for unit tests, in which `real!` finds its functions in place of CUDA's and NVML's.
//!
//! Each thread has a machine of its own, so tests don't meet. A function that isn't here is absent,
//! as it would be from an old driver.

use crate::Status;
use gpufrac_driver::cuda::{self, *};
use gpufrac_driver::nvml::{self, *};
use gpufrac_policy::GpuUuid;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::time::{Duration, Instant};

pub const CARD_BYTES: u64 = 16 << 30;
/// NVML's figure for a context, and what the card loses beyond that.
pub const CONTEXT_BYTES: [u64; 2] = [300 << 20, 10 << 20];
const PAGE_BYTES: u64 = 2 << 20;

pub fn uuid(device: CUdevice) -> GpuUuid {
    GpuUuid([device.try_into().unwrap(); 16])
}

/// A context, or something in one that holds memory.
struct Object {
    context: u64,
    device: CUdevice,
    bytes: u64,
}

#[derive(Default)]
pub struct Machine {
    pub lacks_nvml: bool,
    /// The name of each function that the shim has called.
    pub calls: Vec<&'static str>,
    /// What the next calls of the shim's fail with, by function.
    pub errors: Vec<(&'static str, u32)>,
    /// The stream that is capturing.
    capturing: Option<CUstream>,
    /// The stack of contexts, with the current one last.
    contexts: Vec<u64>,
    /// By handle or address. Handles are multiples of the page size.
    objects: BTreeMap<u64, Object>,
    last_handle: u64,
    /// Where the next small block goes.
    small_address: u64,
    /// When the kernels launched so far will have run. All streams share one queue.
    busy_until: Option<Instant>,
    /// When each event happens.
    events: BTreeMap<u64, Instant>,
}

thread_local! {
    static MACHINE: RefCell<Machine> = RefCell::default();
}

pub fn with<T>(action: impl FnOnce(&mut Machine) -> T) -> T {
    MACHINE.with_borrow_mut(action)
}

/// The program's own calls.
impl Machine {
    pub fn create_context(&mut self, device: CUdevice) -> u64 {
        let context = self.new_handle(0);
        self.objects.insert(context, Object { context, device, bytes: CONTEXT_BYTES[0] });
        self.contexts.push(context);
        context
    }

    /// A block or a module. Small ones share pages.
    pub fn allocate(&mut self, bytes: u64) -> u64 {
        let is_small = bytes <= PAGE_BYTES / 2;
        let offset = self.small_address % PAGE_BYTES;
        let shares = is_small && offset > 0 && offset + bytes <= PAGE_BYTES;
        let address = if shares { self.small_address } else { self.new_handle(bytes) };
        if is_small {
            self.small_address = address + bytes;
        }
        let (context, device) = (*self.contexts.last().unwrap(), self.device().unwrap());
        let bytes = if shares { 0 } else { bytes.next_multiple_of(PAGE_BYTES) };
        self.objects.insert(address, Object { context, device, bytes });
        address
    }

    /// Frees a block, unloads a module, or destroys a context with all that is in it.
    pub fn destroy(&mut self, handle: u64) -> Status {
        self.objects.remove(&handle).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        self.objects.retain(|_, object| object.context != handle);
        self.contexts.retain(|&context| context != handle);
        Ok(())
    }

    pub fn launch(&mut self, length: Duration) -> Status {
        self.busy_until = Some(self.idle_at() + length);
        self.calls.push("launch");
        Ok(())
    }

    pub fn set_capturing(&mut self, stream: Option<CUstream>) -> Status {
        self.capturing = stream;
        Ok(())
    }

    pub fn used_bytes(&self, device: CUdevice) -> u64 {
        let on_device = self.objects.iter().filter(|(_, object)| object.device == device);
        on_device.map(|(&key, it)| it.bytes + u64::from(key == it.context) * CONTEXT_BYTES[1]).sum()
    }

    fn new_handle(&mut self, bytes: u64) -> u64 {
        let handle = self.last_handle + PAGE_BYTES;
        self.last_handle = handle + bytes.next_multiple_of(PAGE_BYTES);
        handle
    }

    fn device(&self) -> Status<CUdevice> {
        self.contexts.last().map(|it| self.objects[it].device).ok_or(CUDA_ERROR_INVALID_CONTEXT)
    }

    fn idle_at(&self) -> Instant {
        Instant::now().max(self.busy_until.unwrap_or_else(Instant::now))
    }
}

fn ready_at(time: Instant) -> Status {
    if time <= Instant::now() { Ok(()) } else { Err(CUDA_ERROR_NOT_READY) }
}

/// The address of the fake function called `name`.
pub fn export(name: &CStr) -> Option<*mut c_void> {
    macro_rules! exports {
        ($machine:ident; $($library:ident::$name:ident($($parameter:tt: $type:ty),*) $body:expr;)+) => {
            $(if name.to_bytes() == stringify!($name).as_bytes() {
                #[allow(non_snake_case, unused_variables, unsafe_op_in_unsafe_fn)]
                unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
                    let status = with(|$machine| {
                        $machine.calls.push(stringify!($name));
                        let planned = $machine.errors.iter().position(|it| it.0 == stringify!($name));
                        planned.map_or(Ok(()), |index| Err($machine.errors.remove(index).1))?;
                        $body;
                        Ok(())
                    });
                    status.err().unwrap_or(0)
                }
                return Some($name as $library::functions::$name as *mut c_void);
            })+
        };
    }
    exports! { it;
        cuda::cuCtxGetCurrent(found: *mut CUcontext) *found = *it.contexts.last().unwrap_or(&0) as _;
        cuda::cuCtxGetDevice(found: *mut CUdevice) *found = it.device()?;
        cuda::cuCtxPushCurrent_v2(context: CUcontext) it.contexts.push(context as u64);
        cuda::cuCtxPopCurrent_v2(found: *mut CUcontext) it.contexts.pop();
        cuda::cuCtxDestroy_v2(context: CUcontext) it.destroy(context as u64)?;
        cuda::cuDeviceGetCount(count: *mut c_int) *count = 2;
        cuda::cuMemFree_v2(address: CUdeviceptr) it.destroy(address)?;
        cuda::cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
            *free = (CARD_BYTES - it.used_bytes(it.device()?)).try_into().unwrap();
            *total = CARD_BYTES.try_into().unwrap();
        };
        cuda::cuModuleUnload(module: CUmodule) it.destroy(module as u64)?;
        cuda::cuStreamCreate(found: *mut CUstream, flags: c_uint) *found = it.new_handle(0) as _;
        cuda::cuStreamIsCapturing(stream: CUstream, found: *mut CUstreamCaptureStatus)
            *found = (it.capturing == Some(stream)).into();
        cuda::cuStreamQuery(stream: CUstream) ready_at(it.idle_at())?;
        cuda::cuEventCreate(found: *mut CUevent, flags: c_uint) *found = it.new_handle(0) as _;
        cuda::cuEventRecord(event: CUevent, stream: CUstream) it.events.insert(event as u64, it.idle_at());
        cuda::cuEventQuery(event: CUevent) ready_at(it.events[&(event as u64)])?;
        cuda::cuEventElapsedTime(millis: *mut f32, from: CUevent, to: CUevent)
            *millis = (it.events[&(to as u64)] - it.events[&(from as u64)]).as_secs_f32() * 1e3;
        nvml::nvmlInit_v2() (!it.lacks_nvml).then_some(()).ok_or(NVML_ERROR_DRIVER_NOT_LOADED)?;
        nvml::nvmlDeviceGetHandleByUUID(name: *const c_char, found: *mut nvmlDevice_t) {
            let uuid: GpuUuid = CStr::from_ptr(name).to_str().unwrap().parse().unwrap();
            *found = usize::from(uuid.0[0]) as _;
        };
        nvml::nvmlDeviceGetMemoryInfo(device: nvmlDevice_t, found: *mut nvmlMemory_t) {
            let used = it.used_bytes(device as _);
            *found = nvmlMemory_t { total: CARD_BYTES, free: CARD_BYTES - used, used };
        };
        nvml::nvmlDeviceGetComputeRunningProcesses_v3(
            device: nvmlDevice_t, count: *mut c_uint, found: *mut nvmlProcessInfo_t
        ) {
            let on_device = it.objects.values().filter(|object| object.device == device as _);
            (*found).pid = std::process::id();
            (*found).usedGpuMemory = on_device.map(|object| object.bytes).sum();
            *count = ((*found).usedGpuMemory > 0).into();
        };
    }
    None
}
