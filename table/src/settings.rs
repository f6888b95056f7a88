//! Reading a process's settings, which say where its table is and what it declares there.

use crate::error::Error;
use crate::folder::{Folder, user};
use crate::own_command::is_own_command;
use gpufrac_policy::settings::{
    FILE, Foreign, HAMI_DIR, Layer, Settings, TenantSetting, UserTenant, VARIABLES,
};
use gpufrac_policy::{Grants, is_system_user};
use std::env::{self, VarError};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

const MAX_FILE_BYTES: u64 = 64 * 1024;
/// Every user of a container can write it, even under a read-only root, and it is root's own.
const CONTAINER_DIR: &str = "/dev/shm";

/// What holds for a program that the caller starts, or one line that says what is wrong.
///
/// Grants that make no sense are passed over, so that a daemon can start and replace them.
pub fn read_settings() -> Result<Settings, String> {
    let written = read_written()?;
    Ok(with_user(written.clone()).unwrap_or(written))
}

/// What holds for this process. gpufrac's own commands have to see the whole card.
pub fn settings_in_force() -> Result<Settings, String> {
    if is_own_command() {
        return Ok(Settings::default());
    }
    with_user(read_written()?).map_err(|error| error.to_string())
}

/// Looks for the user's own tenant, in the machine's folder before any that the environment names.
fn with_user(mut settings: Settings) -> Result<Settings, Error> {
    let uid = user();
    let machines = Folder::locate(settings.file.dir.as_deref());
    if is_system_user(uid) && settings.file.is_active() && settings.file.tenant.is_none() {
        // Where people have tenants, the file is for them. One that names a tenant is a container's.
        if readable_grants(&machines)?.has_users() {
            settings.file =
                Layer { dir: settings.file.dir, log: settings.file.log, ..Layer::default() };
        }
    }
    if uid == 0 {
        return Ok(settings);
    }
    let chosen = Some(Folder::locate(settings.dir())).filter(|chosen| *chosen != machines);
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

fn read_written() -> Result<Settings, String> {
    let text = read_file().map_err(|error| format!("cannot read {FILE}: {error}"))?;
    // A set-user-ID program must not create files wherever its caller says.
    // SAFETY: `getauxval` takes an integer.
    let trusts_caller = unsafe { libc::getauxval(libc::AT_SECURE) } == 0;
    let is_garbled = |name: &&str| matches!(env::var(name), Err(VarError::NotUnicode(_)));
    if let Some(name) = VARIABLES.into_iter().find(is_garbled) {
        return Err(format!("{name} is not valid: expected UTF-8 text"));
    }
    let variable = |name: &str| env::var(name).ok().filter(|_| trusts_caller);
    let file = Layer::from_file(&text).map_err(|bad| bad.to_string())?;
    let environment = Layer::from_variables(variable).map_err(|bad| bad.to_string())?;
    let mut settings = Settings { file, environment, ..Settings::default() };
    // Lossy, so that a garbled amount is refused rather than passed over.
    let foreign = |name: &str| Some(env::var_os(name)?.to_string_lossy().into());
    if let Some(foreign) = Foreign::from_variables(foreign).filter(|_| trusts_caller) {
        foreign.fill(&mut settings.environment).map_err(|bad| bad.to_string())?;
        settings.shared_cache = foreign.shared_cache();
        if Path::new(HAMI_DIR).is_dir() {
            settings.environment.dir.get_or_insert(HAMI_DIR.into());
        }
    }
    if settings.tenant() == Some(&TenantSetting::Auto) && !Path::new(Folder::SYSTEM).is_dir() {
        settings.environment.dir.get_or_insert(CONTAINER_DIR.into());
    }
    Ok(settings)
}

fn read_file() -> io::Result<String> {
    let text = match File::open(FILE) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        file => io::read_to_string(file?.take(MAX_FILE_BYTES + 1))?,
    };
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than 64 KiB"));
    }
    Ok(text)
}
