//! From the times between events, which is all that the driver tells, to times on our own clock.

use super::{ContextId, Driver, TimingEvent};
use crate::Ns;
use std::ops::RangeInclusive;

/// The GPU's clock is taken to run this much slower than ours at most, as a right shift: 120 ppm.
const DRIFT_SHIFT: u32 = 13;

/// One context's events, chained together.
#[derive(Default)]
pub(super) struct GpuClock {
    /// The last event that was read, and the earliest that it can have happened.
    last: Option<(TimingEvent, Ns)>,
}

impl GpuClock {
    /// When `event` happened, which is known to be within `bounds`. An event
    /// that happens as soon as it is recorded sets the clock right.
    pub fn read(
        &mut self,
        driver: &mut impl Driver,
        context: ContextId,
        event: TimingEvent,
        bounds: RangeInclusive<Ns>,
    ) -> Ns {
        let chained = self.last.and_then(|(last, last_at)| {
            let elapsed_ns = driver.elapsed_ns(last, event);
            driver.release(context, last);
            elapsed_ns.map(|elapsed_ns| (last_at + elapsed_ns, elapsed_ns >> DRIFT_SHIFT))
        });
        let (chained_at, drift_ns) = chained.unwrap_or((*bounds.start(), 0));
        let at = (chained_at - drift_ns).min(*bounds.end()).max(*bounds.start());
        self.last = Some((event, at));
        at
    }
}
