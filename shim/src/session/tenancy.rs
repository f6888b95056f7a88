//! This process as part of a tenant: its settings, and the GPUs whose tables it has joined. It joins
//! a GPU when it first uses it.

use crate::driver::{AnyDevice, card_bytes, device_count, is_under_mps, nvml, uuid_of};
use crate::gpu::{Gpu, HelperThread, PerGpu};
use crate::{Status, lock, threads};
use gpufrac_driver::cuda::*;
use gpufrac_policy::{Declaration, GpuUuid, Grants, MAX_GPUS};
use gpufrac_settings::Settings;
use gpufrac_table::{Folder, Member};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub struct Tenancy {
    pub settings: Settings,
    folder: Folder,
    /// Who this process is. Its limits differ by GPU, and are left empty here.
    identity: Declaration,
    pub gpus: PerGpu<Gpu>,
    joining: Mutex<()>,
    is_table_checked: AtomicBool,
    /// The number that `nvidia-smi` gives each GPU. Asking starts NVML, which takes milliseconds.
    indices: Mutex<BTreeMap<GpuUuid, Option<u32>>>,
}

impl Tenancy {
    pub fn new(settings: Settings) -> Self {
        let (folder, identity) =
            (Folder::locate(settings.dir()), gpufrac_settings::identify(&settings));
        let (gpus, joining, is_table_checked, indices) = Default::default();
        Self { settings, folder, identity, gpus, joining, is_table_checked, indices }
    }

    /// Fails if joining is sure to, so that a program learns it from `cuInit`. Takes no slot.
    pub fn check_table(&self) -> Status {
        if let Some(job) = self.settings.job_without_gpus() {
            log_once!(
                Warn,
                "Slurm job {job} has no GPU here: it asked for none, it has ended, or this \
                 container doesn't mount the node's gpufrac folder"
            );
            return Err(CUDA_ERROR_NO_DEVICE);
        }
        if !self.is_table_checked.load(Relaxed) {
            let visible = (0..device_count()).filter_map(|device| uuid_of(device).ok());
            self.folder.check_joinable(visible).map_err(unusable)?;
            self.is_table_checked.store(true, Relaxed);
        }
        Ok(())
    }

    /// Where the tenants of `gpu` meet. No choice of folder leads past the machine's grants on it.
    pub fn folder_of(&self, gpu: GpuUuid) -> Folder {
        let machines = self.settings.granting_dir.as_deref().map(|dir| Folder::locate(Some(dir)));
        let grants_gpu = |grants: Grants| grants.on(gpu).iter().next().is_some();
        let granting = machines.filter(|it| it.grants().ok().flatten().is_some_and(grants_gpu));
        granting.unwrap_or_else(|| self.folder.clone())
    }

    /// What this process declares on `uuid`. `None` if its lists or its grant leave that GPU out.
    pub fn declaration_on(
        &self,
        uuid: GpuUuid,
        handle: AnyDevice,
        grants: &Grants,
    ) -> Option<Declaration> {
        let model = self.settings.has_profile().then(|| handle.model()).flatten();
        let index = self.settings.uses_indices().then(|| self.nvidia_smi_index(uuid)).flatten();
        let gpu = (gpufrac_policy::Gpu { uuid, index }, model);
        let ours = self.settings.declare(self.identity.clone(), gpu, grants).ok();
        ours.filter(|it| !grants.leave_out(it, uuid) && self.settings.job_without_gpus().is_none())
    }

    fn nvidia_smi_index(&self, uuid: GpuUuid) -> Option<u32> {
        if let Some(&known) = lock(&self.indices).get(&uuid) {
            return known;
        }
        let _started = nvml::InitGuard::new()?;
        let index = nvml::Device::find(uuid).and_then(nvml::Device::index);
        lock(&self.indices).insert(uuid, index);
        index
    }

    /// Joins the GPU's table, unless this process has already.
    pub fn join(&self, device: CUdevice, helper: &'static HelperThread) -> Status<&'static Gpu> {
        if let Some(gpu) = self.gpus.get(device) {
            return Ok(gpu);
        }
        let (uuid, card) = (uuid_of(device)?, card_bytes(device)?);
        let Some(place) = self.gpus.place(device) else {
            log_once!(
                Error,
                "a process can use {MAX_GPUS} GPUs at most; \
                 choose among them with CUDA_VISIBLE_DEVICES"
            );
            return Err(CUDA_ERROR_INVALID_DEVICE);
        };
        let id = AnyDevice::Cuda(device).id(uuid);
        let folder = self.folder_of(uuid);
        let grants = folder.grants().map_err(unusable)?;
        let (has_daemon, grants) = (grants.is_some(), grants.unwrap_or_default());
        let Some(mut declaration) = self.declaration_on(uuid, AnyDevice::Cuda(device), &grants)
        else {
            let Declaration { owner_uid, name, .. } = &self.identity;
            let granted = grants.tenant_for(*owner_uid, Some(name));
            log_once!(
                Error,
                "tenant {} may not use {id}: its settings or its grant name other GPUs only",
                granted.unwrap_or(name)
            );
            return Err(CUDA_ERROR_DEVICE_UNAVAILABLE);
        };
        if has_daemon && !self.settings.has_limit() {
            warn_if_ungranted(&declaration, &grants);
        }
        let is_under_mps = is_under_mps(device);
        if is_under_mps && self.settings.is_limited() && declaration.limits.is_metered() {
            log_once!(
                Warn,
                "MPS is on: memory quotas hold, but launches are left alone, \
                 so compute shares and limits don't"
            );
        }
        declaration.is_under_mps = is_under_mps;

        let _alone = lock(&self.joining);
        if let Some(gpu) = place.get() {
            return Ok(gpu);
        }
        let member = Member::join(&folder, uuid, card, declaration).map_err(unusable)?;
        let snapshot = member.roster_snapshot();
        let tenant = snapshot.tenant();
        log!(
            Info,
            "tenant {} has {} and {} of the time on {id}",
            tenant.name,
            tenant.quota,
            tenant.entitled
        );
        let (is_watched, swap) = Default::default();
        let gpu =
            Gpu { device, uuid, id, card, is_under_mps, folder, member, helper, is_watched, swap };
        Ok(place.get_or_init(|| Box::leak(Box::new(gpu))))
    }

    pub fn upkeep(&self) {
        for gpu in self.gpus.iter() {
            if let Err(error) = gpu.member.upkeep() {
                log_once!(
                    Warn,
                    "limits still hold, but this process can't rejoin the table: {error}"
                );
            }
        }
    }

    /// Leaves the upkeep of each table to a thread that waits for damage. False if the upkeep has to go
    /// on every second, as it does for the neighbours of a process that takes part in swapping.
    pub fn start_watches(&self) -> bool {
        self.gpus.iter().all(|gpu| {
            let start = || threads::spawn("gpufrac-watch", Box::new(|| gpu.member.keep_watch()));
            let is_watched = !gpu.member.takes_part_in_swapping()
                && (gpu.is_watched.load(Relaxed) || start().is_ok());
            gpu.is_watched.fetch_or(is_watched, Relaxed);
            is_watched
        })
    }
}

fn unusable(error: gpufrac_table::Error) -> CUresult {
    log_once!(Error, "{error}");
    CUDA_ERROR_OPERATING_SYSTEM
}

/// A name with no limit of its own, where a daemon is at work, is most likely a misspelt grant.
fn warn_if_ungranted(ours: &Declaration, grants: &Grants) {
    let is_granted = grants.covering(ours).next().is_some();
    if ours.is_named && !is_granted {
        log_once!(
            Warn,
            "tenant {} has no grant and no limit of its own, so it may use all that grants leave; \
             check its name, or give it a grant with `gpufrac set`",
            ours.name
        );
    }
}
