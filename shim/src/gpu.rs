//! A GPU whose table this process has joined: all that memory, compute and swapping have in common.

use crate::driver::nvml;
use crate::lock;
use gpufrac_driver::cuda::*;
use gpufrac_policy::swap::{Activity, Wait};
use gpufrac_policy::{Bytes, GpuUuid, MAX_GPUS, Mode};
use gpufrac_table::{Folder, Member, now_ms};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::sync::{Mutex, Once, OnceLock};
use std::thread::Thread;

/// Something has wanted the helper thread since it last looked.
const WANTED: u8 = 0;
const UNWANTED: u8 = 1;
const ASLEEP: u8 = 2;

/// The means of waking the helper thread.
#[derive(Default)]
pub struct HelperThread {
    /// Set once it has been started. `None` if it couldn't be.
    pub handle: OnceLock<Option<Thread>>,
    state: AtomicU8,
}

impl HelperThread {
    pub fn is_asleep(&self) -> bool {
        self.state.load(SeqCst) == ASLEEP
    }

    /// Whether it has been wanted since the last call.
    pub fn take_news(&self) -> bool {
        self.state.compare_exchange(WANTED, UNWANTED, SeqCst, SeqCst).is_ok()
    }

    /// Unless there is news.
    pub fn fall_asleep(&self) {
        _ = self.state.compare_exchange(UNWANTED, ASLEEP, SeqCst, SeqCst);
    }
}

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
    /// A thread keeps watch on its table, as one must before the helper sleeps.
    pub is_watched: AtomicBool,
    pub swap: GpuSwap,
}

pub struct GpuSwap {
    /// Every thread waits for it, before it takes any memory here.
    pub joined: Once,
    own: Mutex<OwnSwap>,
    /// Held by the thread whose call is waiting for room.
    pub one_waiter: Mutex<()>,
    nvml: OnceLock<nvml::Device>,
}

/// What this process's threads know of its part in swapping.
pub struct OwnSwap {
    pub activity: Activity,
    /// The room that a call is waiting for, to take more memory.
    pub allocation: Option<Wait>,
    /// The room that it is waiting for, to be swapped in.
    pub recall: Option<Wait>,
}

impl Default for GpuSwap {
    fn default() -> Self {
        let own = OwnSwap { activity: Activity::new(now_ms()), allocation: None, recall: None };
        Self {
            joined: Once::new(),
            own: own.into(),
            one_waiter: Mutex::new(()),
            nvml: OnceLock::new(),
        }
    }
}

impl Gpu {
    pub fn is_mig(&self) -> bool {
        self.id.starts_with("MIG")
    }

    /// Whether it is a Slurm job's whole GPU, which is only measured. Its program is told nothing.
    pub fn is_left_alone(&self) -> bool {
        let snapshot = self.member.roster_snapshot();
        let tenant = snapshot.tenant();
        tenant.name.slurm_job().is_some() && tenant.limits.mode() == Mode::Observe
    }

    /// Whether any process on it may be swapped out.
    pub fn has_swapping(&self) -> bool {
        self.member.roster_snapshot().has_swapping()
    }

    /// For measuring the card before a swap. The first call has to come while the process is resident.
    pub fn nvml(&self) -> Option<nvml::Device> {
        let device = self.swap.nvml.get().copied().or_else(|| nvml::Device::open(self.uuid))?;
        Some(*self.swap.nvml.get_or_init(|| device))
    }

    /// Runs `change`, and publishes the outcome.
    pub fn update_swap<T>(&self, change: impl FnOnce(&mut OwnSwap) -> T) -> T {
        let mut own = lock(&self.swap.own);
        let result = change(&mut own);
        let both =
            |a: Wait, b: Wait| Wait { goal: a.goal.max(b.goal), since: a.since.min(b.since) };
        self.member.update_swap_status(|status| {
            status.wait = own.allocation.into_iter().chain(own.recall).reduce(both);
            status.idle_at = own.activity.idle_at();
            status.turn_began_at = own.activity.turn_began_at();
        });
        // The helper repeats the status, and may have fallen asleep while this call was waiting.
        self.note_call();
        result
    }

    /// Makes the helper thread run its ticks now, and so learn when they next want to run.
    pub fn wake_helper(&self) {
        self.helper.state.store(WANTED, SeqCst);
        self.helper.handle.get().into_iter().flatten().for_each(Thread::unpark);
    }

    /// The program isn't idle. If the helper was asleep, the table is put right before the call goes on.
    #[cold]
    pub fn note_call(&self) {
        if self.helper.state.swap(WANTED, SeqCst) == ASLEEP {
            _ = self.member.upkeep();
            self.wake_helper();
        }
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
