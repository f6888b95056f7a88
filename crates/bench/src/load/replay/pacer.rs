//! Spends the host's own time without spinning, so that many replays can share a few cores.
//!
//! The pacer keeps the time that the original host would have reached. The replay may run a little
//! ahead of that, and sleeps when it is further ahead. What it oversleeps, it makes up afterwards.

/// Sleeping for less would cost as much CPU as spinning.
const MAX_AHEAD_NS: i64 = 100_000;
/// No more than this is made up, so that a stall isn't followed by a long burst.
const MAX_BEHIND_NS: i64 = 20_000_000;

/// Times are nanoseconds on any one clock.
#[derive(Default)]
pub struct Pacer {
    due_ns: i64,
    /// How early the first launch since the last synchronise was. Its results come as much earlier.
    launched_early_ns: Option<i64>,
}

impl Pacer {
    /// Adds a gap, and returns how long to sleep.
    pub fn gap(&mut self, gap_ns: i64, now_ns: i64) -> Option<i64> {
        self.due_ns = self.due_ns.max(now_ns - MAX_BEHIND_NS).saturating_add(gap_ns);
        Some(self.due_ns - now_ns).filter(|&ahead_ns| ahead_ns > MAX_AHEAD_NS)
    }

    /// A call that took longer than `call_ns` was held up, and that time is never made up.
    pub fn called(&mut self, call: Call, call_ns: i64, began_ns: i64, returned_ns: i64) {
        let early_ns = self.due_ns - began_ns;
        if call.launches {
            self.launched_early_ns.get_or_insert(early_ns);
        }
        let held_until_ns = match call.synchronises {
            true => {
                returned_ns + self.launched_early_ns.take().unwrap_or(early_ns).min(MAX_AHEAD_NS)
            }
            false => returned_ns + early_ns,
        };
        self.due_ns = self.due_ns.saturating_add(call_ns).max(held_until_ns);
    }
}

#[derive(Clone, Copy)]
pub struct Call {
    pub launches: bool,
    pub synchronises: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean time of a step: a gap, a launch, another gap and a synchronise. Sleeps end late.
    fn step_us(before_us: i64, kernel_us: i64, during_us: i64) -> i64 {
        let (mut pacer, mut now_ns) = (Pacer::default(), 0);
        let slept = |sleep_ns: Option<i64>| sleep_ns.map_or(0, |ns| ns + 70_000);
        for _ in 0..1000 {
            now_ns += slept(pacer.gap(before_us * 1000, now_ns));
            pacer.called(Call { launches: true, synchronises: false }, 0, now_ns, now_ns);
            let finished_ns = now_ns + kernel_us * 1000;
            now_ns += slept(pacer.gap(during_us * 1000, now_ns));
            let began_ns = now_ns;
            now_ns = now_ns.max(finished_ns);
            pacer.called(Call { launches: false, synchronises: true }, 0, began_ns, now_ns);
        }
        (now_ns + 500_000) / 1_000_000
    }

    #[test]
    fn gaps_too_short_to_sleep_for_still_take_their_time() {
        assert_eq!(step_us(30, 0, 0), 30);
        assert_eq!(step_us(30, 50, 0), 80);
    }

    #[test]
    fn a_gap_costs_nothing_while_the_gpu_is_working() {
        assert_eq!(step_us(0, 50, 40), 50);
        assert_eq!(step_us(0, 5000, 400), 5000);
    }

    #[test]
    fn oversleeping_is_made_up() {
        assert_eq!(step_us(200, 1000, 0), 1200);
    }

    #[test]
    fn a_launch_that_was_held_up_is_not() {
        let mut pacer = Pacer::default();
        pacer.called(Call { launches: true, synchronises: false }, 5_000, 0, 3_000_000);
        assert_eq!(pacer.gap(1_000_000, 3_000_000), Some(1_000_000));
    }
}
