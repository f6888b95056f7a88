//! The grants that the daemon keeps across restarts.

use crate::check;
use gpufrac_daemon::stored_grants;
use std::collections::HashSet;

pub fn run(input: &[u8]) {
    let dir = check::folder_with("grants.json", input);
    let Ok(grants) = stored_grants(dir.path()).map_err(check::error) else { return };
    let mut seen = HashSet::new();
    for grant in &grants {
        assert!(grant.limits.has_amount(), "{grant:?} is unlimited");
        check::amounts(&grant.limits);
        assert!(seen.insert((&grant.name, grant.gpu)), "{grant:?} is there twice");
    }
}
