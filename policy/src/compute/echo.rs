//! Telling a kernel that has grown from one that is spinning while its peer is held back.
//!
//! Two ranks under a limit below one half can't both keep it: each spins through the other's delay,
//! is billed for that, and earns a longer delay. No single bill shows this, but the series does,
//! since every surprise is larger than the last. So after a few such, surprises are set aside. If
//! they were echoes of our own delays they die down; if not, they are paid after all.

use super::{MILLISECOND, SECOND};

/// Smaller surprises are everyday variation.
const FIRST_THRESHOLD_NS: u64 = 20 * MILLISECOND;
const RISES: u32 = 3;
/// How long surprises are set aside before the question is asked afresh.
const TRUCE_NS: u64 = 60 * SECOND;

#[derive(Debug, Default)]
pub(super) struct Echoes {
    /// Above the first threshold: raised by each false alarm.
    threshold_ns: u64,
    last_ns: u64,
    rises: u32,
    truce: Option<Truce>,
}

#[derive(Debug)]
struct Truce {
    /// By when the peers will have repaid their own debts.
    settles_at: u64,
    ends_at: u64,
    set_aside_ns: u64,
}

impl Echoes {
    pub fn is_truce(&self) -> bool {
        self.truce.is_some()
    }

    /// Work took `surprise_ns` more than its least. Returns how much of it, and of earlier ones, to
    /// charge. `repayment_ns` is how long the limit would take to earn that surprise.
    pub fn hear(&mut self, now: u64, surprise_ns: u64, repayment_ns: u64) -> u64 {
        if let Some(mut truce) = self.truce.take().filter(|truce| now < truce.ends_at) {
            truce.set_aside_ns += surprise_ns;
            if now > truce.settles_at && surprise_ns > self.last_ns / 2 {
                self.threshold_ns = 2 * self.last_ns.max(surprise_ns);
                return truce.set_aside_ns;
            }
            self.truce = Some(truce);
            return 0;
        }
        if surprise_ns > self.threshold_ns.max(FIRST_THRESHOLD_NS) {
            let has_risen = self.rises > 0 && surprise_ns > self.last_ns + self.last_ns / 16;
            (self.rises, self.last_ns) = (if has_risen { self.rises + 1 } else { 1 }, surprise_ns);
            if self.rises > RISES {
                let settles_at = (now + SECOND).saturating_add(repayment_ns.saturating_mul(2));
                self.rises = 0;
                self.truce = Some(Truce {
                    settles_at,
                    ends_at: settles_at.saturating_add(TRUCE_NS),
                    set_aside_ns: surprise_ns,
                });
                return 0;
            }
        }
        surprise_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is charged for each of `surprises_ms`, one a second, under a limit of one half.
    fn charged_ms<const N: usize>(surprises_ms: [u64; N]) -> [u64; N] {
        let (mut echoes, mut now) = (Echoes::default(), 0);
        surprises_ms.map(|millis| {
            now += SECOND;
            echoes.hear(now, millis * MILLISECOND, 2 * millis * MILLISECOND) / MILLISECOND
        })
    }

    #[test]
    fn surprises_that_rise_and_then_die_down_are_forgiven() {
        assert_eq!(charged_ms([25, 50, 100, 200, 150, 8, 8, 8]), [25, 50, 100, 0, 0, 0, 0, 0]);
    }

    #[test]
    fn surprises_that_go_on_are_paid_and_not_doubted_again() {
        let surprises_ms = [25, 50, 100, 200, 30, 180, 25, 50, 100, 200];
        assert_eq!(charged_ms(surprises_ms), [25, 50, 100, 0, 0, 410, 25, 50, 100, 200]);
    }

    #[test]
    fn a_kernel_that_has_grown_is_paid_for() {
        assert_eq!(charged_ms([460, 470, 465, 10, 0]), [460, 470, 465, 10, 0]);
    }
}
