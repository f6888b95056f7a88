//! Every export that allocates or frees: blocks, arrays, pools and virtual memory management.

use super::prologue::{creating, with_memory};
use crate::memory::arrays::{self, Shape};
use crate::memory::{self, OutPtr, PoolLocation, VmmHandle, blocks, pools, vmm};
use gpufrac_driver::cuda::*;
use std::ffi::{c_int, c_uint, c_ulonglong, c_void};

hooks! {
    cuda::[cuMemAlloc_v2](found: *mut CUdeviceptr, bytes: usize)
        => |call| creating(call, found, |memory, out| blocks::plain(memory, out, bytes as u64));
    cuda::[cuMemAlloc](found: *mut CUdeviceptr_v1, bytes: c_uint)
        => |call| creating(call, found, |memory, out| blocks::plain(memory, out, bytes.into()));
    cuda::[cuMemAllocPitch_v2](
        found: *mut CUdeviceptr, pitch: *mut usize, width: usize, height: usize, element: c_uint,
    ) => |call| creating(call, found, |memory, out| {
        blocks::pitched(memory, out, OutPtr::new(pitch), [width as u64, height as u64], element)
    });
    cuda::[cuMemAllocPitch](
        found: *mut CUdeviceptr_v1, pitch: *mut c_uint, width: c_uint, height: c_uint, element: c_uint,
    ) => |call| creating(call, found, |memory, out| {
        blocks::pitched(memory, out, OutPtr::new(pitch), [width.into(), height.into()], element)
    });
    cuda::[cuMemAllocManaged](found: *mut CUdeviceptr, bytes: usize, flags: c_uint)
        => |call| creating(call, found, |memory, out| blocks::managed(memory, out, bytes as u64, flags));
    cuda::[cuMemFree_v2](address: CUdeviceptr)
        => |call| with_memory(call, |memory| memory::free(memory, address, call.pass));
    cuda::[cuMemFree](address: CUdeviceptr_v1)
        => |call| with_memory(call, |memory| memory::free(memory, address.into(), call.pass));

    cuda::[cuArrayCreate_v2](found: *mut CUarray, shape: *const CUDA_ARRAY_DESCRIPTOR) => |call| {
        let shape = shape.as_ref().map(|it| Shape::new([it.Width, it.Height, 0], it.Format, it.NumChannels, 0));
        creating(call, found, |memory, out| arrays::create(memory, out, shape))
    };
    cuda::[cuArrayCreate](found: *mut CUarray, shape: *const CUDA_ARRAY_DESCRIPTOR_v1) => |call| {
        let shape = shape.as_ref().map(|it| {
            Shape::new([it.Width as usize, it.Height as usize, 0], it.Format, it.NumChannels, 0)
        });
        creating(call, found, |memory, out| arrays::create(memory, out, shape))
    };
    cuda::[cuArray3DCreate_v2](found: *mut CUarray, shape: *const CUDA_ARRAY3D_DESCRIPTOR) => |call| {
        let shape = shape.as_ref().map(|&descriptor| Shape { descriptor, levels: None });
        creating(call, found, |memory, out| arrays::create(memory, out, shape))
    };
    cuda::[cuArray3DCreate](found: *mut CUarray, shape: *const CUDA_ARRAY3D_DESCRIPTOR_v1) => |call| {
        let shape = shape.as_ref().map(|it| {
            let sides = [it.Width as usize, it.Height as usize, it.Depth as usize];
            Shape::new(sides, it.Format, it.NumChannels, it.Flags)
        });
        creating(call, found, |memory, out| arrays::create(memory, out, shape))
    };
    cuda::[cuMipmappedArrayCreate](
        found: *mut CUmipmappedArray, shape: *const CUDA_ARRAY3D_DESCRIPTOR, levels: c_uint,
    ) => |call| {
        let shape = shape.as_ref().map(|&descriptor| Shape { descriptor, levels: Some(levels) });
        creating(call, found, |memory, out| arrays::create(memory, out, shape))
    };
    cuda::[cuArrayDestroy](array: CUarray)
        => |call| with_memory(call, |memory| arrays::destroy(memory, array as u64, call.pass));
    cuda::[cuMipmappedArrayDestroy](mipmap: CUmipmappedArray)
        => |call| with_memory(call, |memory| arrays::destroy(memory, mipmap as u64, call.pass));

    cuda::[cuMemAllocAsync, cuMemAllocAsync_ptsz](found: *mut CUdeviceptr, bytes: usize, stream: CUstream)
        => |call| creating(call, found, |memory, out| {
            pools::allocate(memory, out, None, bytes as u64, call.stream(stream))
        });
    cuda::[cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync_ptsz](
        found: *mut CUdeviceptr, bytes: usize, pool: CUmemoryPool, stream: CUstream,
    ) => |call| creating(call, found, |memory, out| {
        pools::allocate(memory, out, Some(pool), bytes as u64, call.stream(stream))
    });
    cuda::[cuMemFreeAsync, cuMemFreeAsync_ptsz](address: CUdeviceptr, stream: CUstream)
        => |call| with_memory(call, |memory| memory::free_async(memory, address, call.pass));
    cuda::[cuMemPoolCreate](found: *mut CUmemoryPool, properties: *const CUmemPoolProps)
        => |call| creating(call, found, |memory, out| {
            pools::register(memory, out, properties.as_ref().and_then(|of| PoolLocation::at(&of.location, of.allocType)))
        });
    cuda::[cuDeviceGetDefaultMemPool, cuDeviceGetMemPool](found: *mut CUmemoryPool, device: CUdevice)
        => |call| creating(call, found, |memory, out| pools::register(memory, out, Some(PoolLocation::pinned(device))));
    cuda::[cuMemGetDefaultMemPool, cuMemGetMemPool](
        found: *mut CUmemoryPool, location: *mut CUmemLocation, kind: CUmemAllocationType,
    ) => |call| creating(call, found, |memory, out| {
        pools::register(memory, out, location.as_ref().and_then(|location| PoolLocation::at(location, kind)))
    });
    cuda::[cuMemPoolTrimTo](pool: CUmemoryPool, keep_bytes: usize)
        => |call| with_memory(call, |memory| call.pass().map(|()| pools::reread_one(memory, pool as u64)));
    cuda::[cuMemPoolDestroy](pool: CUmemoryPool)
        => |call| with_memory(call, |memory| pools::destroy(memory, call.pass, pool as u64));

    cuda::[cuMemCreate](
        found: *mut VmmHandle, bytes: usize, properties: *const CUmemAllocationProp, flags: c_ulonglong,
    ) => |call| creating(call, found, |memory, out| {
        properties.as_ref().map_or_else(call.pass, |of| vmm::create(memory, out, of, bytes as u64, flags))
    });
    cuda::[cuMemRelease](handle: VmmHandle) => |call| with_memory(call, |memory| vmm::release(memory, call.pass, handle));
    cuda::[cuMemMap](address: CUdeviceptr, bytes: usize, offset: usize, handle: VmmHandle, flags: c_ulonglong)
        => |call| with_memory(call, |memory| vmm::map(memory, call.pass, address, bytes as u64, handle));
    cuda::[cuMemUnmap](address: CUdeviceptr, bytes: usize)
        => |call| with_memory(call, |memory| vmm::unmap(memory, call.pass, address, bytes as u64));
    cuda::[cuMemRetainAllocationHandle](found: *mut VmmHandle, address: *mut c_void)
        => |call| creating(call, found, |memory, out| out.create().map(|handle| vmm::retain(memory, handle, address as u64)));
    cuda::[cuMemExportToShareableHandle](
        found: *mut c_void, handle: VmmHandle, kind: CUmemAllocationHandleType, flags: c_ulonglong,
    ) => |call| with_memory(call, |memory| call.pass().map(|()| {
        let is_file = kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !found.is_null();
        vmm::export(memory, handle, is_file.then(|| found.cast::<c_int>().read_unaligned()));
    }));
    cuda::[cuMemImportFromShareableHandle](
        found: *mut VmmHandle, shared: *mut c_void, kind: CUmemAllocationHandleType,
    ) => |call| creating(call, found, |memory, out| out.create().map(|handle| vmm::import(memory, handle)));
    cuda::[cuMemMapArrayAsync, cuMemMapArrayAsync_ptsz](
        changes: *mut CUarrayMapInfo, count: c_uint, stream: CUstream,
    ) => |call| with_memory(call, |memory| call.pass().map(|()| {
        (0..count as usize).for_each(|index| vmm::map_array(memory, &*changes.add(index)));
    }));
}
