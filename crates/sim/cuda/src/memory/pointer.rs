//! What an address is.

use super::Kind;
use crate::prelude::*;

/// Writes one attribute. An unknown address gets zeros, and `false`.
fn get(
    driver: &Driver,
    attribute: CUpointer_attribute,
    out: Ptr<c_void>,
    address: CUdeviceptr,
) -> Result<bool> {
    let found = driver.memory.find(address);
    let wide = |value: Option<u64>| out.cast().write(value.unwrap_or(0));
    let narrow = |value: Option<u32>| out.cast().write(value.unwrap_or(0));
    let (start, allocation) = found.unzip();
    let is =
        |test: fn(&Kind) -> bool| allocation.map(|allocation| u32::from(test(&allocation.kind)));
    let on_host = allocation.map(|allocation| allocation.device.is_none());
    match attribute {
        CU_POINTER_ATTRIBUTE_CONTEXT => {
            wide(allocation.and_then(|known| known.context).map(Ptr::address))
        }
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE => {
            narrow(on_host.map(|host| if host { CU_MEMORYTYPE_HOST } else { CU_MEMORYTYPE_DEVICE }))
        }
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER => wide(found.map(|_| address)),
        CU_POINTER_ATTRIBUTE_HOST_POINTER => {
            wide((on_host == Some(true) || driver.memory.is_managed(address)).then_some(address))
        }
        CU_POINTER_ATTRIBUTE_BUFFER_ID | CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID => {
            wide(allocation.map(|known| known.unique_id))
        }
        CU_POINTER_ATTRIBUTE_IS_MANAGED => narrow(is(|kind| matches!(kind, Kind::Managed))),
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => {
            narrow(is(|kind| matches!(kind, Kind::Device)))
        }
        CU_POINTER_ATTRIBUTE_MAPPED => narrow(is(|_| true)),
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS | CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE => {
            narrow(None)
        }
        CU_POINTER_ATTRIBUTE_ACCESS_FLAGS => {
            narrow(found.map(|_| CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE))
        }
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => {
            let of_context = allocation.and_then(|known| driver.contexts.find(known.context?));
            let device = allocation
                .map(|known| known.device.or(of_context.map(|owner| owner.device)).unwrap_or(0));
            // -2 is the header's CU_DEVICE_INVALID.
            out.cast::<i32>().write(device.unwrap_or(-2))
        }
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR | CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR => {
            wide(start)
        }
        CU_POINTER_ATTRIBUTE_RANGE_SIZE | CU_POINTER_ATTRIBUTE_MAPPING_SIZE => {
            wide(allocation.map(|known| known.bytes))
        }
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => {
            wide(allocation.and_then(|known| match known.kind {
                Kind::Pool(pool) => Some(pool.address()),
                _ => None,
            }))
        }
        _ => return Err(INVALID_VALUE),
    }?;
    Ok(found.is_some())
}

fn get_several(
    attributes: &[CUpointer_attribute],
    outs: Ptr<*mut c_void>,
    address: CUdeviceptr,
) -> Result {
    let driver = lock()?;
    let mut attributes = attributes.iter().enumerate();
    attributes.try_for_each(|(nth, &attribute)| {
        get(&driver, attribute, outs.at(nth).follow()?, address).map(drop)
    })
}

fn get_range(start_out: Ptr<CUdeviceptr>, bytes_out: Ptr<usize>, address: CUdeviceptr) -> Result {
    let driver = lock()?;
    let (start, allocation) = driver.memory.find(address).ok_or(NOT_FOUND)?;
    start_out.offer(start);
    bytes_out.offer(allocation.bytes.try_into()?);
    Ok(())
}

exports! {
    cuPointerGetAttribute(out, which, address) => {
        require(get(&*lock()?, which, out, address)?, INVALID_VALUE)?;
        require(which != CU_POINTER_ATTRIBUTE_HOST_POINTER || out.cast::<u64>().read()? != 0, INVALID_VALUE)
    };
    cuPointerGetAttributes(count, which, outs, address) =>
        get_several(&which.read_all(count as usize)?, outs, address);
    cuMemGetAddressRange_v2(start, bytes, address) => get_range(start, bytes, address);
}
