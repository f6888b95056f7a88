//! Primary contexts. The driver counts references that we never see, so it is asked whether one lives.

use super::{close, open};
use crate::Status;
use crate::driver::or_if_absent;
use crate::memory::records::ContextId;
use crate::memory::{Pass, lock};
use crate::session::Session;
use gpufrac_driver::cuda::*;

/// `pass` gives the context's handle.
pub fn retain(session: &'static Session, device: CUdevice, pass: Pass<u64>) -> Status {
    match known_on(session, device) {
        Some(_) => pass().map(drop),
        None => open(session, device, true, pass),
    }
}

/// The record of `device`'s primary context, and its handles: its own, then its green contexts'.
fn known_on(session: &Session, device: CUdevice) -> Option<(ContextId, Vec<CUcontext>)> {
    let mut records = lock(&session.memory.records);
    let primary = records.primary(session.gpus.get(device)?)?;
    let handles = [&primary.handle].into_iter().chain(&primary.greens);
    Some((primary.id, handles.map(|&handle| handle as CUcontext).collect()))
}

/// Drops a reference that the program doesn't know of.
pub fn release(session: &'static Session, device: CUdevice) -> Status {
    // SAFETY: both take an integer.
    let_go(session, device, Ends::IfLast, &|| unsafe {
        or_if_absent(real!(cuda::cuDevicePrimaryCtxRelease_v2(device)), || {
            real!(cuda::cuDevicePrimaryCtxRelease(device))
        })
    })
}

#[derive(PartialEq)]
pub enum Ends {
    Always,
    IfLast,
}

#[derive(Clone, Copy)]
enum Life {
    Inactive,
    /// With its serial number, which shows a context that another thread has started afresh.
    Active(u64),
    /// The driver won't say, so whatever is charged stays charged.
    Unknown,
}

impl Life {
    fn of(device: CUdevice, context: CUcontext) -> Self {
        let (mut flags, mut is_active, mut serial) = (0, 0, 0);
        // SAFETY: they write integers, and the handle is used only while its context is active.
        unsafe {
            match ask!(cuDevicePrimaryCtxGetState(device, &raw mut flags, &raw mut is_active)) {
                Ok(()) if is_active == 0 => Self::Inactive,
                Ok(()) if ask!(cuCtxGetId(context, &raw mut serial)).is_ok() => {
                    Self::Active(serial)
                }
                _ => Self::Unknown,
            }
        }
    }
}

pub fn let_go(session: &'static Session, device: CUdevice, ends: Ends, pass: Pass) -> Status {
    let Some((id, handles)) = known_on(session, device) else { return pass() };
    let before = Life::of(device, handles[0]);
    // A call that ends the context may still report an error of the work that ran in it.
    let has_ended = |status: Status| match (before, Life::of(device, handles[0])) {
        (Life::Inactive, _) => status.is_ok(),
        (_, Life::Inactive) => true,
        (Life::Active(old), Life::Active(new)) if old != new => true,
        _ => ends == Ends::Always && status.is_ok(),
    };
    close(session, &handles, Some(id), pass, &has_ended)
}
