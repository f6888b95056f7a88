//! The GPUs that this process has joined. It joins one when it first uses it.

use crate::session::Session;
use crate::{Status, memory};
use gpufrac_driver::cuda::*;
use gpufrac_policy::{Bytes, Declaration, GpuUuid};
use gpufrac_table::Member;
use std::sync::{Mutex, OnceLock, PoisonError};

const MAX_DEVICES: usize = 64;

pub struct Gpu {
    pub device: CUdevice,
    pub uuid: GpuUuid,
    /// Its memory, as the driver reports it.
    pub card: Bytes,
    pub member: Member,
    pub ledger: memory::Ledger,
}

/// By CUDA ordinal, which is fixed for the life of a process.
pub struct Gpus {
    joined: [OnceLock<&'static Gpu>; MAX_DEVICES],
    joining: Mutex<()>,
}

impl Default for Gpus {
    fn default() -> Self {
        Self { joined: [const { OnceLock::new() }; MAX_DEVICES], joining: Mutex::new(()) }
    }
}

impl Gpus {
    pub fn iter(&self) -> impl Iterator<Item = &'static Gpu> {
        self.joined.iter().filter_map(|gpu| gpu.get().copied())
    }
}

/// A MIG instance's own UUID, where the driver can tell it from its parent's.
pub fn uuid_of(device: CUdevice) -> Status<GpuUuid> {
    let mut uuid = CUuuid::default();
    // SAFETY: both write one `CUuuid`.
    unsafe {
        real!(cuda::cuDeviceGetUuid_v2(&raw mut uuid, device))
            .or_else(|_| real!(cuda::cuDeviceGetUuid(&raw mut uuid, device)))?;
    }
    Ok(GpuUuid(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])))
}

impl Session {
    /// The GPU of the calling thread's context.
    #[inline]
    pub fn current_gpu(&'static self) -> Status<&'static Gpu> {
        let mut device = 0;
        // SAFETY: it writes one `CUdevice`.
        unsafe { real!(cuda::cuCtxGetDevice(&raw mut device)) }?;
        self.gpu(device)
    }

    /// Joins the GPU's table if need be. Fails if this tenant may not use it.
    #[inline]
    pub fn gpu(&'static self, device: CUdevice) -> Status<&'static Gpu> {
        let place = usize::try_from(device).ok().and_then(|index| self.gpus.joined.get(index));
        let place = place.ok_or(CUDA_ERROR_INVALID_DEVICE)?;
        place.get().copied().map_or_else(|| self.join(device, place), Ok)
    }

    /// What this process declares on `uuid`. `None` if one of its lists leaves that GPU out.
    pub fn declaration_on(&self, uuid: GpuUuid) -> Option<Declaration> {
        let index = self.settings.uses_indices().then(|| memory::nvidia_smi_index(uuid)).flatten();
        let limits = self.settings.limits_on(gpufrac_policy::Gpu { uuid, index }).ok()?;
        Some(Declaration { limits, ..self.identity.clone() })
    }

    #[cold]
    fn join(
        &'static self,
        device: CUdevice,
        place: &OnceLock<&'static Gpu>,
    ) -> Status<&'static Gpu> {
        let uuid = uuid_of(device)?;
        let mut card_bytes = 0;
        // SAFETY: it writes one `usize`.
        unsafe { real!(cuda::cuDeviceTotalMem_v2(&raw mut card_bytes, device)) }?;
        let card = Bytes(card_bytes as u64);
        let unusable = |error| {
            log_once!(Error, "{error}");
            CUDA_ERROR_OPERATING_SYSTEM
        };
        let grants = self.folder.grants().map_err(unusable)?.unwrap_or_default();
        let Some(declaration) =
            self.declaration_on(uuid).filter(|ours| !grants.leave_out(ours, uuid))
        else {
            log_once!(
                Error,
                "tenant {} may not use {uuid}: its settings or its grant name other GPUs only",
                self.identity.name
            );
            return Err(CUDA_ERROR_DEVICE_UNAVAILABLE);
        };

        let _alone = self.gpus.joining.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = place.get() {
            return Ok(gpu);
        }
        let member = Member::join(&self.folder, uuid, card, declaration).map_err(unusable)?;
        let standing = member.standing();
        let tenant = standing.tenant();
        log!(
            Info,
            "tenant {} has {} and {} of the time on {uuid}",
            tenant.name,
            tenant.quota,
            tenant.entitled
        );
        let gpu = Gpu { device, uuid, card, member, ledger: memory::Ledger::default() };
        let gpu = *place.get_or_init(|| Box::leak(Box::new(gpu)));
        self.start_helper();
        Ok(gpu)
    }
}
