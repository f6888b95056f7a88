//! `gpufrac bench`: runs each row with no shim, with ours and with any peer.

mod chart;
mod crowd;
mod finding;
mod lab;
mod options;
mod outcome;
mod replay;
mod report;
mod rows;
mod stage;
mod tenant;
mod timings;

pub use options::Options;

use crate::interrupt;
use anyhow::{Context, Result, bail, ensure};
use chart::Chart;
use gpufrac_sim::DIR_VARIABLE;
use lab::Lab;
use report::{Cell, Report, RowReport, SimulatorTiming};
use rows::Row;
use serde_json::json;
use stage::Stage;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use tenant::{Contender, Tenant};

/// Where the built files are.
pub struct Product {
    /// The `gpufrac` binary, whose `load` command the benchmark runs.
    pub program: PathBuf,
    pub shim: PathBuf,
    pub simulator_dir: PathBuf,
}

/// A target that is missed, or a row that can't run, is a result and not an error.
pub fn bench(options: &Options, product: &Product) -> Result<()> {
    let mut rows = rows::select(&options.only, options.tenants)?;
    // Scripts run what the JSON lists.
    let is_for_people = options.list && !options.json;
    rows.retain(|row| !row.is_on_request || !options.only.is_empty() || is_for_people);
    if options.list {
        return list(&rows, options.json);
    }
    if let Some(user) = gpufrac_settings::read_settings().ok().and_then(|settings| settings.user) {
        bail!(
            "every program of yours on this machine is held to tenant {}, so bench can't set up \
             its own; run it as root or on another machine",
            user.name
        );
    }
    let contenders = contenders(options, product)?;
    if !options.trace.is_empty() {
        return replay::bench(options, product, &contenders);
    }
    // Opened now, so that a bad path costs no run, and emptied only when there is a chart.
    let open = |path: &Path| {
        let file = File::options().append(true).create(true).open(path);
        file.with_context(|| format!("can't write {path:?}"))
    };
    let svg = options.svg.as_deref().map(open).transpose()?;
    interrupt::watch()?;

    let lab = Lab::new(product, options.timing());
    let (gpu, simulator) = (real_gpu(options, product), SimulatorTiming::from(lab.timing));
    let mut report =
        Report { gpu, simulator, seconds: options.seconds.as_secs_f64(), rows: vec![] };
    if options.timings {
        return print_timings(&lab, &report, options);
    }

    let mut stdout = io::stdout();
    if !options.json {
        writeln!(stdout, "{}", report.heading())?;
    }
    for (done, row) in rows.iter().enumerate() {
        let simulated = report.gpu.is_none() || row.needs_simulator;
        let takes_part = |it: &&Contender| !row.is_ours_only || matches!(it, Contender::Ours(_));
        let results = contenders.iter().filter(takes_part).map(|contender| {
            let name = contender.name();
            let _progress =
                Progress::show(&format!("[{}/{}] {}, {name:?}", done + 1, rows.len(), row.name));
            let trial = lab.trial(contender, simulated, options.seconds.mul_f64(row.stretch));
            let result = interrupt::check().and_then(|()| (row.measure)(&trial));
            Cell::new(name, result, &trial.stderr.borrow())
        });
        let (name, about, results) = (row.name.clone(), row.about.clone(), results.collect());
        if interrupt::check().is_err() {
            break;
        }
        let finished = RowReport { name, about, simulated, results };
        if !options.json {
            writeln!(stdout, "{finished}")?;
        } else if !io::stderr().is_terminal() {
            eprintln!("[{}/{}] {}", done + 1, rows.len(), row.name);
        }
        report.rows.push(finished);
    }
    match options.json {
        true => print_json(&report)?,
        false => write!(stdout, "{}", report.summary(&contenders))?,
    }
    interrupt::check()?;
    svg.map_or(Ok(()), |file| draw(file, &lab, &contenders, &report, options))
}

fn list(rows: &[Row], json: bool) -> Result<()> {
    if json {
        let entry = |Row { name, about, needs_simulator, .. }: &Row| json!({"name": name, "about": about, "needs_simulator": needs_simulator});
        return print_json(&Vec::from_iter(rows.iter().map(entry)));
    }
    for Row { name, about, needs_simulator, is_on_request, .. } in rows {
        let place = if *needs_simulator { " (always simulated)" } else { "" };
        let when = if *is_on_request { " (only with --only)" } else { "" };
        writeln!(io::stdout(), "{name:26} {about}{place}{when}")?;
    }
    Ok(())
}

fn contenders(options: &Options, product: &Product) -> Result<Vec<Contender>> {
    let mut contenders = Vec::from_iter((!options.skip_baseline).then_some(Contender::NoShim));
    contenders.push(Contender::Ours(preloadable(&product.shim)?));
    for peer in &options.peer {
        contenders.push(Contender::Peer(preloadable(peer)?));
    }
    Ok(contenders)
}

/// The loader would skip a library that it can't find, and the run would measure no shim at all.
fn preloadable(library: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(library)?;
    let mut magic = [0; 4];
    let read = File::open(&path).and_then(|mut file| io::Read::read_exact(&mut file, &mut magic));
    read.with_context(|| format!("can't read the library {path:?}"))?;
    ensure!(magic == *b"\x7fELF", "{path:?} is not a shared library");
    ensure!(
        !path.to_string_lossy().contains([' ', ':', '$']),
        "LD_PRELOAD can't take {path:?}, which has a space, a colon or a $; move the library"
    );
    Ok(path)
}

/// The name of the first real GPU, if it is wanted and a load can run on it.
fn real_gpu(options: &Options, product: &Product) -> Option<String> {
    if options.wants_simulator() {
        return None;
    }
    let name = || {
        ensure!(std::env::var_os(DIR_VARIABLE).is_none(), "{DIR_VARIABLE} is set");
        let mut stage = Stage::new(product, &Contender::NoShim, None)?;
        stage.add(&[Tenant::hog(1.0)])?;
        anyhow::Ok(stage.load(0).ready()?.gpu_name.clone())
    };
    let why = "No real GPU, so using the simulated one. Trying one gave";
    name().inspect_err(|error| eprintln!("{why}: {error:#}")).ok()
}

fn print_timings(lab: &Lab, report: &Report, options: &Options) -> Result<()> {
    let trial = lab.trial(&Contender::NoShim, report.gpu.is_none(), options.seconds);
    let readings = timings::measure(&trial)?;
    if options.json {
        return print_json(&json!({"gpu": report.gpu, "timings": readings}));
    }
    writeln!(io::stdout(), "Measured on {}", place(report.gpu.as_deref()))?;
    readings.iter().try_for_each(|reading| Ok(writeln!(io::stdout(), "{reading}")?))
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

fn draw(
    mut file: File,
    lab: &Lab,
    contenders: &[Contender],
    report: &Report,
    options: &Options,
) -> Result<()> {
    let panels = contenders.iter().map(|contender| {
        let trial = lab.trial(contender, report.gpu.is_none(), options.seconds);
        Ok((contender.name(), trial.run(&rows::unlike_tenants())?))
    });
    let panels = panels.collect::<Result<_>>()?;
    let chart =
        Chart { place: place(report.gpu.as_deref()), tenants: &rows::UNLIKE_LEGEND, panels };
    let written = file.set_len(0).and_then(|()| file.write_all(chart.to_string().as_bytes()));
    written.context("can't write the chart")
}

fn place(gpu: Option<&str>) -> String {
    gpu.map_or("the simulated GPU".into(), |name| format!("a real {name}"))
}

/// A line on a terminal that says what is running, and goes when that ends.
struct Progress;

impl Progress {
    fn show(text: &str) -> Option<Self> {
        io::stderr().is_terminal().then(|| {
            eprint!("{text}");
            Self
        })
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        eprint!("\r\x1b[K");
    }
}
