//! Arrays and mipmaps. Only an array with deferred mapping tells its size, so a twin of that kind
//! is asked first. Whatever the card loses beyond that answer is caught as implicit memory.

use super::gpu::{Charge, GpuRef, Visibility};
use super::out_param::OutParam;
use super::records::{Array, Memory, RecordId};
use super::sizes::{PAGE_BYTES, SMALL_BYTES, round_up};
use super::{admission, calls, full_card, implicit};
use crate::driver::unless_rejected;
use crate::{Pass, Status, lock};
use gpufrac_driver::cuda::*;
use std::ffi::c_uint;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

pub struct Shape {
    pub descriptor: CUDA_ARRAY3D_DESCRIPTOR,
    /// `None` unless it is a mipmap.
    pub levels: Option<c_uint>,
}

impl Shape {
    #[allow(non_snake_case)]
    pub fn new(
        [Width, Height, Depth]: [usize; 3],
        Format: CUarray_format,
        NumChannels: c_uint,
        Flags: c_uint,
    ) -> Self {
        let descriptor =
            CUDA_ARRAY3D_DESCRIPTOR { Width, Height, Depth, Format, NumChannels, Flags };
        Self { descriptor, levels: None }
    }

    /// Zero if its memory is mapped in later, or if the driver won't say.
    fn bytes(&self, device: CUdevice) -> Status<u64> {
        if self.descriptor.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) != 0 {
            return Ok(0);
        }
        let flags = self.descriptor.Flags | CUDA_ARRAY3D_DEFERRED_MAPPING;
        let twin = CUDA_ARRAY3D_DESCRIPTOR { Flags: flags, ..self.descriptor };
        let mut needs = CUDA_ARRAY_MEMORY_REQUIREMENTS::default();
        let (mut array, mut mipmap) = (null_mut(), null_mut());
        // SAFETY: each call gets pointers to locals, or the handle that the one before it made.
        unless_rejected(calls::relaxed(|| unsafe {
            if let Some(levels) = self.levels {
                retry!(cuMipmappedArrayCreate(&raw mut mipmap, &raw const twin, levels))?;
                let asked =
                    retry!(cuMipmappedArrayGetMemoryRequirements(&raw mut needs, mipmap, device));
                _ = self.destroy(mipmap as u64);
                asked
            } else {
                retry!(cuArray3DCreate_v2(&raw mut array, &raw const twin))?;
                let asked = retry!(cuArrayGetMemoryRequirements(&raw mut needs, array, device));
                _ = self.destroy(array as u64);
                asked
            }
        }))?;
        Ok(round_up(needs.size as u64, needs.alignment.max(1) as u64))
    }

    /// # Safety
    /// `handle` is a live array of this shape that nobody else will use.
    unsafe fn destroy(&self, handle: u64) -> Status {
        // SAFETY: the caller's promise.
        calls::relaxed(|| unsafe {
            match self.levels {
                Some(_) => real!(cuda::cuMipmappedArrayDestroy(handle as CUmipmappedArray)),
                None => real!(cuda::cuArrayDestroy(handle as CUarray)),
            }
        })
    }
}

/// Pays for `bytes`, and returns where they are and how many are filled.
fn find_place(
    memory: &Memory,
    gpu: GpuRef,
    context: RecordId,
    bytes: u64,
) -> Status<Option<(u64, u64)>> {
    let arrays = &memory.arrays;
    // One of unknown size may be small too.
    gpu.has_small_arrays.fetch_or(bytes <= SMALL_BYTES, Relaxed);
    if bytes == 0 {
        return Ok(None);
    }
    let (mut charge, extent_bytes) =
        (Charge::empty(gpu, Visibility::Reported), round_up(bytes, PAGE_BYTES));
    // A tenant that is over its quota gets nothing, even in a page that it has paid for.
    if charge.try_add(0).is_ok()
        && let Some(page) = lock(arrays).share_a_page(context, bytes)
    {
        return Ok(Some((page, bytes)));
    }
    admission::admit(memory, &mut charge, extent_bytes, bytes)?;
    let filled_bytes = if bytes > SMALL_BYTES { charge.bytes() } else { bytes };
    Ok(Some((lock(arrays).add_extent(context, charge, filled_bytes), filled_bytes)))
}

pub fn create(memory: &Memory, out: &OutParam, shape: Option<Shape>) -> Status {
    let (Some(gpu), Some(shape)) = (memory.current_gpu()?, shape) else { return (out.pass)() };
    let arrays = &memory.arrays;
    let context = memory.context(gpu).0;
    let is_sparse = shape.descriptor.Flags & CUDA_ARRAY3D_SPARSE != 0;
    let (bytes, mut handle) = (shape.bytes(gpu.device)?, 0);
    let growth = implicit::measure(memory, gpu, || {
        let place = find_place(memory, gpu, context, bytes)?;
        let _busy = memory.in_flight.begin();
        handle = out.create().inspect_err(|&error| {
            drop(lock(arrays).vacate(place));
            full_card::report_unsized(gpu, 0, error);
        })?;
        let mut arrays = lock(arrays);
        let array = Array { gpu, context, is_sparse, place, has_surplus: false };
        let stale = arrays.arrays.insert(handle, array);
        drop(arrays.vacate(stale.and_then(|stale| stale.place)));
        Ok(())
    })?;
    if let Some(array) = lock(arrays).arrays.get_mut(&handle) {
        array.has_surplus = growth.bytes > 0;
    }
    let status = admission::check_growth(memory, gpu, &growth);
    implicit::keep_estimate(memory, handle, growth.estimate);
    // SAFETY: the array is ours, since the program is told that it got none.
    status.inspect_err(|_| _ = destroy(memory, handle, &|| unsafe { shape.destroy(handle) }))
}

pub fn destroy(memory: &Memory, handle: u64, pass: Pass) -> Status {
    let arrays = &memory.arrays;
    let Some(array) = lock(arrays).arrays.remove(&handle) else { return pass() };
    let busy = memory.in_flight.begin();
    let tiles = lock(&memory.vmm).arrays.remove(&handle);
    if let Err(error) = implicit::drop_estimates(memory, handle, pass) {
        lock(&memory.vmm).arrays.extend(tiles.map(|tiles| (handle, tiles)));
        lock(arrays).arrays.insert(handle, array);
        return Err(error);
    }
    let is_small = array.place.is_none_or(|(_, bytes)| bytes <= SMALL_BYTES);
    let emptied = lock(arrays).vacate(array.place);
    emptied.filter(|_| is_small).into_iter().for_each(Charge::release_page);
    drop((tiles, busy));
    let implicit = &array.gpu.implicit;
    if array.has_surplus {
        implicit::refresh_after_free(memory, array.gpu);
    } else if is_small {
        // The driver may have packed it otherwise than the model did, and so freed more or less.
        implicit.mark_shrunk();
        implicit.mark_stale();
    }
    Ok(())
}
