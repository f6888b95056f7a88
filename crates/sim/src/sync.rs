//! The pieces that the machine's file is built from. All are valid as zero bytes.

use std::cell::UnsafeCell;
use std::io;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// A number that is written under the machine's lock and may be read without it.
///
/// Stores land whole and in program order, so a killed writer leaves a prefix of its changes.
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Release);
    }

    pub fn add(&self, amount: u64) {
        self.set(self.get().saturating_add(amount));
    }

    pub fn sub(&self, amount: u64) {
        self.set(self.get().saturating_sub(amount));
    }

    pub fn index(&self) -> usize {
        index(self.get())
    }

    pub fn set_index(&self, index: usize) {
        self.set(index as u64);
    }

    pub fn small(&self) -> u32 {
        self.get().try_into().unwrap_or(u32::MAX)
    }

    /// An index that may be absent, which zero stands for.
    pub fn link(&self) -> Option<usize> {
        self.index().checked_sub(1)
    }

    pub fn set_link(&self, link: Option<usize>) {
        self.set_index(link.map_or(0, |index| index + 1));
    }
}

pub fn index(word: u64) -> usize {
    usize::try_from(word).unwrap_or(usize::MAX)
}

/// A mutex between processes, which the kernel releases if its holder dies.
///
/// Padded to one size everywhere, so that programs emulated as aarch64 can share a machine with
/// native ones.
#[repr(C, align(64))]
pub struct RobustMutex(UnsafeCell<libc::pthread_mutex_t>);

// SAFETY: the cell is reached only through the pthread functions, which synchronise.
unsafe impl Sync for RobustMutex {}

pub struct Guard<'a> {
    mutex: &'a RobustMutex,
    /// The last holder died with the lock, perhaps half-way through a change.
    pub inherited: bool,
}

/// Holders stay well under a microsecond, so trying again is cheaper than sleeping.
const LOCK_TRIES: u32 = 100;

impl RobustMutex {
    /// # Safety
    /// Nobody else may be using the mutex.
    pub unsafe fn init(&self) {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised before use, and the caller vouches for the mutex.
        unsafe {
            libc::pthread_mutexattr_init(attributes);
            libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(self.0.get(), attributes);
            libc::pthread_mutexattr_destroy(attributes);
        }
    }

    pub fn lock(&self) -> Guard<'_> {
        let mutex = self.0.get();
        let tried = (0..LOCK_TRIES).find_map(|_| {
            // SAFETY: the mutex was initialised before its file was published.
            let status = unsafe { libc::pthread_mutex_trylock(mutex) };
            if status == libc::EBUSY {
                std::hint::spin_loop();
            }
            (status != libc::EBUSY).then_some(status)
        });
        // SAFETY: as above.
        let status = tried.unwrap_or_else(|| unsafe { libc::pthread_mutex_lock(mutex) });
        let inherited = status == libc::EOWNERDEAD;
        if inherited {
            // SAFETY: EOWNERDEAD means that this thread now holds the mutex.
            unsafe { libc::pthread_mutex_consistent(mutex) };
        } else if status != 0 {
            panic!("the simulated machine's lock: {}", io::Error::from_raw_os_error(status));
        }
        Guard { mutex: self, inherited }
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        // SAFETY: a guard exists only while its thread holds the mutex.
        unsafe { libc::pthread_mutex_unlock(self.mutex.0.get()) };
    }
}

/// Wakes sleepers whose work may now finish sooner than they worked out.
#[repr(C, align(8))]
pub struct Futex(AtomicU32);

impl Futex {
    pub fn wakeups(&self) -> u32 {
        self.0.load(SeqCst)
    }

    pub fn wake_all(&self) {
        self.0.fetch_add(1, SeqCst);
        self.call(libc::FUTEX_WAKE, i32::MAX.unsigned_abs(), ptr::null());
    }

    /// Sleeps until the thread's own monotonic clock reads `deadline`, or a wake-up after `wakeups`.
    pub fn sleep(&self, wakeups: u32, deadline: &libc::timespec) {
        self.call(libc::FUTEX_WAIT_BITSET, wakeups, deadline);
    }

    fn call(&self, op: i32, value: u32, deadline: *const libc::timespec) {
        let (word, any_waker) = (self.0.as_ptr(), u32::MAX);
        // SAFETY: the word and the deadline outlive the call, and neither is written.
        unsafe { libc::syscall(libc::SYS_futex, word, op, value, deadline, 0, any_waker) };
    }
}
