//! The grants that the daemon keeps across restarts.

use crate::check;
use gpufrac_store::{GrantRecord, Store};
use std::collections::HashSet;

pub fn run(input: &[u8]) {
    let dir = check::folder_with("grants.json", input);
    let loaded = Store { dir: dir.path().into() }.load(|_| {});
    let Ok(records) = loaded.map_err(check::error) else { return };
    let grants: Vec<_> = records.iter().flat_map(GrantRecord::grants).collect();
    let mut seen = HashSet::new();
    for grant in &grants {
        assert!(grant.limits.has_amount(), "{grant:?} is unlimited");
        check::amounts(&grant.limits);
        assert!(seen.insert((&grant.name, grant.gpu)), "{grant:?} is there twice");
    }
}
