//! What to try after a job was refused memory.

use super::Args;
use super::limit::LimitKind;
use super::meter::Measured;
use super::render::memory_flag;
use gpufrac_api::Client;
use gpufrac_policy::Bytes;
use gpufrac_settings::Settings;
use gpufrac_table::Folder;
use serde::Serialize;

/// In percent of what the job would have held. It has yet to ask for the rest of what it needs, and
/// in a quota that it nearly filled it would seem to preallocate.
const MARGIN: u64 = 150;
const STEP: Bytes = Bytes::mib(1024);

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct NextStep {
    pub text: String,
    /// `None` if no command would help.
    pub command: Option<Vec<String>>,
}

/// How `advise` was started.
#[derive(Default)]
pub struct Invocation {
    /// The words before the job's, less `--memory` and `--`.
    flags: Vec<String>,
    job: Vec<String>,
    names_gpus: bool,
    waits: bool,
    /// There is a daemon to ask for a grant.
    can_be_granted: bool,
    /// The caller has a tenant of their own, and so a bound on their grants.
    pub has_allowance: bool,
}

impl Invocation {
    pub fn new(args: &Args, settings: &Settings, folder: &Folder) -> Self {
        let mut words: Vec<String> =
            std::env::args_os().map(|it| it.to_string_lossy().into()).collect();
        let job = words.split_off(words.len().saturating_sub(args.command.len()));
        let (mut flags, mut words) = (Vec::new(), words.into_iter());
        while let Some(word) = words.next() {
            if word == "--memory" {
                words.next();
            } else if word != "--" && !word.starts_with("--memory=") {
                flags.push(word);
            }
        }
        let names_gpus = !args.gpu.is_empty() || args.gpus.is_some();
        let can_be_granted = Client::find(folder).is_some() && settings.file.tenant.is_none();
        let has_allowance = settings.user.is_some();
        Self { flags, job, names_gpus, waits: args.wait, can_be_granted, has_allowance }
    }

    fn again(&self, memory: Option<Bytes>, gpus: usize, must_wait: bool) -> Vec<String> {
        let mut words = self.flags.clone();
        words.extend(memory.into_iter().flat_map(|it| ["--memory".into(), memory_flag(it)]));
        if self.can_be_granted && gpus > 1 && !self.names_gpus {
            words.extend(["--gpus".into(), gpus.to_string()]);
        }
        words.extend((must_wait && !self.waits).then(|| "--wait".into()));
        words.push("--".into());
        words.extend_from_slice(&self.job);
        words
    }

    /// `None` unless the job was refused something that is known.
    pub fn next_step(&self, gpus: &[&Measured]) -> Option<NextStep> {
        let refused = gpus.iter().filter_map(|gpu| {
            let last = gpu.refusals.last.as_ref()?;
            // Other tenants may hold part of what was used.
            Some((last.used.min(gpu.peak).saturating_add(last.requested), gpu, &last.limit))
        });
        let (needed, gpu, limit) = refused.max_by_key(|(needed, ..)| *needed)?;
        let step = |text: &str, command| Some(NextStep { text: text.into(), command });
        if needed > gpu.usable {
            let text = format!("No quota would hold that, since the card has {}.", gpu.usable);
            return step(&text, None);
        }
        // Never less than it was due this time.
        let own = gpu.seen.as_ref().filter(|seen| seen.kind == LimitKind::User);
        let due = gpu.asked.or(own.map(|own| own.bytes)).unwrap_or_default();
        let wanted = needed.max(gpu.peak).0.saturating_mul(MARGIN) / 100;
        let memory =
            Bytes(wanted.min(gpu.usable.0).next_multiple_of(STEP.0)).max(due).min(gpu.usable);
        let again = |memory, must_wait| Some(self.again(memory, gpus.len(), must_wait));
        match limit.kind {
            LimitKind::User | LimitKind::Flag => {
                step("To measure it with more memory:", again(Some(memory), false))
            }
            LimitKind::Grants | LimitKind::Card if self.can_be_granted => {
                step("To measure it once a GPU has room:", again(Some(memory), true))
            }
            LimitKind::Grants | LimitKind::Card => step(
                &format!("Measure it again once the card has at least {needed} free:"),
                again(gpu.asked.map(|_| memory), false),
            ),
            LimitKind::Tenant => {
                let memory = memory_flag(memory);
                let set = ["gpufrac", "set", limit.tenant.as_str(), "--memory", &memory];
                let text = "Measure it again once the grant's owner has raised it:";
                step(text, Some(set.map(String::from).into()))
            }
            LimitKind::File | LimitKind::Variables => step(
                &format!(
                    "--memory can't raise that quota. Measure it again once the quota is at least \
                     {needed}."
                ),
                None,
            ),
        }
    }
}
