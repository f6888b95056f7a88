//! Whether a job is swappable.

use super::tenant::Tenant;
use crate::text::say;
use gpufrac_policy::Swap;
use gpufrac_settings::{FILE, Layer, SWAP, own_variables};

/// What the job asks for. One that `is_nested` is part of its caller's tenant, and swaps as that does.
pub fn choose(
    flag: Option<Swap>,
    callers: Option<Swap>,
    file: &Layer,
    is_nested: bool,
) -> Option<Swap> {
    let variable = || own_variables().get(SWAP)?.parse().ok();
    file.swap.or(if is_nested { callers } else { flag.or_else(variable) })
}

pub fn say_if_overruled(
    flag: Option<Swap>,
    chosen: Option<Swap>,
    grant: Option<&Layer>,
    tenant: &Tenant,
) {
    let granted = grant.and_then(|it| it.swap.or(it.memory.as_ref().map(|_| Swap::Off)));
    let in_force = granted.or(chosen).unwrap_or_default();
    if flag.is_some_and(|flag| flag != in_force) {
        let source = match granted {
            Some(_) => "its grant",
            None if tenant.is_nested => "the program that it is part of",
            None => FILE,
        };
        say(format_args!("swap stays {in_force} for tenant {}, as {source} has it", tenant.name));
    }
}
