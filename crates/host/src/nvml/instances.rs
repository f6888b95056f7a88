//! Reading and changing a GPU's MIG instances, which takes root. `nvml_wrapper` has no instances.

use super::outputs::{fetch, fetch_all, fetch_up_to};
use super::profiles::NO_SUCH_PROFILE;
use super::{Device, Result, none_if};
use gpufrac_policy::mig::{GpuProfile, Part, Place, Step};
use nvml_wrapper::error::NvmlError::{NotFound, NotSupported};
use nvml_wrapper::error::nvml_try;
use nvml_wrapper_sys::bindings::*;
use std::cmp::Reverse;
use std::ptr::null_mut;

#[derive(Clone, Copy)]
pub struct GpuInstance<'a> {
    lib: &'a NvmlLib,
    handle: nvmlGpuInstance_t,
    pub id: u32,
    pub profile: GpuProfile,
    pub start: u32,
}

#[derive(Clone, Copy)]
pub struct ComputeInstance {
    handle: nvmlComputeInstance_t,
    pub id: u32,
    pub part: Part,
}

/// This is from a newer nvml.h than the -sys crate's.
const NVML_COMPUTE_INSTANCE_PROFILE_COUNT: u32 = 9;
/// Lists of instances get room to spare, since a profile's count may come from a table of models.
const MIN_CAPACITY: u32 = 16;

impl<'a> Device<'a> {
    pub fn gpu_instances(&self, profiles: &[GpuProfile]) -> Result<Vec<GpuInstance<'a>>> {
        let (lib, gpu) = self.raw();
        let mut instances = Vec::new();
        for &profile in profiles {
            let capacity = profile.max_instances.max(MIN_CAPACITY);
            // SAFETY: there is room for as many as the profile can have.
            for handle in fetch_up_to(capacity, |out, count| unsafe {
                call!(lib, nvmlDeviceGetGpuInstances(gpu, profile.id, out, count))
            })? {
                // SAFETY: it fills one structure.
                let info = fetch(|out| unsafe { call!(lib, nvmlGpuInstanceGetInfo(handle, out)) })?;
                let (id, start) = (info.id, info.placement.start);
                instances.push(GpuInstance { lib, handle, id, profile, start });
            }
        }
        Ok(instances)
    }

    pub fn apply(&self, step: Step, profiles: &[GpuProfile]) -> Result<()> {
        let (lib, gpu) = self.raw();
        let instance_at = |start| -> Result<GpuInstance> {
            let found = self.gpu_instances(profiles)?.into_iter().find(|it| it.start == start);
            Ok(found.ok_or(NotFound)?)
        };
        match step {
            // A change of mode that is accepted but can't take effect stays pending, and is an error.
            Step::SetMode(is_enabled) => Ok(nvml_try(self.0.set_mig_mode(is_enabled)?)?),
            Step::CreateInstance(GpuProfile { id, span, .. }, start) => {
                let at = &nvmlGpuInstancePlacement_t { start, size: span };
                // SAFETY: it reads one placement and writes one handle.
                fetch(|out| unsafe {
                    call!(lib, nvmlDeviceCreateGpuInstanceWithPlacement(gpu, id, at, out))
                })
                .map(drop)
            }
            Step::DestroyInstance(_, start) => {
                let handle = instance_at(start)?.handle;
                // SAFETY: the handle is NVML's own.
                unsafe { call!(lib, nvmlGpuInstanceDestroy(handle)) }
            }
            Step::CreateDevice(place) => instance_at(place.instance_start)?.create_part(place),
            Step::DestroyDevice(place) => instance_at(place.instance_start)?.destroy_part(place),
        }
    }
}

impl GpuInstance<'_> {
    fn part_profiles(self) -> Result<Vec<nvmlComputeInstanceProfileInfo_t>> {
        const ENGINES: u32 = NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED;
        let Self { lib, handle, .. } = self;
        let profile = |index| {
            // SAFETY: it fills one structure.
            fetch(|out| unsafe {
                call!(
                    lib,
                    nvmlGpuInstanceGetComputeInstanceProfileInfo(handle, index, ENGINES, out)
                )
            })
        };
        (0..NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
            .filter_map(|index| none_if(NO_SUCH_PROFILE, profile(index)).transpose())
            .collect()
    }

    pub fn compute_instances(self) -> Result<Vec<ComputeInstance>> {
        let Self { lib, handle: parent, .. } = self;
        let mut instances = Vec::new();
        for profile in self.part_profiles()? {
            let capacity = profile.instanceCount.max(MIN_CAPACITY);
            // SAFETY: there is room for as many as the profile can have.
            for handle in fetch_up_to(capacity, |out, count| unsafe {
                call!(lib, nvmlGpuInstanceGetComputeInstances(parent, profile.id, out, count))
            })? {
                // SAFETY: it fills one structure.
                let info =
                    fetch(|out| unsafe { call!(lib, nvmlComputeInstanceGetInfo_v2(handle, out)) })?;
                let width = profile.sliceCount.try_into().unwrap_or(u8::MAX);
                let part = Part { start: info.placement.start, width };
                instances.push(ComputeInstance { handle, id: info.id, part });
            }
        }
        Ok(instances)
    }

    fn create_part(self, Place { part_start: start, name, .. }: Place) -> Result<()> {
        let Self { lib, handle, .. } = self;
        let size = u32::from(name.width);
        let candidates = self.part_profiles()?.into_iter().filter(|it| it.sliceCount == size);
        // Some cards have two profiles of one width, and only the larger fills its GPU instance.
        let profile = candidates
            .min_by_key(|it| Reverse(it.multiprocessorCount * u32::from(name.is_whole())))
            .ok_or(NotSupported)?;
        let (id, mut made) = (profile.id, null_mut());
        if name.is_whole() {
            // SAFETY: it writes one handle.
            return unsafe {
                call!(lib, nvmlGpuInstanceCreateComputeInstance(handle, id, &raw mut made))
            };
        }
        // Only the driver knows a placement's size, which need not be the profile's width.
        // SAFETY: it writes a count, and with a buffer, that many entries.
        let placements = fetch_all(|out, count| unsafe {
            call!(lib, nvmlGpuInstanceGetComputeInstancePossiblePlacements(handle, id, out, count))
        })?;
        let at = placements.iter().find(|at| at.start == start).ok_or(NotSupported)?;
        // SAFETY: it reads one placement and writes one handle.
        unsafe {
            call!(
                lib,
                nvmlGpuInstanceCreateComputeInstanceWithPlacement(handle, id, at, &raw mut made)
            )
        }
    }

    fn destroy_part(self, place: Place) -> Result<()> {
        let parts = self.compute_instances()?;
        let found = parts.iter().find(|it| it.part.start == place.part_start).ok_or(NotFound)?;
        // SAFETY: the handle is NVML's own.
        unsafe { call!(self.lib, nvmlComputeInstanceDestroy(found.handle)) }
    }
}
