//! Questions to the dynamic linker about what this process has loaded.
//!
//! A failure of ours is taken out of `dlerror`, where the program would mistake it for its own.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The first version of `dlsym` on this architecture, which every later glibc keeps.
const VERSION: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

pub fn real_dlsym() -> Dlsym {
    unsafe extern "C" fn find_nothing(_: *mut c_void, _: *const c_char) -> *mut c_void {
        null_mut()
    }
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    let mut real = REAL.load(Relaxed);
    if real.is_null() {
        // SAFETY: both names are C strings.
        real = unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), VERSION.as_ptr()) };
        REAL.store(real, Relaxed);
    }
    // SAFETY: this is null or glibc's `dlsym`, which has this signature.
    unsafe { std::mem::transmute::<*mut c_void, Option<Dlsym>>(real) }.unwrap_or(find_nothing)
}

/// An open handle to a shared object.
pub struct Object(NonNull<c_void>);

fn found(answer: *mut c_void) -> Option<NonNull<c_void>> {
    if answer.is_null() {
        // SAFETY: `dlerror` takes nothing, and its result is dropped.
        unsafe { libc::dlerror() };
    }
    NonNull::new(answer)
}

/// What the object behind `handle`, or one that it depends on, defines as `name`.
///
/// # Safety
/// `handle` is open.
pub unsafe fn symbol(handle: NonNull<c_void>, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the caller's promise, and the name is a C string.
    found(unsafe { real_dlsym()(handle.as_ptr(), name.as_ptr()) })
}

/// The first definition of `name` that comes after this library.
pub fn next_symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string.
    found(unsafe { real_dlsym()(libc::RTLD_NEXT, name.as_ptr()) })
}

impl Object {
    pub fn load(name: &CStr) -> Option<Self> {
        // SAFETY: the name is a C string.
        found(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) }).map(Self)
    }

    /// Only if the program has loaded it, by whatever path and with whatever flags.
    pub fn loaded(name: &CStr) -> Option<Self> {
        // SAFETY: the name is a C string.
        found(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }).map(Self)
    }

    /// The object that holds `address`, which `dlsym` found through `handle`. That may belong to a
    /// namespace made by `dlmopen`.
    ///
    /// # Safety
    /// `handle` is open.
    pub unsafe fn holding(address: *mut c_void, handle: NonNull<c_void>) -> Option<Self> {
        let (place, mut namespace) = (AddressInfo::of(address)?, libc::LM_ID_BASE);
        // SAFETY: the caller's promise. This request writes one `Lmid_t`; the path is a C string.
        let object = unsafe {
            libc::dlinfo(handle.as_ptr(), libc::RTLD_DI_LMID, (&raw mut namespace).cast());
            libc::dlmopen(namespace, place.path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
        };
        found(object).map(Self)
    }

    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open until `self` is dropped.
        unsafe { symbol(self.0, name) }
    }

    /// Keeps the object loaded for good, whatever the program closes.
    pub fn leak(self) -> NonNull<c_void> {
        std::mem::ManuallyDrop::new(self).0
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and ours alone.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

/// Where an address lies.
pub struct AddressInfo {
    /// Tells one object from another.
    pub base: usize,
    pub path: CString,
    /// The export at exactly that address.
    pub export: Option<CString>,
}

impl AddressInfo {
    pub fn of(address: *const c_void) -> Option<Self> {
        // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` leaves null or a C string in each name.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &raw mut info);
            let text =
                |name: *const c_char| (!name.is_null()).then(|| CStr::from_ptr(name).to_owned());
            Some(Self {
                base: info.dli_fbase.addr(),
                path: text(info.dli_fname)?,
                export: text(info.dli_sname).filter(|_| info.dli_saddr.cast_const() == address),
            })
        }
    }
}

/// Calls `visit` on each object in the order of loading, until it returns false. It runs under a
/// lock of the dynamic linker, so it must not open anything.
fn each_object<Visit: FnMut(&libc::dl_phdr_info) -> bool>(mut visit: Visit) {
    unsafe extern "C" fn step<Visit: FnMut(&libc::dl_phdr_info) -> bool>(
        object: *mut libc::dl_phdr_info,
        _size: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: `visit` is the closure below, and `object` is valid during this call.
        c_int::from(!unsafe { (*visit.cast::<Visit>())(&*object) })
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step::<Visit>), (&raw mut visit).cast()) };
}

/// How many objects have ever been loaded. While it stands still, a missing library stays missing.
pub fn loads() -> u64 {
    let mut loads = 0;
    each_object(|object| {
        loads = object.dlpi_adds;
        false
    });
    loads
}

/// The paths of the objects that were loaded after the one that holds `address`.
pub fn paths_after(address: *const c_void) -> Vec<CString> {
    let (mut paths, mut is_after) = (Vec::new(), false);
    each_object(|object| {
        // SAFETY: the dynamic linker describes each object by a C string and an array of headers.
        let (path, headers) = unsafe {
            let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
            (CStr::from_ptr(object.dlpi_name), headers)
        };
        if is_after {
            paths.push(path.to_owned());
        }
        let offset = (address.addr() as u64).wrapping_sub(object.dlpi_addr);
        is_after |= headers.iter().any(|header| {
            header.p_type == libc::PT_LOAD && offset.wrapping_sub(header.p_vaddr) < header.p_memsz
        });
        true
    });
    paths
}

/// The object at `path` with its definition of `name`, if that is its own and not a dependency's.
pub fn definition(path: &CStr, name: &CStr) -> Option<(Object, *mut c_void)> {
    let object = Object::loaded(path)?;
    let address = object.symbol(name)?.as_ptr();
    (*AddressInfo::of(address)?.path == *path).then_some((object, address))
}

/// The whole path of the file that is mapped at `address`. The dynamic linker's may be relative.
pub fn file_holding(address: *const c_void) -> io::Result<CString> {
    let maps = std::fs::read("/proc/self/maps")?;
    let path = maps.split(|&byte| byte == b'\n').find_map(|line| {
        let range =
            str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.split_once('-')?;
        let [start, end] = [range.0, range.1].map(|it| usize::from_str_radix(it, 16).ok());
        let path = &line[line.iter().position(|&byte| byte == b'/')?..];
        (start?..end?).contains(&address.addr()).then_some(path)
    });
    let path = path.ok_or(io::ErrorKind::NotFound)?;
    Ok(CString::new(path.strip_suffix(b" (deleted)").unwrap_or(path))?)
}

/// Some address inside this library.
pub fn own_address() -> *const c_void {
    own_address as *const c_void
}

pub fn in_one_object(first: *const c_void, second: *const c_void) -> bool {
    let base = |address| AddressInfo::of(address).map(|place| place.base);
    base(first).is_some_and(|first| base(second) == Some(first))
}

pub fn is_ours(address: *const c_void) -> bool {
    in_one_object(address, own_address())
}
