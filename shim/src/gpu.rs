//! The GPUs that this process has joined. It joins one when it first uses it.

use crate::driver::{answered, current_device, or_if_absent};
use crate::session::Session;
use crate::{Status, memory, nvml};
use gpufrac_driver::cuda::*;
use gpufrac_policy::mig::Model;
use gpufrac_policy::{Bytes, Declaration, GpuUuid, Grants, MAX_GPUS};
use gpufrac_table::Member;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};

pub struct Gpu {
    pub device: CUdevice,
    pub uuid: GpuUuid,
    /// As `nvidia-smi -L` prints it.
    pub id: String,
    /// Its memory, as the driver reports it.
    pub card: Bytes,
    /// MPS runs its clients' kernels side by side, so no event can time one tenant's. Launches are
    /// left alone, whatever a grant or another process of the tenant says.
    pub is_under_mps: bool,
    pub member: Member,
    pub ledger: memory::Ledger,
}

/// By CUDA ordinal, which is fixed for the life of a process.
pub struct Gpus {
    joined: [OnceLock<&'static Gpu>; MAX_GPUS],
    joining: Mutex<()>,
    is_table_checked: AtomicBool,
    is_only_one_visible: AtomicBool,
}

impl Default for Gpus {
    fn default() -> Self {
        Self {
            joined: [const { OnceLock::new() }; MAX_GPUS],
            joining: Mutex::new(()),
            is_table_checked: AtomicBool::new(false),
            is_only_one_visible: AtomicBool::new(false),
        }
    }
}

impl Gpus {
    pub fn iter(&self) -> impl Iterator<Item = &'static Gpu> {
        self.joined.iter().filter_map(|gpu| gpu.get().copied())
    }

    fn place(&self, device: CUdevice) -> Option<&OnceLock<&'static Gpu>> {
        self.joined.get(usize::try_from(device).ok()?)
    }

    /// Only if this process has joined it.
    #[inline]
    pub fn get(&self, device: CUdevice) -> Option<&'static Gpu> {
        self.place(device)?.get().copied()
    }

    /// The only GPU that this process can see, once it has joined it.
    #[inline]
    pub fn only_device(&self) -> Option<CUdevice> {
        self.is_only_one_visible.load(Relaxed).then_some(0)
    }

    /// If not, the driver has its own answer for a call that names `device`.
    pub fn is_known_to_driver(&self, device: CUdevice) -> Status<bool> {
        Ok(self.get(device).is_some() || answered(uuid_of(device))?.is_some())
    }
}

/// A GPU in whichever library the program is using. The other may not be there.
#[derive(Clone, Copy)]
pub enum Handle {
    Cuda(CUdevice),
    Nvml(nvml::Device),
}

impl Handle {
    /// Its memory, as the driver reports it.
    pub fn card(self) -> Option<Bytes> {
        match self {
            Self::Cuda(device) => card_bytes(device).ok(),
            Self::Nvml(device) => device.total_and_free_bytes().map(|(total, _)| Bytes(total)),
        }
    }

    fn name(self) -> Option<String> {
        const NAME_BYTES: u8 = 96;
        let mut name = [0_u8; NAME_BYTES as usize];
        let buffer = name.as_mut_ptr().cast();
        // SAFETY: the buffer is as long as we say.
        let named = unsafe {
            match self {
                Self::Cuda(it) => ask!(cuDeviceGetName(buffer, NAME_BYTES.into(), it)),
                Self::Nvml(it) => real!(nvml::nvmlDeviceGetName(it.0, buffer, NAME_BYTES.into())),
            }
        };
        Some(named.ok().and(CStr::from_bytes_until_nul(&name).ok())?.to_str().ok()?.into())
    }

    fn model(self) -> Option<&'static Model> {
        // Half of an A100-80 has the name and size of an A100-40, and no profiles of its own.
        Model::of_card(&self.name().filter(|name| !is_mig(name))?, self.card()?)
    }

    fn id(self, uuid: GpuUuid) -> String {
        let mut id = uuid.to_string();
        if self.name().is_some_and(|name| is_mig(&name)) {
            id.replace_range(.."GPU".len(), "MIG");
        }
        id
    }
}

fn is_mig(name: &str) -> bool {
    name.contains("MIG")
}

/// A MIG instance's own UUID, where the driver can tell it from its parent's.
pub fn uuid_of(device: CUdevice) -> Status<GpuUuid> {
    let mut uuid = CUuuid::default();
    // SAFETY: both write one `CUuuid`.
    unsafe {
        or_if_absent(ask!(cuDeviceGetUuid_v2(&raw mut uuid, device)), || {
            ask!(cuDeviceGetUuid(&raw mut uuid, device))
        })?;
    }
    Ok(GpuUuid(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])))
}

/// The GPU's memory, as the driver reports it.
pub fn card_bytes(device: CUdevice) -> Status<Bytes> {
    let mut bytes = 0;
    // SAFETY: it writes one `usize`.
    unsafe { ask!(cuDeviceTotalMem_v2(&raw mut bytes, device)) }?;
    Ok(Bytes(bytes as u64))
}

pub fn is_under_mps(device: CUdevice) -> bool {
    let mut is_enabled = 0;
    // SAFETY: it writes one integer.
    let asked = unsafe {
        ask!(cuDeviceGetAttribute(&raw mut is_enabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device))
    };
    asked.is_ok() && is_enabled != 0
}

pub fn device_count() -> CUdevice {
    let mut count = 0;
    // SAFETY: it writes one integer.
    let _ = unsafe { ask!(cuDeviceGetCount(&raw mut count)) };
    count
}

fn visible_gpus() -> impl Iterator<Item = GpuUuid> {
    (0..device_count()).filter_map(|device| uuid_of(device).ok())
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

impl Session {
    /// Fails if joining is sure to, so that a program learns it from `cuInit`. Takes no slot.
    pub fn check_table(&self) -> Status {
        if !self.gpus.is_table_checked.load(Relaxed) {
            self.folder.check_joinable(visible_gpus()).map_err(unusable)?;
            self.gpus.is_table_checked.store(true, Relaxed);
        }
        Ok(())
    }

    /// The GPU of the calling thread's context.
    #[inline]
    pub fn current_gpu(&'static self) -> Status<&'static Gpu> {
        self.gpu(current_device()?)
    }

    /// Joins the GPU's table if need be. Fails if this tenant may not use it.
    #[inline]
    pub fn gpu(&'static self, device: CUdevice) -> Status<&'static Gpu> {
        self.gpus.get(device).map_or_else(|| self.join(device), Ok)
    }

    /// What this process declares on `uuid`. `None` if its lists or its grant leave that GPU out.
    pub fn declaration_on(
        &self,
        uuid: GpuUuid,
        handle: Handle,
        grants: &Grants,
    ) -> Option<Declaration> {
        let model = self.settings.has_profile().then(|| handle.model()).flatten();
        let index = self.settings.uses_indices().then(|| nvml::nvidia_smi_index(uuid)).flatten();
        let gpu = (gpufrac_policy::Gpu { uuid, index }, model);
        let ours = self.settings.declare(self.identity.clone(), gpu, grants).ok();
        ours.filter(|ours| !grants.leave_out(ours, uuid))
    }

    #[cold]
    #[inline(never)]
    fn join(&'static self, device: CUdevice) -> Status<&'static Gpu> {
        let (uuid, card) = (uuid_of(device)?, card_bytes(device)?);
        let Some(place) = self.gpus.place(device) else {
            log_once!(
                Error,
                "a process can use {MAX_GPUS} GPUs at most; \
                 choose among them with CUDA_VISIBLE_DEVICES"
            );
            return Err(CUDA_ERROR_INVALID_DEVICE);
        };
        let id = Handle::Cuda(device).id(uuid);
        let folder = self.folder_of(uuid);
        let grants = folder.grants().map_err(unusable)?;
        let (has_daemon, grants) = (grants.is_some(), grants.unwrap_or_default());
        let Some(mut declaration) = self.declaration_on(uuid, Handle::Cuda(device), &grants) else {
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

        let _alone = self.gpus.joining.lock().unwrap_or_else(PoisonError::into_inner);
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
        let ledger = memory::Ledger::default();
        let gpu = Gpu { device, uuid, id, card, is_under_mps, member, ledger };
        let gpu = *place.get_or_init(|| Box::leak(Box::new(gpu)));
        self.gpus.is_only_one_visible.store(device_count() == 1, Relaxed);
        self.start_helper();
        Ok(gpu)
    }
}
