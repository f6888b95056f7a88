//! What has to be shown before a process may be swapped out at all.

use super::{measure, neighbours};
use crate::companion::{self, trial};
use crate::driver::checkpoint;
use crate::gpu::Gpu;
use gpufrac_policy::swap::{MARGIN, Obstacle, Process, Residence, TRIAL_BYTES};
use gpufrac_scheduler::scatter;
use gpufrac_table::current_uid;
use std::time::Duration;

/// What the table holds after a trial that passed with this driver, or that failed for this user.
/// Another user may have privileges that this one lacks.
fn outcome_word(driver: u32, failed_for: Option<u32>) -> u64 {
    scatter(u64::from(driver) << 33 | failed_for.map_or(0, |uid| u64::from(uid) + 1))
}

#[derive(Default)]
pub struct Readiness {
    has_companion: bool,
    /// The outcome that this process goes by, even if the table loses it.
    passed: Option<u64>,
}

impl Readiness {
    /// Only [`Obstacle::Untried`] and [`Obstacle::NoCompanion`] are worth trying again.
    pub fn prepare(&mut self, gpu: &Gpu) -> Result<(), Obstacle> {
        let refuse = |obstacle: Obstacle, detail: &str| {
            let tenant = gpu.member.roster_snapshot().tenant().name.clone();
            log_once!(
                Warn,
                "tenant {tenant} won't be swapped out of {}, because {obstacle}{detail}",
                gpu.id
            );
            obstacle
        };
        let unsupported = [(gpu.is_mig(), Obstacle::Mig), (gpu.is_under_mps, Obstacle::Mps)];
        if let Some((_, obstacle)) = unsupported.into_iter().find(|&(is_so, _)| is_so) {
            return Err(refuse(obstacle, ""));
        }
        let driver = checkpoint::driver_version().ok_or_else(|| refuse(Obstacle::OldDriver, ""))?;
        let no_nvml = || refuse(Obstacle::NoCompanion, ": NVML can't be started");
        let device = gpu.nvml().ok_or_else(no_nvml)?;
        if !self.has_companion {
            let started = companion::start(device).map_err(|error| format!(": {error}"));
            started.map_err(|detail| refuse(Obstacle::NoCompanion, &detail))?;
            self.has_companion = true;
        }
        let (passed, failed) =
            (outcome_word(driver, None), outcome_word(driver, Some(current_uid())));
        let is_anyone_moving =
            || gpu.member.with_card(|card, _| card.processes.iter().any(Process::is_moving));
        // Two that announce their trials at once both withdraw, so each tries a few times.
        for _ in 0..4 {
            let is_settled = || [passed, failed].contains(&gpu.member.swap_trial());
            neighbours::wait_while(gpu, || !is_settled() && is_anyone_moving());
            let free = measure::unmanaged(gpu, device).unwrap_or_default();
            if gpu.member.swap_trial() == passed {
                self.passed = Some(passed);
                return Ok(());
            } else if gpu.member.swap_trial() == failed {
                return Err(refuse(Obstacle::TrialFailed, ""));
            } else if free < TRIAL_BYTES.saturating_add(MARGIN)
                || !gpu.member.try_move(Residence::OnTrial)
            {
                let own = gpu.member.with_card(|_, own| own as u64);
                std::thread::sleep(Duration::from_millis(1 + own % 16));
                continue;
            }
            let outcome = trial::run(gpu.uuid);
            match outcome {
                trial::Outcome::Passed { out_took, in_took } => {
                    gpu.member.note_swap_speed(|speed| {
                        speed.note_out(trial::CHILD_BYTES, out_took);
                        speed.note_in(trial::CHILD_BYTES, in_took);
                    });
                    gpu.member.note_swap_trial(passed);
                }
                trial::Outcome::Failed(ref why) => {
                    refuse(Obstacle::TrialFailed, &format!(": {why}"));
                    gpu.member.note_swap_trial(failed);
                }
                trial::Outcome::NoRoom => {}
            }
            gpu.member.update_swap_status(|status| status.residence = Residence::Resident);
        }
        Err(Obstacle::Untried)
    }

    /// Puts the outcome back in a table that has lost it: a full card has no room for another trial.
    pub fn upkeep(&self, gpu: &Gpu) {
        if let Some(passed) = self.passed.filter(|&passed| gpu.member.swap_trial() != passed) {
            gpu.member.note_swap_trial(passed);
        }
    }
}
