//! From what a job used to what it should ask for. The JSON form is public.

use super::job::Ending;
use super::limit::LimitKind;
use super::meter::Measured;
use super::next::{Invocation, NextStep};
use crate::sizing::{COMPUTE_MARGIN, memory_for};
use gpufrac_host::Card;
use gpufrac_policy::mig::Model;
use gpufrac_policy::{Bytes, GpuUuid, Share};
use serde::Serialize;

const VERSION: u32 = 1;
const MEMORY_STEP: Bytes = Bytes::mib(256);
const COMPUTE_STEP_PERCENT: u64 = 5;
/// Waiting, or neighbours' work, below this part of the time changes nothing that matters.
const NEGLIGIBLE: f64 = 0.05;
/// Names a profile for cards that have none of their own.
const REFERENCE_MODEL: &str = "H100-80";
const ALLOWANCE: &str = "You may not be allowed that much of the GPU's time. If the daemon refuses \
    it, give only --memory: the job then gets the time that others' shares leave.";

#[derive(Debug, Serialize)]
pub struct Advice {
    version: u32,
    pub is_simulated: bool,
    pub seconds: f64,
    pub ended: Ending,
    pub gpus: Vec<GpuUse>,
    /// The job failed, or was refused memory and didn't carry on. Its figures then say nothing of
    /// what it needs, so there is no size, no profile and no verdict on sharing.
    pub is_cut_short: bool,
    /// For each GPU that it uses.
    pub recommended: Option<Size>,
    /// It is under half of every GPU that it used, in memory and in time.
    pub should_share: bool,
    pub preallocates: bool,
    /// The smallest with room for the memory, in the form that `--profile` takes.
    pub profile: Option<String>,
    /// The smallest that also has the compute. Only on a card that has profiles of its own.
    pub profile_at_full_speed: Option<String>,
    /// Reasons to trust the figures less.
    pub caveats: Vec<String>,
    /// Set if it was refused memory.
    pub next: Option<NextStep>,
}

#[derive(Debug, Serialize)]
pub struct GpuUse {
    pub uuid: String,
    pub index: Option<u32>,
    pub name: Option<String>,
    pub memory_bytes: u64,
    pub peak_bytes: u64,
    pub seconds: f64,
    pub gpu_seconds: f64,
    pub share: f64,
    pub busiest_share: Option<f64>,
    pub refusals: u64,
    pub last_refusal: Option<RefusalView>,
}

#[derive(Debug, Serialize)]
pub struct RefusalView {
    pub requested_bytes: Option<u64>,
    pub used_bytes: u64,
    pub limit_bytes: u64,
    pub limit: LimitKind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Size {
    pub fraction: f64,
    pub memory_bytes: u64,
    pub compute: f64,
}

impl Measured {
    /// Work is billed in batches, so a short run can hold more than its length.
    fn share(&self) -> f64 {
        (self.gpu_seconds / self.seconds).min(1.0)
    }

    fn size(&self) -> Size {
        let usable = self.usable.0.max(1);
        let wanted = memory_for(self.peak).0.min(usable);
        let memory_bytes = wanted.next_multiple_of(MEMORY_STEP.0).min(usable);
        let mut steps = (1..=100 / COMPUTE_STEP_PERCENT).map(|step| step * COMPUTE_STEP_PERCENT);
        let compute = steps.find(|step| *step as f64 >= self.share() * COMPUTE_MARGIN);
        let compute = compute.unwrap_or(100);
        let fraction = compute.max((memory_bytes * 100).div_ceil(usable));
        Size { fraction: fraction as f64 / 100.0, memory_bytes, compute: compute as f64 / 100.0 }
    }

    fn caveats(&self, is_cut_short: bool) -> impl Iterator<Item = String> {
        let matters = |seconds: f64| seconds > NEGLIGIBLE * self.seconds;
        let is_limited = self.limit.is_some() && matters(self.throttled_seconds);
        let joined = self.joined.as_ref().map(|name| {
            format!("It had to join tenant {name}, whose other processes are in these figures.")
        });
        let held = match (&self.refusals.last, &self.seen) {
            (Some(last), _) => Some(format!(
                "It was refused {} with {} in use. The limit was {}.",
                if last.requested.0 > 0 { last.requested.to_string() } else { "memory".into() },
                last.used,
                last.limit
            )),
            (None, Some(seen)) if seen.bytes < self.usable => {
                Some(format!("The limit on its memory was {seen}."))
            }
            _ => None,
        };
        let carried_on = (self.refusals.count > 0 && self.has_carried_on()).then(|| {
            "It carried on with less, so it may use more, and run faster, where it can.".into()
        });
        let slowed = (is_limited || matters(self.neighbours_gpu_seconds)).then(|| {
            format!(
                "It was held back for {:.1} s, and other tenants computed for {:.1} s. Alone \
                     and unlimited, it may use more of the GPU's time.",
                self.throttled_seconds, self.neighbours_gpu_seconds
            )
        });
        let brief = (self.busiest_share.is_none())
            .then(|| "It used the GPU for under a second, too briefly to time well.".into());
        let on_time = [slowed, brief].into_iter().filter(move |_| !is_cut_short);
        [held, carried_on, joined].into_iter().chain(on_time).flatten()
    }
}

impl Advice {
    pub fn new(
        mut measured: Vec<(GpuUuid, Measured)>,
        cards: &[Card],
        seconds: f64,
        ended: Ending,
        is_simulated: bool,
        invocation: &Invocation,
    ) -> Self {
        let card = |uuid: GpuUuid| cards.iter().find(|card| card.uuid == uuid);
        measured.sort_by_key(|(uuid, _)| card(*uuid).map(|card| card.index));
        let all = || measured.iter().map(|(_, measured)| measured);
        let recommended = all().map(Measured::size).fold(Size::default(), |a, b| Size {
            fraction: a.fraction.max(b.fraction),
            memory_bytes: a.memory_bytes.max(b.memory_bytes),
            compute: a.compute.max(b.compute),
        });

        let own_model = (measured.first())
            .and_then(|(uuid, measured)| Model::of_card(&card(*uuid)?.name, measured.card));
        // Not capped by the card, since a profile may be of a larger one.
        let peak = all().map(|measured| measured.peak.0).max().unwrap_or(0);
        let memory = memory_for(Bytes(peak));
        let profile = match own_model {
            Some(model) => model.smallest_profile(memory, Share::NONE).map(|it| it.to_string()),
            None => (Model::named(REFERENCE_MODEL).ok())
                .and_then(|model| model.smallest_profile(memory, Share::NONE))
                .map(|name| format!("{REFERENCE_MODEL}:{name}")),
        };
        let compute = recommended.compute.to_string().parse().unwrap_or(Share::WHOLE);
        let at_full_speed = own_model.and_then(|model| model.smallest_profile(memory, compute));

        let is_cut_short =
            ended.is_failure() || all().any(|it| it.refusals.count > 0 && !it.has_carried_on());
        let ending = match ended {
            _ if ended.is_failure() => Some(format!("The job failed ({ended}).")),
            Ending::Duration | Ending::Interrupt(_) if !is_cut_short => {
                Some("It was stopped, so this covers only what it had done by then.".into())
            }
            _ => None,
        };
        let mut caveats: Vec<_> =
            all().flat_map(|it| it.caveats(is_cut_short)).chain(ending).collect();
        caveats.dedup();
        // By default, a user's allowance of time is in proportion to that of memory.
        let is_time_heavy =
            all().any(|it| recommended.compute * it.usable.0 as f64 > it.seen_bytes().0 as f64);
        if invocation.has_allowance && is_time_heavy && !is_cut_short {
            caveats.push(ALLOWANCE.into());
        }
        let gpu_use = |(uuid, measured): &(GpuUuid, Measured)| GpuUse {
            uuid: card(*uuid).map_or_else(|| uuid.to_string(), |card| card.id.clone()),
            index: card(*uuid).map(|card| card.index),
            name: card(*uuid).map(|card| card.name.clone()),
            memory_bytes: measured.card.0,
            peak_bytes: measured.peak.0,
            seconds: measured.seconds,
            gpu_seconds: measured.gpu_seconds,
            share: measured.share(),
            busiest_share: measured.busiest_share,
            refusals: measured.refusals.count,
            last_refusal: measured.refusals.last.as_ref().map(|last| RefusalView {
                requested_bytes: Some(last.requested.0).filter(|bytes| *bytes > 0),
                used_bytes: last.used.0,
                limit_bytes: last.limit.bytes.0,
                limit: last.limit.kind,
            }),
        };
        Self {
            version: VERSION,
            is_simulated,
            seconds,
            ended,
            gpus: measured.iter().map(gpu_use).collect(),
            is_cut_short,
            recommended: Some(recommended).filter(|_| !is_cut_short),
            should_share: !is_cut_short
                && all().all(|it| it.peak.0 < it.card.0 / 2 && it.share() < 0.5),
            preallocates: all().any(|measured| measured.preallocates),
            profile: profile.filter(|_| !is_cut_short),
            profile_at_full_speed: at_full_speed.filter(|_| !is_cut_short).map(|it| it.to_string()),
            caveats,
            next: invocation.next_step(&all().collect::<Vec<_>>()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advice(peak_mib: u64, share: f64) -> Advice {
        let card = Bytes(40 << 30);
        let measured = Measured {
            card,
            usable: card,
            peak: Bytes::mib(peak_mib),
            seconds: 10.0,
            gpu_seconds: 10.0 * share,
            ..Measured::default()
        };
        let gpus = vec![(GpuUuid([1; 16]), measured)];
        Advice::new(gpus, &[], 10.0, Ending::Exit(0), false, &Invocation::default())
    }

    #[test]
    fn the_fraction_covers_the_larger_need_with_its_margin() {
        let sizes = [(10_240, 0.01), (1024, 0.3), (40_000, 1.0), (600, 0.0)].map(|(mib, share)| {
            let size = advice(mib, share).recommended.unwrap();
            (size.fraction, size.memory_bytes >> 20, size.compute)
        });
        let wanted =
            [(0.28, 11_264, 0.05), (0.4, 1280, 0.4), (1.0, 40_960, 1.0), (0.05, 768, 0.05)];
        assert_eq!(sizes, wanted);
    }

    #[test]
    fn a_job_should_share_only_if_it_is_under_half_on_both_counts() {
        let cases = [(20_479, 0.49), (20_480, 0.1), (1024, 0.5)];
        assert_eq!(cases.map(|(mib, share)| advice(mib, share).should_share), [true, false, false]);
    }

    #[test]
    fn a_card_without_profiles_borrows_a_named_models() {
        assert_eq!(advice(9000, 0.9).profile.as_deref(), Some("H100-80:1g.10gb"));
        assert_eq!(advice(9200, 0.9).profile.as_deref(), Some("H100-80:1g.20gb"));
        assert_eq!(advice(9200, 0.9).profile_at_full_speed, None);
    }
}
