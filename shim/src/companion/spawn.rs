//! Starting this library as a program, without the program that we live in noticing.
//!
//! A fork would copy the page tables of all the memory that has been swapped out. An ordinary child
//! would send the program a SIGCHLD, and be found by its `wait`. So a child that shares our memory
//! and sends no signal starts the real one, and exits.

use super::channel::{Channel, Message};
use crate::driver::objects::{self, file_holding};
use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::ptr::{null, null_mut};
use std::time::Duration;

/// Starts each child's first message, in case the library's file has been replaced by another version.
pub const GREETING: &[u8] = concat!("gpufrac ", env!("CARGO_PKG_VERSION"), " child 1").as_bytes();
const STACK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Role {
    Companion,
    Trial,
}

struct Launch {
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    socket: c_int,
    second_stack: *mut c_void,
}

/// Starts a child that loads the same `driver` library as we have. Each of its answers has to come
/// within `timeout`. To be called with signals blocked, since the children share their handlers.
pub fn spawn(role: Role, driver: *const c_void, timeout: Duration) -> io::Result<Channel> {
    // SAFETY: both take an integer.
    let (is_secure, linker) =
        unsafe { (libc::getauxval(libc::AT_SECURE), libc::getauxval(libc::AT_BASE)) };
    if is_secure != 0 {
        return Err(io::Error::other("a set-user-ID program can't trust its environment"));
    }
    // There is no base if the dynamic linker is the program.
    let linker = match linker {
        0 => c"/proc/self/exe".into(),
        base => file_holding(base as *const c_void)?,
    };
    let arguments = [linker, file_holding(objects::own_address())?];
    let variables = std::env::vars_os().filter(|(name, _)| name != "LD_PRELOAD");
    let variables = variables.map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'='));
    let environment = variables.map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let pointers = |all: &[CString]| all.iter().map(|it| it.as_ptr()).chain([null()]).collect();
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(timeout))?;
    ours.set_write_timeout(Some(timeout))?;

    let mut stacks = vec![0_u128; 2 * STACK_BYTES / size_of::<u128>()];
    let stacks = stacks.as_mut_ptr_range();
    let mut launch = Launch {
        arguments: pointers(&arguments),
        environment: pointers(&environment),
        socket: theirs.as_raw_fd(),
        second_stack: stacks.start.wrapping_byte_add(STACK_BYTES).cast(),
    };
    // SAFETY: this thread stands still until both children have done with the stacks and `launch`.
    unsafe {
        let first = libc::clone(start_second, stacks.end.cast(), SHARED, (&raw mut launch).cast());
        if first < 0 {
            return Err(io::Error::last_os_error());
        }
        libc::waitpid(first, null_mut(), libc::__WALL);
    }
    let channel = Channel::new(ours.into())?;
    let driver = file_holding(driver)?;
    channel.send(
        Message::default().put_bytes(GREETING).put_word(role as u64).put_bytes(driver.as_bytes()),
    )?;
    Ok(channel)
}

const SHARED: c_int = libc::CLONE_VM | libc::CLONE_VFORK;

extern "C" fn start_second(launch: *mut c_void) -> c_int {
    // SAFETY: it is `spawn`'s, and this process stands still while the second uses it.
    unsafe { libc::clone(execute, (*launch.cast::<Launch>()).second_stack, SHARED, launch) };
    0
}

/// The child's socket is its standard input. In a session of its own, it gets no Ctrl-C.
extern "C" fn execute(launch: *mut c_void) -> c_int {
    // SAFETY: it is `spawn`'s, and its lists end in null. These calls take no lock.
    unsafe {
        let Launch { arguments, environment, socket, .. } = &*launch.cast();
        libc::setsid();
        libc::dup2(*socket, libc::STDIN_FILENO);
        libc::fcntl(libc::STDIN_FILENO, libc::F_SETFD, 0);
        libc::execve(arguments[0], arguments.as_ptr(), environment.as_ptr());
    }
    1
}
