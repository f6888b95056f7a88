//! Power limits, and a draw that follows how busy a GPU is. A limit slows nothing down.

use crate::Machine;
use crate::card::Card;
use crate::mig::Refused;
use std::ops::RangeInclusive;

impl Machine {
    pub fn power_range_mw(&self) -> RangeInclusive<u32> {
        let watts = &self.spec().model.limit_watts;
        watts.start() * 1000..=watts.end() * 1000
    }

    pub fn power_limit_mw(&self, gpu: usize) -> u32 {
        match self.shared().power_limits_mw[gpu].small() {
            0 => *self.power_range_mw().end(),
            limit => limit,
        }
    }

    pub fn set_power_limit_mw(&self, gpu: usize, limit: u32) -> Result<(), Refused> {
        Refused::InvalidArgument.unless(self.power_range_mw().contains(&limit))?;
        self.shared().power_limits_mw[gpu].set(limit.into());
        Ok(())
    }

    /// From the idle draw up to the limit, by how busy the last whole sample period was.
    pub fn power_draw_mw(&self, gpu: usize) -> u32 {
        let (engine, spec) = (&self.shared().engine, self.spec());
        let _guard = self.lock();
        let (period_ns, slices) = (spec.timing.nvml_sample_ns, spec.model.compute_slices().max(1));
        let period = (engine.now_ns() / period_ns).saturating_sub(1);
        let slice_ns = |card: Card| {
            let width = card.part.map_or(slices, |part| part.width);
            engine.gpus[card.device()].busy.in_period(period) * u64::from(width)
        };
        let busy_ns = self.cards_on(gpu).map(slice_ns).sum::<u64>() / u64::from(slices);
        let idle = spec.model.idle_watts * 1000;
        let working =
            u64::from(self.power_limit_mw(gpu) - idle) * busy_ns.min(period_ns) / period_ns;
        idle + u32::try_from(working).unwrap_or(0)
    }
}
