//! A token bucket in one word: the instant up to which its tenant has spent its income.
//!
//! Time passing is the refill, so nobody has to perform one, and a tenant's processes can share the
//! bucket with one atomic update.

use super::SECOND;
use crate::Share;

/// Twice the longest debt of any bucket. An instant further off than this is nobody's doing.
const HORIZON_NS: u64 = 60 * SECOND;

fn checked(spent_until: u64, now: u64) -> u64 {
    if spent_until.saturating_sub(now) > HORIZON_NS { now } else { spent_until }
}

/// Whether a bucket's word says that its tenant owes time.
pub fn is_in_debt(spent_until: u64, now: u64) -> bool {
    checked(spent_until, now) > now
}

#[derive(Clone, Copy)]
pub(super) struct Bucket {
    pub rate: Share,
    /// A full bucket holds the income of this long, so bursts keep the ratio of the rates.
    pub burst_ns: u64,
    /// The longest that debt can take to repay. More is forgiven.
    pub most_debt_ns: u64,
}

impl Bucket {
    /// How long until the bucket is out of debt.
    pub fn debt_ns(self, spent_until: u64, now: u64) -> u64 {
        checked(spent_until, now).saturating_sub(now).min(self.most_debt_ns)
    }

    /// Takes `gpu_ns` out. What the bucket lacks becomes debt.
    pub fn spend(self, spent_until: u64, now: u64, gpu_ns: u64) -> u64 {
        self.correct(spent_until.max(now.saturating_sub(self.burst_ns)), now, 0, gpu_ns)
    }

    /// Replaces an earlier charge, as if the right amount had been taken at the time.
    pub fn correct(self, spent_until: u64, now: u64, charged_ns: u64, true_ns: u64) -> u64 {
        (checked(spent_until, now).saturating_add(self.rate.whole_of(true_ns)))
            .saturating_sub(self.rate.whole_of(charged_ns))
            .min(now.saturating_add(self.most_debt_ns))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BURST_NS: u64 = SECOND / 20;
    const QUARTER: Bucket = Bucket {
        rate: Share::from_billionths(250_000_000),
        burst_ns: BURST_NS,
        most_debt_ns: SECOND,
    };
    const NOW: u64 = 100 * SECOND;

    #[test]
    fn idleness_saves_only_a_burst() {
        let burst = QUARTER.spend(0, NOW, BURST_NS / 4);
        assert_eq!(QUARTER.debt_ns(burst, NOW), 0);
        assert_eq!(QUARTER.debt_ns(QUARTER.spend(burst, NOW, 1000), NOW), 4000);
    }

    #[test]
    fn a_correction_refunds_or_adds_the_difference() {
        let charged = QUARTER.spend(NOW, NOW, 1000);
        assert_eq!(QUARTER.correct(charged, NOW, 1000, 250), NOW + 1000);
        assert_eq!(QUARTER.correct(charged, NOW + SECOND, 1000, 2000), NOW + 8000);
    }

    #[test]
    fn debt_is_capped_and_garbage_is_no_debt() {
        assert_eq!(QUARTER.spend(NOW, NOW, u64::MAX), NOW + SECOND);
        assert_eq!(QUARTER.debt_ns(NOW + 10 * SECOND, NOW), SECOND);
        assert_eq!(QUARTER.debt_ns(u64::MAX, NOW), 0);
        assert_eq!(QUARTER.spend(u64::MAX, NOW, 1000), NOW + 4000);
    }
}
