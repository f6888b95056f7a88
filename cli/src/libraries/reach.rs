//! Programs that the loader won't put the shim into.

use crate::text::say;
use elf::ElfStream;
use elf::abi::{EM_AARCH64, EM_X86_64, PT_INTERP};
use elf::endian::AnyEndian;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

const OUR_MACHINE: u16 = if cfg!(target_arch = "x86_64") { EM_X86_64 } else { EM_AARCH64 };

/// Only a warning: such a program is often a launcher, whose children load the shim as usual.
pub fn warn_if_out_of_reach(program: &OsStr) {
    let Ok(path) = which::which(program) else { return };
    if let Some(obstacle) = obstacle(&path) {
        say(format_args!(
            "{path:?} {obstacle}; limits hold only in ordinary programs, linked dynamically to glibc"
        ));
    }
}

/// `None` for a script too, and for a file that can't be read.
fn obstacle(path: &Path) -> Option<&'static str> {
    let file = File::open(path).ok()?;
    let elf = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
    if elf.ehdr.e_machine != OUR_MACHINE {
        return Some("is built for another architecture, so it can't load the shim");
    }
    let Some(loader) = elf.segments().iter().find(|segment| segment.p_type == PT_INTERP) else {
        return Some("is statically linked, so it won't load the shim");
    };
    let mut name = vec![0; usize::try_from(loader.p_filesz).ok()?.min(libc::PATH_MAX as usize)];
    file.read_exact_at(&mut name, loader.p_offset).ok()?;
    if String::from_utf8_lossy(&name).contains("/ld-musl-") {
        return Some("is linked to musl, so it may fail to start with the shim");
    }
    let found = file.metadata().ok()?;
    let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    let changes_user = found.mode() & libc::S_ISUID != 0 && found.uid() != uid;
    let changes_group = found.mode() & libc::S_ISGID != 0 && found.gid() != gid;
    (changes_user || changes_group).then_some("changes its user or group, so it drops LD_PRELOAD")
}
