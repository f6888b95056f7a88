//! The driver's functions that have no hook. They still have to pass the gate, if there is one.
//!
//! For a program that links to the driver, each has an export that leads to the next definition of
//! its name. A program that looks one up gets the driver's own answer, unless there is a gate: then it
//! gets a nameless stub that leads to that answer, even for a function that is newer than the shim.

use super::trampoline::{Destination, STUB_BYTES};
use crate::Status;
use crate::driver::library::{Library, libraries};
use crate::driver::objects;
use crate::gate::{self, Entry, Kind};
use gpufrac_policy::swap::Obstacle;
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

macro_rules! stub_exports {
    ($($number:literal $name:ident)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            stubs!($number, 1, trampoline)
        }
    )*};
}

// `stub_exports!` for each name, in order. `NAMES` has them, each ending in a NUL, at `NAME_STARTS`:
// a list of pointers would cost every program a thousand relocations as it starts.
include!(concat!(env!("OUT_DIR"), "/unhooked.rs"));

/// Twice what both libraries have without a hook.
const NAMELESS_STUBS: usize = 2048;
const STUBS: usize = EXPORTS + NAMELESS_STUBS;

/// Where each stub leads, once that is known.
static CALLEES: [AtomicPtr<Callee>; STUBS] = [const { AtomicPtr::new(null_mut()) }; STUBS];
/// Their addresses, in a process that has no gate.
static DIRECT: [AtomicPtr<c_void>; STUBS] = [const { AtomicPtr::new(null_mut()) }; STUBS];

struct Callee {
    name: &'static CStr,
    address: *mut c_void,
    kind: Kind,
}

impl Callee {
    fn leak(name: &CStr, address: *mut c_void) -> *mut Self {
        let kind = Kind::of(&name.to_string_lossy());
        Box::into_raw(Box::new(Self { name: Box::leak(name.into()), address, kind }))
    }

    fn of(stub: usize) -> Option<&'static Self> {
        // SAFETY: it is null or from `leak`.
        unsafe { CALLEES[stub].load(Acquire).as_ref() }
    }
}

#[unsafe(naked)]
unsafe extern "C" fn trampoline() {
    trampoline!(DIRECT, enter)
}

#[unsafe(naked)]
unsafe extern "C" fn nameless_stubs() {
    stubs!(EXPORTS, NAMELESS_STUBS, trampoline)
}

fn name_at(start: u16) -> &'static CStr {
    CStr::from_bytes_until_nul(&NAMES[start.into()..]).unwrap_or_default()
}

/// Whether `name` is one of these exports. It takes no lock and allocates nothing.
pub fn is_exported(name: &CStr) -> bool {
    NAME_STARTS.binary_search_by_key(&name, |&start| name_at(start)).is_ok()
}

pub fn library_of(name: &CStr) -> &'static Library {
    if name.to_bytes().starts_with(b"nvml") { &libraries::nvml } else { &libraries::cuda }
}

/// What a call to `name` would have reached, but for our export.
pub fn next_definition(name: &CStr) -> Status<*mut c_void> {
    let library = library_of(name);
    // First, since it keeps the driver loaded for good.
    library.search();
    objects::next_symbol(name).map_or_else(|| library.symbol(name), |next| Ok(next.as_ptr()))
}

unsafe extern "C" fn enter(stub: u32, place: &mut MaybeUninit<Entry>) -> Destination {
    let found = catch_unwind(AssertUnwindSafe(|| {
        let stub = stub as usize;
        let callee = Callee::of(stub).map_or_else(|| resolve(stub), Ok)?;
        if !gate::is_present() {
            DIRECT[stub].store(callee.address, Release);
            return Ok(Destination { address: callee.address, detail: 0 });
        }
        let entry = gate::enter(callee.kind);
        entry.answer().map_or(Ok(()), Err)?;
        Ok(Destination {
            address: place.write(entry).route(callee.name, callee.address),
            detail: 1,
        })
    }));
    let found = found.unwrap_or(Err(gpufrac_driver::cuda::CUDA_ERROR_UNKNOWN));
    found.unwrap_or_else(|status| Destination { address: null_mut(), detail: status.into() })
}

#[cold]
fn resolve(export: usize) -> Status<&'static Callee> {
    let name = name_at(NAME_STARTS[export]);
    let callee = Callee::leak(name, next_definition(name)?);
    CALLEES[export].store(callee, Release);
    // SAFETY: it is never freed.
    Ok(unsafe { &*callee })
}

/// What to give a program that has looked up `name`, and been answered with `address`.
pub fn behind_gate(name: &CStr, address: *mut c_void) -> *mut c_void {
    // It returns text, and never blocks.
    if !gate::is_present() || name == c"nvmlErrorString" {
        return address;
    }
    let (kind, mut new) = (Kind::of(&name.to_string_lossy()), None);
    // A linker may fold two functions into one address.
    let is_same = |it: &Callee| {
        it.address == address && it.kind == kind && (kind != Kind::Monitor || it.name == name)
    };
    let found = (EXPORTS..STUBS).position(|stub| {
        if Callee::of(stub).is_none() {
            let new = *new.get_or_insert_with(|| Callee::leak(name, address));
            _ = CALLEES[stub].compare_exchange(null_mut(), new, AcqRel, Acquire);
        }
        Callee::of(stub).is_some_and(is_same)
    });
    let Some(found) = found else {
        let _inside = gate::enter(Kind::Work);
        gate::pin(Obstacle::UngatedCall);
        return address;
    };
    (nameless_stubs as *mut c_void).wrapping_byte_add(found * STUB_BYTES)
}
