//! Values that only the config has.

use gpufrac_host::mig::LayoutFile;
use gpufrac_policy::{Bytes, Expected, GpuSelector, Memory, PerGpu, Share, Swap, TenantName};
use gpufrac_settings::TenantSetting;
use std::path::PathBuf;
use std::time::Duration;

pub struct Gpus(pub Vec<GpuSelector>);

impl std::str::FromStr for Gpus {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        text.split(',').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

pub fn tenant_name(text: &str) -> Result<TenantName, Expected> {
    match text.parse()? {
        TenantSetting::Named(name) if name.login().is_none() => Ok(name),
        TenantSetting::Named(_) => Err(Expected("another name; [groups] gives users theirs")),
        TenantSetting::Auto => Err(Expected("another name, as auto stands for the host name")),
    }
}

pub fn layout_file(path: &str) -> anyhow::Result<LayoutFile> {
    LayoutFile::read(std::fs::File::open(absolute_path(path)?)?)
}

pub fn size_or_nothing(text: &str) -> Result<Bytes, Expected> {
    let is_zero = |number: &str| number.trim().parse() == Ok(0.0);
    match text.parse() {
        Ok(Memory::Bytes(bytes)) => Ok(bytes),
        _ if is_zero(text.trim().trim_end_matches(char::is_alphabetic)) => Ok(Bytes(0)),
        _ => Err(Expected("a size such as \"1GiB\" or \"512m\", or 0")),
    }
}

pub fn swap(text: &str) -> Result<Swap, Expected> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" => Ok(Swap::On),
        "false" => Ok(Swap::Off),
        word => word.parse().map_err(|_| Expected("true or false")),
    }
}

pub fn total_slices(text: &str) -> Result<u32, Expected> {
    (text.trim().parse().ok().filter(|total| *total > 0))
        .ok_or(Expected("how many slices make a GPU, such as 20"))
}

pub fn absolute_path(text: &str) -> Result<PathBuf, Expected> {
    (Some(PathBuf::from(text)).filter(|path| path.is_absolute()))
        .ok_or(Expected("a path that starts with /"))
}

pub fn slices(count: &str, total: Option<u32>) -> Result<PerGpu<Share>, Expected> {
    let total = total.ok_or(Expected("the total above the first table, as in slices = 20"))?;
    (count.trim().parse::<u32>().ok())
        .and_then(|count| format!("{count}/{total}").parse().ok())
        .ok_or(Expected("a whole number of slices, from 1 to the total"))
}

pub fn max_memory(text: &str) -> Result<Memory, Expected> {
    let is_nothing = size_or_nothing(text) == Ok(Bytes(0));
    if is_nothing { Ok(Memory::Bytes(Bytes(0))) } else { text.parse() }
}

pub fn max_compute(text: &str) -> Result<u64, Expected> {
    const MAX_GPUS: f64 = 1024.0;
    let of_many = || {
        let gpus = text.trim().parse().ok().filter(|gpus| (0.0..=MAX_GPUS).contains(gpus))?;
        format!("{:.0}", gpus * f64::from(Share::WHOLE.billionths())).parse().ok()
    };
    (text.parse().ok().map(|share: Share| share.billionths().into()).or_else(of_many))
        .ok_or(Expected("a part of one GPU such as \"50%\", a number of GPUs such as 1.5, or 0"))
}

/// A bare number is refused: taking minutes for seconds would end jobs early.
pub fn duration(text: &str) -> Result<Duration, Expected> {
    const MAX: Duration = Duration::from_secs(3653 * 86_400);
    let time = humantime::parse_duration(text.trim()).ok();
    (time.filter(|time| (Duration::from_secs(1)..=MAX).contains(time))).ok_or(Expected(
        "a time with its unit, from a second to 10 years, such as \"30m\" or \"2d\"",
    ))
}

pub fn max_jobs(text: &str) -> Result<usize, Expected> {
    text.trim().parse().map_err(|_| Expected("a whole number of jobs, such as 2"))
}
