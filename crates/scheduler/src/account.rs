//! A tenant's account: its virtual time, and its two token buckets.
//!
//! Each bucket is one word, as in GCRA: the instant up to which the tenant has spent its income.
//! Time passing is the refill, so nobody has to perform one, and a tenant's processes share the
//! bucket through one atomic update.

use crate::{Ns, Peer, SECOND, SharedState, TUNING, Word, scale, scatter};
use gpufrac_policy::{Priority, Share};

/// A time with a checksum. A real debt can take hours to repay, so its size alone can't tell it
/// from a stray write, which would then stall the tenant as long.
mod checksummed {
    use super::*;

    const CHECK_BITS: u32 = 16;
    /// Units of 256 ns wrap after two years, so times are read relative to a near one.
    const TIME_SHIFT: u32 = 8;
    /// The furthest ahead that a time can be.
    pub const HORIZON_NS: Ns = 30 * 24 * 3600 * SECOND;

    pub fn pack(time: Ns) -> u64 {
        let units = (time.wrapping_add(1 << (TIME_SHIFT - 1)) >> TIME_SHIFT) << CHECK_BITS;
        let units = units.cast_unsigned();
        units | scatter(!(units >> CHECK_BITS)) >> (u64::BITS - CHECK_BITS)
    }

    /// `None` if the word was never written, or is garbage.
    pub fn unpack(word: u64) -> Option<Ns> {
        Some((word.cast_signed() >> CHECK_BITS) << TIME_SHIFT).filter(|&time| pack(time) == word)
    }

    /// How far the word's time is after `origin`.
    pub fn after(word: u64, origin: Ns) -> Option<Ns> {
        let spare_bits = CHECK_BITS - TIME_SHIFT;
        let ahead_ns = (unpack(word)?.wrapping_sub(origin) << spare_bits) >> spare_bits;
        Some(ahead_ns).filter(|&ahead_ns| ahead_ns <= 2 * HORIZON_NS)
    }
}

/// Whether a bucket's word says that its tenant owes time.
pub fn is_in_debt(bucket: u64, now: Ns) -> bool {
    checksummed::after(bucket, now) > Some(0)
}

/// Replaces a word's distance from `origin`. One that was never written is at the origin.
fn adjust(shared: &impl SharedState, word: Word, origin: Ns, change: impl Fn(Ns) -> Ns) {
    shared.update(word, |found| {
        let ahead_ns = change(checksummed::after(found, origin).unwrap_or(0));
        Some(checksummed::pack(origin.wrapping_add(ahead_ns.min(checksummed::HORIZON_NS))))
    });
}

/// The wall time in which `rate` earns `gpu_ns`.
fn earning_ns(gpu_ns: Ns, rate: f64) -> Ns {
    scale(gpu_ns, rate.recip()).min(checksummed::HORIZON_NS)
}

/// The origin of every tenant's virtual time. If it is lost, it starts again from the tenant that is
/// furthest ahead, so that nobody is left with a debt that they didn't run up.
pub(crate) fn min_vtime(shared: &impl SharedState) -> Ns {
    let found = shared.load(Word::MinVtime);
    checksummed::unpack(found).unwrap_or_else(|| {
        let everyone = shared.peers().iter().copied().chain([shared.me()]);
        let vtimes =
            everyone.filter_map(|peer| checksummed::unpack(shared.load(Word::Vtime(peer.slot))));
        let restart = vtimes.max().unwrap_or(0);
        shared.update(Word::MinVtime, |word| (word == found).then(|| checksummed::pack(restart)));
        restart
    })
}

/// The least that this process's tenant, or any of its subtenants, has left of its reservation.
pub(crate) fn unspent_ns(shared: &impl SharedState, now: Ns) -> Ns {
    shared.payers().map(|payer| payer.unspent_ns(shared, now)).min().unwrap_or(0)
}

/// Tells the others until when this process only borrows, since they can't see its subtenants.
pub(crate) fn publish_borrowing(shared: &impl SharedState, now: Ns) {
    let until = |subtenant: &Peer| match subtenant.entitlement.priority {
        Priority::Low => now - subtenant.unspent_ns(shared, now),
        _ => now - TUNING.credit_ns,
    };
    if let Some(until) = shared.subtenants().iter().map(until).max() {
        shared.store(Word::BorrowsUntil(shared.me().slot), checksummed::pack(until));
    }
}

impl Peer {
    /// Whether it has spent the share of one of its subtenants. `None` if it is in none.
    pub(crate) fn is_borrowing(self, shared: &impl SharedState, now: Ns) -> Option<bool> {
        Some(checksummed::after(shared.load(Word::BorrowsUntil(self.slot)), now)? > 0)
    }

    pub(crate) fn share(self) -> f64 {
        self.entitlement.share.max(Share::from_billionths(1)).as_f64()
    }

    fn limit(self) -> Option<f64> {
        self.entitlement.limit.filter(|&limit| limit < Share::WHOLE).map(Share::as_f64)
    }

    /// The part of its own speed that the tenant is held to.
    pub(crate) fn reservation(self) -> f64 {
        self.share() * TUNING.reserved
    }

    /// How far its virtual time is past `min_vtime`. Idling earns only so much credit.
    pub(crate) fn vtime_ns(self, shared: &impl SharedState, min_vtime: Ns) -> Ns {
        let vtime_ns = checksummed::after(shared.load(Word::Vtime(self.slot)), min_vtime);
        vtime_ns.unwrap_or(0).max(-TUNING.credit_ns)
    }

    /// Counts `gpu_ns` against the tenant's virtual time, and moves `min_vtime` along.
    ///
    /// `rival_vtime_ns` is the lowest among the others who wanted the GPU. With none, the time
    /// was idle anyway, so it puts the tenant no further ahead.
    pub(crate) fn charge_vtime(
        self,
        shared: &impl SharedState,
        min_vtime: Ns,
        gpu_ns: Ns,
        rival_vtime_ns: Option<Ns>,
    ) {
        let step_ns = earning_ns(gpu_ns, self.share());
        adjust(shared, Word::Vtime(self.slot), min_vtime, |vtime_ns| {
            let vtime_ns = vtime_ns.max(-TUNING.credit_ns);
            let max_ns = if rival_vtime_ns.is_some() { Ns::MAX } else { vtime_ns.max(step_ns) };
            (vtime_ns + step_ns).min(max_ns)
        });
        let min_ns = self.vtime_ns(shared, min_vtime).min(rival_vtime_ns.unwrap_or(Ns::MAX));
        if min_ns.min(step_ns) > 0 {
            // Only from the value that was read, or two processes would each take the same step.
            let (old, new) = (min_vtime, min_vtime.wrapping_add(min_ns.min(step_ns)));
            shared.update(Word::MinVtime, |found| {
                (found == checksummed::pack(old)).then(|| checksummed::pack(new))
            });
        }
    }

    /// For how long the tenant has not spent its reservation. Negative while it is over it.
    pub(crate) fn unspent_ns(self, shared: &impl SharedState, now: Ns) -> Ns {
        let debt_ns = checksummed::after(shared.load(Word::ShareBucket(self.slot)), now);
        (-debt_ns.unwrap_or(0)).min(TUNING.credit_ns)
    }

    /// Counts `gpu_ns` against the reservation. It was part of a quantum of up to `quantum_ns`.
    ///
    /// Borrowed time need not be repaid, so the bucket remembers no more than the latest quantum.
    pub(crate) fn charge_share(
        self,
        shared: &impl SharedState,
        now: Ns,
        gpu_ns: Ns,
        quantum_ns: Ns,
    ) {
        let rate = self.reservation();
        let max_ns = TUNING.round_ns + earning_ns(quantum_ns, rate);
        adjust(shared, Word::ShareBucket(self.slot), now, |debt_ns| {
            let spent_ns = debt_ns.max(-TUNING.credit_ns - gpu_ns) + earning_ns(gpu_ns, rate);
            spent_ns.min(debt_ns.max(max_ns))
        });
    }

    /// The GPU time that the limit allows from now on. It is refilled at the start of each period.
    pub(crate) fn limit_credit_ns(self, shared: &impl SharedState, now: Ns) -> Option<Ns> {
        let limit = self.limit()?;
        let refilled_at = now - now % TUNING.period_ns;
        let word = Word::LimitBucket(self.slot);
        let debt_ns = checksummed::after(shared.load(word), refilled_at);
        if debt_ns.is_none() {
            // It would otherwise read as empty for ever.
            adjust(shared, word, refilled_at, |debt_ns| debt_ns);
        }
        Some(scale(-debt_ns.unwrap_or(0), limit).min(TUNING.limit_burst_ns))
    }

    /// Counts `gpu_ns` against the limit, as of when that work began. Nothing is ever forgiven.
    pub(crate) fn charge_limit(self, shared: &impl SharedState, began_at: Ns, gpu_ns: Ns) {
        let Some(limit) = self.limit() else { return };
        adjust(shared, Word::LimitBucket(self.slot), began_at, |debt_ns| {
            debt_ns.max(-earning_ns(TUNING.limit_burst_ns, limit)) + earning_ns(gpu_ns, limit)
        });
    }

    /// For `observe` mode, in which no debt is ever repaid. Returns the delay that it would take.
    pub(crate) fn waive_limit(self, shared: &impl SharedState, now: Ns) -> Ns {
        let word = Word::LimitBucket(self.slot);
        let debt_ns = checksummed::after(shared.load(word), now).unwrap_or(0);
        if debt_ns > 0 {
            adjust(shared, word, now, |debt_ns| debt_ns.min(0));
        }
        debt_ns
    }

    /// Opens the account, or follows a change of share or limit. Debts are kept as time to wait, so
    /// at the old rate they could put off a larger share or limit for many seconds.
    pub(crate) fn follow_entitlement(self, shared: &impl SharedState, min_vtime: Ns, now: Ns) {
        let (share, limit) =
            (self.entitlement.share, self.entitlement.limit.unwrap_or(Share::WHOLE));
        let rates = u64::from(share.billionths()) << u32::BITS | u64::from(limit.billionths());
        let (word, slot) = (Word::Rates(self.slot), self.slot);
        let old = shared.load(word);
        if old == rates || !shared.update(word, |found| (found == old).then_some(rates)) {
            return;
        }
        let ratio = |old: u64, new| Share::ratio(old, u64::from(Share::billionths(new))).as_f64();
        let shares = ratio(old >> u32::BITS, share);
        let limits = ratio(old & u64::from(u32::MAX), limit);
        for (word, origin, ratio) in [
            (Word::Vtime(slot), min_vtime, shares),
            (Word::ShareBucket(slot), now, shares),
            (Word::LimitBucket(slot), now, limits),
        ] {
            adjust(shared, word, origin, |ahead_ns| ahead_ns.min(scale(ahead_ns, ratio)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::checksummed::*;
    use crate::SECOND;

    #[test]
    fn a_checksummed_time_reads_back_even_across_the_wrap() {
        for origin in [0, 1000 * SECOND, (1 << 55) - 512, -(1 << 55), 1 << 60] {
            for ahead_ns in [-SECOND, 0, 1024, 3600 * SECOND] {
                assert_eq!(after(pack(origin + ahead_ns), origin), Some(ahead_ns));
            }
        }
    }

    #[test]
    fn no_change_of_one_byte_passes_for_a_time() {
        let word = pack(1000 * SECOND);
        assert_eq!(after(0, 0), None);
        for (byte, change) in (0..8).flat_map(|byte| (1..256).map(move |change| (byte, change))) {
            assert_eq!(after(word ^ change << (8 * byte), 1000 * SECOND), None);
        }
    }
}
