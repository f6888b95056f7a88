//! The machine's GPUs, through NVML.
//!
//! A GPU can't change its MIG mode while any process has it open through NVML. A change that was
//! refused for that reason stays pending, and whoever sees a pending mode here lets go of the driver
//! after each query. So a daemon or a monitor that keeps listing the cards is never in the way.

/// Calls an NVML function. One that this driver lacks gives `FUNCTION_NOT_FOUND`, and is named.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {{
        use gpufrac_driver::nvml::{NVML_ERROR_FUNCTION_NOT_FOUND, functions};
        let function = $driver.library.get::<functions::$name>(stringify!($name).as_bytes());
        match function.map_or(NVML_ERROR_FUNCTION_NOT_FOUND, |call| call($($argument),*)) {
            NVML_ERROR_FUNCTION_NOT_FOUND => Err($crate::nvml::Error::lacks(stringify!($name))),
            code => $driver.check(code),
        }
    }};
}

mod cards;
mod device;
mod instances;
mod mig_devices;
mod outputs;
mod power;
mod profiles;
mod users;

pub use cards::Card;
pub use device::{Device, Listed};
pub use mig_devices::{MigDevice, MigMode};
pub use power::{Power, Watts};

use anyhow::Context;
use gpufrac_driver::nvml::{self, functions, nvmlReturn_t};
use libloading::Library;
use std::cell::Cell;
use std::ffi::{CStr, OsStr};
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub code: nvmlReturn_t,
    text: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn lacks(function: &str) -> Self {
        let text = format!("the driver is too old to have {function}");
        Self { code: nvml::NVML_ERROR_FUNCTION_NOT_FOUND, text }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (NVML error {})", self.text, self.code)
    }
}

impl std::error::Error for Error {}

/// `None` for the errors in `absent`, which mean that there is no such thing.
pub fn unless<T>(absent: &[nvmlReturn_t], outcome: Result<T>) -> Result<Option<T>> {
    outcome.map(Some).or_else(|error| absent.contains(&error.code).then_some(None).ok_or(error))
}

/// All of a process's handles on one library share a start, so that they all let go together.
#[derive(Clone)]
pub struct Nvml(Arc<Driver>);

struct Driver {
    path: PathBuf,
    /// Never unloaded: a driver's threads may outlast its shutdown.
    library: ManuallyDrop<Library>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_started: bool,
    is_mode_pending: Cell<bool>,
}

/// NVML while it is started. Its handles last no longer than this.
pub struct Session<'a> {
    driver: &'a Driver,
    state: MutexGuard<'a, State>,
}

impl Nvml {
    /// Loads the NVML in `dir`, or the machine's own.
    pub fn open(dir: Option<&Path>) -> anyhow::Result<Self> {
        static OPEN: Mutex<Vec<Weak<Driver>>> = Mutex::new(Vec::new());
        let path = dir.unwrap_or(Path::new("")).join(OsStr::from_bytes(nvml::LIBRARY.to_bytes()));
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|driver| driver.strong_count() > 0);
        if let Some(driver) = open.iter().filter_map(Weak::upgrade).find(|it| it.path == path) {
            return Ok(Self(driver));
        }
        // SAFETY: NVML's initialisers have no preconditions.
        let library = ManuallyDrop::new(unsafe { Library::new(&path) }?);
        let nvml = Self(Arc::new(Driver { path, library, state: Mutex::default() }));
        nvml.session().context("NVML does not start")?;
        open.push(Arc::downgrade(&nvml.0));
        Ok(nvml)
    }

    /// Other threads wait until it is dropped, so never ask for one while holding another.
    pub fn session(&self) -> Result<Session<'_>> {
        let driver = &*self.0;
        let mut state = driver.state.lock().unwrap_or_else(PoisonError::into_inner);
        if !state.is_started {
            // SAFETY: it takes nothing.
            unsafe { call!(driver, nvmlInit_v2()) }?;
            state.is_started = true;
        }
        Ok(Session { driver, state })
    }
}

impl Session<'_> {
    /// Ends the session with a shutdown, as is needed after a GPU has been reset.
    pub fn let_go(self) {
        self.state.is_mode_pending.set(true);
    }
}

impl Driver {
    fn check(&self, code: nvmlReturn_t) -> Result<()> {
        if code == nvml::NVML_SUCCESS {
            return Ok(());
        }
        // SAFETY: the signature is the header's, and the result is null or a static string.
        let text = unsafe {
            let describe = self.library.get::<functions::nvmlErrorString>(b"nvmlErrorString");
            let text = describe.ok().map(|describe| describe(code)).filter(|t| !t.is_null());
            text.map_or("failed".into(), |text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Error { code, text: text.into() })
    }

    fn stop(&self, state: &mut State) {
        // SAFETY: it takes nothing.
        state.is_started = state.is_started && unsafe { call!(self, nvmlShutdown()) }.is_err();
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if self.state.is_mode_pending.get() {
            self.driver.stop(&mut self.state);
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.stop(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner));
    }
}
