//! The trial: a throw-away child swaps itself out and in, just as a program would be.

use super::channel::{Channel, Message};
use super::spawn::{Role, spawn};
use crate::Status;
use crate::driver::library::libraries;
use crate::driver::{checkpoint, device_count, uuid_of};
use crate::threads::with_signals_blocked;
use gpufrac_driver::cuda::*;
use gpufrac_policy::swap::Ms;
use gpufrac_policy::{Bytes, GpuUuid};
use gpufrac_table::now_ms;
use std::ptr::null_mut;
use std::time::Duration;

/// After this long the child ends itself, even if the driver has hung.
pub const TIMEOUT_SECONDS: u32 = 60;
const PATTERN_BYTES: usize = 8 << 20;
/// About what the child holds: the pattern, and a context as large as an H100's.
pub const CHILD_BYTES: Bytes = Bytes::mib(535);

pub enum Outcome {
    Passed {
        out_took: Ms,
        in_took: Ms,
    },
    /// Somebody took the room, so it shows nothing.
    NoRoom,
    Failed(String),
}

/// Runs the trial on `gpu`, and returns when the child has gone.
pub fn run(gpu: GpuUuid) -> Outcome {
    let timeout = Duration::from_secs((TIMEOUT_SECONDS + 5).into());
    let converse = || {
        let cuda = libraries::cuda.symbol(c"cuInit").ok()?;
        let channel = with_signals_blocked(|| spawn(Role::Trial, cuda, timeout)).ok()?;
        channel.send(Message::default().put_bytes(&gpu.0)).ok()?;
        let mut reply = channel.receive().ok()?;
        // Its end of the socket closes as it exits.
        _ = channel.receive();
        Some(match u32::try_from(reply.word()?).ok()? {
            CUDA_SUCCESS => Outcome::Passed { out_took: reply.word()?, in_took: reply.word()? },
            CUDA_ERROR_OUT_OF_MEMORY => Outcome::NoRoom,
            CUDA_ERROR_ILLEGAL_ADDRESS => Outcome::Failed("its memory came back changed".into()),
            error => Outcome::Failed(format!("the driver gave error {error}")),
        })
    };
    converse().unwrap_or_else(|| Outcome::Failed("its process hung, or ended early".into()))
}

/// The child's side. It doesn't return, since a driver that has failed may hang as it shuts down.
pub(super) fn undergo(channel: &Channel) -> Option<()> {
    // SAFETY: both take integers.
    unsafe {
        libc::signal(libc::SIGALRM, libc::SIG_DFL);
        libc::alarm(TIMEOUT_SECONDS);
    }
    let gpu = GpuUuid(channel.receive().ok()?.bytes()?.try_into().ok()?);
    let outcome = round_trip(gpu);
    let (out_took, in_took) = outcome.unwrap_or_default();
    let status = outcome.err().unwrap_or(CUDA_SUCCESS);
    _ = channel
        .send(Message::default().put_word(status.into()).put_word(out_took).put_word(in_took));
    // SAFETY: it takes an integer.
    unsafe { libc::_exit(0) }
}

fn round_trip(gpu: GpuUuid) -> Status<(Ms, Ms)> {
    let pattern: Vec<u8> = (0..=250).cycle().take(PATTERN_BYTES).collect();
    let (mut context, mut block, mut copy) = (null_mut(), 0, vec![0_u8; PATTERN_BYTES]);
    // SAFETY: each call gets places and buffers of the sizes that it is told.
    unsafe {
        real!(cuda::cuInit(0))?;
        let device = (0..device_count()).find(|&device| uuid_of(device) == Ok(gpu));
        let device = device.ok_or(CUDA_ERROR_NO_DEVICE)?;
        real!(cuda::cuDevicePrimaryCtxRetain(&raw mut context, device))?;
        real!(cuda::cuCtxSetCurrent(context))?;
        real!(cuda::cuMemAlloc_v2(&raw mut block, PATTERN_BYTES))?;
        real!(cuda::cuMemcpyHtoD_v2(block, pattern.as_ptr().cast(), PATTERN_BYTES))?;
        // From a thread that has no context, as the swapper is.
        let swapper = std::thread::Builder::new().spawn(|| {
            let began_at = now_ms();
            checkpoint::lock(Duration::from_secs(10)).and_then(|()| checkpoint::checkpoint())?;
            let out_at = now_ms();
            checkpoint::restore().and_then(|()| checkpoint::unlock())?;
            Ok((out_at - began_at, now_ms() - out_at))
        });
        let joined = swapper.ok().and_then(|swapper| swapper.join().ok());
        let times = joined.unwrap_or(Err(CUDA_ERROR_OPERATING_SYSTEM))?;
        real!(cuda::cuMemcpyDtoH_v2(copy.as_mut_ptr().cast(), block, PATTERN_BYTES))?;
        real!(cuda::cuDevicePrimaryCtxRelease_v2(device))?;
        if copy == pattern { Ok(times) } else { Err(CUDA_ERROR_ILLEGAL_ADDRESS) }
    }
}
