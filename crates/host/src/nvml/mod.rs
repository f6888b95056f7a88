//! The machine's GPUs, through NVML.
//!
//! A GPU can't change its MIG mode while any process has it open through NVML. A change that was
//! refused for that reason stays pending, and whoever sees a pending mode here shuts NVML down after
//! each query. So a daemon or a monitor that keeps listing the cards is never in the way.

/// Calls a function of the -sys crate, for what `nvml_wrapper` doesn't wrap.
macro_rules! call {
    ($lib:expr, $name:ident($($argument:expr),*)) => {{
        use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
        match nvml_sym($lib.$name.as_ref()).and_then(|call| nvml_try(call($($argument),*))) {
            Err(NvmlError::FunctionNotFound) => {
                Err($crate::nvml::Error::missing_function(stringify!($name)))
            }
            outcome => outcome.map_err($crate::nvml::Error::from),
        }
    }};
}

mod cards;
mod device;
mod error;
mod instances;
mod mig_devices;
mod outputs;
mod power;
mod profiles;
mod users;

pub use cards::Card;
pub use device::{Device, GpuProcess};
pub use error::{Error, Result, none_if};
pub use mig_devices::{MigDevice, MigMode};
pub use power::{Power, Watts};

use anyhow::Context;
use nvml_wrapper::error::NvmlError;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// Dropping one unloads it, and a driver's threads may outlast its shutdown. So each is kept for
/// good, and is shut down and started again through the -sys crate.
type Library = &'static nvml_wrapper::Nvml;

/// All of a process's handles on one library share one `nvmlInit`, so one shutdown serves them all.
#[derive(Clone)]
pub struct Nvml(Arc<Mutex<Driver>>);

struct Driver {
    library: Library,
    is_started: bool,
    is_mode_pending: bool,
}

/// NVML while it is started. Its handles last no longer than this.
pub struct Session<'a>(MutexGuard<'a, Driver>);

impl Nvml {
    /// Loads the NVML in `dir`, or the machine's own.
    pub fn open(dir: Option<&Path>) -> anyhow::Result<Self> {
        const NO_START: &str = "NVML does not start";
        type Loaded = BTreeMap<PathBuf, (Library, Weak<Mutex<Driver>>)>;
        static LOADED: Mutex<Loaded> = Mutex::new(Loaded::new());
        let path = dir.unwrap_or(Path::new("")).join("libnvidia-ml.so.1");
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let (library, is_started) = match loaded.get(&path).map(|it| (it.0, it.1.upgrade())) {
            Some((_, Some(driver))) => return Ok(Self(driver)),
            Some((library, None)) => (library, false),
            None => match nvml_wrapper::Nvml::builder().lib_path(path.as_os_str()).init() {
                Err(NvmlError::LibloadingError(error)) => return Err(error.into()),
                started => {
                    (&*Box::leak(Box::new(started.map_err(Error::from).context(NO_START)?)), true)
                }
            },
        };
        error::FIRST_LIBRARY.get_or_init(|| library.lib());
        let nvml =
            Self(Arc::new(Mutex::new(Driver { library, is_started, is_mode_pending: false })));
        nvml.session().context(NO_START)?;
        loaded.insert(path, (library, Arc::downgrade(&nvml.0)));
        Ok(nvml)
    }

    /// Other threads wait until it is dropped, so never ask for one while holding another.
    pub fn session(&self) -> Result<Session<'_>> {
        let mut driver = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !driver.is_started {
            // SAFETY: it takes nothing.
            unsafe { call!(driver.library.lib(), nvmlInit_v2()) }?;
            driver.is_started = true;
        }
        Ok(Session(driver))
    }
}

impl Session<'_> {
    /// Ends the session with a shutdown, as is needed after a GPU has been reset.
    pub fn shut_down(mut self) {
        self.0.is_mode_pending = true;
    }
}

impl Driver {
    fn shut_down(&mut self) {
        let lib = self.library.lib();
        // SAFETY: it takes nothing.
        self.is_started = self.is_started && unsafe { call!(lib, nvmlShutdown()) }.is_err();
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if self.0.is_mode_pending {
            self.0.shut_down();
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.shut_down();
    }
}
