//! The clock that the times in the table are on.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

const NANOS_PER_SECOND: i64 = 1_000_000_000;
const UNREAD: i64 = i64::MIN;

/// The machine's monotonic clock, in nanoseconds. The same in every time namespace.
pub fn now_ns() -> u64 {
    static OFFSET_NS: AtomicI64 = AtomicI64::new(UNREAD);
    let mut offset_ns = OFFSET_NS.load(Relaxed);
    if offset_ns == UNREAD {
        // Kernels without time namespaces have no such file.
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        offset_ns = monotonic_offset_ns(&offsets).unwrap_or(0);
        OFFSET_NS.store(offset_ns, Relaxed);
    }
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`, and this clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    (time.tv_sec * NANOS_PER_SECOND + time.tv_nsec - offset_ns).cast_unsigned()
}

pub fn now_ms() -> u64 {
    now_ns() / 1_000_000
}

/// Lets another process get on, in a loop that waits for it.
pub(crate) fn pause() {
    std::thread::sleep(std::time::Duration::from_micros(20));
}

fn monotonic_offset_ns(offsets: &str) -> Option<i64> {
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(|number| number.parse::<i64>().ok());
    Some(numbers.next()?? * NANOS_PER_SECOND + numbers.next()??)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_offset_may_be_negative() {
        let offsets = "monotonic         -3 500000000\nboottime           7         0\n";
        assert_eq!(monotonic_offset_ns(offsets), Some(-2_500_000_000));
    }
}
