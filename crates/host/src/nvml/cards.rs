//! What programs can run on: whole GPUs, and the MIG devices of GPUs in MIG mode.

use super::mig_devices::profile_in;
use super::{Device, GpuProcess, Nvml, none_if};
use anyhow::{Context, Result, anyhow};
use gpufrac_policy::mig::ProfileName;
use gpufrac_policy::{Bytes, Gpu, GpuUuid};
use nvml_wrapper::error::NvmlError::{self, GpuLost, InsufficientPower, IrqIssue, ResetRequired};

/// A GPU that answers with one of these can't be used until somebody has seen to it.
const FAILED: [NvmlError; 4] = [GpuLost, ResetRequired, InsufficientPower, IrqIssue];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    /// Its number in `nvidia-smi`. MIG devices have their GPU's, so only `uuid` tells them apart.
    pub index: u32,
    /// A MIG device's number under its GPU in `nvidia-smi -L`.
    pub mig_number: Option<u32>,
    /// The id of the GPU instance that holds a MIG device.
    pub gpu_instance: Option<u32>,
    pub uuid: GpuUuid,
    /// The UUID as `CUDA_VISIBLE_DEVICES` takes it, which may start with `MIG-`.
    pub id: String,
    pub name: String,
    /// The total that CUDA reports. `None` where NVML can't say, as with unified memory.
    pub memory: Option<Bytes>,
}

impl Card {
    pub fn gpu(&self) -> Gpu {
        Gpu { uuid: self.uuid, index: Some(self.index) }
    }

    /// `None` for a whole GPU.
    pub fn mig_profile(&self) -> Option<ProfileName> {
        profile_in(&self.name)
    }

    /// Whether they are two compute instances of one GPU instance. Each reports all of its memory.
    pub fn shares_memory_with(&self, other: &Self) -> bool {
        self.gpu_instance.is_some()
            && (self.index, self.gpu_instance) == (other.index, other.gpu_instance)
            && self.uuid != other.uuid
    }

    fn read(index: u32, mig_number: Option<u32>, device: Device) -> super::Result<Result<Self>> {
        let (id, name) = (device.id()?, device.name().unwrap_or_default());
        let memory = device.cuda_total();
        let gpu_instance = mig_number.map(|_| device.gpu_instance_id()).transpose()?;
        let uuid = id.parse().map_err(|_| anyhow!("NVML gives {id:?} as a UUID"));
        Ok(uuid.map(|uuid| Self { index, mig_number, gpu_instance, uuid, id, name, memory }))
    }
}

impl Nvml {
    /// Leaves out GPUs that have failed, and what this process may not open, as under a device cgroup.
    ///
    /// A process that keeps running has to call this every second or two: MIG devices come and go,
    /// and this is how it learns that it has to close a GPU.
    pub fn cards(&self) -> Result<Vec<Card>> {
        let mut session = self.session()?;
        let (mut cards, mut is_any_pending) = (Vec::new(), false);
        for index in 0..session.count()? {
            let Ok(gpu) = session.gpu(index) else { continue };
            let on_gpu = gpu.mig_mode().and_then(|mode| {
                is_any_pending |= mode.is_some_and(|mode| mode.is_pending);
                match mode.is_some_and(|mode| mode.is_enabled) {
                    true => gpu
                        .each_mig_device(|number, device| Card::read(index, Some(number), device)),
                    false => Ok(vec![Card::read(index, None, gpu)?]),
                }
            });
            let on_gpu = none_if(FAILED, on_gpu).with_context(|| format!("GPU {index}"))?;
            cards.extend(on_gpu.unwrap_or_default());
        }
        session.0.is_mode_pending = is_any_pending;
        cards.into_iter().collect()
    }

    /// `None` where NVML can't say.
    pub fn free_memory(&self, gpu: GpuUuid) -> Option<Bytes> {
        let card = self.cards().ok()?.into_iter().find(|card| card.uuid == gpu)?;
        self.session().ok()?.device(&card.id).ok()?.free_memory()
    }

    pub fn processes(&self, card: &Card) -> Result<Vec<GpuProcess>> {
        Ok(self.session()?.device(&card.id)?.processes()?)
    }
}
