//! Passing a call of any signature through the gate.
//!
//! Each function that has no hook has a numbered stub, which jumps to the trampoline. With no gate,
//! the trampoline jumps on to the driver. With one, it has to be returned to, so it makes a call, with
//! a copy of the first 128 bytes of arguments on the stack. The driver's longest list has under 100.

use crate::gate::Entry;
use std::ffi::c_void;
use std::mem::MaybeUninit;

/// The bytes of one stub.
pub const STUB_BYTES: usize = 16;
/// The room that the trampoline has for an [`Entry`].
const _: () = assert!(size_of::<Entry>() <= 32 && align_of::<Entry>() <= 16);

/// What `enter` tells the trampoline, in two registers.
#[repr(C)]
pub struct Destination {
    /// Null if the call is over already, and `detail` is its status.
    pub address: *mut c_void,
    /// Otherwise not 0 if `enter` has written an [`Entry`], which needs [`leave`].
    pub detail: u64,
}

/// # Safety
/// `enter` has written `entry`.
pub unsafe extern "C" fn leave(entry: &mut MaybeUninit<Entry>, status: u32) {
    // SAFETY: the caller's promise.
    unsafe { entry.assume_init_read() }.leave(status);
}

/// The body of a naked function that holds `$count` stubs, numbered from `$first`.
#[cfg(target_arch = "x86_64")]
macro_rules! stubs {
    ($first:expr, $count:expr, $trampoline:path) => {
        std::arch::naked_asm!(
            ".set .Lstub, {first}",
            ".rept {count}",
            "endbr64",
            "movl $.Lstub, %r11d",
            // `jmp`, in the form whose length is known.
            ".byte 0xe9",
            ".long {trampoline} - . - 4",
            "int3",
            ".set .Lstub, .Lstub + 1",
            ".endr",
            first = const $first,
            count = const $count,
            trampoline = sym $trampoline,
            options(att_syntax),
        )
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! stubs {
    ($first:expr, $count:expr, $trampoline:path) => {
        std::arch::naked_asm!(
            ".set .Lstub, {first}",
            ".rept {count}",
            // `bti c`
            "hint #34",
            "mov w9, #.Lstub",
            "b {trampoline}",
            "brk #0",
            ".set .Lstub, .Lstub + 1",
            ".endr",
            first = const $first,
            count = const $count,
            trampoline = sym $trampoline,
        )
    };
}

/// The body of the trampoline. `$direct` has an address or null for each stub. For null it calls
/// `$enter(number, &mut MaybeUninit<Entry>) -> Destination`.
///
/// Its frame holds the copied arguments, the entry at 128, and the argument registers from 160.
#[cfg(target_arch = "x86_64")]
macro_rules! trampoline {
    ($direct:path, $enter:path) => {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "lea r10, [rip + {direct}]",
            "mov r10, [r10 + 8 * r11]",
            "test r10, r10",
            "jz 2f",
            "jmp r10",
            "2: sub rsp, 232",
            ".cfi_adjust_cfa_offset 232",
            "mov [rsp + 160], rdi; mov [rsp + 168], rsi; mov [rsp + 176], rdx",
            "mov [rsp + 184], rcx; mov [rsp + 192], r8; mov [rsp + 200], r9",
            "movq [rsp + 208], xmm0; movq [rsp + 216], xmm1",
            "mov edi, r11d",
            "lea rsi, [rsp + 128]",
            "call {enter}",
            "mov r10, rax",
            "mov rax, rdx",
            "test r10, r10",
            "jz 4f",
            "mov rdi, [rsp + 160]; mov rsi, [rsp + 168]; mov rdx, [rsp + 176]",
            "mov rcx, [rsp + 184]; mov r8, [rsp + 192]; mov r9, [rsp + 200]",
            "movq xmm0, [rsp + 208]; movq xmm1, [rsp + 216]",
            "test rax, rax",
            "jnz 3f",
            "add rsp, 232",
            ".cfi_adjust_cfa_offset -232",
            "jmp r10",
            ".cfi_adjust_cfa_offset 232",
            "3:",
            ".irp at, 0, 16, 32, 48, 64, 80, 96, 112",
            "movups xmm2, [rsp + 240 + \\at]",
            "movups [rsp + \\at], xmm2",
            ".endr",
            "call r10",
            "mov [rsp + 160], rax",
            "lea rdi, [rsp + 128]",
            "mov esi, eax",
            "call {leave}",
            "mov rax, [rsp + 160]",
            "4: add rsp, 232",
            ".cfi_adjust_cfa_offset -232",
            "ret",
            ".cfi_endproc",
            direct = sym $direct,
            enter = sym $enter,
            leave = sym $crate::loader::trampoline::leave,
        )
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! trampoline {
    ($direct:path, $enter:path) => {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "adrp x16, {direct}",
            "add x16, x16, :lo12:{direct}",
            "ldr x16, [x16, x9, lsl #3]",
            "cbz x16, 2f",
            "br x16",
            "2: sub sp, sp, #256",
            ".cfi_def_cfa_offset 256",
            "stp x29, x30, [sp, #240]",
            ".cfi_offset x29, -16",
            ".cfi_offset x30, -8",
            "add x29, sp, #240",
            "stp x0, x1, [sp, #160]; stp x2, x3, [sp, #176]",
            "stp x4, x5, [sp, #192]; stp x6, x7, [sp, #208]",
            "stp d0, d1, [sp, #224]",
            "mov w0, w9",
            "add x1, sp, #128",
            "bl {enter}",
            "mov x16, x0",
            "mov x0, x1",
            "cbz x16, 4f",
            "mov x9, x1",
            "ldp x0, x1, [sp, #160]; ldp x2, x3, [sp, #176]",
            "ldp x4, x5, [sp, #192]; ldp x6, x7, [sp, #208]",
            "ldp d0, d1, [sp, #224]",
            "cbnz x9, 3f",
            "ldp x29, x30, [sp, #240]",
            "add sp, sp, #256",
            ".cfi_remember_state",
            ".cfi_def_cfa_offset 0",
            ".cfi_restore x29",
            ".cfi_restore x30",
            "br x16",
            ".cfi_restore_state",
            "3:",
            ".irp at, 0, 32, 64, 96",
            "ldp q2, q3, [sp, #256 + \\at]",
            "stp q2, q3, [sp, #\\at]",
            ".endr",
            "blr x16",
            "str x0, [sp, #160]",
            "mov w1, w0",
            "add x0, sp, #128",
            "bl {leave}",
            "ldr x0, [sp, #160]",
            "4: ldp x29, x30, [sp, #240]",
            "add sp, sp, #256",
            ".cfi_def_cfa_offset 0",
            ".cfi_restore x29",
            ".cfi_restore x30",
            "ret",
            ".cfi_endproc",
            direct = sym $direct,
            enter = sym $enter,
            leave = sym $crate::loader::trampoline::leave,
        )
    };
}

/// The body of a function that makes a launch which is past the gate already, and then does what
/// dropping its [`Launch`](crate::gate::Launch) would. The driver's address is
/// at `$offset` in `$target`. It copies the arguments that `cuLaunchKernel` has on the stack, and no
/// other launch has different ones there. Each is loaded at its own width: the compiler's wider loads
/// would stall on the caller's stores.
#[cfg(target_arch = "x86_64")]
macro_rules! launch_trampoline {
    ($target:path, $offset:expr) => {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "endbr64",
            ".rept 3",
            "push qword ptr [rsp + 40]",
            ".cfi_adjust_cfa_offset 8",
            ".endr",
            ".rept 2",
            "mov eax, [rsp + 40]",
            "push rax",
            ".cfi_adjust_cfa_offset 8",
            ".endr",
            "call qword ptr [rip + {target} + {offset}]",
            "add rsp, 40",
            ".cfi_adjust_cfa_offset -40",
            "mov rcx, qword ptr [rip + gpufrac_thread_word@gottpoff]",
            "mov rcx, qword ptr fs:[rcx]",
            "mov dword ptr [rcx + {depth}], 0",
            "ret",
            ".cfi_endproc",
            target = sym $target,
            offset = const $offset,
            depth = const $crate::gate::DEPTH_OFFSET,
        )
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! launch_trampoline {
    ($target:path, $offset:expr) => {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "hint #34",
            "sub sp, sp, #48",
            ".cfi_def_cfa_offset 48",
            "stp x29, x30, [sp, #32]",
            ".cfi_offset x29, -16",
            ".cfi_offset x30, -8",
            "add x29, sp, #32",
            ".irp at, 0, 8, 16",
            "ldr x9, [sp, #48 + \\at]",
            "str x9, [sp, #\\at]",
            ".endr",
            "adrp x16, {target} + {offset}",
            "ldr x16, [x16, :lo12:{target} + {offset}]",
            "blr x16",
            "ldp x29, x30, [sp, #32]",
            "add sp, sp, #48",
            ".cfi_def_cfa_offset 0",
            ".cfi_restore x29",
            ".cfi_restore x30",
            "mrs x9, tpidr_el0",
            "adrp x10, :gottprel:gpufrac_thread_word",
            "ldr x10, [x10, #:gottprel_lo12:gpufrac_thread_word]",
            "ldr x9, [x9, x10]",
            "add x9, x9, #{depth}",
            "stlr wzr, [x9]",
            "ret",
            ".cfi_endproc",
            target = sym $target,
            offset = const $offset,
            depth = const $crate::gate::DEPTH_OFFSET,
        )
    };
}
