//! Whether a job is part of a limited program that started it, and telling its processes so.

use crate::host::Host;
use gpufrac_settings::{Settings, TREE, TenantSetting, Tree, inherited_tree, own_variables};
use gpufrac_table::Folder;
use std::hash::{BuildHasher, RandomState};
use std::process::Command;

/// Puts the job in the tenant that was `asked` for, or else its caller's. Returns whether it stays
/// inside the limits of a program that started it, so that it needs no grant of its own.
pub fn choose_tenant(settings: &mut Settings, asked: Option<TenantSetting>, host: &Host) -> bool {
    let callers = settings.environment.tenant.clone();
    let enclosing = &settings.levels[..settings.inherited_levels];
    let is_limited = enclosing.iter().any(|(_, it)| it.has_limit_or_fallback());
    // A user's own tenant needs no naming, and amounts given inside it ask for a job of their own.
    let is_chosen = |it: &_| !matches!(it, TenantSetting::Named(name) if name.login().is_some());
    // So do amounts inside a job that has none, whose name was only made up.
    let is_made_up =
        !is_limited && enclosing.first().is_some_and(|(level, _)| level.job_owner.is_some());
    let tenant = asked.or(callers.clone().filter(|_| !is_made_up)).filter(is_chosen);
    let stays = tenant == callers && host.folder.path() == Folder::locate(settings.dir()).path();
    if tenant != callers {
        settings.environment.fallback = None;
    }
    settings.environment.tenant = tenant;
    stays && is_limited
}

/// Gives `command` its tree. Call it once the rest of its environment is settled.
pub fn hand_down(is_nested: bool, command: &mut Command) -> Tree {
    let (mut tree, mut variables) = (Tree::default(), own_variables());
    if is_nested {
        tree = inherited_tree();
        // Spelt any other way, they would take it out of its parent's tenant.
        for name in ["GPUFRAC_TENANT", "GPUFRAC_DIR"] {
            command.env(name, variables.get(name).unwrap_or_default());
        }
    }
    for (name, value) in command.get_envs() {
        variables.set(&name.to_string_lossy(), &value.unwrap_or_default().to_string_lossy());
    }
    let pid = std::process::id();
    if tree.descend(variables, pid, || RandomState::new().hash_one(pid))
        && let Some(level) = tree.0.last_mut()
    {
        level.job_owner = Some(gpufrac_table::current_uid());
    }
    command.env(TREE, tree.to_string());
    tree
}
