//! Who else may have a GPU open through NVML, which no query of NVML's tells.

use super::Nvml;
use procfs::FromRead;
use procfs::process::{MMapPath, MemoryMaps, Process, all_processes};
use std::io;
use std::sync::PoisonError;

impl Nvml {
    /// The other processes that have this library loaded, as far as this user may look into them.
    pub fn other_users(&self) -> Vec<u32> {
        let Some(library) = self.mapped_path() else { return Vec::new() };
        let user = |process: Process| {
            // `Process::maps` panics on some names that a user can give a file, such as `/SYSV`.
            let maps = io::read_to_string(process.open_relative("maps").ok()?).ok()?;
            let pid = process.pid.cast_unsigned();
            (pid != std::process::id() && maps.contains(&library)).then_some(pid)
        };
        all_processes().into_iter().flatten().flatten().filter_map(user).collect()
    }

    /// The library's file, as `/proc` names it.
    fn mapped_path(&self) -> Option<String> {
        let lib = self.0.lock().unwrap_or_else(PoisonError::into_inner).library.lib();
        let address = *lib.nvmlErrorString.as_ref().ok()? as usize as u64;
        let mut maps = MemoryMaps::from_file("/proc/self/maps").ok()?.into_iter();
        let map = maps.find(|map| (map.address.0..map.address.1).contains(&address))?;
        let MMapPath::Path(path) = map.pathname else { return None };
        path.into_os_string().into_string().ok()
    }
}
