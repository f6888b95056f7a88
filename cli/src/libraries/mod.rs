//! Finding the libraries that come with this binary, and making sure that the shim will load.

mod order;
mod other_users;
mod reach;

pub use order::preload_with;
pub use reach::warn_if_out_of_reach;

use anyhow::{Context, Result, anyhow, ensure};
use gpufrac_bench::Product;
use gpufrac_bundle::BUNDLE;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use std::ffi::{OsString, c_void};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub const SHIM: &str = "libgpufrac.so";
pub const PROBE_COMMAND: &str = "probe-library";
const PROBE_PASSED: &str = "loaded";

pub fn this_program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find this program's own file")
}

/// Where this binary's libraries are.
struct Places {
    shim_dir: PathBuf,
    simulator_dir: PathBuf,
}

impl Places {
    /// Inside it after `cargo install`, beside it after `cargo build`, and in `../lib` in a package.
    fn find() -> Result<Self> {
        let program = this_program()?;
        let bin = program.parent().unwrap_or(&program);
        let prefix = bin.parent().unwrap_or(bin);
        let together = |dir: PathBuf| Self { shim_dir: dir.clone(), simulator_dir: dir };
        if !BUNDLE.is_empty() {
            let home = std::env::home_dir().filter(|home| home.is_absolute());
            let prefixes: Vec<_> =
                [prefix.into()].into_iter().chain(home.map(|home| home.join(".local"))).collect();
            let unpacked = BUNDLE.unpack(&prefixes, program.metadata()?.uid());
            return unpacked.map(together).map_err(|error| {
                anyhow!("{error}; set HOME to a folder of your own, or install a package")
            });
        }
        let lib = prefix.join("lib");
        if bin.join(SHIM).exists() || !bin.ends_with("bin") {
            return Ok(together(bin.into()));
        }
        // The simulated driver stays off the loader's path: `ldconfig` would list it as NVIDIA's.
        Ok(Self { simulator_dir: lib.join("gpufrac"), shim_dir: lib })
    }
}

/// The files that the benchmark runs.
pub fn product() -> Result<Product> {
    Ok(Product { program: this_program()?, shim: working_shim()?, simulator_dir: simulator_dir()? })
}

pub fn simulator_dir() -> Result<PathBuf> {
    Ok(Places::find()?.simulator_dir)
}

fn shim() -> Result<PathBuf> {
    let path = Places::find()?.shim_dir.join(SHIM);
    ensure!(
        path.is_file(),
        "{path:?} is missing; install gpufrac again, or in a checkout run `cargo build --release`"
    );
    Ok(path)
}

/// The shim, once it has been seen to load. The loader passes over a preload that doesn't, and
/// runs the program unlimited.
pub fn working_shim() -> Result<PathBuf> {
    let path = shim()?;
    // `dlopen` expands `$` names too, and would blame the file.
    check_loader_path(&path, "LD_PRELOAD", "")?;
    // In a child, because loading a damaged library can crash.
    let answer = stdout_of(Command::new(this_program()?).arg(PROBE_COMMAND))
        .context("cannot start a process to check the library")?;
    ensure!(
        answer == PROBE_PASSED,
        "{path:?} does not load ({}); build or install it again",
        if answer.is_empty() { "it crashes" } else { &answer }
    );
    Ok(path)
}

/// What a child with no preload prints. There is no exit status if the caller ignores SIGCHLD.
pub fn stdout_of(command: &mut Command) -> io::Result<String> {
    command.env_remove("LD_PRELOAD").stdin(Stdio::null()).stderr(Stdio::null());
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let stdout = io::read_to_string(child.stdout.take().expect("it is piped"));
    let _ = child.wait();
    stdout
}

/// The child's side of [`working_shim`].
pub fn probe() -> Result<()> {
    let path = shim()?;
    // Not a hook's name: a shim in /etc/ld.so.preload hides those while there is no driver.
    // SAFETY: this process exists to load it, and the symbol is never used.
    let outcome = unsafe {
        Library::open(Some(path), RTLD_NOW | RTLD_LOCAL)
            .and_then(|shim| shim.get::<*const c_void>(b"gpufrac_query_sized").map(drop))
    };
    let answer = outcome.map_or_else(|error| error.to_string(), |()| PROBE_PASSED.into());
    Ok(io::stdout().write_all(answer.as_bytes())?)
}

/// The loader splits its variables at `separators` and expands `$` names, with no way to quote.
pub fn check_loader_path(path: &Path, variable: &str, separators: &str) -> Result<()> {
    let is_special = |character: &char| *character == '$' || separators.contains(*character);
    match path.to_string_lossy().chars().find(is_special) {
        Some(found) => anyhow::bail!(
            "{path:?} can't stand in {variable} because of the {found:?} in it; use another folder"
        ),
        None => Ok(()),
    }
}

/// The value of `LD_PRELOAD` for a user's job.
pub fn preload_for_job() -> Result<OsString> {
    preload_with(&other_users::readable(working_shim()?))
}

pub fn print_shim_path() -> Result<()> {
    let path = working_shim()?;
    preload_with(&path)?;
    Ok(io::stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?)
}
