//! One GPU's primary context, with the spin kernel loaded. Nothing is released before exit.

use super::driver::Failure;
use super::protocol::Memory;
use gpufrac_driver::cuda::*;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

const PTX: &str = concat!(include_str!("spin.ptx"), "\0");

pub struct Device {
    pub ordinal: CUdevice,
    context: CUcontext,
    module: CUmodule,
    pub spin: CUfunction,
    /// Host memory that the kernel writes to, and its address on the GPU.
    progress_ns: &'static AtomicU64,
    pub progress_address: CUdeviceptr,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above, and nothing here changes.
unsafe impl Sync for Device {}

impl Device {
    /// Leaves the context current.
    pub fn open(index: i32) -> Result<Self, Failure> {
        let (mut ordinal, mut context, mut module) = (0, null_mut(), null_mut());
        let (mut spin, mut host, mut progress_address) = (null_mut(), null_mut(), 0);
        // SAFETY: every output is a local of the right type, and `PTX` ends in NUL. The host
        // memory is page-aligned and never freed.
        unsafe {
            cuda!(cuInit(0))?;
            cuda!(cuDeviceGet(&mut ordinal, index))?;
            cuda!(cuDevicePrimaryCtxRetain(&mut context, ordinal))?;
            cuda!(cuCtxSetCurrent(context))?;
            cuda!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            cuda!(cuModuleGetFunction(&mut spin, module, c"gpufrac_spin".as_ptr()))?;
            cuda!(cuMemHostAlloc(&mut host, size_of::<u64>(), CU_MEMHOSTALLOC_DEVICEMAP))?;
            cuda!(cuMemHostGetDevicePointer_v2(&mut progress_address, host, 0))?;
            host.cast::<u64>().write(0);
            let progress_ns = AtomicU64::from_ptr(host.cast());
            Ok(Self { ordinal, context, module, spin, progress_ns, progress_address })
        }
    }

    pub fn make_current(&self) -> Result<(), Failure> {
        // SAFETY: the context is retained.
        unsafe { cuda!(cuCtxSetCurrent(self.context)) }
    }

    pub fn function(&self, name: &CStr) -> Result<CUfunction, Failure> {
        let mut function = null_mut();
        // SAFETY: the module is loaded, and the output is a local.
        unsafe { cuda!(cuModuleGetFunction(&mut function, self.module, name.as_ptr())) }?;
        Ok(function)
    }

    pub fn name(&self) -> Result<String, Failure> {
        let mut name = [0_u8; 256];
        // SAFETY: the buffer is longer than the length given, so it ends in NUL.
        unsafe {
            cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.ordinal))?;
            Ok(CStr::from_ptr(name.as_ptr().cast()).to_string_lossy().into())
        }
    }

    pub fn progress_ns(&self) -> u64 {
        self.progress_ns.load(Ordering::Relaxed)
    }
}

// The rest act on the current context.

pub fn memory() -> Result<Memory, Failure> {
    let mut memory = Memory::default();
    // SAFETY: both outputs are fields of a local.
    unsafe { cuda!(cuMemGetInfo_v2(&mut memory.free_bytes, &mut memory.total_bytes)) }?;
    Ok(memory)
}

pub fn new_stream(flags: u32) -> Result<CUstream, Failure> {
    let mut stream = null_mut();
    // SAFETY: the output is a local.
    unsafe { cuda!(cuStreamCreate(&mut stream, flags)) }?;
    Ok(stream)
}

pub fn new_event(flags: u32) -> Result<CUevent, Failure> {
    let mut event = null_mut();
    // SAFETY: the output is a local.
    unsafe { cuda!(cuEventCreate(&mut event, flags)) }?;
    Ok(event)
}

pub fn elapsed_ms(start: CUevent, end: CUevent) -> Result<f64, Failure> {
    let mut ms = 0.0;
    // SAFETY: the events are live, and the output is a local.
    unsafe { cuda!(cuEventElapsedTime(&mut ms, start, end)) }?;
    Ok(ms.into())
}

/// Device memory, freed when dropped.
pub struct Block {
    pub address: CUdeviceptr,
    pub bytes: usize,
}

impl Block {
    pub fn new(bytes: usize) -> Result<Self, Failure> {
        let mut address = 0;
        // SAFETY: the output is a local.
        unsafe { cuda!(cuMemAlloc_v2(&mut address, bytes)) }?;
        Ok(Self { address, bytes })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block is ours. Only a dead context fails this, and the next call reports it.
        unsafe { cuda!(cuMemFree_v2(self.address)) }.ok();
    }
}

/// `cuLaunchKernel` or its twin, with blocks of one warp.
///
/// # Safety
/// The handles must be live, and `values` must be the function's parameters.
#[inline]
pub unsafe fn launch<const N: usize>(
    function: CUfunction,
    grid: u32,
    stream: CUstream,
    per_thread: bool,
    values: [u64; N],
) -> Result<(), Failure> {
    let mut parameters = parameters(&values);
    // SAFETY: the caller vouches for the rest, and the driver copies the values before it returns.
    unsafe {
        cuda!(cuLaunchKernel or cuLaunchKernel_ptsz if per_thread,
            (function, grid, 1, 1, WARP, 1, 1, 0, stream, parameters.as_mut_ptr(), null_mut()))
    }
}

pub const WARP: u32 = 32;

/// The array of pointers that launch functions take.
pub fn parameters<const N: usize>(values: &[u64; N]) -> [*mut std::ffi::c_void; N] {
    values.each_ref().map(|value| std::ptr::from_ref(value).cast_mut().cast())
}
