//! Power readings and limits, which belong to whole GPUs.

use crate::device::{Device, card};
use crate::prelude::*;
use crate::system::machine;

fn managed(device: Device) -> Result<usize> {
    let card = card(device)?;
    require(card.part.is_none() && !machine()?.spec().unmanaged, NOT_SUPPORTED).map(|()| card.gpu)
}

fn range(device: Device) -> Result<(u32, u32)> {
    managed(device)?;
    Ok(machine()?.power_range_mw().into_inner())
}

exports! {
    nvmlDeviceGetPowerUsage(device, out) => out.write(machine()?.power_draw_mw(managed(device)?));
    nvmlDeviceGetPowerManagementLimit | nvmlDeviceGetEnforcedPowerLimit(device, out) =>
        out.write(machine()?.power_limit_mw(managed(device)?));
    nvmlDeviceGetPowerManagementDefaultLimit(device, out) => out.write(range(device)?.1);
    nvmlDeviceGetPowerManagementLimitConstraints(device, least, most) => {
        least.write(range(device)?.0)?;
        most.write(range(device)?.1)
    };
    nvmlDeviceSetPowerManagementLimit(device, limit) => {
        let gpu = managed(device)?;
        require_privileges()?;
        machine()?.set_power_limit_mw(gpu, limit)
    };
}
