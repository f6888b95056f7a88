//! Which tenant's view of a GPU an NVML query gets.

use crate::driver::{AnyDevice, nvml};
use crate::memory;
use crate::session::{Session, TenantView};
use gpufrac_driver::nvml::*;

/// `None` if the program is to get NVML's own answer.
pub fn view_of(device: nvmlDevice_t) -> Option<TenantView> {
    let (Session { tenancy, memory, .. }, device) = (Session::get().ok()??, nvml::Device(device));
    // One that is only kept out of grants may be the administrator's `nvidia-smi`.
    let uuid = tenancy.settings.is_limited().then(|| device.uuid())??;
    let joined = memory.gpus.iter().find(|gpu| gpu.uuid == uuid);
    // No tenant has a quota on it. NVML gives the sum over its MIG devices, to root only.
    if joined.is_none() && device.is_in_mig_mode() {
        return None;
    }
    let own_info = joined.and_then(|gpu| memory::info(memory, gpu));
    let view = TenantView::new(tenancy, uuid, joined.map(|gpu| gpu.card), AnyDevice::Nvml(device))?;
    Some(TenantView { info: own_info.unwrap_or(view.info), ..view })
}
