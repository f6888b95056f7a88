//! Telling the `gpufrac` command from the programs that it limits, by a note in its executable.
//! A name would not do: a user's program may have ours, and ours may be given another.

use libc::{AT_PHDR, AT_PHNUM, Elf64_Phdr, PF_R, PT_LOAD, PT_NOTE, PT_PHDR, getauxval};
use std::{env, ptr, slice};

/// An ELF note with the owner `gpufrac`, the type 1 and no contents. Shims of any age look for it.
#[repr(C, align(4))]
pub struct OwnCommand([[u8; 4]; 5]);

impl OwnCommand {
    pub const NOTE: Self =
        Self([8u32.to_ne_bytes(), [0; 4], 1u32.to_ne_bytes(), *b"gpuf", *b"rac\0"]);
}

/// Has the shim leave this executable alone.
#[macro_export]
macro_rules! mark_own_command {
    () => {
        #[used]
        #[unsafe(link_section = ".note.gpufrac")]
        static OWN_COMMAND: $crate::OwnCommand = $crate::OwnCommand::NOTE;
    };
}

/// The hidden commands that stand in for a user's program are held like one.
pub(super) fn is_own_command() -> bool {
    let is_held = || match &env::args_os().skip(1).take(2).collect::<Vec<_>>()[..] {
        [verb, ..] if verb == "load" => true,
        [verb, step] => verb == "doctor" && step == "probe-driver",
        _ => false,
    };
    is_own_executable() && !is_held()
}

pub(super) fn is_own_executable() -> bool {
    has_note() == Some(true)
}

fn has_note() -> Option<bool> {
    // SAFETY: `getauxval` takes an integer.
    let (start, count) = unsafe { (getauxval(AT_PHDR), getauxval(AT_PHNUM)) };
    let address = |value: u64| usize::try_from(value).ok().filter(|&value| value > 0);
    // SAFETY: those are the address and number of the executable's headers, which stay mapped.
    let headers: &[Elf64_Phdr] = unsafe {
        slice::from_raw_parts(ptr::with_exposed_provenance(address(start)?), address(count)?)
    };
    let base = start.wrapping_sub(headers.iter().find(|it| it.p_type == PT_PHDR)?.p_vaddr);
    // A tool that rewrites executables may leave a note outside the loaded segments.
    let is_loaded = |note: &&Elf64_Phdr| {
        let end = |header: &Elf64_Phdr| header.p_vaddr.saturating_add(header.p_memsz);
        let mut loaded = headers.iter().filter(|it| it.p_type == PT_LOAD && it.p_flags & PF_R != 0);
        loaded.any(|segment| segment.p_vaddr <= note.p_vaddr && end(note) <= end(segment))
    };
    let notes =
        headers.iter().filter(|it| it.p_type == PT_NOTE).filter(is_loaded).filter_map(|header| {
            let start = ptr::with_exposed_provenance(address(base.wrapping_add(header.p_vaddr))?);
            // SAFETY: they lie in a segment that is readable, and that stays mapped.
            Some(unsafe { slice::from_raw_parts::<[u8; 4]>(start, address(header.p_memsz)? / 4) })
        });
    let wanted = OwnCommand::NOTE.0;
    Some(notes.flat_map(|words| words.windows(wanted.len())).any(|found| found == wanted))
}
