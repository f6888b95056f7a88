//! What a machine is made of. The defaults are an H100 80GB HBM3 with driver 580.178.04.

use crate::engine::MAX_QUEUE_DEPTH;
use crate::sync::Word;
use crate::{MAX_GPUS, Model, PROCESS_SLOTS, SPARE_SLOTS};
use std::str::FromStr;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A machine's hardware and driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    /// From 1 to [`MAX_GPUS`].
    pub gpus: usize,
    /// Its name, MIG profiles and power. [`Spec::of_model`] sets the memory to match.
    pub model: &'static Model,
    /// Each GPU's total, as CUDA reports it.
    pub memory_bytes: u64,
    /// What NVML's total has on top of CUDA's.
    pub reserved_bytes: u64,
    /// What the card loses to one context.
    pub context_bytes: u64,
    /// The part of `context_bytes` that NVML's per-process figure leaves out.
    pub context_unlisted_bytes: u64,
    /// Longer copies and memsets take their time but move no data, to spare the host.
    pub max_moved_bytes: u64,
    /// All of it is free until a checkpoint takes some.
    pub host_memory_bytes: u64,
    pub timing: Timing,
    /// What `cuDriverGetVersion` reports: 13000 is CUDA 13.0.
    pub driver_version: i32,
    /// NVML names processes as another PID namespace would, like drivers before 535.113.
    pub nvml_foreign_pids: bool,
    /// NVML can't report memory, as on machines with unified memory.
    pub nvml_memory_unsupported: bool,
    pub nvml_utilisation: Utilisation,
    /// Every GPU poses as a MIG instance with a `MIG-…` UUID, and has no MIG to manage.
    pub mig_uuid: bool,
    /// A change of MIG mode waits for a reboot, as in a virtual machine.
    pub mig_needs_reset: bool,
    /// The cards have neither MIG nor power management.
    pub unmanaged: bool,
    /// A locked process can't even ask for its current context or a device's properties.
    pub lock_blocks_every_call: bool,
    /// The checkpoint API is there, but every restore fails for good.
    pub checkpoint_broken: bool,
}

/// What NVML's utilisation queries give.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Utilisation {
    #[default]
    Sampled,
    /// No samples, however busy the GPU is.
    Nothing,
    /// Arbitrary figures, some above 100%.
    Nonsense,
}

/// How long things take. A `_cpu_ns` cost is spent on the calling thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    /// How long a context keeps the GPU while another has work.
    pub time_slice_ns: u64,
    /// From one context leaving the GPU to the next one running.
    pub context_switch_ns: u64,
    /// From a call submitting a command to the GPU seeing it.
    pub submit_latency_ns: u64,
    /// GPU time that every kernel takes on top of its own.
    pub kernel_overhead_ns: u64,
    /// The length of a kernel whose name means nothing to the simulator.
    pub default_kernel_ns: u64,
    /// GPU time that an event with timing takes in its stream.
    pub timed_event_gpu_ns: u64,
    pub launch_cpu_ns: u64,
    pub timed_event_cpu_ns: u64,
    pub untimed_event_cpu_ns: u64,
    /// An allocation or a free that changes what the card holds.
    pub allocation_cpu_ns: u64,
    /// Commands that a stream holds before a call blocks.
    pub queue_depth: usize,
    pub nvml_sample_ns: u64,
    /// Between the host and a GPU, each way.
    pub copy_bytes_per_second: u64,
    /// Within a GPU or between two, and for memsets.
    pub device_copy_bytes_per_second: u64,
    /// A checkpoint takes this long, and then copies what the process holds.
    pub checkpoint_ns: u64,
    pub checkpoint_bytes_per_second: u64,
    pub restore_ns: u64,
    pub restore_bytes_per_second: u64,
}

impl Timing {
    pub const H100: Self = Self {
        time_slice_ns: 2_090_000,
        context_switch_ns: 150_000,
        submit_latency_ns: 3_300,
        kernel_overhead_ns: 1_700,
        default_kernel_ns: 5_000,
        timed_event_gpu_ns: 2_000,
        launch_cpu_ns: 4_100,
        timed_event_cpu_ns: 1_000,
        untimed_event_cpu_ns: 200,
        allocation_cpu_ns: 36_000,
        queue_depth: 1021,
        nvml_sample_ns: 200_000_000,
        copy_bytes_per_second: 50_000_000_000,
        device_copy_bytes_per_second: 1_300_000_000_000,
        checkpoint_ns: 130_000_000,
        checkpoint_bytes_per_second: 3_000_000_000,
        restore_ns: 150_000_000,
        restore_bytes_per_second: 5_300_000_000,
    };

    /// No cost for calls and no overhead on the GPU, for measuring what a shim adds.
    pub const FREE: Self = Self {
        submit_latency_ns: 0,
        kernel_overhead_ns: 0,
        default_kernel_ns: 0,
        timed_event_gpu_ns: 0,
        launch_cpu_ns: 0,
        timed_event_cpu_ns: 0,
        untimed_event_cpu_ns: 0,
        allocation_cpu_ns: 0,
        ..Self::H100
    };

    /// The same, with checkpoints and restores `times` as fast.
    pub const fn with_faster_swaps(self, times: u64) -> Self {
        Self {
            checkpoint_ns: self.checkpoint_ns / times,
            checkpoint_bytes_per_second: self.checkpoint_bytes_per_second * times,
            restore_ns: self.restore_ns / times,
            restore_bytes_per_second: self.restore_bytes_per_second * times,
            ..self
        }
    }
}

impl Default for Timing {
    fn default() -> Self {
        Self::H100
    }
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            gpus: 1,
            model: &Model::ALL[0],
            memory_bytes: 85_017_493_504,
            reserved_bytes: 480 * MIB,
            context_bytes: 526 * MIB + 13 * MIB / 16,
            context_unlisted_bytes: 8 * MIB + 13 * MIB / 16,
            max_moved_bytes: 16 * MIB,
            host_memory_bytes: 128 * GIB,
            timing: Timing::H100,
            driver_version: 13000,
            nvml_foreign_pids: false,
            nvml_memory_unsupported: false,
            nvml_utilisation: Utilisation::Sampled,
            mig_uuid: false,
            mig_needs_reset: false,
            unmanaged: false,
            lock_blocks_every_call: false,
            checkpoint_broken: false,
        }
    }
}

/// Reads `H200` or `8xA100-40`. The host gets at least one and a half times the cards' memory.
impl FromStr for Spec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_uppercase();
        let (gpus, name) = text
            .split_once('X')
            .filter(|(count, _)| count.starts_with(|first: char| !first.is_alphabetic()))
            .unwrap_or(("1", &text));
        let is_named =
            |model: &&Model| model.name == name || model.name.split('-').next() == Some(name);
        let models: Vec<_> = Model::ALL.iter().filter(is_named).collect();
        let spec = match (&models[..], gpus.parse()) {
            ([model], Ok(gpus @ 1..=MAX_GPUS)) => Self::of_model(model.name).map(|it| {
                let fitting_bytes = (it.memory_bytes * gpus as u64 * 3 / 2).next_multiple_of(GIB);
                Self { gpus, host_memory_bytes: it.host_memory_bytes.max(fitting_bytes), ..it }
            }),
            _ => None,
        };
        spec.ok_or_else(|| {
            let names: Vec<_> = Model::ALL.iter().map(|model| model.name).collect();
            format!("expected one of {}, or up to {MAX_GPUS} of one, as in 4xA30", names.join(", "))
        })
    }
}

impl Spec {
    /// One GPU of a model in [`Model::ALL`], with the default's timing and driver.
    pub fn of_model(name: &str) -> Option<Self> {
        let (model, default) = (Model::named(name)?, Self::default());
        let memory_bytes = model.total_mib * MIB - default.reserved_bytes;
        Some(if model == default.model { default } else { Self { model, memory_bytes, ..default } })
    }

    pub fn has_mig(&self) -> bool {
        !self.unmanaged && !self.mig_uuid && !self.model.profiles.is_empty()
    }

    /// How many can use the machine at once. It grows with the GPUs, so a small machine stays cheap.
    pub fn most_processes(&self) -> usize {
        (1024 + 128 * self.gpus).min(PROCESS_SLOTS - SPARE_SLOTS)
    }

    pub(crate) fn process_slots(&self) -> usize {
        self.most_processes() + SPARE_SLOTS
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let timing = &self.timing;
        if !(1..=MAX_GPUS).contains(&self.gpus) {
            return Err(format!("a machine has 1 to {MAX_GPUS} GPUs, not {}", self.gpus));
        }
        if !(1..=MAX_QUEUE_DEPTH).contains(&timing.queue_depth) {
            return Err(format!("the queue depth must be from 1 to {MAX_QUEUE_DEPTH}"));
        }
        let divisors = [
            timing.time_slice_ns,
            timing.nvml_sample_ns,
            timing.copy_bytes_per_second,
            timing.device_copy_bytes_per_second,
            timing.checkpoint_bytes_per_second,
            timing.restore_bytes_per_second,
        ];
        if divisors.contains(&0) {
            return Err("the time slice, sample period and copy speeds must be above 0".into());
        }
        Ok(())
    }

    fn fields(&mut self) -> [&mut dyn Field; FIELDS] {
        let timing = &mut self.timing;
        [
            &mut self.gpus,
            &mut self.memory_bytes,
            &mut self.reserved_bytes,
            &mut self.context_bytes,
            &mut self.context_unlisted_bytes,
            &mut self.max_moved_bytes,
            &mut self.driver_version,
            &mut self.nvml_foreign_pids,
            &mut self.nvml_memory_unsupported,
            &mut self.nvml_utilisation,
            &mut self.mig_uuid,
            &mut self.mig_needs_reset,
            &mut self.unmanaged,
            &mut self.lock_blocks_every_call,
            &mut self.checkpoint_broken,
            &mut self.host_memory_bytes,
            &mut self.model,
            &mut timing.time_slice_ns,
            &mut timing.context_switch_ns,
            &mut timing.submit_latency_ns,
            &mut timing.kernel_overhead_ns,
            &mut timing.default_kernel_ns,
            &mut timing.timed_event_gpu_ns,
            &mut timing.launch_cpu_ns,
            &mut timing.timed_event_cpu_ns,
            &mut timing.untimed_event_cpu_ns,
            &mut timing.allocation_cpu_ns,
            &mut timing.queue_depth,
            &mut timing.nvml_sample_ns,
            &mut timing.copy_bytes_per_second,
            &mut timing.device_copy_bytes_per_second,
            &mut timing.checkpoint_ns,
            &mut timing.checkpoint_bytes_per_second,
            &mut timing.restore_ns,
            &mut timing.restore_bytes_per_second,
        ]
    }
}

const FIELDS: usize = 35;

/// A [`Spec`] in the machine's file.
#[repr(C)]
pub(crate) struct StoredSpec([Word; FIELDS]);

impl StoredSpec {
    pub fn store(&self, spec: &Spec) {
        for (word, field) in self.0.iter().zip(spec.clone().fields()) {
            word.set(field.encode());
        }
    }

    pub fn load(&self) -> Spec {
        let mut spec = Spec::default();
        for (word, field) in self.0.iter().zip(spec.fields()) {
            field.decode(word.get());
        }
        spec
    }
}

trait Field {
    fn encode(&self) -> u64;
    fn decode(&mut self, word: u64);
}

macro_rules! integer_fields {
    ($($integer:ty),*) => {$(
        impl Field for $integer {
            fn encode(&self) -> u64 {
                u64::try_from(*self).unwrap_or_default()
            }
            fn decode(&mut self, word: u64) {
                *self = word.try_into().unwrap_or_default();
            }
        }
    )*};
}
integer_fields!(u64, usize, i32);

impl Field for &'static Model {
    fn encode(&self) -> u64 {
        self.pci_id.into()
    }
    fn decode(&mut self, word: u64) {
        *self = Model::ALL.iter().find(|model| model.encode() == word).unwrap_or(self);
    }
}

impl Field for bool {
    fn encode(&self) -> u64 {
        u64::from(*self)
    }
    fn decode(&mut self, word: u64) {
        *self = word != 0;
    }
}

impl Field for Utilisation {
    fn encode(&self) -> u64 {
        *self as u64
    }
    fn decode(&mut self, word: u64) {
        *self = match word {
            1 => Self::Nothing,
            2 => Self::Nonsense,
            _ => Self::Sampled,
        };
    }
}
