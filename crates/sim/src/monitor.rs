//! A GPU as NVML sees it: exact memory, and utilisation over the last whole sample period.

use crate::card::Card;
use crate::fault::scramble;
use crate::mig::ComputeInstance;
use crate::{Machine, Utilisation};

/// Added to PIDs to make them foreign. No real PID is as large.
const FOREIGN_PID_OFFSET: u32 = 1 << 22;

pub struct GpuView {
    pub used_bytes: u64,
    /// When the sample period ended.
    pub sampled_at_ns: u64,
    /// Absent if the driver has no samples to give.
    pub busy_percent: Option<u32>,
    /// Those with a context on the GPU.
    pub processes: Vec<ProcessView>,
}

pub struct ProcessView {
    pub pid: u32,
    pub bytes: u64,
    pub part: Option<ComputeInstance>,
    /// Absent if it has no sample in the period.
    pub busy_percent: Option<u32>,
}

impl Machine {
    /// A GPU in MIG mode shows the sum of its devices.
    pub fn view(&self, card: Card) -> GpuView {
        let (shared, spec) = (self.shared(), self.spec());
        let (accounting, engine) = (&shared.accounting, &shared.engine);
        let utilisation = shared.spec.load().nvml_utilisation;
        let _guard = self.lock();
        let sharers: Vec<_> = self
            .cards_on(card.gpu)
            .filter(|other| {
                card.part.zip(other.part).is_none_or(|(own, other)| own.parent == other.parent)
            })
            .collect();
        self.sweep_devices(sharers.iter().map(|card| card.device()), None);
        let period_ns = spec.timing.nvml_sample_ns;
        let period = (engine.now_ns() / period_ns).saturating_sub(1);
        let percent = |busy_ns: u64, salt: usize| match utilisation {
            Utilisation::Sampled => ((busy_ns * 100 + period_ns / 2) / period_ns).try_into().ok(),
            Utilisation::Nothing => None,
            Utilisation::Nonsense => (scramble(period ^ (salt as u64) << 40) % 256).try_into().ok(),
        };
        let process = |slot: usize, on: Card| {
            let account = &accounting.processes[slot].accounts[on.device()];
            let busy_ns = engine.meters[slot][on.device()].busy.in_period(period);
            let sampled = busy_ns > 0 || utilisation == Utilisation::Nonsense;
            (account.contexts.get() > 0).then(|| ProcessView {
                pid: self.pid(slot) + if spec.nvml_foreign_pids { FOREIGN_PID_OFFSET } else { 0 },
                bytes: account.listed_bytes(),
                part: on.part,
                busy_percent: percent(busy_ns, slot + 1).filter(|_| sampled),
            })
        };
        let shown = sharers.iter().filter(|other| card.part.is_none() || **other == card);
        let processes = shown
            .flat_map(|on| accounting.living_on(on.device()).filter_map(|slot| process(slot, *on)));
        GpuView {
            used_bytes: sharers.iter().map(|card| accounting.used_bytes(card.device())).sum(),
            sampled_at_ns: (period + 1) * period_ns,
            busy_percent: percent(engine.gpus[card.device()].busy.in_period(period), 0),
            processes: processes.collect(),
        }
    }
}
