//! A GPU whose table this process has joined: all that memory and compute have in common.

use gpufrac_driver::cuda::*;
use gpufrac_policy::{Bytes, GpuUuid, MAX_GPUS};
use gpufrac_table::{Folder, Member};
use std::sync::OnceLock;
use std::thread::Thread;

/// Set once the helper thread has been started. `None` if it couldn't be.
pub type HelperThread = OnceLock<Option<Thread>>;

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
    /// Where its table is.
    pub folder: Folder,
    pub member: Member,
    pub helper: &'static HelperThread,
}

impl Gpu {
    /// Makes the helper thread run its ticks now, and so learn when they next want to run.
    pub fn wake_helper(&self) {
        self.helper.get().into_iter().flatten().for_each(Thread::unpark);
    }
}

/// One `T` for each joined GPU, by CUDA ordinal, which is fixed for the life of a process.
pub struct PerGpu<T: 'static>([OnceLock<&'static T>; MAX_GPUS]);

impl<T> Default for PerGpu<T> {
    fn default() -> Self {
        Self([const { OnceLock::new() }; MAX_GPUS])
    }
}

impl<T> PerGpu<T> {
    pub fn iter(&self) -> impl Iterator<Item = &'static T> {
        self.0.iter().filter_map(|gpu| gpu.get().copied())
    }

    pub fn place(&self, device: CUdevice) -> Option<&OnceLock<&'static T>> {
        self.0.get(usize::try_from(device).ok()?)
    }

    #[inline]
    pub fn get(&self, device: CUdevice) -> Option<&'static T> {
        self.place(device)?.get().copied()
    }
}
