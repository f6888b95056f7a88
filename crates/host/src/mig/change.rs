//! A planned change to one GPU.

use super::MigGpu;
use super::explain::{describe_process, refusal};
use crate::nvml::MigDevice;
use anyhow::{Result, ensure};
use gpufrac_policy::mig::{Counts, Layout, Place, PlanError, Step};

#[derive(Clone, Debug)]
pub struct Change {
    pub gpu: MigGpu,
    pub target: Layout,
}

impl MigGpu {
    pub fn change_to(&self, target: Layout) -> Change {
        Change { gpu: self.clone(), target }
    }

    /// Turning MIG on keeps any instances that there are.
    pub fn with_mode(&self, is_enabled: bool) -> Result<Change> {
        if self.is_enabled() == is_enabled && !self.is_pending() {
            return Ok(self.unchanged());
        }
        let current = self.changeable()?;
        let is_kept = is_enabled && current.is_enabled;
        Ok(self.change_to(if is_kept { current.clone() } else { Layout::bare(is_enabled) }))
    }

    /// With these devices and no others.
    pub fn with_exactly(&self, wanted: &Counts) -> Result<Change> {
        if self.layout.is_none() && !self.is_pending() && self.counts() == *wanted {
            return Ok(self.unchanged());
        }
        let planned = self.changeable()?.becoming(&self.profiles, wanted, &self.busy_places());
        self.planned(wanted, planned)
    }

    /// With these devices beside those that it has, which stay where they are.
    pub fn with_more(&self, wanted: &Counts) -> Result<Change> {
        self.planned(wanted, self.changeable()?.adding(&self.profiles, wanted))
    }

    fn planned(&self, wanted: &Counts, planned: Result<Layout, PlanError>) -> Result<Change> {
        ensure!(
            wanted.is_empty() || !self.profiles.is_empty(),
            "the driver lists GPU {}'s profiles only to root, or only once MIG is on; run \
             `gpufrac mig enable` as root first",
            self.index
        );
        planned.map(|target| self.change_to(target)).map_err(|why| refusal(self, wanted, &why))
    }

    fn unchanged(&self) -> Change {
        self.change_to(self.layout.clone().unwrap_or(Layout::bare(true)))
    }

    /// The planner keeps as many of these entries as it can. A device that is in use has enough of
    /// them to outweigh all the devices that only have a grant.
    fn busy_places(&self) -> Vec<Place> {
        let entries = |device: &MigDevice| {
            let count = match device.pids.is_empty() {
                true => self.tenants_of(&device.id).take(1).count(),
                false => self.devices.len(),
            };
            Some(std::iter::repeat_n(self.place_of(device)?, count))
        };
        self.devices.iter().filter_map(entries).flatten().collect()
    }
}

impl Change {
    pub fn steps(&self) -> Vec<Step> {
        let Some(current) = &self.gpu.layout else { return Vec::new() };
        // Otherwise the next reset would undo the layout.
        let is_cancelled = self.gpu.is_pending() && current.is_enabled == self.target.is_enabled;
        let cancellation = is_cancelled.then_some(Step::SetMode(current.is_enabled));
        cancellation.into_iter().chain(current.steps_to(&self.target)).collect()
    }

    pub fn lines(&self) -> Vec<String> {
        self.steps().iter().map(|step| format!("GPU {}: {step}", self.gpu.index)).collect()
    }

    pub fn changes_mode(&self) -> bool {
        self.gpu.is_enabled() != self.target.is_enabled
    }

    /// A line for each process that is in the way.
    pub fn blockers(&self) -> Vec<String> {
        let MigGpu { index, pids, .. } = &self.gpu;
        let on_gpu = pids.iter().filter(|_| self.changes_mode());
        let mut lines: Vec<_> =
            on_gpu.map(|pid| format!("{} uses GPU {index}", describe_process(*pid))).collect();
        for (device, what) in self.destroyed() {
            let uses = |pid: &u32| format!("{} uses {what}", describe_process(*pid));
            lines.extend(device.pids.iter().map(uses));
        }
        lines
    }

    /// A line for each grant whose GPU or device would be gone.
    pub fn stranded(&self) -> Vec<String> {
        let gpu = &self.gpu;
        let is_cut_up = self.changes_mode() && self.target.is_enabled;
        let whole = is_cut_up.then(|| (&gpu.id, format!("GPU {}", gpu.index)));
        let lost = self.destroyed().map(|(device, what)| (&device.id, what)).chain(whole);
        let lines = lost.flat_map(|(id, what)| {
            gpu.tenants_of(id).map(move |name| format!("tenant {name} has a grant on {what}"))
        });
        lines.collect()
    }

    /// The devices that go, each with its description.
    fn destroyed(&self) -> impl Iterator<Item = (&MigDevice, String)> {
        self.gpu.devices.iter().filter_map(|device| {
            let place = self.gpu.place_of(device).filter(|it| !self.target.has(*it))?;
            Some((device, format!("{} on GPU {} ({})", place.name, self.gpu.index, device.id)))
        })
    }
}
