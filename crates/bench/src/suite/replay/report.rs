//! What a replay found, and whether each tenant's promise was kept.

use super::run::Pace;
use crate::suite::report::{SimulatorTiming, Verdict};
use gpufrac_trace::Omissions;
use serde::Serialize;

/// A tenant is promised this much of its share of its speed alone.
pub const OF_SHARE: f64 = 0.95;
/// One that needs less than its share is also promised this much of its speed with no shim.
pub const OF_NO_SHIM: f64 = 0.97;

#[derive(Serialize)]
pub struct Report {
    /// The real GPU's name, if one was used.
    pub gpu: Option<String>,
    pub simulated: bool,
    pub simulator: SimulatorTiming,
    pub seconds: f64,
    pub tenants: Vec<TenantReport>,
    pub runs: Vec<RunReport>,
}

#[derive(Serialize)]
pub struct TenantReport {
    /// Nothing for the hog.
    pub trace: Option<String>,
    pub share: f64,
    /// These three are for one pass.
    pub kernels: usize,
    pub recorded_s: f64,
    pub alone_s: f64,
    /// The part of the time for which it has a kernel running, alone.
    pub needs: f64,
    pub omissions: Omissions,
    /// The least speed that it should get, as a part of its speed alone.
    pub promise: f64,
    pub results: Vec<Speed>,
}

#[derive(Serialize)]
pub struct Speed {
    pub contender: String,
    /// As a part of its speed alone. Nothing if the run failed or never finished enough passes.
    pub speed: Option<f64>,
    pub passes: u64,
    pub verdict: Verdict,
}

#[derive(Serialize)]
pub struct RunReport {
    pub contender: String,
    pub error: Option<String>,
    pub stderr: Vec<String>,
}

impl TenantReport {
    pub fn is_light(&self) -> bool {
        self.needs < self.share
    }

    pub fn speed(&self, pace: Pace) -> f64 {
        self.alone_s / pace.pass_s
    }

    /// Raises the promise of a tenant that needs less than its share.
    pub fn heed_baseline(&mut self, pace: Option<Pace>) {
        if let Some(pace) = pace.filter(|_| self.is_light()) {
            // Anything above its speed alone is noise.
            self.promise = self.promise.max(OF_NO_SHIM * self.speed(pace).min(1.0));
        }
    }

    pub fn add_result(&mut self, contender: String, pace: Option<Pace>) {
        let speed = pace.map(|pace| self.speed(pace));
        let verdict = match speed {
            Some(speed) if speed >= self.promise => Verdict::Met,
            Some(_) => Verdict::Missed,
            None => Verdict::Failed,
        };
        let passes = pace.map_or(0, |pace| pace.passes);
        self.results.push(Speed { contender, speed, passes, verdict });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tenant_that_needs_less_than_its_share_is_promised_its_speed_with_no_shim() {
        let verdict = |needs| {
            let mut tenant = TenantReport {
                trace: None,
                share: 0.5,
                kernels: 1,
                recorded_s: 0.9,
                alone_s: 0.9,
                needs,
                omissions: Omissions::default(),
                promise: OF_SHARE * 0.5,
                results: Vec::new(),
            };
            tenant.heed_baseline(Some(Pace { pass_s: 1.0, passes: 5 }));
            tenant.add_result("ours".into(), Some(Pace { pass_s: 1.5, passes: 4 }));
            tenant.results[0].verdict
        };
        assert!(verdict(0.4) == Verdict::Missed && verdict(0.6) == Verdict::Met);
    }
}
