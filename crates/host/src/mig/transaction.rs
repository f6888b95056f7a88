//! Applying changes to several GPUs: all of them, or none.

use super::claim::{claimant, lock_layouts};
use super::explain::{describe_process, join};
use super::{Change, Granted, MigGpu, survey};
use crate::nvml::{self, Nvml};
use anyhow::{Result, anyhow, bail, ensure};
use gpufrac_policy::mig::Step;
use gpufrac_table::Folder;
use nvml_wrapper::error::NvmlError::{InUse, NoPermission, ResetRequired};
use std::time::{Duration, Instant};

/// How long other users of NVML get to close the GPU. A daemon looks every two seconds.
const IN_USE_TIMEOUT: Duration = Duration::from_secs(6);
const RETRY_PERIOD: Duration = Duration::from_millis(100);
const RESTORE_TRIES: usize = 3;

/// The new mode of these GPUs is pending. Nothing else has changed.
#[derive(Debug, thiserror::Error)]
#[error(
    "the new MIG mode of GPU {indices} is pending; reboot, or run `nvidia-smi --gpu-reset -i \
     {indices}`, and then run this again"
)]
pub struct AwaitsReset {
    indices: String,
}

/// What to do about a change that would take away a GPU or device that has a grant.
#[derive(Clone, Copy)]
pub enum OnLostGrant {
    Refuse,
    /// Make it, and then log a line for each grant.
    Report(fn(&str)),
}

/// Plans from the GPUs as they are, and makes the changes. Returns a line for each step.
pub fn reconfigure(
    nvml: &Nvml,
    folder: &Folder,
    granted: &Granted,
    on_lost_grant: OnLostGrant,
    plan: impl FnOnce(&[MigGpu]) -> Result<Vec<Change>>,
) -> Result<Vec<String>> {
    let _lock = lock_layouts(folder)?;
    let mut gpus = survey(nvml)?;
    // A job holds its instance from before it has a context there.
    for device in gpus.iter_mut().flat_map(|gpu| &mut gpu.devices).filter(|it| it.pids.is_empty()) {
        device.pids.extend(claimant(folder, &device.id));
    }
    granted.annotate(&mut gpus);
    let mut changes = plan(&gpus)?;
    changes.retain(|change| !change.steps().is_empty());
    let blockers: Vec<_> = changes.iter().flat_map(Change::blockers).collect();
    ensure!(
        blockers.is_empty(),
        "nothing has changed, since these processes have to end first:\n  {}",
        blockers.join("\n  ")
    );
    let stranded: Vec<_> = changes.iter().flat_map(Change::stranded).collect();
    ensure!(
        stranded.is_empty() || !matches!(on_lost_grant, OnLostGrant::Refuse),
        "nothing has changed, since these tenants would lose their devices:\n  {}\nMove their \
         grants with `gpufrac set NAME --gpu G`, remove them, or give `gpufrac mig` --force.",
        stranded.join("\n  ")
    );
    // Modes first: they are the likeliest to be refused, and then least has to be undone.
    changes.sort_by_key(|change| !change.changes_mode());
    let mut awaiting = Vec::new();
    for (nth, change) in changes.iter().enumerate() {
        if !awaiting.is_empty() && !change.changes_mode() {
            break;
        }
        match apply_all(nvml, &change.gpu, change.steps()) {
            Ok(()) => {}
            Err((_, error)) if error.is(ResetRequired) => awaiting.push(change.gpu.index),
            Err((step, error)) => {
                let outcome = restore_all(nvml, &changes[..=nth], &awaiting);
                let why = advice(nvml, step, &error);
                let outcome = outcome
                    .map_or_else(|it| it.to_string(), |()| "the former layout is in place".into());
                bail!("cannot {step} on GPU {}: {error}; {outcome}{why}", change.gpu.index);
            }
        }
    }
    if !awaiting.is_empty() {
        restore_all(nvml, &changes, &awaiting)?;
        bail!(AwaitsReset { indices: join(awaiting.iter(), ",") });
    }
    if let OnLostGrant::Report(log) = on_lost_grant {
        stranded.iter().for_each(|line| log(&format!("{line}, which is no longer a device")));
    }
    Ok(changes.iter().flat_map(Change::lines).collect())
}

fn apply_all(nvml: &Nvml, gpu: &MigGpu, steps: Vec<Step>) -> Result<(), (Step, nvml::Error)> {
    steps.into_iter().try_for_each(|step| apply(nvml, gpu, step).map_err(|error| (step, error)))
}

fn apply(nvml: &Nvml, gpu: &MigGpu, step: Step) -> nvml::Result<()> {
    let (is_mode, since) = (matches!(step, Step::SetMode(_)), Instant::now());
    loop {
        let session = nvml.session()?;
        let outcome = session.gpu(gpu.index).and_then(|device| device.apply(step, &gpu.profiles));
        if !is_mode {
            return outcome;
        }
        session.shut_down();
        match outcome {
            Err(error) if error.is(InUse) && since.elapsed() < IN_USE_TIMEOUT => {
                std::thread::sleep(RETRY_PERIOD);
            }
            outcome => return outcome,
        }
    }
}

/// Those `awaiting` a reset keep their pending mode.
fn restore_all(nvml: &Nvml, changes: &[Change], awaiting: &[u32]) -> Result<()> {
    let failure = |Change { gpu, .. }: &Change| {
        let attempt = || restore(nvml, gpu, awaiting.contains(&gpu.index));
        let outcome =
            (1..RESTORE_TRIES).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()));
        outcome.err().map(|error| format!("GPU {}: {error}", gpu.index))
    };
    let failures: Vec<_> = changes.iter().rev().filter_map(failure).collect();
    ensure!(
        failures.is_empty(),
        "the former layout could not be restored ({}); `gpufrac mig list` shows what there is",
        failures.join("; ")
    );
    Ok(())
}

/// Starts from what the driver says there is, since a failed step may have had an effect.
fn restore(nvml: &Nvml, former: &MigGpu, keeps_pending: bool) -> Result<()> {
    let now = MigGpu::read(former.index, nvml.session()?.gpu(former.index)?)?;
    let target = former.changeable()?;
    let steps = match keeps_pending || former.is_pending() {
        true => now.changeable()?.steps_to(target),
        false => now.change_to(target.clone()).steps(),
    };
    apply_all(nvml, &now, steps).map_err(|(step, error)| anyhow!("cannot {step}: {error}"))
}

fn advice(nvml: &Nvml, step: Step, error: &nvml::Error) -> String {
    const MAX_SHOWN: usize = 10;
    match step {
        _ if error.is(NoPermission) => "; run it as root".into(),
        Step::SetMode(_) if error.is(InUse) => {
            let users = nvml.other_users().into_iter().take(MAX_SHOWN);
            let lines = users.map(|pid| format!("\n  {} has NVML loaded", describe_process(pid)));
            format!(
                ". Stop whatever has the GPU open, such as a monitor{}",
                String::from_iter(lines)
            )
        }
        _ => String::new(),
    }
}
