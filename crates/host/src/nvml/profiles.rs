//! The MIG profiles that a GPU offers.

use super::outputs::fetch_all;
use super::{Device, Result, none_if};
use gpufrac_policy::Bytes;
use gpufrac_policy::mig::{GpuProfile, Model, ProfileName, Variant};
use nvml_wrapper::error::NvmlError::{self, InvalidArg, NoPermission, NotSupported};
use nvml_wrapper_sys::bindings::*;

/// How a driver answers for a profile that the card lacks, or that is newer than the driver.
pub(super) const NO_SUCH_PROFILE: [NvmlError; 2] = [NotSupported, InvalidArg];
// These two are from a newer nvml.h than the -sys crate's.
const NVML_GPU_INSTANCE_PROFILE_3_SLICE_GFX: u32 = 17;
const NVML_GPU_INSTANCE_PROFILE_COUNT: u32 = 18;

impl Device<'_> {
    /// In rising order of size. A driver may keep them from ordinary users, or until MIG is on. Then
    /// they are those of the card's model, and none if that is unknown.
    pub fn profiles(&self) -> Result<Vec<GpuProfile>> {
        let listed = (0..NVML_GPU_INSTANCE_PROFILE_COUNT)
            .filter_map(|index| none_if(NO_SUCH_PROFILE, self.profile(index)).transpose());
        let mut profiles: Vec<_> = none_if([NoPermission], listed.collect())?.unwrap_or_default();
        if profiles.is_empty() {
            let (pci_id, name) = (self.pci_id()?, self.name()?);
            let model = (Model::ALL.iter().find(|model| model.device_id == pci_id))
                .or_else(|| Model::of_card(&name, self.cuda_total()?));
            profiles.extend(model.into_iter().flat_map(|model| model.profiles));
        }
        profiles.sort_by_key(|profile| profile.name);
        Ok(profiles)
    }

    fn profile(&self, index: u32) -> Result<GpuProfile> {
        let info = self.0.profile_info(index)?;
        let placements = self.placements(info.id)?;
        let memory = Bytes::mib(info.memory_size_mb);
        let slices = info.slice_count.try_into().unwrap_or(u8::MAX);
        let gigabytes = nominal_gigabytes(memory, Bytes(self.0.memory_info()?.total));
        Ok(GpuProfile {
            name: ProfileName { slices, gigabytes, variant: variant(index), width: slices },
            id: info.id,
            memory,
            multiprocessors: info.multiprocessor_count,
            max_instances: info.instance_count,
            span: placements.first().map_or(0, |placement| placement.size),
            starts: placements.iter().filter_map(|at| 1u32.checked_shl(at.start)).sum(),
        })
    }

    /// `possible_placements` always gives an empty list, in nvml-wrapper 0.13.
    fn placements(&self, id: u32) -> Result<Vec<nvmlGpuInstancePlacement_t>> {
        let (lib, handle) = self.raw();
        // SAFETY: it writes a count, and with a buffer, that many entries.
        fetch_all(|out, count| unsafe {
            call!(lib, nvmlDeviceGetGpuInstancePossiblePlacements_v2(handle, id, out, count))
        })
    }
}

fn variant(index: u32) -> Variant {
    match index {
        NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV1 | NVML_GPU_INSTANCE_PROFILE_2_SLICE_REV1 => {
            Variant::Media
        }
        NVML_GPU_INSTANCE_PROFILE_1_SLICE_ALL_ME | NVML_GPU_INSTANCE_PROFILE_2_SLICE_ALL_ME => {
            Variant::AllMedia
        }
        NVML_GPU_INSTANCE_PROFILE_1_SLICE_NO_ME | NVML_GPU_INSTANCE_PROFILE_2_SLICE_NO_ME => {
            Variant::NoMedia
        }
        NVML_GPU_INSTANCE_PROFILE_1_SLICE_GFX
        | NVML_GPU_INSTANCE_PROFILE_2_SLICE_GFX
        | NVML_GPU_INSTANCE_PROFILE_3_SLICE_GFX
        | NVML_GPU_INSTANCE_PROFILE_4_SLICE_GFX => Variant::Graphics,
        _ => Variant::Plain,
    }
}

/// The size in a profile's name: its eighths of the card's whole gigabytes. NVML gives the name
/// itself only once MIG is on, and a layout has to be checked before that.
fn nominal_gigabytes(profile: Bytes, card: Bytes) -> u16 {
    let eighths = (profile.0 * 8).div_ceil(card.0.max(1));
    ((eighths * card.0.div_ceil(1 << 30) + 4) / 8).try_into().unwrap_or(u16::MAX)
}
