//! What belongs to no one GPU. A call that frees something names only its address or its handle,
//! so the records are by process, and each leads to the GPU that is charged.

mod arrays;
mod contexts;
mod graphs;
mod in_flight;
mod launches;
mod pools;
mod vmm;

pub use {arrays::*, contexts::*, graphs::*, in_flight::*, pools::*, vmm::*};

use super::gpu::{Charge, GpuMemory, GpuRef};
use crate::driver::{current_context, current_device, device_count, unless_rejected, uuid_of};
use crate::gpu::{Gpu, PerGpu};
use crate::{Status, lock};
use gpufrac_driver::cuda::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

/// Joins a GPU's table. It fails if this tenant may not use that GPU.
type Join = fn(CUdevice) -> Status<&'static Gpu>;

pub struct Memory {
    join: Join,
    pub gpus: PerGpu<GpuMemory>,
    /// This process can see one GPU only, and has joined it.
    pub(super) has_one_gpu: AtomicBool,
    pub(super) in_flight: InFlight,
    pub(super) records: Mutex<ContextRecords>,
    pub(super) arrays: Mutex<Arrays>,
    pub(super) pools: Pools,
    pub(super) vmm: Mutex<Vmm>,
    pub(super) graphs: Graphs,
    pub(super) checked: launches::Checked,
    /// The frames that calls under way have claimed room for. Threads that launch one kernel
    /// together claim its growth once.
    pub(super) pending_frames: Mutex<Vec<Frame>>,
}

impl Memory {
    pub fn new(join: Join) -> Self {
        Self {
            join,
            gpus: Default::default(),
            has_one_gpu: false.into(),
            in_flight: Default::default(),
            records: Default::default(),
            arrays: Default::default(),
            pools: Default::default(),
            vmm: Default::default(),
            graphs: Default::default(),
            checked: Default::default(),
            pending_frames: Default::default(),
        }
    }

    /// What this process holds of `device`, whose table it joins if need be.
    #[inline(always)]
    pub fn gpu(&self, device: CUdevice) -> Status<GpuRef> {
        self.gpus.get(device).map_or_else(|| Ok(self.on((self.join)(device)?)), Ok)
    }

    /// The GPU of the thread's context. With none, the driver has its own answer for the program.
    #[inline(always)]
    pub fn current_gpu(&self) -> Status<Option<GpuRef>> {
        unless_rejected(current_device())?.map(|device| self.gpu(device)).transpose()
    }

    /// What this process holds of `gpu`, which is nothing at first.
    pub fn on(&self, gpu: &'static Gpu) -> GpuRef {
        self.gpus.place(gpu.device).expect("a joined GPU has a place").get_or_init(|| {
            self.has_one_gpu.store(device_count() == 1, Relaxed);
            Box::leak(Box::new(GpuMemory::new(gpu)))
        })
    }

    /// If not, the driver has its own answer for a call that names `device`.
    pub fn is_known_to_driver(&self, device: CUdevice) -> Status<bool> {
        Ok(self.gpus.get(device).is_some() || unless_rejected(uuid_of(device))?.is_some())
    }

    /// The calling thread's context, which is on `gpu`, and the records, locked.
    #[inline]
    pub fn context(&self, gpu: GpuRef) -> (RecordId, MutexGuard<'_, ContextRecords>) {
        let handle =
            Some(current_context() as u64).filter(|&handle| handle != 0).unwrap_or(UNNAMED);
        let mut records = lock(&self.records);
        let known = records.context(handle).map(|context| context.id);
        (known.unwrap_or_else(|| records.identify(gpu, handle)), records)
    }

    /// Takes note of memory that has gone back to the card without a call of ours.
    pub(super) fn reread(&self, gpu: &GpuMemory) {
        self.pools.reread(gpu, &self.in_flight);
        self.measure_graph_cache(gpu.device, None);
        lock(&self.vmm).reread();
    }

    /// For after a synchronise, which is when pools shrink. One load if the program uses none.
    #[inline]
    pub fn reread_pools(&self) {
        if self.pools.are_used.load(Relaxed) {
            self.gpus.iter().for_each(|gpu| _ = self.pools.reread(gpu, &self.in_flight));
        }
    }

    pub fn measure_graph_cache(&self, device: CUdevice, claim: Option<Charge>) -> (u64, u64) {
        self.graphs.measure(&self.in_flight, device, claim)
    }
}
