//! A tenant's GPU, as seen by a process that need not have joined it. Looking takes no slot.

use super::Device;
use crate::gpu::Handle;
use crate::memory::{self, Figures};
use crate::session::Session;
use gpufrac_driver::nvml::nvmlDevice_t;
use gpufrac_policy::{Bytes, GpuUuid, Mode, Roster};
use gpufrac_table::{ProcessSnapshot, TenantSnapshot};

pub struct View {
    pub uuid: GpuUuid,
    pub figures: Figures,
    /// The tenant's processes whose PIDs mean something to this one.
    pub(super) processes: Vec<ProcessSnapshot>,
    pub(super) gpu_time_ns: u64,
}

impl View {
    /// `None` if the program is to get NVML's own answer.
    pub(super) fn of(device: nvmlDevice_t) -> Option<Self> {
        let (session, device) = (Session::get().ok()??, Device(device));
        // One that is only kept out of grants may be the administrator's `nvidia-smi`.
        let uuid = session.settings.is_limited().then(|| device.uuid())??;
        let joined = session.gpus.iter().find(|gpu| gpu.uuid == uuid);
        // No tenant has a quota on it. NVML gives the sum over its MIG devices, to root only.
        if joined.is_none() && device.is_divided() {
            return None;
        }
        let own_figures = joined.and_then(|gpu| memory::figures(session, gpu));
        let view = Self::new(session, uuid, joined.map(|gpu| gpu.card), Handle::Nvml(device))?;
        Some(Self { figures: own_figures.unwrap_or(view.figures), ..view })
    }

    /// `card` is the GPU's memory as CUDA reports it. Failing that it is what the table says, and
    /// failing that what `handle` does. `None` in `observe` mode.
    pub fn new(
        session: &'static Session,
        uuid: GpuUuid,
        card: Option<Bytes>,
        handle: Handle,
    ) -> Option<Self> {
        let folder = session.folder_of(uuid);
        let grants = folder.grants().ok().flatten().unwrap_or_default();
        let ours = session.declaration_on(uuid, handle, &grants);
        let look = |card| folder.snapshot(uuid, card, &grants, ours.as_ref()).ok();
        let mut snapshot = look(card);
        let mut card = snapshot.as_ref().map(|it| it.card).filter(|card| card.0 > 0).or(card);
        if card.is_none() {
            card = handle.card();
            snapshot = look(card);
        }
        let card = card.unwrap_or_default();
        let empty = |total, free| {
            let figures = Figures { total, used: Bytes(0), free };
            Self { uuid, figures, processes: Vec::new(), gpu_time_ns: 0 }
        };
        // A GPU that the tenant may not use keeps its size, which tools divide by, and has no room.
        let Some(ours) = &ours else { return Some(empty(card, Bytes(0))) };
        let Some(snapshot) = snapshot else {
            // The table can't be read, which never means unlimited.
            let roster = Roster::new(uuid, card, &grants, [(0, ours)]);
            let quota = roster.budgets(roster.tenant_of(0)?, ours).first()?.quota;
            return Some(empty(quota, quota));
        };

        let TenantSnapshot { tenant, used, gpu_time_ns, processes, .. } =
            snapshot.tenants.first()?;
        let free = snapshot.free.unwrap_or_default();
        (tenant.limits.mode() == Mode::Enforce).then(|| Self {
            uuid,
            figures: Figures { total: tenant.quota, used: *used, free },
            processes: processes.iter().filter(|it| it.shares_pid_namespace).cloned().collect(),
            gpu_time_ns: *gpu_time_ns,
        })
    }

    pub(super) fn has(&self, pid: u32) -> bool {
        self.processes.iter().any(|process| process.pid == pid)
    }
}
