//! The variables of HAMi and KAI Scheduler, as our own settings.

use crate::{BadSetting, Layer};
use gpufrac_policy::{Bytes, Compute, Expected, LogLevel, Memory, PerGpu, Priority, Share};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// The one folder that HAMi mounts into every container of a node.
pub const HAMI_DIR: &str = "/tmp/vgpulock";

const MEMORY: &str = "CUDA_DEVICE_MEMORY_LIMIT";
const COMPUTE: &str = "CUDA_DEVICE_SM_LIMIT";
pub(super) const CACHE: &str = "CUDA_DEVICE_MEMORY_SHARED_CACHE";
const POLICY: &str = "GPU_CORE_UTILIZATION_POLICY";
const PRIORITY: &str = "CUDA_TASK_PRIORITY";
const LOG: &str = "LIBCUDA_LOG_LEVEL";
const PORTION: &str = "GPU_PORTION";
/// These count only beside an amount or a cache file.
pub(super) const MODIFIERS: [&str; 2] = [POLICY, PRIORITY];
/// The same as HAMi's own limit.
const MAX_HAMI_GPUS: u32 = 16;

/// Those of the other tools' variables that are set.
pub struct Foreign(BTreeMap<String, String>);

fn indexed(name: &str) -> impl Iterator<Item = (u32, String)> {
    (0..MAX_HAMI_GPUS).map(move |index| (index, format!("{name}_{index}")))
}

pub(super) fn is_amount(name: &str) -> bool {
    let rest = name.strip_prefix(MEMORY).or(name.strip_prefix(COMPUTE));
    let is_index = |text: &str| text.parse::<u32>().is_ok_and(|index| index < MAX_HAMI_GPUS);
    name == PORTION
        || rest.is_some_and(|rest| rest.is_empty() || rest.strip_prefix('_').is_some_and(is_index))
}

impl Foreign {
    /// `None` unless one of them sets an amount or a tenant.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let read = |name: String| {
            let value = lookup(&name)?.trim().to_owned();
            (!value.is_empty()).then_some((name, value))
        };
        let lists = indexed(MEMORY).chain(indexed(COMPUTE)).map(|(_, name)| name);
        let names = lists.chain([MEMORY, COMPUTE, CACHE, PORTION].map(String::from));
        let mut set: BTreeMap<_, _> = names.filter_map(read).collect();
        if set.is_empty() {
            return None;
        }
        set.extend([POLICY, PRIORITY, LOG].map(String::from).into_iter().filter_map(read));
        Some(Self(set))
    }

    pub fn shared_cache(&self) -> Option<PathBuf> {
        self.0.get(CACHE).map(PathBuf::from)
    }

    /// Fills in what our own variables leave unset. A variable that they override isn't read.
    pub fn fill(&self, ours: &mut Layer) -> Result<(), BadSetting> {
        if ours.fraction.is_none() && ours.profile.is_none() {
            if ours.memory.is_none() {
                ours.memory = self.memory()?;
            }
            if ours.compute.is_none() {
                self.fill_compute(ours)?;
            }
            if ours.memory.is_none() || ours.compute.is_none() {
                let portion = self.get(PORTION, str::parse)?;
                ours.fraction = portion.map(|portion| PerGpu::by_index([], portion));
            }
        }
        if ours.priority.is_none() {
            ours.priority = self.get(PRIORITY, priority)?;
        }
        // A log level limits nothing, so a bad one stops nothing.
        ours.log = ours.log.or(self.get(LOG, log_level).ok().flatten());
        Ok(())
    }

    fn memory(&self) -> Result<Option<PerGpu<Memory>>, BadSetting> {
        let Some(amounts) = self.amounts(MEMORY, bytes)? else { return Ok(None) };
        Ok(Some(amounts.map(|bytes| bytes.map_or(Memory::Part(Share::WHOLE), Memory::Bytes))))
    }

    fn fill_compute(&self, ours: &mut Layer) -> Result<(), BadSetting> {
        let policy = self.get(POLICY, policy)?;
        if policy == Some(Policy::Disable) {
            ours.compute = Some(PerGpu::by_index([], Compute::Off));
        } else if let Some(amounts) = self.amounts(COMPUTE, percent)? {
            ours.compute = Some(amounts.map(|share| share.map_or(Compute::Off, Compute::Share)));
            if policy == Some(Policy::Force) {
                ours.compute_limit.get_or_insert(amounts.map(|it| it.unwrap_or(Share::WHOLE)));
            }
        }
        Ok(())
    }

    /// `None` if `name` and its indexed forms limit no GPU. In the list, `None` is unlimited.
    fn amounts<T: Copy + Ord>(
        &self,
        name: &str,
        parse: fn(&str) -> Result<Option<T>, Expected>,
    ) -> Result<Option<PerGpu<Option<T>>>, BadSetting> {
        let mut own = Vec::new();
        for (index, name) in indexed(name) {
            own.extend(self.get(&name, parse)?.map(|amount| (index, amount)));
        }
        // NVML may fail to give a GPU's index, and that must not mean unlimited.
        let min = own.iter().filter_map(|(_, amount)| *amount).min();
        let rest = self.get(name, parse)?.unwrap_or(min);
        Ok(rest.or(min).map(|_| PerGpu::by_index(own, rest)))
    }

    fn get<T>(
        &self,
        name: &str,
        parse: fn(&str) -> Result<T, Expected>,
    ) -> Result<Option<T>, BadSetting> {
        let Some(value) = self.0.get(name) else { return Ok(None) };
        parse(value).map(Some).map_err(|expected| BadSetting::variable(name, value, expected))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Policy {
    Default,
    Force,
    Disable,
}

fn policy(text: &str) -> Result<Policy, Expected> {
    match text.to_ascii_lowercase().as_str() {
        "default" => Ok(Policy::Default),
        "force" => Ok(Policy::Force),
        "disable" => Ok(Policy::Disable),
        _ => Err(Expected("default, force or disable")),
    }
}

fn bytes(text: &str) -> Result<Option<Bytes>, Expected> {
    let number = text.strip_suffix(['k', 'm', 'g', 'K', 'M', 'G']).unwrap_or(text);
    let is_zero = !number.is_empty() && number.bytes().all(|digit| digit == b'0');
    match text.parse() {
        Ok(Memory::Bytes(bytes)) => Ok(Some(bytes)),
        _ if is_zero => Ok(None),
        _ => Err(Expected("a size such as 4g or 4096m, at least 1048576 bytes, or 0 for no limit")),
    }
}

fn percent(text: &str) -> Result<Option<Share>, Expected> {
    match text.parse() {
        Ok(0 | 100) => Ok(None),
        Ok(percent @ 1..100) => Ok(Some(Share::ratio(percent, 100))),
        _ => Err(Expected("a whole percentage from 1 to 99, or 0 or 100 for no limit")),
    }
}

fn priority(text: &str) -> Result<Priority, Expected> {
    match text.parse::<u32>() {
        Ok(0) => Ok(Priority::High),
        Ok(1) => Ok(Priority::Normal),
        Ok(_) => Ok(Priority::Low),
        Err(_) => Err(Expected("0 for high, 1 for normal, or more for low")),
    }
}

fn log_level(text: &str) -> Result<LogLevel, Expected> {
    match text.parse::<u32>() {
        Ok(0) => Ok(LogLevel::Error),
        Ok(1 | 2) => Ok(LogLevel::Warn),
        Ok(3) => Ok(LogLevel::Info),
        Ok(_) => Ok(LogLevel::Debug),
        Err(_) => Err(Expected("a level from 0 to 4")),
    }
}
