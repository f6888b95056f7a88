//! Who else may have a GPU open through NVML, which no query of NVML's tells.

use super::Nvml;
use gpufrac_driver::nvml::functions;
use std::fs;

impl Nvml {
    /// The other processes that have this library loaded, as far as this user may look into them.
    pub fn other_users(&self) -> Vec<u32> {
        let Some(library) = self.mapped_path() else { return Vec::new() };
        let user = |entry: fs::DirEntry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let maps = fs::read_to_string(entry.path().join("maps")).ok()?;
            (pid != std::process::id() && maps.contains(&library)).then_some(pid)
        };
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(user).collect()
    }

    /// The library's file, as `/proc` names it.
    fn mapped_path(&self) -> Option<String> {
        // SAFETY: only the function's address is used.
        let function =
            unsafe { self.0.library.get::<functions::nvmlErrorString>(b"nvmlErrorString") };
        let address = *function.ok()? as usize;
        fs::read_to_string("/proc/self/maps").ok()?.lines().find_map(|line| {
            let (from, to) = line.split_once(' ')?.0.split_once('-')?;
            let range =
                usize::from_str_radix(from, 16).ok()?..usize::from_str_radix(to, 16).ok()?;
            line.find('/').filter(|_| range.contains(&address)).map(|at| line[at..].into())
        })
    }
}
