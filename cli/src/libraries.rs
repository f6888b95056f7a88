//! Finding the libraries that come with this binary.

use anyhow::{Context, Result, ensure};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const SHIM: &str = "libgpufrac.so";

/// The folder of the shim and the simulated driver: the one that holds this binary.
pub fn dir() -> Result<PathBuf> {
    let mut path = std::env::current_exe().context("cannot find this program's own file")?;
    path.pop();
    Ok(path)
}

pub fn shim() -> Result<PathBuf> {
    let path = dir()?.join(SHIM);
    ensure!(
        path.is_file(),
        "{path:?} is missing; `cargo build --release` builds it, and it must stay beside gpufrac"
    );
    Ok(path)
}

pub fn print_shim_path() -> Result<()> {
    Ok(std::io::stdout().write_all(&[shim()?.as_os_str().as_bytes(), b"\n"].concat())?)
}
