//! Calls that make something, and write its handle or address where the program says.

use super::limited;
use crate::Status;
use crate::loader::hook::Call;
use crate::session::Session;
use std::cell::Cell;

/// A place of the program's for a handle, an address or a size. The oldest exports' have 32 bits.
#[derive(Clone, Copy)]
pub enum Output {
    Narrow(*mut u32),
    Wide(*mut u64),
}

impl Output {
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

pub struct Making<'a> {
    pub call: &'a Call<'a>,
    found: Output,
    /// The driver's answer, once it has been asked.
    answer: Cell<Option<Status>>,
}

impl Making<'_> {
    /// Calls the driver, and gives what it made.
    #[inline]
    pub fn pass(&self) -> Status<u64> {
        let answer = self.call.pass();
        self.answer.set(Some(answer));
        answer.map(|()| self.found.read())
    }

    pub fn has_driver_failed(&self) -> bool {
        matches!(self.answer.get(), Some(Err(_)))
    }
}

/// As [`limited`]. If the hook takes back what the driver made, `found` is cleared: a program that
/// frees whatever isn't null would otherwise free it again.
///
/// # Safety
/// `found` is what the program passed in `call` for the handle or address.
#[inline(always)]
pub unsafe fn making<T>(
    call: &Call,
    found: *mut T,
    hook: impl FnOnce(&'static Session, &Making) -> Status,
) -> Status {
    // SAFETY: the caller's promise.
    let Some(found) = (unsafe { Output::new(found) }) else { return call.pass() };
    limited(call, |session| {
        let making = Making { call, found, answer: Cell::new(None) };
        hook(session, &making).inspect_err(|_| {
            if making.answer.get() == Some(Ok(())) {
                found.write(0);
            }
        })
    })
}
