//! Calls that create something, and write its handle or address where the program says.

use crate::{Pass, Status};
use std::cell::Cell;

/// A place of the program's for a handle, an address or a size. The oldest exports' have 32 bits.
#[derive(Clone, Copy)]
pub enum OutPtr {
    Narrow(*mut u32),
    Wide(*mut u64),
}

impl OutPtr {
    /// `None` for null, which the driver rejects.
    ///
    /// # Safety
    /// `place` is null, or good to read and write once the driver has written it.
    #[inline(always)]
    pub unsafe fn new<T>(place: *mut T) -> Option<Self> {
        const { assert!(matches!(size_of::<T>(), 4 | 8)) };
        let is_wide = size_of::<T>() == 8;
        let output = if is_wide { Self::Wide(place.cast()) } else { Self::Narrow(place.cast()) };
        (!place.is_null()).then_some(output)
    }

    /// Only after the call has succeeded.
    #[inline(always)]
    pub fn read(self) -> u64 {
        // SAFETY: the promise made to `new`.
        unsafe {
            match self {
                Self::Narrow(place) => place.read_unaligned().into(),
                Self::Wide(place) => place.read_unaligned(),
            }
        }
    }

    /// Likewise. A number that is too large for the place saturates.
    pub fn write(self, number: u64) {
        // SAFETY: the promise made to `new`.
        unsafe {
            match self {
                Self::Narrow(place) => place.write_unaligned(number.try_into().unwrap_or(u32::MAX)),
                Self::Wide(place) => place.write_unaligned(number),
            }
        }
    }
}

/// The program's call, with the place for what it creates.
pub struct OutParam<'a> {
    pub pass: Pass<'a>,
    found: OutPtr,
    /// The driver's answer, once it has been asked.
    answer: Cell<Option<Status>>,
}

impl OutParam<'_> {
    /// If `hook` takes back what the driver created, `found` is cleared: a program that frees
    /// whatever isn't null would otherwise free it again.
    #[inline(always)]
    pub fn with(pass: Pass, found: OutPtr, hook: impl FnOnce(&OutParam) -> Status) -> Status {
        let out = OutParam { pass, found, answer: Cell::new(None) };
        hook(&out).inspect_err(|_| {
            if out.answer.get() == Some(Ok(())) {
                found.write(0);
            }
        })
    }

    /// Calls the driver, and gives what it created.
    #[inline]
    pub fn create(&self) -> Status<u64> {
        let answer = (self.pass)();
        self.answer.set(Some(answer));
        answer.map(|()| self.found.read())
    }

    pub fn has_driver_failed(&self) -> bool {
        matches!(self.answer.get(), Some(Err(_)))
    }
}
