//! One GPU's MIG state, as far as this user may see it.

use crate::nvml::{Device, MigDevice, MigMode, Nvml, none_if};
use anyhow::{Context, Result, bail};
use gpufrac_policy::mig::{Counts, GpuProfile, Instance, Layout, Model, Place, count};
use gpufrac_policy::{GpuUuid, Grant, TenantName};
use nvml_wrapper::error::NvmlError::NoPermission;
use std::collections::BTreeSet;

#[derive(Clone, Debug, Default)]
pub struct MigGpu {
    pub index: u32,
    pub id: String,
    pub name: String,
    pub pci_id: u32,
    /// `None` if it has no MIG.
    pub mode: Option<MigMode>,
    pub profiles: Vec<GpuProfile>,
    pub devices: Vec<MigDevice>,
    /// The processes on the whole GPU, while MIG is off.
    pub pids: Vec<u32>,
    /// Empty until [`Granted::annotate`] sets it.
    granted: Granted,
    /// `None` where the driver shows it to root only.
    pub layout: Option<Layout>,
    /// Each GPU instance's id and start.
    pub instance_starts: Vec<(u32, u32)>,
    /// By the ids of the GPU instance and the compute instance.
    places: Vec<((u32, u32), Place)>,
}

/// Which tenant has a grant on which GPU or MIG device, whether or not a daemon runs. A change of
/// layout could leave one without its device.
#[derive(Clone, Debug, Default)]
pub struct Granted(BTreeSet<(GpuUuid, TenantName)>);

impl Granted {
    pub fn of(grants: impl Iterator<Item = Grant>) -> Self {
        Self(grants.map(|grant| (grant.gpu, grant.name)).collect())
    }

    pub fn annotate(&self, gpus: &mut [MigGpu]) {
        gpus.iter_mut().for_each(|gpu| gpu.granted = self.clone());
    }
}

pub fn survey(nvml: &Nvml) -> Result<Vec<MigGpu>> {
    let session = nvml.session()?;
    let read = |(index, gpu)| MigGpu::read(index, gpu).with_context(|| format!("GPU {index}"));
    session.gpus()?.into_iter().map(read).collect()
}

/// Leaves out the GPUs that can't be read, so that a failed one keeps no job from the others.
pub fn survey_working(nvml: &Nvml) -> Result<Vec<MigGpu>> {
    let session = nvml.session()?;
    let read = |index| MigGpu::read(index, session.gpu(index).ok()?).ok();
    Ok((0..session.count()?).filter_map(read).collect())
}

impl MigGpu {
    /// A card of this model as it leaves the factory.
    pub fn of_model(index: u32, model: &Model) -> Self {
        Self {
            index,
            name: model.name.into(),
            pci_id: model.device_id,
            mode: Some(MigMode::default()),
            profiles: model.profiles.into(),
            layout: Some(Layout::bare(false)),
            ..Self::default()
        }
    }

    pub(super) fn read(index: u32, gpu: Device) -> crate::nvml::Result<Self> {
        let (id, name, pci_id, mode) = (gpu.id()?, gpu.name()?, gpu.pci_id()?, gpu.mig_mode()?);
        let layout = Some(Layout::bare(false));
        let mut found = Self { index, id, name, pci_id, mode, layout, ..Self::default() };
        let Some(mode) = mode else { return Ok(found) };
        found.profiles = gpu.profiles()?;
        if mode.is_enabled {
            found.devices = gpu.mig_devices()?;
            let layout = none_if([NoPermission], found.read_layout(&gpu))?;
            // Instances are listed by profile, so without profiles nothing is known of them.
            found.layout = layout.filter(|_| !found.profiles.is_empty());
        } else {
            found.pids = gpu.pids()?;
        }
        Ok(found)
    }

    fn read_layout(&mut self, gpu: &Device) -> crate::nvml::Result<Layout> {
        let mut layout = Layout::bare(true);
        for found in gpu.gpu_instances(&self.profiles)? {
            let computes = found.compute_instances()?;
            let parts = computes.iter().map(|it| it.part).collect();
            let instance = Instance { profile: found.profile, start: found.start, parts };
            self.instance_starts.push((found.id, found.start));
            self.places.extend(computes.iter().map(|it| (found.id, it.id)).zip(instance.places()));
            layout.instances.push(instance);
        }
        layout.sort();
        for nth in 0..self.devices.len() {
            let place = self.place_of(&self.devices[nth]);
            self.devices[nth].name = place.map(|place| place.name).or(self.devices[nth].name);
        }
        Ok(layout)
    }

    pub fn identify(&self) -> (u32, &str) {
        (self.index, &self.id)
    }

    pub fn is_enabled(&self) -> bool {
        self.mode.is_some_and(|mode| mode.is_enabled)
    }

    pub fn is_pending(&self) -> bool {
        self.mode.is_some_and(|mode| mode.is_pending)
    }

    pub fn place_of(&self, device: &MigDevice) -> Option<Place> {
        let ids = (device.gpu_instance, device.compute_instance);
        self.places.iter().find(|(own, _)| *own == ids).map(|(_, place)| *place)
    }

    /// Those with a grant on the GPU or device with this UUID.
    pub fn tenants_of(&self, id: &str) -> impl Iterator<Item = &TenantName> {
        let uuid = id.parse().ok();
        self.granted.0.iter().filter(move |(on, _)| Some(*on) == uuid).map(|(_, name)| name)
    }

    pub fn counts(&self) -> Counts {
        let seen = || count(self.devices.iter().filter_map(|device| device.name));
        self.layout.as_ref().map_or_else(seen, Layout::counts)
    }

    /// The layout, for planning a change.
    pub fn changeable(&self) -> Result<&Layout> {
        let Self { index, name, .. } = self;
        match (self.mode, &self.layout) {
            (None, _) => bail!(
                "GPU {index} ({name}) has no MIG; `gpufrac run --profile` gives a MIG-sized slice \
                 of any GPU"
            ),
            (_, None) => {
                bail!("only root may see and change GPU {index}'s instances; run it as root")
            }
            (_, Some(layout)) => Ok(layout),
        }
    }
}
