//! The shared-memory table through which the tenants of a GPU meet.
//!
//! A [`Folder`] holds the grants, which only the daemon writes, and one file of live state per GPU,
//! which shims write. Nothing in it is a lock: a process that is stopped or killed at any step holds
//! nobody up. Whatever is read from it is checked, since any tenant may have written it.

mod account;
mod clock;
mod elsewhere;
mod encoding;
mod error;
mod folder;
mod grants;
mod identity;
mod layout;
mod live;
mod liveness;
mod member;
mod reservation;
mod seat;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;
mod trace;

pub use clock::now_ns;
pub use elsewhere::Elsewhere;
pub use error::Error;
pub use folder::Folder;
pub use grants::MAX_GRANTS;
pub use identity::declared_tenant;
pub use layout::MAX_PROCESSES;
pub use member::{Member, Standing};
pub use reservation::Refusal;
pub use seat::{Bell, Seat};
pub use settings::{read_settings, settings_in_force};
pub use snapshot::{GpuSnapshot, ProcessSnapshot, TenantSnapshot, Totals};
pub use trace::{AccountTrace, SlotTrace, Traces};
