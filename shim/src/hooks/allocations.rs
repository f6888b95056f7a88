//! Every export that allocates or frees: blocks, arrays, pools and virtual memory management.

use super::prologue::{creating, limited};
use crate::Status;
use crate::loader::hook::Call;
use crate::memory::arrays::{self, Shape};
use crate::memory::{
    self, GpuRef, Memory, OutParam, OutPtr, PoolLocation, VmmHandle, blocks, pools, vmm,
};
use gpufrac_driver::cuda::*;
use std::ffi::{c_int, c_uint, c_ulonglong, c_void};

hooks! {
    cuda::[cuMemAlloc_v2](found: *mut CUdeviceptr, bytes: usize)
        => |call| allocate(call, found, |memory, gpu, out| blocks::plain(memory, gpu, out, bytes as u64));
    cuda::[cuMemAlloc](found: *mut CUdeviceptr_v1, bytes: c_uint)
        => |call| allocate(call, found, |memory, gpu, out| blocks::plain(memory, gpu, out, bytes.into()));
    cuda::[cuMemAllocPitch_v2](
        found: *mut CUdeviceptr, pitch: *mut usize, width: usize, height: usize, element: c_uint,
    ) => |call| allocate(call, found, |memory, gpu, out| {
        blocks::pitched(memory, gpu, out, OutPtr::new(pitch), [width as u64, height as u64], element)
    });
    cuda::[cuMemAllocPitch](
        found: *mut CUdeviceptr_v1, pitch: *mut c_uint, width: c_uint, height: c_uint, element: c_uint,
    ) => |call| allocate(call, found, |memory, gpu, out| {
        blocks::pitched(memory, gpu, out, OutPtr::new(pitch), [width.into(), height.into()], element)
    });
    cuda::[cuMemAllocManaged](found: *mut CUdeviceptr, bytes: usize, flags: c_uint)
        => |call| allocate(call, found, |memory, gpu, out| blocks::managed(memory, gpu, out, bytes as u64, flags));
    cuda::[cuMemFree_v2](address: CUdeviceptr)
        => |call| limited(call, |it| memory::free(&it.memory, address, call.pass));
    cuda::[cuMemFree](address: CUdeviceptr_v1)
        => |call| limited(call, |it| memory::free(&it.memory, address.into(), call.pass));

    cuda::[cuArrayCreate_v2](found: *mut CUarray, shape: *const CUDA_ARRAY_DESCRIPTOR) => |call| {
        let shape = shape.as_ref().map(|it| Shape::new([it.Width, it.Height, 0], it.Format, it.NumChannels, 0));
        allocate(call, found, |memory, gpu, out| arrays::create(memory, gpu, out, shape))
    };
    cuda::[cuArrayCreate](found: *mut CUarray, shape: *const CUDA_ARRAY_DESCRIPTOR_v1) => |call| {
        let shape = shape.as_ref().map(|it| {
            Shape::new([it.Width as usize, it.Height as usize, 0], it.Format, it.NumChannels, 0)
        });
        allocate(call, found, |memory, gpu, out| arrays::create(memory, gpu, out, shape))
    };
    cuda::[cuArray3DCreate_v2](found: *mut CUarray, shape: *const CUDA_ARRAY3D_DESCRIPTOR) => |call| {
        let shape = shape.as_ref().map(|&descriptor| Shape { descriptor, levels: None });
        allocate(call, found, |memory, gpu, out| arrays::create(memory, gpu, out, shape))
    };
    cuda::[cuArray3DCreate](found: *mut CUarray, shape: *const CUDA_ARRAY3D_DESCRIPTOR_v1) => |call| {
        let shape = shape.as_ref().map(|it| {
            let sides = [it.Width as usize, it.Height as usize, it.Depth as usize];
            Shape::new(sides, it.Format, it.NumChannels, it.Flags)
        });
        allocate(call, found, |memory, gpu, out| arrays::create(memory, gpu, out, shape))
    };
    cuda::[cuMipmappedArrayCreate](
        found: *mut CUmipmappedArray, shape: *const CUDA_ARRAY3D_DESCRIPTOR, levels: c_uint,
    ) => |call| {
        let shape = shape.as_ref().map(|&descriptor| Shape { descriptor, levels: Some(levels) });
        allocate(call, found, |memory, gpu, out| arrays::create(memory, gpu, out, shape))
    };
    cuda::[cuArrayDestroy](array: CUarray)
        => |call| limited(call, |it| arrays::destroy(&it.memory, array as u64, call.pass));
    cuda::[cuMipmappedArrayDestroy](mipmap: CUmipmappedArray)
        => |call| limited(call, |it| arrays::destroy(&it.memory, mipmap as u64, call.pass));

    cuda::[cuMemAllocAsync, cuMemAllocAsync_ptsz](found: *mut CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| creating(call, found, |it, out| {
            pools::allocate(&it.memory, &it.join(), out, None, bytes as u64, call.stream(stream))
        });
    cuda::[cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync_ptsz](
        found: *mut CUdeviceptr, bytes: usize, pool: CUmemoryPool, stream: CUstream,
    ) => |call| creating(call, found, |it, out| {
        pools::allocate(&it.memory, &it.join(), out, Some(pool), bytes as u64, call.stream(stream))
    });
    cuda::[cuMemFreeAsync, cuMemFreeAsync_ptsz](address: CUdeviceptr, stream: CUstream)
        => |call| limited(call, |it| memory::free_async(&it.memory, address, call.pass));
    cuda::[cuMemPoolCreate](found: *mut CUmemoryPool, properties: *const CUmemPoolProps)
        => |call| creating(call, found, |it, out| {
            pools::register(&it.memory, out, properties.as_ref().and_then(|of| PoolLocation::at(&of.location, of.allocType)))
        });
    cuda::[cuDeviceGetDefaultMemPool, cuDeviceGetMemPool](found: *mut CUmemoryPool, device: CUdevice)
        => |call| creating(call, found, |it, out| pools::register(&it.memory, out, Some(PoolLocation::pinned(device))));
    cuda::[cuMemGetDefaultMemPool, cuMemGetMemPool](
        found: *mut CUmemoryPool, location: *mut CUmemLocation, kind: CUmemAllocationType,
    ) => |call| creating(call, found, |it, out| {
        pools::register(&it.memory, out, location.as_ref().and_then(|location| PoolLocation::at(location, kind)))
    });
    cuda::[cuMemPoolTrimTo](pool: CUmemoryPool, keep_bytes: usize)
        => |call| limited(call, |it| call.pass().map(|()| pools::reread_one(&it.memory, pool as u64)));
    cuda::[cuMemPoolDestroy](pool: CUmemoryPool)
        => |call| limited(call, |it| pools::destroy(&it.memory, call.pass, pool as u64));

    cuda::[cuMemCreate](
        found: *mut VmmHandle, bytes: usize, properties: *const CUmemAllocationProp, flags: c_ulonglong,
    ) => |call| creating(call, found, |it, out| {
        properties.as_ref().map_or_else(call.pass, |of| vmm::create(&it.memory, &it.join(), out, of, bytes as u64, flags))
    });
    cuda::[cuMemRelease](handle: VmmHandle) => |call| limited(call, |it| vmm::release(&it.memory, call.pass, handle));
    cuda::[cuMemMap](address: CUdeviceptr, bytes: usize, offset: usize, handle: VmmHandle, flags: c_ulonglong)
        => |call| limited(call, |it| vmm::map(&it.memory, call.pass, address, bytes as u64, handle));
    cuda::[cuMemUnmap](address: CUdeviceptr, bytes: usize)
        => |call| limited(call, |it| vmm::unmap(&it.memory, call.pass, address, bytes as u64));
    cuda::[cuMemRetainAllocationHandle](found: *mut VmmHandle, address: *mut c_void)
        => |call| creating(call, found, |it, out| out.create().map(|handle| vmm::retain(&it.memory, handle, address as u64)));
    cuda::[cuMemExportToShareableHandle](
        found: *mut c_void, handle: VmmHandle, kind: CUmemAllocationHandleType, flags: c_ulonglong,
    ) => |call| limited(call, |it| call.pass().map(|()| {
        let is_file = kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !found.is_null();
        vmm::export(&it.memory, handle, is_file.then(|| found.cast::<c_int>().read_unaligned()));
    }));
    cuda::[cuMemImportFromShareableHandle](
        found: *mut VmmHandle, shared: *mut c_void, kind: CUmemAllocationHandleType,
    ) => |call| creating(call, found, |it, out| out.create().map(|handle| vmm::import(&it.memory, handle)));
    cuda::[cuMemMapArrayAsync, cuMemMapArrayAsync_ptsz](
        changes: *mut CUarrayMapInfo, count: c_uint, stream: CUstream,
    ) => |call| limited(call, |it| call.pass().map(|()| {
        (0..count as usize).for_each(|index| vmm::map_array(&it.memory, &*changes.add(index)));
    }));
}

/// As [`creating`], for a call that takes memory from the GPU of the thread's context.
///
/// # Safety
/// As for [`creating`].
#[inline(always)]
unsafe fn allocate<T>(
    call: Call,
    found: *mut T,
    hook: impl FnOnce(&Memory, GpuRef, &OutParam) -> Status,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        creating(call, found, |session, out| {
            session.current_gpu()?.map_or_else(call.pass, |gpu| hook(&session.memory, gpu, out))
        })
    }
}
