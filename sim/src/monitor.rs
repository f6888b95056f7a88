//! A GPU as NVML sees it: exact memory, and utilisation over the last whole sample period.

use crate::fault::scramble;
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
    /// Absent if it has no sample in the period.
    pub busy_percent: Option<u32>,
}

impl Machine {
    pub fn view(&self, gpu: usize) -> GpuView {
        let (shared, spec) = (self.shared(), self.spec());
        let (books, engine) = (&shared.books, &shared.engine);
        let utilisation = shared.spec.load().nvml_utilisation;
        let _guard = self.lock_swept();
        let period_ns = spec.timing.nvml_sample_ns;
        let period = (engine.now_ns() / period_ns).saturating_sub(1);
        let percent = |busy_ns: u64, salt: usize| match utilisation {
            Utilisation::Sampled => ((busy_ns * 100 + period_ns / 2) / period_ns).try_into().ok(),
            Utilisation::Nothing => None,
            Utilisation::Nonsense => (scramble(period ^ (salt as u64) << 40) % 256).try_into().ok(),
        };
        let account = |slot: usize| &books.processes[slot].accounts[gpu];
        let processes =
            books.living().filter(|&slot| account(slot).contexts.get() > 0).map(|slot| {
                let busy_ns = engine.meters[slot][gpu].busy.in_period(period);
                let sampled = busy_ns > 0 || utilisation == Utilisation::Nonsense;
                ProcessView {
                    pid: self.pid(slot)
                        + if spec.nvml_foreign_pids { FOREIGN_PID_OFFSET } else { 0 },
                    bytes: account(slot).listed_bytes(),
                    busy_percent: percent(busy_ns, slot + 1).filter(|_| sampled),
                }
            });
        GpuView {
            used_bytes: books.used_bytes(gpu),
            sampled_at_ns: (period + 1) * period_ns,
            busy_percent: percent(engine.gpus[gpu].busy.in_period(period), 0),
            processes: processes.collect(),
        }
    }
}
