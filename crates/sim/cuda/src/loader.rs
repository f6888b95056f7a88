//! Starting the driver and finding its functions.

use crate::driver::{complain, init};
use crate::prelude::*;
use std::sync::Once;

/// From this version on, asking for a newer one is an error.
const STRICT_SINCE: i32 = 13010;

type Finder = fn(&str) -> Option<*mut c_void>;
const MODULES: &[Finder] = &[
    export,
    crate::capture::export,
    crate::checkpoint::export,
    crate::code::function::export,
    crate::code::library::export,
    crate::code::module::export,
    crate::context::export,
    crate::device::export,
    crate::error::export,
    crate::event::export,
    crate::graph::build::export,
    crate::graph::exec::export,
    crate::graph::memory::export,
    crate::graph::query::export,
    crate::green::export,
    crate::host::export,
    crate::launch::export,
    crate::memory::array::export,
    crate::memory::copy::export,
    crate::memory::ipc::export,
    crate::memory::plain::export,
    crate::memory::pointer::export,
    crate::memory::pool::export,
    crate::memory::vmm::export,
    crate::stream::export,
    crate::missing::export,
];

/// A function's address, or why there is none.
fn find(
    name: Ptr<c_char>,
    version: i32,
    flags: u64,
) -> Result<std::result::Result<*mut c_void, CUdriverProcAddressQueryResult>> {
    let own_version = spec().driver_version;
    require(version <= own_version || own_version < STRICT_SINCE, INVALID_VALUE)?;
    let per_thread = u64::from(CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    require(flags <= per_thread, INVALID_VALUE)?;
    Ok(match resolve(&name.text()?, version.min(own_version), flags == per_thread) {
        Ok(entry) => {
            let address = MODULES.iter().find_map(|module| module(entry.export));
            address.ok_or(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)
        }
        Err(Unresolved::VersionTooLow) if version < own_version => {
            Err(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT)
        }
        Err(_) => Err(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND),
    })
}

fn get_proc_address(name: Ptr<c_char>, out: Ptr<*mut c_void>, version: i32, flags: u64) -> Result {
    Ok(out.required()?.write(find(name, version, flags)?.map_err(|_| NOT_FOUND)?)?)
}

fn get_proc_address_v2(
    name: Ptr<c_char>,
    out: Ptr<*mut c_void>,
    version: i32,
    flags: u64,
    status: Ptr<CUdriverProcAddressQueryResult>,
) -> Result {
    let found = find(name, version, flags)?;
    out.write(found.unwrap_or(std::ptr::null_mut()))?;
    status.offer(found.err().unwrap_or(CU_GET_PROC_ADDRESS_SUCCESS));
    Ok(())
}

/// Other libraries, such as NVRTC, ask for a table too, and carry on without it.
fn refuse_export_table(out: Ptr<*const c_void>, id: Ptr<CUuuid>) -> Result {
    /// The first table that the runtime asks for, in CUDA 12 and 13.
    const RUNTIME_TABLE: u128 = 0x6bd5_fb6c_5bf4_e74a_8987_d939_12fd_9df9;
    static EXPLAINED: Once = Once::new();
    if u128::from_be_bytes(id.cast().read()?) == RUNTIME_TABLE {
        EXPLAINED.call_once(|| {
            complain(
                "this program needs the CUDA runtime, which uses NVIDIA's private interfaces and \
                 so only runs on a real GPU",
            );
        });
    }
    out.offer(std::ptr::null());
    Err(NOT_SUPPORTED)
}

exports! {
    cuInit(flags) => init(flags);
    cuDriverGetVersion(out) => out.write(spec().driver_version);
    cuGetProcAddress(name, out, version, flags) => get_proc_address(name, out, version, flags);
    cuGetProcAddress_v2(name, out, version, flags, status) =>
        get_proc_address_v2(name, out, version, flags, status);
    cuGetExportTable(out, id) => refuse_export_table(out, id);
}
