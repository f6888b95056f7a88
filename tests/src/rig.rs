//! A simulated machine and a table folder, private to one test.

use crate::compiler::compile;
use crate::{product_dir, shim};
use gpufrac_sim::{Machine, Spec};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

pub struct Rig {
    pub machine: Machine,
    dir: TempDir,
}

impl Default for Rig {
    fn default() -> Self {
        Self::new(&Spec::default())
    }
}

impl Rig {
    pub fn new(spec: &Spec) -> Self {
        let dir = tempfile::Builder::new().prefix("gpufrac-test-").tempdir().unwrap();
        let driver_dir = dir.path().join("driver");
        std::fs::create_dir(&driver_dir).unwrap();
        let machine = Machine::create(&driver_dir, spec).unwrap();
        machine.install(product_dir()).unwrap();
        Self { machine, dir }
    }

    /// A scratch folder that goes with the rig.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Holds `libcuda.so.1` and `libnvidia-ml.so.1`.
    pub fn driver_dir(&self) -> PathBuf {
        self.dir().join("driver")
    }

    pub fn table_dir(&self) -> PathBuf {
        self.dir().join("table")
    }

    /// `program` on this machine, with no shim and none of the caller's settings.
    ///
    /// For another architecture, `GPUFRAC_TEST_CC` compiles programs and `GPUFRAC_TEST_EMULATOR`
    /// runs them. The emulator must be static, or it would load the preload itself.
    pub fn bare(&self, program: impl AsRef<OsStr>) -> Command {
        let emulator = std::env::var_os("GPUFRAC_TEST_EMULATOR");
        let mut command = Command::new(emulator.as_deref().unwrap_or(program.as_ref()));
        command.args(emulator.map(|_| program));
        for (name, _) in std::env::vars_os() {
            if name
                .to_str()
                .is_some_and(|name| name.starts_with("GPUFRAC_") || name.starts_with("CUDA_"))
            {
                command.env_remove(name);
            }
        }
        command.envs(self.machine.env()).env("GPUFRAC_DIR", self.table_dir());
        command
    }

    /// `program` under the shim. `settings` are words such as `FRACTION=0.2 TENANT=a`.
    pub fn tenant(&self, program: impl AsRef<OsStr>, settings: &str) -> Command {
        let mut command = self.bare(program);
        for (name, value) in settings.split_whitespace().map(|word| word.split_once('=').unwrap()) {
            command.env(format!("GPUFRAC_{name}"), value);
        }
        command.env("LD_PRELOAD", shim());
        command
    }

    /// Compiles `tests/programs/NAME.c`. Pass `-lcuda` among `flags` to link the driver.
    pub fn compile(&self, name: &str, flags: &[&str]) -> PathBuf {
        let output = tempfile::tempdir_in(self.dir()).unwrap().keep().join(name.replace('/', "-"));
        compile(name, flags, &self.driver_dir(), &output);
        output
    }
}
