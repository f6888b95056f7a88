//! `top`, the metrics, and the files in deploy/ that go with them.

mod crowds;
mod deploy;
mod metrics;
mod places;
mod top;

use gpufrac_bench::load::{Load, Shape};
use gpufrac_tests::{Process, Rig, eventually, gpufrac};
use std::process::Command;

/// Everything that a label, a legend or a shell could trip over.
const ODD_NAME: &str = r#"a"b\n},模型$(x)"#;

fn cli(rig: &Rig, words: &str) -> Command {
    let mut command = rig.bare(gpufrac());
    command.args(words.split_whitespace());
    command
}

/// A process of a tenant, with a context and not yet launching.
fn load(rig: &Rig, settings: &str) -> Load {
    let mut command = rig.tenant(gpufrac(), settings);
    let mut load = Load::spawn(&mut command, &Shape::saturating(5_000_000)).unwrap();
    load.ready().unwrap();
    load
}

fn daemon_command(rig: &Rig, listen: &str, config: &str) -> Command {
    let path = rig.dir().join("daemon.toml");
    std::fs::write(&path, format!("metrics.listen = '{listen}'\n{config}")).unwrap();
    let mut command = cli(rig, "daemon --config");
    command.arg(path);
    command
}

struct Daemon {
    process: Process,
    /// The host and port of its metrics.
    address: String,
}

impl Daemon {
    fn start(rig: &Rig, config: &str) -> Self {
        let process = Process::start(&mut daemon_command(rig, "127.0.0.1:0", config));
        let log =
            eventually("the daemon", || Some(process.stderr()).filter(|s| s.contains("serving")));
        let url = log.split_once("metrics at http://").expect(&log).1;
        Self { address: url.split_once('/').unwrap().0.into(), process }
    }

    fn get(&self, path: &str) -> minreq::Response {
        minreq::get(format!("http://{}{path}", self.address)).with_timeout(120).send().unwrap()
    }

    fn scrape(&self) -> Scrape {
        Scrape(self.get("/metrics").as_str().unwrap().into())
    }
}

struct Scrape(String);

impl Scrape {
    /// The values of the series of `gpufrac_NAME` that have `label`.
    fn all(&self, name: &str, label: &str) -> Vec<f64> {
        let prefix = format!("gpufrac_{name}{{");
        let series =
            self.0.lines().filter(|line| line.starts_with(&prefix) && line.contains(label));
        series.map(|line| line.rsplit_once(' ').unwrap().1.parse().unwrap()).collect()
    }

    #[track_caller]
    fn one(&self, name: &str, label: &str) -> f64 {
        let [value] = self.all(name, label)[..] else { panic!("{name} {label}:\n{}", self.0) };
        value
    }
}
