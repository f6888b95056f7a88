//! The scheduler's promises, on a virtual clock.

mod driver;
mod generator;
mod hazards;
mod judge;
mod mixes;
mod program;
mod promises;
mod replay;
mod scenarios;
mod shim;
mod table;
mod world;

use gpufrac_policy::{Priority, Share};
use gpufrac_scheduler::{Entitlement, Ns};

#[expect(clippy::cast_possible_truncation, reason = "the times are far from the limits")]
fn scale(ns: Ns, factor: f64) -> Ns {
    (ns as f64 * factor) as Ns
}

fn ratio(part_ns: Ns, whole_ns: Ns) -> f64 {
    part_ns as f64 / whole_ns as f64
}

fn share(part: f64) -> Entitlement {
    let share = Share::ratio(scale(1_000_000_000, part).cast_unsigned(), 1_000_000_000);
    Entitlement { share, limit: None, priority: Priority::Normal, is_enforced: true }
}

fn limit(part: f64) -> Entitlement {
    Entitlement { limit: Some(share(part).share), ..share(part) }
}
