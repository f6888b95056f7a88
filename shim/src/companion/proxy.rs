//! Asking the companion what NVML would have said.

use super::channel::{Channel, Message};
use super::signatures::{self, Argument, MAX_ARGUMENTS, Wire};
use super::spawn::{Role, spawn};
use crate::driver::library::libraries;
use crate::driver::nvml::Device;
use crate::driver::nvml::detour::{self, Proxy};
use crate::threads::with_signals_blocked;
use crate::{gate, lock};
use gpufrac_driver::nvml::*;
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

/// Starting NVML can take seconds.
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_BUFFER_BYTES: usize = 4 << 20;

struct Companion {
    /// Our own handles, by index.
    devices: Vec<Device>,
    channel: Mutex<Option<Channel>>,
}

/// A forked child leaves its parent's alone: it asks nothing until it has started its own.
static COMPANION: AtomicPtr<Companion> = AtomicPtr::new(null_mut());

thread_local! {
    /// The query is the swapper's own, so it can't wait for the process to be swapped in.
    static IS_SWAPPERS: Cell<bool> = const { Cell::new(false) };
}

/// Starts this process's companion. Having opened `own` keeps NVML started, so its handles stay good.
pub fn start(own: Device) -> io::Result<()> {
    let devices = Device::all();
    if !devices.contains(&own) {
        return Err(io::Error::other("NVML doesn't list the GPU"));
    }
    let channel = Mutex::new(Some(connect(devices.len())?));
    COMPANION.store(Box::into_raw(Box::new(Companion { devices, channel })), Release);
    detour::install(proxy);
    Ok(())
}

/// Runs `queries` with their NVML calls going to the companion. They fail if it can't be reached.
pub fn ask<T>(queries: impl FnOnce() -> T) -> T {
    IS_SWAPPERS.set(true);
    detour::set(true);
    let answer = queries();
    detour::set(false);
    IS_SWAPPERS.set(false);
    answer
}

fn connect(devices: usize) -> io::Result<Channel> {
    let nvml = libraries::nvml.symbol(c"nvmlInit_v2").map_err(|_| io::ErrorKind::NotFound)?;
    let channel = with_signals_blocked(|| spawn(Role::Companion, nvml, TIMEOUT))?;
    let seen =
        channel.receive().map_err(|_| io::Error::other("its child process didn't start"))?.word();
    let is_alike = seen == Some(devices as u64);
    is_alike.then_some(channel).ok_or_else(|| io::Error::other("its child process sees other GPUs"))
}

unsafe extern "C" fn proxy(a: u64, b: u64, c: u64, d: u64, e: u64, f: u64, g: u64, h: u64) -> u32 {
    let (name, address) = detour::callee();
    // NVML is kept started here for good, so there is nothing to count.
    if name.to_bytes().starts_with(b"nvmlInit") || name == c"nvmlShutdown" {
        return NVML_SUCCESS;
    }
    // SAFETY: the companion is never freed, the arguments are as NVML demands for `name`, and
    // `address` is that function.
    unsafe {
        let companion = COMPANION.load(Acquire).as_ref();
        let answered = companion.and_then(|it| it.forward(name, [a, b, c, d, e, f, g, h]));
        let call = || std::mem::transmute::<*mut c_void, Proxy>(address)(a, b, c, d, e, f, g, h);
        let in_person = || (!IS_SWAPPERS.get()).then(|| gate::with_driver(call).ok())?;
        answered.or_else(in_person).unwrap_or(NVML_ERROR_UNKNOWN)
    }
}

impl Companion {
    /// A companion that has been killed is replaced.
    fn exchange(&self, query: &Message) -> Option<Message> {
        let mut channel = lock(&self.channel);
        let exchange = |it: &Channel| it.send(query).and_then(|()| it.receive()).ok();
        channel.as_ref().and_then(exchange).or_else(|| {
            *channel = None;
            let fresh = connect(self.devices.len()).ok()?;
            exchange(&fresh).inspect(|_| *channel = Some(fresh))
        })
    }

    /// `None`, with nothing written, if the companion can't answer.
    ///
    /// # Safety
    /// `values` are as NVML demands for `name`.
    unsafe fn forward(&self, name: &CStr, values: [u64; MAX_ARGUMENTS]) -> Option<u32> {
        let (mut query, mut places) = (Message::default(), Vec::new());
        query.put_bytes(name.to_bytes());
        for (&argument, value) in signatures::of(name.to_str().ok()?)?.iter().zip(values) {
            let place = value as *mut u8;
            match argument {
                _ if value == 0 => query.put_word(Wire::Value as u64).put_word(0),
                Argument::Value => query.put_word(Wire::Value as u64).put_word(value),
                Argument::Handle => {
                    let index = self.devices.iter().position(|device| device.0 == place.cast())?;
                    query.put_word(Wire::Device as u64).put_word(index as u64)
                }
                Argument::HandleOut => {
                    places.push((argument, place, 0));
                    query.put_word(Wire::DeviceOut as u64).put_bytes(&[])
                }
                // SAFETY: the caller's promise.
                _ => unsafe {
                    let length = length_of(argument, place, &values)?;
                    places.push((argument, place, length));
                    let bytes = std::slice::from_raw_parts(place, length);
                    query.put_word(Wire::Buffer as u64).put_bytes(bytes)
                },
            };
        }
        let mut reply = self.exchange(&query)?;
        let status = reply.word()?.try_into().ok()?;
        for (argument, place, length) in places {
            // SAFETY: the caller's promise.
            unsafe {
                match argument {
                    Argument::HandleOut if status != NVML_SUCCESS => _ = reply.word()?,
                    Argument::HandleOut => {
                        let device = self.devices.get(usize::try_from(reply.word()?).ok()?)?;
                        place.cast::<nvmlDevice_t>().write_unaligned(device.0);
                    }
                    Argument::Text => _ = reply.bytes()?,
                    _ => place.copy_from(reply.bytes()?.get(..length)?.as_ptr(), length),
                }
            }
        }
        Some(status)
    }
}

/// How many bytes an `argument` has at `place`.
///
/// # Safety
/// It is one of `values`, which are as NVML demands.
unsafe fn length_of(argument: Argument, place: *mut u8, values: &[u64]) -> Option<usize> {
    const SIZE_MASK: u32 = (1 << 24) - 1;
    // SAFETY: the caller's promise.
    let length = unsafe {
        match argument {
            Argument::Text => CStr::from_ptr(place.cast::<c_char>()).count_bytes() + 1,
            Argument::Data(size) => size,
            Argument::Versioned(size) => {
                Some(size).filter(|&size| (*place.cast::<u32>() & SIZE_MASK) as usize == size)?
            }
            // The top half of a register that holds 32 bits may be anything.
            Argument::Array(size, at) => {
                size * usize::try_from(values[at] & u64::from(u32::MAX)).ok()?
            }
            Argument::List(size, at) => size * *(values[at] as *const u32).as_ref()? as usize,
            Argument::Value | Argument::Handle | Argument::HandleOut => 0,
        }
    };
    Some(length).filter(|&length| length <= MAX_BUFFER_BYTES)
}
