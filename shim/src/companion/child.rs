//! This library as a program: its entry point, and the companion's side of NVML's queries.

use super::channel::{Channel, Message};
use super::signatures::{self, Wire};
use super::spawn::{GREETING, Role};
use super::trial;
use crate::driver::library::libraries;
use crate::driver::nvml::detour::Proxy;
use crate::driver::nvml::reentry::ReentryGuard;
use crate::driver::nvml::{Device, InitGuard};
use crate::driver::objects::Object;
use crate::gate;
use gpufrac_driver::nvml::*;
use std::ffi::{CString, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

// The linker is told that this is the entry point. There is no frame above it.
#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".globl gpufrac_start; .hidden gpufrac_start",
    "gpufrac_start: endbr64; xor ebp, ebp; and rsp, -16; call {main}",
    main = sym main,
);
#[cfg(target_arch = "aarch64")]
std::arch::global_asm!(
    ".balign 4; .globl gpufrac_start; .hidden gpufrac_start",
    "gpufrac_start: hint #34; mov x29, #0; mov x30, #0; bl {main}",
    main = sym main,
);

extern "C" fn main() -> ! {
    gate::decide(false);
    let is_done = std::panic::catch_unwind(run).is_ok_and(|outcome| outcome.is_some());
    std::process::exit((!is_done).into())
}

fn run() -> Option<()> {
    let_go();
    // SAFETY: nothing else uses standard input.
    let channel = Channel::new(unsafe { OwnedFd::from_raw_fd(libc::STDIN_FILENO) }).ok()?;
    let mut first = channel.receive().ok()?;
    first.bytes().filter(|&greeting| greeting == GREETING)?;
    let role = first.word()?;
    Object::load(&CString::new(first.bytes()?).ok()?)?.leak();
    if role == Role::Trial as u64 { trial::undergo(&channel) } else { accompany(&channel) }
}

/// Of all that it has inherited: whoever reads the program's output waits for every writer to close.
fn let_go() {
    let listed = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> =
        listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: no descriptor has an owner in this process yet, and the rest take C strings and a set.
    unsafe {
        open.into_iter().filter(|&it| it != libc::STDIN_FILENO).for_each(|it| _ = libc::close(it));
        libc::dup(libc::open(c"/dev/null".as_ptr(), libc::O_WRONLY));
        libc::chdir(c"/".as_ptr());
        libc::prctl(libc::PR_SET_NAME, c"gpufrac-swap".as_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
    }
}

/// Answers until the socket closes, which it does when the program ends.
fn accompany(channel: &Channel) -> Option<()> {
    let (_started, _inside) = (InitGuard::new()?, ReentryGuard::enter());
    channel.send(Message::default().put_word(Device::all().len() as u64)).ok()?;
    while let Ok(mut query) = channel.receive() {
        channel.send(&answer(&mut query)?).ok()?;
    }
    Some(())
}

/// The status, and then what each argument that is a buffer or a place for a handle holds now.
///
/// Handles are looked up each time. A failed lookup that was kept would keep the program out for good.
fn answer(query: &mut Message) -> Option<Message> {
    let function = libraries::nvml.symbol(&CString::new(query.bytes()?).ok()?);
    let (mut arguments, mut buffers) = ([0; signatures::MAX_ARGUMENTS], Vec::new());
    for argument in &mut arguments {
        let Some(wire) = query.word() else { break };
        let wire = *Wire::ALL.get(usize::try_from(wire).ok()?)?;
        *argument = match wire {
            Wire::Value => query.word()?,
            Wire::Device => Device::at(query.word()?.try_into().ok()?).0.addr() as u64,
            Wire::Buffer | Wire::DeviceOut => {
                let bytes = query.bytes()?;
                let mut aligned = vec![0_u64; bytes.len() / size_of::<u64>() + 1];
                // SAFETY: `aligned` is the longer.
                unsafe { aligned.as_mut_ptr().cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
                let address = aligned.as_mut_ptr().expose_provenance() as u64;
                buffers.push((wire, aligned, bytes.len()));
                address
            }
        };
    }
    let [a, b, c, d, e, f, g, h] = arguments;
    // SAFETY: the parent has described the arguments from the function's signature.
    let call =
        |it| unsafe { std::mem::transmute::<*mut c_void, Proxy>(it)(a, b, c, d, e, f, g, h) };
    let mut reply = Message::default();
    reply.put_word(function.map_or(NVML_ERROR_FUNCTION_NOT_FOUND, call).into());
    for (wire, aligned, length) in buffers {
        if wire == Wire::DeviceOut {
            let index =
                Device::all().iter().position(|device| device.0.addr() as u64 == aligned[0]);
            reply.put_word(index.map_or(u64::MAX, |index| index as u64));
        } else {
            // SAFETY: `aligned` is the longer.
            reply.put_bytes(unsafe { std::slice::from_raw_parts(aligned.as_ptr().cast(), length) });
        }
    }
    Some(reply)
}
