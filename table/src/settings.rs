//! Reading a process's settings, which say where its table is and what it declares there.

use gpufrac_policy::settings::{FILE, Layer, Settings, VARIABLES};
use std::env::{self, VarError};
use std::fs::File;
use std::io::{self, ErrorKind, Read};

const MAX_FILE_BYTES: u64 = 64 * 1024;

/// The settings file and the environment, or one line that says what is wrong with them.
pub fn read_settings() -> Result<Settings, String> {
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
    Ok(Settings { file, environment })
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
