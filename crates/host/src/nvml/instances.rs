//! Reading and changing a GPU's MIG instances, which takes root.

use super::outputs::{fetch, fetch_all, fetch_up_to};
use super::profiles::NO_SUCH_PROFILE;
use super::{Device, Driver, Result, unless};
use gpufrac_driver::nvml::*;
use gpufrac_policy::mig::{GpuProfile, Instance, Part, Place, Step};
use std::cmp::Reverse;
use std::ffi::c_uint;
use std::ptr::null_mut;

#[derive(Clone, Copy)]
pub struct GpuInstance<'a> {
    driver: &'a Driver,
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

/// The handles that a query lists, of which there are at most `most`.
fn handles<T>(
    most: u32,
    list: impl FnOnce(*mut *mut T, *mut c_uint) -> Result<()>,
) -> Result<Vec<*mut T>> {
    // With room to spare, since `most` may come from a table of models.
    fetch_up_to(most.max(16), list)
}

impl<'a> Device<'a> {
    pub fn gpu_instances(self, profiles: &[GpuProfile]) -> Result<Vec<GpuInstance<'a>>> {
        let Self { driver, handle: gpu } = self;
        let mut instances = Vec::new();
        for &profile in profiles {
            // SAFETY: `handles` passes room for as many as the profile can have.
            for handle in handles(profile.most, |out, count| unsafe {
                call!(driver, nvmlDeviceGetGpuInstances(gpu, profile.id, out, count))
            })? {
                // SAFETY: it fills one structure.
                let info =
                    fetch(|out| unsafe { call!(driver, nvmlGpuInstanceGetInfo(handle, out)) })?;
                let (id, start) = (info.id, info.placement.start);
                instances.push(GpuInstance { driver, handle, id, profile, start });
            }
        }
        Ok(instances)
    }

    /// A change of mode that is accepted but can't take effect stays pending, and is an error.
    pub fn set_mig_mode(self, is_enabled: bool) -> Result<()> {
        let Self { driver, handle } = self;
        let mode = if is_enabled { NVML_DEVICE_MIG_ENABLE } else { NVML_DEVICE_MIG_DISABLE };
        // SAFETY: it writes one status.
        driver
            .check(fetch(|out| unsafe { call!(driver, nvmlDeviceSetMigMode(handle, mode, out)) })?)
    }

    pub fn take(self, step: Step, profiles: &[GpuProfile]) -> Result<()> {
        let Self { driver, handle: gpu } = self;
        let missing = || driver.check(NVML_ERROR_NOT_FOUND);
        let instance_at = |start| {
            self.gpu_instances(profiles).map(|all| all.into_iter().find(|it| it.start == start))
        };
        match step {
            Step::SetMode(is_enabled) => self.set_mig_mode(is_enabled),
            Step::CreateInstance(GpuProfile { id, span, .. }, start) => {
                let (at, mut made) = (nvmlGpuInstancePlacement_t { start, size: span }, null_mut());
                // SAFETY: it reads one placement and writes one handle.
                unsafe {
                    call!(
                        driver,
                        nvmlDeviceCreateGpuInstanceWithPlacement(
                            gpu,
                            id,
                            &raw const at,
                            &raw mut made
                        )
                    )
                }
            }
            Step::DestroyInstance(_, start) => {
                instance_at(start)?.map_or_else(missing, GpuInstance::destroy)
            }
            Step::CreateDevice(place) => {
                instance_at(place.instance_start)?.map_or_else(missing, |it| it.create_part(place))
            }
            Step::DestroyDevice(place) => {
                instance_at(place.instance_start)?.map_or_else(missing, |it| it.destroy_part(place))
            }
        }
    }
}

impl GpuInstance<'_> {
    pub fn with_parts(self, parts: &[ComputeInstance]) -> Instance {
        let parts = parts.iter().map(|found| found.part).collect();
        Instance { profile: self.profile, start: self.start, parts }
    }

    fn part_profiles(self) -> Result<Vec<nvmlComputeInstanceProfileInfo_t>> {
        const ENGINES: u32 = NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED;
        let Self { driver, handle, .. } = self;
        let profile = |index| {
            // SAFETY: it fills one structure.
            fetch(|out| unsafe {
                call!(
                    driver,
                    nvmlGpuInstanceGetComputeInstanceProfileInfo(handle, index, ENGINES, out)
                )
            })
        };
        (0..NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
            .filter_map(|index| unless(&NO_SUCH_PROFILE, profile(index)).transpose())
            .collect()
    }

    pub fn compute_instances(self) -> Result<Vec<ComputeInstance>> {
        let Self { driver, handle: parent, .. } = self;
        let mut instances = Vec::new();
        for profile in self.part_profiles()? {
            // SAFETY: `handles` passes room for as many as the profile can have.
            for handle in handles(profile.instanceCount, |out, count| unsafe {
                call!(driver, nvmlGpuInstanceGetComputeInstances(parent, profile.id, out, count))
            })? {
                // SAFETY: it fills one structure.
                let info = fetch(|out| unsafe {
                    call!(driver, nvmlComputeInstanceGetInfo_v2(handle, out))
                })?;
                let width = profile.sliceCount.try_into().unwrap_or(u8::MAX);
                let part = Part { start: info.placement.start, width };
                instances.push(ComputeInstance { handle, id: info.id, part });
            }
        }
        Ok(instances)
    }

    fn create_part(self, Place { part_start: start, name, .. }: Place) -> Result<()> {
        let Self { driver, handle, .. } = self;
        let size = u32::from(name.width);
        let candidates = self.part_profiles()?.into_iter().filter(|it| it.sliceCount == size);
        // Some cards have two profiles of one width, and only the larger fills its GPU instance.
        let Some(profile) = candidates
            .min_by_key(|it| Reverse(it.multiprocessorCount * u32::from(name.is_whole())))
        else {
            return driver.check(NVML_ERROR_NOT_SUPPORTED);
        };
        let (id, mut made) = (profile.id, null_mut());
        if name.is_whole() {
            // SAFETY: it writes one handle.
            return unsafe {
                call!(driver, nvmlGpuInstanceCreateComputeInstance(handle, id, &raw mut made))
            };
        }
        // Only the driver knows a placement's size, which need not be the profile's width.
        // SAFETY: it writes a count, and with a buffer, that many entries.
        let placements = fetch_all(|out, count| unsafe {
            call!(
                driver,
                nvmlGpuInstanceGetComputeInstancePossiblePlacements(handle, id, out, count)
            )
        })?;
        let Some(at) = placements.iter().find(|at| at.start == start) else {
            return driver.check(NVML_ERROR_NOT_SUPPORTED);
        };
        // SAFETY: it reads one placement and writes one handle.
        unsafe {
            call!(
                driver,
                nvmlGpuInstanceCreateComputeInstanceWithPlacement(handle, id, at, &raw mut made)
            )
        }
    }

    fn destroy_part(self, place: Place) -> Result<()> {
        match self.compute_instances()?.iter().find(|it| it.part.start == place.part_start) {
            // SAFETY: the handle is NVML's own.
            Some(found) => unsafe { call!(self.driver, nvmlComputeInstanceDestroy(found.handle)) },
            None => self.driver.check(NVML_ERROR_NOT_FOUND),
        }
    }

    fn destroy(self) -> Result<()> {
        // SAFETY: the handle is NVML's own.
        unsafe { call!(self.driver, nvmlGpuInstanceDestroy(self.handle)) }
    }
}
