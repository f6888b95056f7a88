//! Whether this process needs a gate. That is asked at its first lookup of a driver function, which
//! may come before it has a session.

use gpufrac_policy::Grants;
use gpufrac_table::Folder;

pub fn is_wanted() -> bool {
    let Ok(settings) = gpufrac_settings::settings_in_force() else { return false };
    if settings.may_swap() {
        return true;
    }
    if settings.tenant().is_none() && settings.user.is_none() {
        return false;
    }
    let identity = gpufrac_settings::identify(&settings);
    let has_swappable =
        |grants: Grants| grants.covering(&identity).any(|grant| grant.limits.is_swappable());
    let folders = [settings.dir()].into_iter().chain(settings.granting_dir.as_deref().map(Some));
    folders.filter_map(|dir| Folder::locate(dir).grants_of(&identity).ok()?).any(has_swappable)
}
