//! What the daemon and the commands cost on a full machine.

use super::{MS, Row, times};
use crate::interrupt;
use crate::stats::percentile;
use crate::suite::crowd::{Crowd, GPUS, PROCESSES_EACH, Size, output};
use crate::suite::finding::{Figure, Finding};
use crate::suite::lab::Trial;
use anyhow::{Context, Result, anyhow, ensure};
use procfs::process::Process;
use std::cell::OnceCell;
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

const ROUNDS: usize = 21;
/// On a machine ten times the size.
const MAX_GROWTH: f64 = 12.0;
/// The daemon is watched for 15 s by default, with one scrape in that time, as is usual.
const STRETCH: f64 = 10.0;
/// An idle process is watched for this many times as long: a minute, which is how long it sleeps.
const IDLE_WINDOWS: u32 = 4;

struct Costs {
    daemon_mib: f64,
    daemon_cores: f64,
    process_mib: f64,
    wakeups_a_minute: f64,
    status_ms: Vec<f64>,
    scrape_ms: Vec<f64>,
    run_ms: Vec<f64>,
}

/// One size of machine. Gathering its crowd takes longest, so the rows share one.
struct Scale {
    factor: u8,
    size: Size,
    costs: OnceCell<Result<Costs>>,
}

impl Scale {
    fn new(factor: u8, tenants: usize) -> Rc<Self> {
        let (gpus, tenants) = (GPUS * usize::from(factor), tenants * usize::from(factor));
        let size = Size { gpus, tenants, kernel_ns: 20 * MS };
        Rc::new(Self { factor, size, costs: OnceCell::new() })
    }

    fn costs(&self, trial: &Trial) -> Result<&Costs> {
        let costs = self.costs.get_or_init(|| measure(trial, self.size));
        costs.as_ref().map_err(|error| anyhow!("{error:#}"))
    }
}

/// The usual size, and on request ten times that.
pub fn rows(tenants: usize) -> Vec<Row> {
    let (usual, tenfold) = (Scale::new(1, tenants), Scale::new(10, tenants));
    let (mut rows, mut larger) = (group("scale", &usual), group("tenfold", &tenfold));
    let growth = move |trial: &Trial| {
        let (small, large) = (usual.costs(trial)?, tenfold.costs(trial)?);
        let figure = |name, of: fn(&Costs) -> &[f64]| {
            let median = |costs| percentile(of(costs), 50).unwrap_or(f64::NAN);
            Figure::new(name, median(large) / median(small)).at_most(MAX_GROWTH)
        };
        Ok(Finding::new(vec![
            figure("times for `status`", |costs| &costs.status_ms),
            figure("times for `run`", |costs| &costs.run_ms),
        ]))
    };
    let about = "how much longer the commands take on a machine ten times the size";
    larger
        .push(Row::new("tenfold-growth", about, growth).ours_only().simulated().stretched(STRETCH));
    rows.extend(larger.into_iter().map(Row::on_request));
    rows
}

/// Costs may grow in step with the machine, and no faster.
fn group(prefix: &str, scale: &Rc<Scale>) -> Vec<Row> {
    let Size { gpus, tenants, .. } = scale.size;
    let row = |name, about: &str, figures: fn(&Costs, f64) -> Vec<Figure>| {
        let scale = Rc::clone(scale);
        let processes = tenants * PROCESSES_EACH;
        let about = format!("{about}, with {gpus} GPUs, {tenants} tenants, {processes} processes");
        let find = move |trial: &Trial| {
            Ok(Finding::new(figures(scale.costs(trial)?, scale.factor.into())))
        };
        Row::new(format!("{prefix}-{name}"), about, find).ours_only().simulated().stretched(STRETCH)
    };
    vec![
        row("daemon", "the daemon's memory and CPU", |costs, factor| {
            vec![
                Figure::new("MiB at peak", costs.daemon_mib).at_most(20.0 * factor),
                Figure::new("% of a core", 100.0 * costs.daemon_cores).at_most(factor),
            ]
        }),
        row(
            "process",
            "an idle process's memory, with the simulator's, and wake-ups",
            |costs, _| {
                vec![
                    Figure::new("MiB", costs.process_mib),
                    Figure::new("wake-ups a minute", costs.wakeups_a_minute),
                ]
            },
        ),
        row("status", "the time of `status`", |it, factor| times(&it.status_ms, 50.0 * factor)),
        row("scrape", "the time of a scrape", |it, factor| times(&it.scrape_ms, 50.0 * factor)),
        row("run", "the time that `run` adds", |it, factor| times(&it.run_ms, 20.0 * factor)),
    ]
}

fn measure(trial: &Trial, size: Size) -> Result<Costs> {
    let crowd = Crowd::gather(trial.lab, size)?;
    let pid = crowd.daemon_pid();
    // Until the daemon has seen every tenant twice.
    interrupt::sleep(Duration::from_millis(4500))?;
    check_status(&crowd)?;

    let (began, cpu_before) = (Instant::now(), cpu_time(pid)?);
    scrape(&crowd)?;
    interrupt::sleep(trial.window)?;
    let daemon_cores = (cpu_time(pid)? - cpu_before).div_duration_f64(began.elapsed());

    // It has fallen asleep by now, and the jobs below shouldn't wake it.
    let (idle_since, wakeups_before) = (Instant::now(), wakeups(crowd.newest_pid())?);
    let [mut status_ms, mut scrape_ms, mut run_ms] = [const { Vec::new() }; 3];
    // Over the whole window, since a shared host's speed changes from one second to the next.
    while run_ms.is_empty() || idle_since.elapsed() < IDLE_WINDOWS * trial.window {
        status_ms.extend(rounds(|| time_ms(|| output(&mut crowd.stage.gpufrac("status"))))?);
        scrape_ms.extend(rounds(|| time_ms(|| scrape(&crowd)))?);
        run_ms.extend(rounds(|| {
            let mut admitted = crowd.stage.gpufrac("run --memory 256MiB --compute 1/200 -- true");
            Ok(time_ms(|| output(&mut admitted))? - time_ms(|| output(&mut Command::new("true")))?)
        })?);
    }
    let woken = wakeups(crowd.newest_pid())?.saturating_sub(wakeups_before);
    let wakeups_a_minute = woken as f64 * 60.0 / idle_since.elapsed().as_secs_f64();
    let status = |pid: u32| Process::new(pid.cast_signed())?.status();
    let mib = |kib: Option<u64>| {
        kib.context("the kernel hides a process's memory").map(|kib| kib as f64 / 1024.0)
    };
    let (daemon_mib, process_mib) =
        (mib(status(pid)?.vmhwm)?, mib(status(crowd.newest_pid())?.rssanon)?);
    Ok(Costs {
        daemon_mib,
        daemon_cores,
        process_mib,
        wakeups_a_minute,
        status_ms,
        scrape_ms,
        run_ms,
    })
}

/// How often the process's threads have gone back to waiting.
fn wakeups(pid: u32) -> Result<u64> {
    let threads = Process::new(pid.cast_signed())?.tasks()?;
    threads.map(|thread| Ok(thread?.status()?.voluntary_ctxt_switches.unwrap_or(0))).sum()
}

fn rounds(mut round: impl FnMut() -> Result<f64>) -> Result<Vec<f64>> {
    (0..ROUNDS)
        .map(|_| interrupt::sleep(Duration::from_millis(50)).and_then(|()| round()))
        .collect()
}

fn time_ms(action: impl FnOnce() -> Result<String>) -> Result<f64> {
    let began = Instant::now();
    action()?;
    Ok(began.elapsed().as_secs_f64() * 1e3)
}

/// A quick answer that left something out would not count.
fn check_status(crowd: &Crowd) -> Result<()> {
    let status: serde_json::Value =
        serde_json::from_str(&output(&mut crowd.stage.gpufrac("status --json"))?)?;
    let gpus = status["gpus"].as_array().into_iter().flatten();
    let whole = gpus.flat_map(|gpu| gpu["tenants"].as_array()).flatten().filter(|tenant| {
        let processes = tenant["processes"].as_array().map(Vec::len);
        tenant["received_share"].is_number() && processes == Some(PROCESSES_EACH)
    });
    let shown = whole.count();
    ensure!(shown == crowd.tenants, "status shows {shown} of {} tenants in full", crowd.tenants);
    Ok(())
}

fn scrape(crowd: &Crowd) -> Result<String> {
    let text = minreq::get(&crowd.metrics_url).with_timeout(10).send()?.as_str()?.to_owned();
    let series = text.lines().filter(|line| line.starts_with("gpufrac_tenant_processes{"));
    let shown = series.filter(|line| line.contains(&format!("}} {PROCESSES_EACH}"))).count();
    ensure!(shown == crowd.tenants, "a scrape shows {shown} of {} tenants", crowd.tenants);
    Ok(text)
}

/// Of all its threads, those that have ended too. `/proc` has only 10 ms ticks, and `rustix` lacks
/// another process's clock.
fn cpu_time(pid: u32) -> Result<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes one value, of the type that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid.cast_signed(), &raw mut clock) == 0
            && libc::clock_gettime(clock, &raw mut time) == 0
    };
    ensure!(is_read, "can't read the daemon's CPU time");
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
}
