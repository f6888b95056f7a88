//! The shim's place in `LD_PRELOAD`.
//!
//! Hooks go straight to the driver, so a profiler sees calls only from ahead of the shim. But
//! nothing may stand there that leads a program to the driver without passing the shim.

use super::{SHIM, check_loader_path};
use anyhow::Result;
use elf::ElfStream;
use elf::endian::AnyEndian;
use gpufrac_driver::{cuda, nvml};
use std::ffi::{CStr, CString, OsStr, OsString, c_char};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const SEPARATORS: &str = " :";

/// The value of `LD_PRELOAD` that adds `shim` to what the caller already preloads.
pub fn preload_with(shim: &Path) -> Result<OsString> {
    check_loader_path(shim, "LD_PRELOAD", SEPARATORS)?;
    let existing = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let entries = existing.as_bytes().split(|byte| SEPARATORS.as_bytes().contains(byte));
    let (behind, ahead): (Vec<_>, Vec<_>) = (entries.map(OsStr::from_bytes))
        // A second copy of the shim would charge everything twice.
        .filter(|entry| Path::new(entry).file_name().is_some_and(|name| name != SHIM))
        .partition(|entry| would_bypass_shim(entry));
    Ok([ahead, vec![shim.as_os_str()], behind].concat().join(OsStr::new(":")))
}

/// The driver itself would. So would a replacement for `dlsym`, which goes on to glibc's own.
fn would_bypass_shim(entry: &OsStr) -> bool {
    let Some(path) = CString::new(entry.as_bytes()).ok().and_then(|name| loaded_from(&name)) else {
        return false;
    };
    [cuda::LIBRARY, nvml::LIBRARY].into_iter().filter_map(loaded_from).any(|it| it == path)
        || defines_dlsym(&path) == Some(true)
}

/// The file that the loader took for `name`. This process has the caller's preloads too.
fn loaded_from(name: &CStr) -> Option<PathBuf> {
    /// The start of `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        address: usize,
        path: *const c_char,
    }
    // SAFETY: nothing new is loaded, and the loader's record lasts while the handle is open.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return None;
        }
        let mut map: *const LinkMap = std::ptr::null();
        libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
        let path = map.as_ref().map(|map| OsStr::from_bytes(CStr::from_ptr(map.path).to_bytes()));
        let path = path.map(PathBuf::from);
        libc::dlclose(handle);
        path
    }
}

fn defines_dlsym(path: &Path) -> Option<bool> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    let (symbols, names) = elf.dynamic_symbol_table().ok()??;
    let mut defined = symbols.iter().filter(|symbol| !symbol.is_undefined());
    Some(defined.any(|symbol| names.get(symbol.st_name as usize).is_ok_and(|it| it == "dlsym")))
}
