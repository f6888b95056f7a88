//! Reading a process's settings, which say where its table is and what it declares there.

use super::ancestry::{inherited_tree, own_environment, own_tree, own_variables, trusts_caller};
use super::container;
use super::own_command::{is_own_command, is_own_executable};
use crate::{
    BadSetting, FILE, HAMI_DIR, Layer, Level, Settings, TenantSetting, Tree, UserTenant, VARIABLES,
};
use gpufrac_policy::{Grants, is_system_user};
use gpufrac_table::{Error, Folder, current_uid};
use std::env::{self, VarError};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

const MAX_FILE_BYTES: u64 = 64 * 1024;
/// Every user of a container can write it, even under a read-only root, and it is root's own.
pub(super) const CONTAINER_DIR: &str = "/dev/shm";

/// What holds for a program that the caller starts, or one line that says what is wrong.
///
/// Grants that make no sense are passed over, so that a daemon can start and replace them.
pub fn read_settings() -> Result<Settings, String> {
    let mut tree = inherited_tree();
    let (file, mut above) = (read_file()?, tree.clone());
    // A container's first process has nothing above it.
    if std::process::id() != 1 {
        above = within_container(within_job(above, &file), true).0;
    }
    tree.descend(own_variables(), std::process::id(), || 0);
    let mut written = read_written(file, tree)?;
    let is_inherited = |(level, _): &&(Level, _)| above.0.contains(level);
    written.inherited_levels = written.levels.iter().take_while(is_inherited).count();
    Ok(with_grants(written.clone()).unwrap_or(written))
}

/// What holds for this process. gpufrac's own commands have to see the whole card.
pub fn settings_in_force() -> Result<Settings, String> {
    if is_own_command() {
        return Ok(Settings::default());
    }
    let tree = if trusts_caller() { own_tree() } else { Tree::default() };
    with_grants(read_written(read_file()?, tree)?).map_err(|error| error.to_string())
}

/// Where the tenants that root makes are, whatever the environment says.
pub fn machines_folder() -> Result<Folder, String> {
    Ok(Folder::locate(Some(read_file()?.dir.as_deref().unwrap_or(Path::new(Folder::SYSTEM)))))
}

/// Looks for the process's Slurm job, and then for the user's own tenant, in the machine's folder
/// before any that the environment names.
fn with_grants(mut settings: Settings) -> Result<Settings, Error> {
    let uid = current_uid();
    let machines = Folder::locate(settings.file.dir.as_deref());
    // Where people have tenants, the file is for them. One that names a tenant is a container's.
    let is_for_people = settings.file.is_active() && settings.file.tenant.is_none();
    if is_system_user(uid) && is_for_people && readable_grants(&machines)?.has_users() {
        let Layer { dir, log, sysroot, .. } = settings.file;
        settings.file = Layer { dir, log, sysroot, ..Layer::default() };
    }
    settings.job = super::slurm::own_job(&machines);
    let chosen = Folder::locate(settings.dir());
    settings.has_grants = chosen.check_grants().unwrap_or_default();
    // gpufrac's own trials need a table apart, and end in seconds.
    if !settings.has_grants && !is_own_executable() && machines.is_shared() {
        let has_grants = machines.check_grants().unwrap_or_default();
        settings.granting_dir = has_grants.then(|| machines.path().into());
    }
    if uid == 0 || settings.job.is_some() {
        return Ok(settings);
    }
    let chosen = Some(chosen).filter(|chosen| *chosen != machines);
    for folder in [machines].into_iter().chain(chosen) {
        if let Some(name) = readable_grants(&folder)?.tenant_for(uid, None) {
            settings.user = Some(UserTenant { name: name.clone(), dir: folder.path().into() });
            break;
        }
    }
    Ok(settings)
}

/// A folder that is closed to this user has nothing for them.
fn readable_grants(folder: &Folder) -> Result<Grants, Error> {
    match folder.grants() {
        Err(error) if error.is_in_contents() => Err(error),
        grants => Ok(grants.ok().flatten().unwrap_or_default()),
    }
}

fn read_written(file: Layer, tree: Tree) -> Result<Settings, String> {
    let is_garbled = |name: &&str| matches!(env::var(name), Err(VarError::NotUnicode(_)));
    if let Some(name) = VARIABLES.into_iter().find(is_garbled) {
        return Err(format!("{name} is not valid: expected UTF-8 text"));
    }
    if let Some(bad) = own_environment().find_map(|it| BadSetting::misspelt(&it.0, &it.1)) {
        return Err(bad.to_string());
    }
    let (tree, is_contained) = within_container(within_job(tree, &file), file.tenant.is_some());
    let lookup = |name: &str| env::var(name).ok().filter(|_| trusts_caller());
    let settings = Settings::new(file, tree, lookup).map_err(|bad| bad.to_string())?;
    let mut settings = Settings { is_contained, ..settings };
    if settings.has_foreign_variables && Path::new(HAMI_DIR).is_dir() {
        settings.environment.dir.get_or_insert(HAMI_DIR.into());
    }
    if settings.tenant() == Some(&TenantSetting::Auto) && !Path::new(Folder::SYSTEM).is_dir() {
        settings.environment.dir.get_or_insert(CONTAINER_DIR.into());
    }
    Ok(settings)
}

/// `tree` below that of the job that it is in, if it has lost that.
fn within_job(tree: Tree, file: &Layer) -> Tree {
    if tree.0.iter().any(|level| level.job_owner.is_some()) {
        return tree;
    }
    let chosen = env::var_os("GPUFRAC_DIR").filter(|dir| !dir.is_empty() && trusts_caller());
    let folder = Folder::locate(file.dir.as_deref().or(chosen.as_deref().map(Path::new)));
    tree.below(super::jobs::enclosing_job(&folder).unwrap_or_default(), false).0
}

/// `tree` below its container's level, and whether there is one. A program can leave the
/// container's tenant as it can a parent's, unless that `is_fixed` by the file.
fn within_container(tree: Tree, is_fixed: bool) -> (Tree, bool) {
    tree.below(Tree(container::level().into_iter().collect()), is_fixed)
}

pub(super) fn read_file() -> Result<Layer, String> {
    let text = read_text().map_err(|error| format!("cannot read {FILE}: {error}"))?;
    Layer::from_file(&text).map_err(|bad| bad.to_string())
}

fn read_text() -> io::Result<String> {
    let text = match File::open(FILE) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        file => io::read_to_string(file?.take(MAX_FILE_BYTES + 1))?,
    };
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than 64 KiB"));
    }
    Ok(text)
}
