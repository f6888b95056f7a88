//! What the simulator knows about a piece of GPU code.

use super::ptx;
use crate::prelude::*;
use std::ffi::CString;
use std::ops::Range;

const ELF_MAGIC: [u8; 4] = *b"\x7fELF";
const FATBIN_MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();
/// nvcc wraps a fatbin in a struct that points to it.
const WRAPPER_MAGIC: [u8; 4] = 0x4662_43b1_u32.to_le_bytes();

#[derive(Default)]
pub struct Image {
    pub code_bytes: u64,
    pub entries: Vec<Arc<Entry>>,
    /// Each variable's name and size.
    pub globals: Vec<(String, u64)>,
    /// Compiled code isn't read, so it has a kernel of any name.
    pub compiled: bool,
}

pub struct Entry {
    pub name: CString,
    pub behaviour: Behaviour,
    /// Where each parameter lies among the packed ones.
    pub parameters: Vec<Range<usize>>,
    /// Per thread.
    pub local_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behaviour {
    Spin,
    Rendezvous,
    Fault,
    Other,
}

impl Entry {
    pub fn named(name: &str) -> Self {
        let behaviour = match name {
            "sim_rendezvous" => Behaviour::Rendezvous,
            "sim_fault" => Behaviour::Fault,
            _ if name.starts_with("gpufrac_spin") => Behaviour::Spin,
            _ => Behaviour::Other,
        };
        let name = CString::new(name).unwrap_or_default();
        Self { name, behaviour, parameters: Vec::new(), local_bytes: 0 }
    }
}

impl Image {
    pub fn read(image: Ptr<c_void>) -> Result<Self> {
        let bytes = image.required()?.cast::<u8>();
        // Byte by byte, since a short string may end before a magic number would.
        let starts_with =
            |magic: [u8; 4]| (0..4).all(|at| bytes.at(at).read().ok() == Some(magic[at]));
        let word = |offset| bytes.at(offset).cast::<u64>().read();
        let code_bytes = if starts_with(WRAPPER_MAGIC) {
            return Self::read(bytes.at(8).cast::<*mut c_void>().follow()?);
        } else if starts_with(FATBIN_MAGIC) {
            word(8)?
        } else if starts_with(ELF_MAGIC) {
            // The section headers come last, so their offset is about the size.
            word(40)?
        } else {
            return ptx::parse(&image.cast().text()?);
        };
        Ok(Self { code_bytes, compiled: true, ..Self::default() })
    }

    pub fn read_file(path: Ptr<c_char>) -> Result<Self> {
        let mut contents = std::fs::read(path.text()?).map_err(|_| FILE_NOT_FOUND)?;
        require(!contents.starts_with(&WRAPPER_MAGIC), INVALID_IMAGE)?;
        contents.extend([0; 64]);
        // SAFETY: the padding ends any text, and covers every header field that is read.
        Self::read(unsafe { Ptr::new(contents.as_ptr().cast()) })
    }

    pub fn entry(&self, name: &str) -> Result<Arc<Entry>> {
        let declared = self.entries.iter().find(|entry| entry.name.to_bytes() == name.as_bytes());
        declared
            .cloned()
            .or_else(|| self.compiled.then(|| Arc::new(Entry::named(name))))
            .ok_or(NOT_FOUND)
    }

    pub fn entry_names(&self) -> Vec<String> {
        self.entries.iter().map(|entry| entry.name.to_string_lossy().into_owned()).collect()
    }
}
