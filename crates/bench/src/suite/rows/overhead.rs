//! What the shim itself costs, in time and memory.
//!
//! A few nanoseconds would be lost in a real call, so calls are timed on a simulated driver that
//! charges nothing for them. "No shim" is then compared with itself, which shows the noise.

use super::{MS, Row, US};
use crate::interrupt;
use crate::load::{Probe, Rest, Shape, Wait};
use crate::stats::{median, percentile};
use crate::suite::finding::{Figure, Finding};
use crate::suite::lab::Trial;
use crate::suite::stage::Stage;
use crate::suite::tenant::{Contender, Settings, Tenant};
use anyhow::{Context, Result, ensure};
use gpufrac_sim::{NVML_LIBRARY, Spec, Timing};
use procfs::process::{MMapPath, MemoryMap, Process};
use rustix::thread::{CpuSet, Pid, sched_getcpu, sched_setaffinity};
use std::process::Stdio;
use std::time::Instant;

/// Where a process's code lands in memory moves its speed, so several are compared.
const PROCESS_PAIRS: usize = 7;
const ROUNDS: usize = 25;
/// Long enough to take in whatever a shim does once in so many launches.
const LAUNCHES: u32 = 2048;
const LAUNCH: Probe = Probe::LaunchCpuNs { batch: LAUNCHES };
const NEW_SHAPES: Probe = Probe::NewShapeLaunchCpuNs { batch: LAUNCHES };
const ALL_STREAMS: Probe = Probe::StreamsLaunchCpuNs { batch: LAUNCHES, live: 2000, used: 2000 };
const ONE_STREAM: Probe = Probe::StreamsLaunchCpuNs { batch: LAUNCHES, live: 2000, used: 1 };
const RECORD: Probe = Probe::RecordCpuNs { batch: LAUNCHES, timed: true };
const ALLOCATIONS: u32 = 100;
const NEW_SIZES: Probe = Probe::NewSizeAllocationCpuNs { batch: ALLOCATIONS };
const POOL: Probe = Probe::PoolAllocationCpuNs { batch: ALLOCATIONS };
/// The gate costs too little for medians of a few long batches to show.
const GATE_TRIOS: usize = 21;
const GATE_ROUNDS: usize = 400;
const GATE_LAUNCH: Probe = Probe::LaunchCpuNs { batch: 512 };
const MAX_ALLOCATION_NS: f64 = 300.0;

pub fn rows() -> Vec<Row> {
    simulated_rows().into_iter().map(Row::simulated).chain(cpu_rows()).collect()
}

fn simulated_rows() -> Vec<Row> {
    let alone = |name, about, probe| Row::new(name, about, move |it| launch(it, probe, false));
    let metered = |name, about, probe| Row::new(name, about, move |it| launch(it, probe, true));
    let blocks = |name, about, live| Row::new(name, about, move |it| allocation(it, live));
    let changing =
        |name, about, probe| Row::new(name, about, move |it| changing_allocation(it, probe));
    vec![
        alone("launch-alone", "time added to a launch, alone on the GPU", LAUNCH),
        alone("launch-shapes-alone", "the same with a new grid each time", NEW_SHAPES),
        alone("launch-streams-alone", "the same going round 2,000 streams", ALL_STREAMS),
        alone("launch-one-stream-alone", "the same on one of 2,000 streams", ONE_STREAM),
        metered("launch-metered", "time added to a launch, beside an active tenant", LAUNCH),
        metered("launch-shapes-metered", "the same with a new grid each time", NEW_SHAPES),
        metered("launch-streams-metered", "the same going round 2,000 streams", ALL_STREAMS),
        metered("launch-one-stream-metered", "the same on one of 2,000 streams", ONE_STREAM),
        Row::new("launch-events", "events added to 20 µs kernels, beside a hog", events),
        blocks("allocation-few", "time added to an allocation and its free", 10),
        blocks("allocation-many", "the same with 100,000 live blocks", 100_000),
        changing("allocation-sizes", "the same with a new size each time", NEW_SIZES),
        changing("allocation-pool", "the same in a stream, with a launch of a new grid", POOL),
        Row::new("start-up", "time added to a process that never uses CUDA", start_up),
        Row::new("resident", "memory added to a process that does, NVML's aside", resident),
    ]
}

fn cpu_rows() -> [Row; 3] {
    let row = |name, about, tenants: [Tenant; 2], at_most| {
        Row::new(name, about, move |trial| cpu(trial, &tenants, at_most))
    };
    let rest = Rest::Sleep { ns: 3_600_000 * MS };
    let once = Shape { burst: 20, wait: Wait::Never, rest, ..Shape::default() };
    let idle = [with_quota(0.5, once), Tenant::hog(0.5)];
    let waiting = [with_quota(0.02, Shape::saturating(20 * MS)), Tenant::hog(0.98)];
    let running = [with_quota(0.5, Shape::default()), Tenant::hog(0.5)];
    [
        row("cpu-idle", "CPU added to a tenant that has gone idle beside a hog", idle, Some(0.1)),
        row(
            "cpu-waiting",
            "CPU added to a 0.02 tenant that mostly waits for a hog",
            waiting,
            Some(0.1),
        ),
        row("cpu-running", "CPU added to one of two hogs", running, None),
    ]
}

fn with_quota(share: f64, shape: Shape) -> Tenant {
    let settings = Settings { share: Some(share), quota_mib: Some(4096), ..Settings::default() };
    Tenant::new(settings, shape)
}

/// The first tenant launches only when probed. The second, if any, launches every millisecond.
fn probed_tenants(with_neighbour: bool) -> Vec<Tenant> {
    let probed = Tenant { idle: true, ..with_quota(0.5, Shape::default()) };
    let ticking = Shape { rest: Rest::Sleep { ns: MS }, ..Shape::launch_bound(0, 0) };
    [probed].into_iter().chain(with_neighbour.then(|| Tenant::sharing(0.5, ticking))).collect()
}

/// The tenants, launching on a machine whose calls are free.
fn free_stage<'a>(
    trial: &Trial<'a>,
    contender: &'a Contender,
    tenants: &[Tenant],
) -> Result<Stage<'a>> {
    // A swappable tenant would wait half a second for its trial.
    let timing = Timing { context_switch_ns: 0, ..Timing::FREE }.with_faster_swaps(1000);
    let spec = Spec { timing, ..Spec::default() };
    let mut stage = Stage::new(trial.lab.product, contender, Some(&spec))?;
    stage.add(tenants)?;
    stage.go().map(|()| stage)
}

/// Two such machines: one with no shim, and one with the contender.
fn pair<'a>(trial: &Trial<'a>, tenants: &[Tenant]) -> Result<[Stage<'a>; 2]> {
    let start = |contender| free_stage(trial, contender, tenants);
    Ok([start(&Contender::NoShim)?, start(trial.contender)?])
}

/// The time with no shim, and what the contender adds to it.
///
/// Batches are compared with their neighbours, and each side goes first as often as second, so
/// that a slow spell on the host cancels out.
fn bare_and_added_ns(
    stages: &mut [Stage; 2],
    mut batch_ns: impl FnMut(&mut Stage) -> Result<f64>,
) -> Result<[f64; 2]> {
    let (mut bare_ns, mut added_ns) = (vec![], vec![]);
    for _ in 0..ROUNDS {
        interrupt::check()?;
        let mut means_ns = [0.0; 2];
        for side in [0, 1, 1, 0] {
            means_ns[side] += batch_ns(&mut stages[side])? / 2.0;
        }
        bare_ns.push(means_ns[0]);
        added_ns.push(means_ns[1] - means_ns[0]);
    }
    Ok([bare_ns, added_ns].map(median))
}

/// Cores differ in speed by more than a shim adds, so the probing threads are all put on one.
fn share_a_core(stages: &mut [Stage]) -> Result<()> {
    let mut cores = CpuSet::new();
    cores.set(sched_getcpu());
    for stage in stages {
        let pid = Pid::from_raw(stage.load(0).pid().cast_signed());
        sched_setaffinity(pid, &cores).context("can't choose a load's core")?;
    }
    Ok(())
}

/// The median of each figure over several pairs of processes.
fn medians<const N: usize>(
    trial: &Trial,
    tenants: &[Tenant],
    measure: impl Fn(&mut [Stage; 2]) -> Result<[f64; N]>,
) -> Result<[f64; N]> {
    let measure_a_pair = |_| {
        let mut stages = pair(trial, tenants)?;
        share_a_core(&mut stages)?;
        let figures = measure(&mut stages);
        trial.stderr.borrow_mut().extend(stages[1].stderr());
        figures
    };
    let all = (0..PROCESS_PAIRS).map(measure_a_pair).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|figure| median(all.iter().map(|figures| figures[figure]))))
}

fn launch(trial: &Trial, probe: Probe, with_neighbour: bool) -> Result<Finding> {
    let [bare_ns, added_ns, events, net_ns] =
        medians(trial, &probed_tenants(with_neighbour), |stages| {
            // The median leaves the first batch out, so its events must not be subtracted.
            stages[1].load(0).probe(probe)?;
            let before = events_and_kernels(&stages[1])?;
            let [bare_ns, added_ns] =
                bare_and_added_ns(stages, |stage| stage.load(0).probe(probe))?;
            let after = events_and_kernels(&stages[1])?;
            let events = (after.0 - before.0) as f64 / (after.1 - before.1) as f64;
            let [record_ns, _] = bare_and_added_ns(stages, |stage| stage.load(0).probe(RECORD))?;
            Ok([bare_ns, added_ns, events, added_ns - events * record_ns])
        })?;
    let figures = [
        Figure::new("ns added", net_ns).at_most(if with_neighbour { 25.0 } else { 10.0 }),
        Figure::new("events per 16 launches", 16.0 * events).at_most(1.0),
        Figure::new("ns added with its events", added_ns),
        Figure::new("ns with no shim", bare_ns),
    ];
    Ok(Finding::new(figures))
}

/// What being swappable adds to a launch. A second tenant without swap shows the noise.
///
/// The host can only slow a batch down, so each process counts with its fastest batches.
pub fn gate(trial: &Trial) -> Result<Finding> {
    let start = |swap| {
        let settings = Settings { swap, quota_mib: Some(4096), ..Settings::default() };
        let probed = Tenant { idle: true, ..Tenant::new(settings, Shape::default()) };
        free_stage(trial, trial.contender, &[probed])
    };
    let measure_a_trio = |trio: usize| {
        // A process's place in the order moves its speed by as much as the gate does.
        let shift = trio % 3;
        let [first, second, third] = [0, 1, 2].map(|place| start(place == (shift + 1) % 3));
        let mut stages = [first?, second?, third?];
        share_a_core(&mut stages)?;
        let mut batches_ns = [const { Vec::new() }; 3];
        for _ in 0..GATE_ROUNDS {
            interrupt::check()?;
            for (stage, batches_ns) in stages.iter_mut().zip(&mut batches_ns) {
                batches_ns.push(stage.load(0).probe(GATE_LAUNCH)?);
            }
        }
        stages.rotate_left(shift);
        batches_ns.rotate_left(shift);
        trial.stderr.borrow_mut().extend(stages[1].stderr());
        Ok(batches_ns.map(|all| percentile(&all, 5).unwrap_or(f64::NAN)))
    };
    let trios = (0..GATE_TRIOS).map(measure_a_trio).collect::<Result<Vec<_>>>()?;
    let beyond_the_first = |side: usize| median(trios.iter().map(|ns| ns[side] - ns[0]));
    Ok(Finding::new([
        Figure::new("ns added", beyond_the_first(1)).at_most(2.0),
        Figure::new("ns between two without swap", beyond_the_first(2)),
        Figure::new("ns without swap", median(trios.iter().map(|ns| ns[0]))),
    ]))
}

fn events_and_kernels(stage: &Stage) -> Result<(u64, u64)> {
    let usage = stage.usages().context("no record")?.1[0][0];
    Ok((usage.timed_events + usage.untimed_events, usage.kernels))
}

fn events(trial: &Trial) -> Result<Finding> {
    let eventless = Shape { wait: Wait::Never, ..Shape::saturating(20 * US) };
    let outcome = trial.run(&[Tenant::sharing(0.5, eventless), Tenant::hog(0.5)])?;
    let events = outcome.tenants[0].events_per_s / outcome.tenants[0].kernels_per_s;
    Ok(outcome.finding([Figure::new("events per 16 launches", 16.0 * events).at_most(1.0)]))
}

fn allocation(trial: &Trial, live_blocks: usize) -> Result<Finding> {
    let [small_ns, large_ns, bare_ns] = medians(trial, &probed_tenants(false), |stages| {
        for stage in stages.iter_mut() {
            // In parts, because some shims slow down enough to seem hung.
            for _ in 0..10 {
                interrupt::check()?;
                ensure!(!stage.load(0).fill(512, live_blocks / 10)?.refused, "a block was refused");
            }
        }
        let mut time = |bytes| {
            bare_and_added_ns(stages, |stage| {
                stage.load(0).probe(Probe::AllocationCpuNs { batch: ALLOCATIONS, bytes })
            })
        };
        let (small, large) = (time(512)?, time(4 << 20)?);
        Ok([small[1], large[1], large[0]])
    })?;
    let figures = [
        Figure::new("ns added at 512 B", small_ns).at_most(MAX_ALLOCATION_NS),
        Figure::new("ns added at 4 MiB", large_ns).at_most(MAX_ALLOCATION_NS),
        Figure::new("ns at 4 MiB with no shim", bare_ns),
    ];
    Ok(Finding::new(figures))
}

fn changing_allocation(trial: &Trial, probe: Probe) -> Result<Finding> {
    let [bare_ns, added_ns] = medians(trial, &probed_tenants(false), |stages| {
        bare_and_added_ns(stages, |stage| stage.load(0).probe(probe))
    })?;
    let figures = [
        Figure::new("ns added", added_ns).at_most(MAX_ALLOCATION_NS),
        Figure::new("ns with no shim", bare_ns),
    ];
    Ok(Finding::new(figures))
}

fn start_up(trial: &Trial) -> Result<Finding> {
    let tenant = with_quota(0.5, Shape::default());
    let [_, added_ns] = bare_and_added_ns(&mut pair(trial, &[])?, |stage| {
        let mut command = stage.command("true", tenant.settings);
        let began = Instant::now();
        let status = command.stdout(Stdio::null()).stderr(Stdio::null()).status()?;
        ensure!(status.success(), "`true` ended with {status}");
        Ok(began.elapsed().as_secs_f64() * 1e9)
    })?;
    Ok(Finding::new([Figure::new("ms added", added_ns / 1e6).at_most(1.0)]))
}

fn resident(trial: &Trial) -> Result<Finding> {
    let tenants = [with_quota(0.5, Shape::saturating(100 * US)), Tenant::hog(0.5)];
    let mut stages = pair(trial, &tenants)?;
    for stage in &mut stages {
        stage.load(0).fill(4 << 20, 100)?;
    }
    interrupt::sleep(trial.window / 3)?;
    let [bare, shimmed] = stages.each_mut().map(|stage| resident_mib(stage.load(0).pid()));
    Ok(Finding::new([Figure::new("MiB added", shimmed? - bare?).at_most(4.0)]))
}

/// Leaves out NVML, and the simulated machine, which NVML maps a second time.
fn resident_mib(pid: u32) -> Result<f64> {
    let counts = |map: &MemoryMap| !matches!(&map.pathname, MMapPath::Path(path) if path.ends_with(NVML_LIBRARY) || path.ends_with("driver/machine"));
    let maps = Process::new(pid.cast_signed())?.smaps()?;
    let bytes =
        maps.iter().filter(|map| counts(map)).filter_map(|map| map.extension.map.get("Rss"));
    Ok(bytes.sum::<u64>() as f64 / f64::from(1 << 20))
}

/// With no shim a tenant may get more of the GPU, so that run's CPU is scaled to the same work.
fn cpu(trial: &Trial, tenants: &[Tenant], at_most: Option<f64>) -> Result<Finding> {
    let (bare, outcome) = (trial.run_with_no_shim(tenants)?, trial.run(tenants)?);
    let work = if bare.share(0) > 1e-3 { outcome.share(0) / bare.share(0) } else { 1.0 };
    let (used, expected) = (outcome.tenants[0].cpu_cores, bare.tenants[0].cpu_cores * work);
    let figures = [
        Figure { at_most, ..Figure::new("% of a core added", 100.0 * (used - expected)) },
        Figure::new("% of a core in all", 100.0 * used),
    ];
    Ok(outcome.finding(figures))
}
