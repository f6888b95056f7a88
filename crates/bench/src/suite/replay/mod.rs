//! `gpufrac bench --trace`: replays profiler traces as tenants, each alone and then all together.

mod argument;
mod job;
mod render;
mod report;
mod run;

pub use argument::TraceArgument;

use super::report::{SimulatorTiming, stderr_lines};
use super::tenant::Contender;
use super::{Options, Product, Progress, print_json, real_gpu};
use crate::interrupt;
use anyhow::{Context, Result, anyhow, ensure};
use gpufrac_policy::Share;
use gpufrac_sim::Spec;
use job::Job;
use report::{OF_SHARE, Report, RunReport, TenantReport};
use run::{Run, Setup};
use std::collections::btree_map::{BTreeMap, Entry};
use std::io::{self, Write};
use std::path::Path;

/// Three shares of 0.333 leave nothing worth a hog.
const MIN_HOG_SHARE: f64 = 0.005;
const TOO_SLOW: &str = "a tenant finished too few passes to be measured";

/// Each tenant's trace, or nothing for the hog, and its share.
type Cast<'a> = Vec<(Option<&'a Path>, f64)>;

pub fn bench(options: &Options, product: &Product, contenders: &[Contender]) -> Result<()> {
    let cast = cast(options)?;
    interrupt::watch()?;
    let gpu = real_gpu(options, product);
    let (timing, simulated) = (options.timing(), gpu.is_none());
    let mut jobs = BTreeMap::new();
    for &(trace, _) in &cast {
        if let Entry::Vacant(entry) = jobs.entry(trace) {
            let _progress = trace.and_then(|trace| Progress::show(&format!("Reading {trace:?}")));
            let read = |trace| Job::read(trace, simulated.then_some(&timing));
            entry.insert(trace.map_or_else(Job::hog, read)?);
        }
    }

    // Nothing reads what is copied, and moving it would take the host's time.
    let spec = Spec { gpus: 1, timing, max_moved_bytes: 0, ..Spec::default() };
    let setup = Setup { product, spec: simulated.then_some(&spec), window: options.seconds };
    let mut tenants = alone(&setup, &cast, &jobs)?;
    let together: Vec<_> = cast.iter().map(|(trace, share)| (&jobs[trace], *share)).collect();
    let needs_baseline = options.skip_baseline && tenants.iter().any(TenantReport::is_light);
    let mut runs = Vec::new();
    for contender in needs_baseline.then_some(&Contender::NoShim).into_iter().chain(contenders) {
        let _progress = Progress::show(&format!("Together, {:?}", contender.name()));
        let run = setup.run(contender, &together);
        interrupt::check()?;
        runs.push(record(contender, run, &mut tenants));
    }

    let (simulator, seconds) = (SimulatorTiming::from(timing), options.seconds.as_secs_f64());
    let report = Report { gpu, simulated, simulator, seconds, tenants, runs };
    match options.json {
        true => print_json(&report)?,
        false => write!(io::stdout(), "{report}")?,
    }
    Ok(())
}

fn cast(options: &Options) -> Result<Cast<'_>> {
    let billionths: u64 = options.trace.iter().map(|it| u64::from(it.share.billionths())).sum();
    let whole = f64::from(Share::WHOLE.billionths());
    let (total, rest) = (billionths as f64 / whole, (whole - billionths as f64) / whole);
    ensure!(rest >= 0.0, "the shares total {total}, and a GPU has only 1 to give");
    let hog = (rest >= MIN_HOG_SHARE && !options.no_hog).then_some((None, rest));
    let traces = options.trace.iter().map(|it| (Some(it.file.as_path()), it.share.as_f64()));
    Ok(traces.chain(hog).collect())
}

/// Measures each job with the GPU to itself and no shim.
fn alone(
    setup: &Setup,
    cast: &Cast,
    jobs: &BTreeMap<Option<&Path>, Job>,
) -> Result<Vec<TenantReport>> {
    let mut passes_s = BTreeMap::new();
    for (trace, job) in jobs {
        let name = trace.map_or("the hog".into(), |trace| format!("{trace:?}"));
        let _progress = Progress::show(&format!("Alone, {name}"));
        // The hog is steady, so a short look is enough.
        let window = if trace.is_some() { setup.window } else { setup.window / 5 };
        let run = Setup { window, ..*setup }.run(&Contender::NoShim, &[(job, 1.0)]);
        interrupt::check()?;
        let pace = run.and_then(|run| run.paces[0].ok_or_else(|| anyhow!(TOO_SLOW)));
        passes_s.insert(trace, pace.with_context(|| format!("can't run {name} alone"))?.pass_s);
    }
    let reports = cast.iter().map(|(trace, share)| {
        let (job, alone_s) = (&jobs[trace], passes_s[trace]);
        TenantReport {
            trace: trace.map(|trace| trace.to_string_lossy().into()),
            share: *share,
            kernels: job.kernels,
            recorded_s: job.recorded_ns as f64 / 1e9,
            alone_s,
            needs: (job.busy_ns as f64 / 1e9 / alone_s).min(1.0),
            omissions: job.omissions,
            promise: OF_SHARE * share,
            results: Vec::new(),
        }
    });
    Ok(reports.collect())
}

/// Adds a run's result to each tenant's. The run with no shim comes first.
fn record(contender: &Contender, run: Result<Run>, tenants: &mut [TenantReport]) -> RunReport {
    let (Run { paces, stderr }, error) = match run {
        Ok(run) if run.paces.contains(&None) => (run, Some(TOO_SLOW.into())),
        Ok(run) => (run, None),
        Err(error) => {
            (Run { paces: vec![None; tenants.len()], stderr: vec![] }, Some(format!("{error:#}")))
        }
    };
    for (tenant, pace) in tenants.iter_mut().zip(paces) {
        if *contender == Contender::NoShim {
            tenant.heed_baseline(pace);
        }
        tenant.add_result(contender.name(), pace);
    }
    RunReport { contender: contender.name(), error, stderr: stderr_lines(&stderr) }
}
