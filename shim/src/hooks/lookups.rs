//! The list of every hook, and the two exports through which a program looks one up.

use super::{allocations, contexts, graphs, init, launches, modules, nvml, queries, streams};
use crate::loader::dlsym::choose;
use crate::loader::hook::{Hook, HookList};
use crate::loader::proc_address::swap;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use std::arch::naked_asm;
use std::ffi::{c_char, c_int, c_void};

struct AllHooks;

impl HookList for AllHooks {
    fn all() -> impl Iterator<Item = &'static Hook> {
        let memory =
            [allocations::HOOKS, contexts::HOOKS, graphs::HOOKS, modules::HOOKS, queries::HOOKS];
        let others = [HOOKS, init::HOOKS, launches::HOOKS, streams::HOOKS];
        others.into_iter().chain(memory).chain(nvml::HOOKS).flatten()
    }

    fn has_limits() -> bool {
        matches!(Session::get(), Ok(Some(_)))
    }
}

hooks! {
    cuda::[cuGetProcAddress](name: *const c_char, found: *mut *mut c_void, version: c_int, flags: u64)
        => |call| call.pass().and_then(|()| swap::<AllHooks>(name, found, version, flags));
    cuda::[cuGetProcAddress_v2](
        name: *const c_char, found: *mut *mut c_void, version: c_int, flags: u64,
        outcome: *mut CUdriverProcAddressQueryResult,
    ) => |call| call.pass().and_then(|()| swap::<AllHooks>(name, found, version, flags));
}

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        ".cfi_startproc",
        "endbr64",
        "mov rdx, [rsp]",
        "sub rsp, 24",
        ".cfi_adjust_cfa_offset 24",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "call {choose}",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "jmp rax",
        ".cfi_endproc",
        choose = sym choose::<AllHooks>,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        ".cfi_startproc",
        // `bti c`, in a form that every assembler takes.
        "hint #34",
        "stp x29, x30, [sp, #-32]!",
        ".cfi_def_cfa_offset 32",
        ".cfi_offset x29, -32",
        ".cfi_offset x30, -24",
        "mov x29, sp",
        "stp x0, x1, [sp, #16]",
        "mov x2, x30",
        "bl {choose}",
        // Only a jump through x16 or x17 may land on another function's `bti c`.
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "br x16",
        ".cfi_endproc",
        choose = sym choose::<AllHooks>,
    )
}
