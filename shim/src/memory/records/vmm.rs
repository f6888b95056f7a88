//! The record of physical memory, and of the handles, mappings and descriptors that refer to it.

use crate::memory::gpu::Charge;
use crate::memory::map::Map;
use gpufrac_driver::cuda::*;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub type VmmHandle = CUmemGenericAllocationHandle;

pub struct Physical {
    pub charge: Charge,
    /// Something that we can't follow may keep it for longer than our references do.
    pub may_linger: AtomicBool,
}

impl Drop for Physical {
    fn drop(&mut self) {
        if *self.may_linger.get_mut() {
            self.charge.gpu().implicit.mark_stale();
        }
    }
}

pub struct Export {
    pub descriptor: c_int,
    pub file: (u64, u64),
    pub _physical: Arc<Physical>,
}

/// Which part of a sparse array a mapping covers. All zeros for a whole array.
pub type Region = [u64; 9];

#[derive(Default)]
pub struct Vmm {
    /// One entry for each reference to a handle.
    pub handles: Map<Vec<Arc<Physical>>>,
    /// By first address, with their length.
    pub mappings: BTreeMap<u64, (u64, Arc<Physical>)>,
    /// What is mapped into each array.
    pub arrays: Map<Map<Arc<Physical>, Region>>,
    pub exports: Vec<Export>,
}

impl Vmm {
    pub fn physical_of(&self, handle: VmmHandle) -> Option<Arc<Physical>> {
        self.handles.get(&handle)?.last().cloned()
    }

    pub fn refer(&mut self, handle: VmmHandle, physical: Option<Arc<Physical>>) {
        if let Some(physical) = physical {
            self.handles.entry(handle).or_default().push(physical);
        }
    }

    /// Forgets exports whose descriptors have been closed.
    pub fn reread(&mut self) {
        self.exports.retain(|export| file_behind(export.descriptor) == Some(export.file));
    }
}

pub fn file_behind(descriptor: c_int) -> Option<(u64, u64)> {
    let mut found = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` takes any integer, and has filled `found` if it succeeds.
    let found =
        unsafe { (libc::fstat(descriptor, found.as_mut_ptr()) == 0).then(|| found.assume_init()) }?;
    Some((found.st_dev, found.st_ino))
}
