//! Every export that loads or unloads code, or that may load it lazily.

use super::prologue::{creating, with_memory};
use crate::Status;
use crate::loader::hook::Call;
use crate::memory::modules;
use gpufrac_driver::cuda::*;
use std::ffi::{c_char, c_uint, c_void};

hooks! {
    cuda::[cuModuleLoad](found: *mut CUmodule, path: *const c_char) => |call| creating(call, found, modules::load_module);
    cuda::[cuModuleLoadData, cuModuleLoadFatBinary](found: *mut CUmodule, image: *const c_void)
        => |call| creating(call, found, modules::load_module);
    cuda::[cuModuleLoadDataEx](
        found: *mut CUmodule, image: *const c_void, count: c_uint, options: *mut CUjit_option,
        values: *mut *mut c_void,
    ) => |call| creating(call, found, modules::load_module);
    cuda::[cuLibraryLoadData](
        found: *mut CUlibrary, image: *const c_void, jit_options: *mut CUjit_option,
        jit_values: *mut *mut c_void, jit_count: c_uint, options: *mut CUlibraryOption,
        values: *mut *mut c_void, count: c_uint,
    ) => |call| creating(call, found, modules::load_library);
    cuda::[cuLibraryLoadFromFile](
        found: *mut CUlibrary, path: *const c_char, jit_options: *mut CUjit_option,
        jit_values: *mut *mut c_void, jit_count: c_uint, options: *mut CUlibraryOption,
        values: *mut *mut c_void, count: c_uint,
    ) => |call| creating(call, found, modules::load_library);
    cuda::[cuModuleUnload](module: CUmodule)
        => |call| with_memory(call, |memory| modules::unload(memory, module as u64, call.pass));
    cuda::[cuLibraryUnload](library: CUlibrary)
        => |call| with_memory(call, |memory| modules::unload(memory, library as u64, call.pass));

    cuda::[cuModuleGetFunction](found: *mut CUfunction, module: CUmodule, name: *const c_char)
        => |call| first_use(call, module as u64);
    cuda::[cuModuleGetGlobal_v2](
        found: *mut CUdeviceptr, bytes: *mut usize, module: CUmodule, name: *const c_char,
    ) => |call| first_use(call, module as u64);
    cuda::[cuModuleGetGlobal](
        found: *mut CUdeviceptr_v1, bytes: *mut c_uint, module: CUmodule, name: *const c_char,
    ) => |call| first_use(call, module as u64);
    cuda::[cuLibraryGetGlobal, cuLibraryGetManaged](
        found: *mut CUdeviceptr, bytes: *mut usize, library: CUlibrary, name: *const c_char,
    ) => |call| first_use(call, library as u64);
    cuda::[cuLibraryGetModule](found: *mut CUmodule, library: CUlibrary)
        => |call| first_use(call, library as u64);
    cuda::[cuKernelGetFunction](found: *mut CUfunction, kernel: CUkernel)
        => |call| first_use(call, kernel as u64);
    cuda::[cuFuncLoad](function: CUfunction)
        => |call| first_use(call, function as u64);
}

fn first_use(call: Call, object: u64) -> Status {
    with_memory(call, |memory| modules::first_use(memory, object, call.pass))
}
