//! The promises, as figures that a mix's outcomes must reach.

use crate::judge::{Mix, Outcome};
use crate::program::Program;
use crate::ratio;
use gpufrac_policy::Priority;
use gpufrac_scheduler::{MILLISECOND, SECOND};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    /// Speed against running alone, over the share.
    Speed,
    /// Speed against no shim, of a tenant that needs less than its share.
    WithinShare,
    /// Speed against running alone, beside neighbours that use under 1%.
    QuietNeighbour,
    /// Points by which a saturating tenant is off its part of what those get together.
    Shares,
    /// Milliseconds by which any stretch of the run passes a limit, beyond one launch.
    LimitHolds,
    /// Points by which a saturating tenant is short of its limit.
    LimitReached,
    /// What a saturating newcomer gets in its first second, over its share, allowing for one wait.
    Newcomer,
    /// How busy the GPU is, against no shim.
    Busy,
    /// All the steps of two jobs with collectives, against no shim.
    Collectives,
}

impl Promise {
    /// The figure to reach, and whether more is better.
    pub fn target(self) -> (f64, bool) {
        match self {
            Self::Speed | Self::Busy | Self::Newcomer => (0.95, true),
            Self::WithinShare => (0.97, true),
            Self::QuietNeighbour => (0.98, true),
            Self::Shares | Self::LimitReached => (1.0, false),
            Self::LimitHolds => (50.0, false),
            Self::Collectives => (0.85, true),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Figure {
    pub promise: Promise,
    pub tenant: usize,
    pub value: f64,
    /// What stands against the promise here, if anything: the driver, or another promise.
    pub excuse: Option<&'static str>,
}

impl Figure {
    pub fn is_kept(&self) -> bool {
        self.excuse.is_some() || self.shortfall() <= 0.0
    }

    /// Positive if the promise was missed.
    pub fn shortfall(&self) -> f64 {
        let (target, is_floor) = self.promise.target();
        if is_floor { target - self.value } else { self.value - target }
    }
}

impl Outcome {
    fn share(&self) -> f64 {
        self.entitlement.map_or(0.0, |entitlement| entitlement.share.as_f64())
    }

    fn limit(&self) -> Option<f64> {
        Some(self.entitlement?.limit?.as_f64())
    }

    fn priority(&self) -> Priority {
        self.entitlement.map_or(Priority::Normal, |entitlement| entitlement.priority)
    }

    fn saturates(&self) -> bool {
        self.alone_busy > 0.99
    }
}

pub fn figures(mix: &Mix, outcomes: &[Outcome]) -> Vec<Figure> {
    let present = || outcomes.iter().enumerate().filter(|(_, it)| !it.has_left);
    let any = |test: &dyn Fn(&Outcome) -> bool| present().any(|(_, it)| test(it));
    let sum = |value: &dyn Fn(&Outcome) -> f64| present().map(|(_, it)| value(it)).sum::<f64>();
    let mut figures = Vec::new();
    let mut add =
        |promise, tenant, value, excuse| figures.push(Figure { promise, tenant, value, excuse });
    if matches!(mix.jobs[0].program, Program::Made(recipe) if recipe.has_collective) {
        add(Promise::Collectives, 0, sum(&|it| it.speed) / sum(&|it| it.bare_speed), None);
        present().for_each(|(tenant, it)| {
            add(Promise::Speed, tenant, it.speed / it.share(), Some("ranks spin for each other"))
        });
        return figures;
    }
    let has_unmanaged = any(&|it| it.entitlement.is_none());
    let competes = |it: &Outcome| {
        it.saturates()
            && it.limit().is_none()
            && it.priority() == Priority::Normal
            && it.entitlement.is_some()
    };
    let (pool, pool_shares) = (
        sum(&|it| it.busy * f64::from(competes(it))),
        sum(&|it| it.share() * f64::from(competes(it))),
    );
    // With no shim this tenant misses its share, so something has to be taken from the others.
    let is_short = |it: &Outcome| it.bare_speed < it.share();
    for (tenant, it) in present().filter(|(_, it)| it.entitlement.is_some()) {
        let others = || present().filter(move |&(other, _)| other != tenant).map(|(_, it)| it);
        if let Some(limit) = it.limit() {
            add(
                Promise::LimitHolds,
                tenant,
                ratio(it.excess_ns - it.longest_kernel_ns, MILLISECOND),
                None,
            );
            let is_allowed = match has_unmanaged {
                true => limit < it.bare_busy - 0.02 && present().count() == 2,
                false => limit <= it.share() || present().count() == 1,
            };
            if it.saturates() && is_allowed {
                add(Promise::LimitReached, tenant, 100.0 * (limit - it.busy), None);
            }
        }
        if competes(it) && it.share() < pool_shares {
            add(
                Promise::Shares,
                tenant,
                100.0 * (it.busy - pool * it.share() / pool_shares).abs(),
                None,
            );
        }
        if has_unmanaged {
            continue;
        }
        let overlaps = matches!(mix.job_of(tenant).program, Program::Made(it) if it.streams > 1);
        let excuse = (overlaps && it.busy >= 0.95 * it.share())
            .then_some("its streams overlap better alone");
        add(Promise::Speed, tenant, it.speed / it.share(), excuse);
        if it.alone_busy < it.share() {
            let excuse = others().any(is_short).then_some("a neighbour's share needs the time");
            let excuse = it.limit().map(|_| "it has a limit").or(excuse);
            add(Promise::WithinShare, tenant, it.speed / it.bare_speed, excuse);
        }
        if it.limit().is_none()
            && others().count() > 0
            && others().all(|other| other.alone_busy < 0.01)
        {
            let excuse = others()
                .any(|other| other.priority() == Priority::High)
                .then_some("the neighbour has high priority");
            add(Promise::QuietNeighbour, tenant, it.speed, excuse);
        }
        if mix.job_of(tenant).arrives_ns > 0 && it.saturates() {
            let wait_ns = others().map(|other| other.longest_kernel_ns).max().unwrap_or(0)
                + 100 * MILLISECOND;
            add(
                Promise::Newcomer,
                tenant,
                it.early_busy / it.share() + ratio(wait_ns, SECOND),
                None,
            );
        }
    }
    if !any(&|it| it.limit().is_some()) {
        let excuse = any(&|it| is_short(it) && it.alone_busy < 0.95)
            .then_some("the GPU is held through a tenant's pauses");
        add(Promise::Busy, 0, sum(&|it| it.busy) / sum(&|it| it.bare_busy), excuse);
    }
    figures
}
