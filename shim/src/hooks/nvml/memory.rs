//! NVML's memory queries, which give the same total and free bytes as CUDA's.

use super::lifetime::if_started;
use super::view::view_of;
use crate::session::TenantView;
use gpufrac_driver::nvml::*;

hooks! {
    nvml::[nvmlDeviceGetMemoryInfo](device: nvmlDevice_t, memory: *mut nvmlMemory_t)
        => |call| if_started(call, &|| call.pass().map(|()| shrink(device, &mut *memory)));
    nvml::[nvmlDeviceGetMemoryInfo_v2](device: nvmlDevice_t, memory: *mut nvmlMemory_v2_t)
        => |call| if_started(call, &|| call.pass().map(|()| shrink_v2(device, &mut *memory)));
}

/// In this version `used` is everything that isn't free.
fn shrink(device: nvmlDevice_t, memory: &mut nvmlMemory_t) {
    if let Some(TenantView { info, .. }) = view_of(device) {
        let (total, free) = (info.total.0, info.free_of(memory.free));
        *memory = nvmlMemory_t { total, free, used: total.saturating_sub(free) };
    }
}

/// `reserved` is the part of the quota that others have taken, on an overcommitted card.
fn shrink_v2(device: nvmlDevice_t, memory: &mut nvmlMemory_v2_t) {
    if let Some(TenantView { info, .. }) = view_of(device) {
        let (total, free) = (info.total.0, info.free_of(memory.free));
        let used = info.used.0.min(total);
        let reserved = (total - used).saturating_sub(free);
        *memory = nvmlMemory_v2_t { total, reserved, free, used, ..*memory };
    }
}
