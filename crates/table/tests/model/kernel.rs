//! What the table asks of the kernel.

pub mod clock {
    /// Time stands still, so no wait is cut short and no lease rescues a lost wake-up.
    pub fn now_ns() -> u64 {
        crate::busy_process::NOW.cast_unsigned()
    }

    pub fn now_ms() -> u64 {
        now_ns() / 1_000_000
    }

    /// Every retry multiplies the orders to try, so from its second pause a run goes on to its end
    /// in one order only.
    pub fn pause() {
        let pauses = &crate::atomic::memory().pauses;
        if pauses.replace(pauses.get() + 1) == 1 {
            loom::skip_branch();
        }
        loom::thread::yield_now();
    }
}

pub mod futex {
    use crate::atomic::AtomicU32;
    use std::sync::atomic::Ordering::SeqCst;

    pub fn wake(_: &AtomicU32) {}

    /// A model sleeps only once everyone who might wake it has finished.
    pub fn wait(futex: &AtomicU32, seen: u32, _: std::time::Duration) {
        assert_ne!(futex.load(SeqCst), seen, "nobody woke a waiter");
    }
}

pub mod mapping {
    use crate::atomic::{LAYOUT, memory};
    use crate::error::Error;
    use crate::folder::Folder;
    use crate::layout::Layout;
    use gpufrac_policy::GpuUuid;
    use std::io;
    use std::path::Path;
    use std::sync::atomic::Ordering::AcqRel;

    pub struct Mapping;

    pub fn pid_namespace() -> u64 {
        0
    }

    /// The slot's owner has died.
    pub fn unlock(slot: usize) {
        memory().locks[slot].swap(false, AcqRel);
    }

    impl Mapping {
        pub fn open(_: &Folder, _: GpuUuid, _: bool) -> Result<Option<Self>, Error> {
            Ok(Some(Self))
        }

        pub fn open_or_create(_: &Folder, _: GpuUuid) -> Result<Self, Error> {
            Ok(Self)
        }

        pub fn layout(&self) -> &Layout {
            &LAYOUT
        }

        pub fn path(&self) -> &Path {
            "model".as_ref()
        }

        pub fn repair(&self) -> Result<(), Error> {
            Ok(())
        }

        pub fn is_current(&self) -> bool {
            true
        }

        pub fn lock_first(
            &self,
            mut slots: impl Iterator<Item = usize>,
        ) -> io::Result<Option<usize>> {
            Ok(slots.find(|&slot| !memory().locks[slot].swap(true, AcqRel)))
        }

        /// It writes, because the kernel's answer is never stale.
        pub fn liveness_test(&self) -> Option<impl Fn(usize) -> bool> {
            Some(|slot: usize| memory().locks[slot].fetch_or(false, AcqRel))
        }
    }
}
