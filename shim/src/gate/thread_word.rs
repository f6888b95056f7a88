//! One word for each thread, which takes no call to reach.
//!
//! In a shared library, `thread_local!` calls the dynamic linker, and a launch would have to save all
//! its arguments around that call. This word has a fixed place instead: the initial-exec model.

use std::arch::{asm, global_asm};

global_asm!(
    ".pushsection .tbss.gpufrac_thread_word, \"awT\", %nobits",
    ".globl gpufrac_thread_word; .hidden gpufrac_thread_word; .type gpufrac_thread_word, %tls_object",
    ".balign 8",
    "gpufrac_thread_word: .zero 8",
    ".size gpufrac_thread_word, 8",
    ".popsection",
);

/// This thread's word, which is null at first.
#[inline(always)]
pub fn place() -> *mut *const () {
    let place;
    // SAFETY: it adds the word's offset, which the dynamic linker has filled in, to the thread pointer.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "movq %fs:0, {0}",
            "addq gpufrac_thread_word@gottpoff(%rip), {0}",
            out(reg) place,
            options(att_syntax, pure, nomem, nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "mrs {0}, tpidr_el0",
            "adrp {1}, :gottprel:gpufrac_thread_word",
            "ldr {1}, [{1}, #:gottprel_lo12:gpufrac_thread_word]",
            "add {0}, {0}, {1}",
            out(reg) place,
            out(reg) _,
            options(pure, nomem, nostack),
        );
    }
    place
}
