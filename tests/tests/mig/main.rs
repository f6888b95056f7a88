//! MIG and power limits, always on simulated cards.

mod commands;
mod configmaps;
mod daemon;
mod failures;
mod grants;
mod layouts;
mod power;
mod tenants;

use gpufrac_tests::{Finished, Process, Rig, eventually, gpufrac};
use serde_json::Value;
use std::path::PathBuf;
use std::process::Command;

/// A machine, and the commands that run on it.
struct Host {
    rig: Rig,
}

/// A program with a context on the first device that it sees.
struct Job {
    process: Process,
    total_mib: u64,
    uuid_hex: String,
}

impl Host {
    /// Such as `2xA30`.
    fn new(gpus: &str) -> Self {
        Self { rig: Rig::new(&gpus.parse().unwrap()) }
    }

    fn with_instances(gpus: &str, profiles: &str) -> Self {
        let host = Self::new(gpus);
        host.ok("mig enable");
        host.ok(&format!("mig create {profiles}"));
        host
    }

    /// Runs in the scratch folder, where [`Self::write`] puts files.
    fn command(&self, words: &str) -> Command {
        let mut command = self.rig.bare(gpufrac());
        command.args(words.split_whitespace()).current_dir(self.rig.dir());
        command
    }

    fn run(&self, words: &str) -> Finished {
        Process::run(&mut self.command(words))
    }

    #[track_caller]
    fn ok(&self, words: &str) -> String {
        self.run(words).succeeded().stdout
    }

    #[track_caller]
    fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{words} --json"))).unwrap()
    }

    /// It exits with 1, says `wanted`, and leaves every device as it was. Returns all that it said.
    #[track_caller]
    fn refused(&self, words: &str, wanted: &str) -> String {
        let before = self.rig.machine.record().instances;
        let finished = self.run(words);
        assert_eq!(finished.status.code(), Some(1), "{finished:?}");
        assert!(finished.stderr.contains(wanted), "{finished:?}");
        assert_eq!(self.rig.machine.record().instances, before);
        finished.stderr
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.rig.dir().join(name);
        std::fs::write(&path, text).unwrap();
        path
    }

    /// A layout file whose one config gives every GPU these devices, written as `1g.6gb: 2`.
    fn write_layout(&self, name: &str, devices: &str) -> PathBuf {
        let entry = format!("{{devices: all, mig-enabled: true, mig-devices: {{{devices}}}}}");
        self.write(name, &format!("version: v1\nmig-configs:\n  only:\n  - {entry}\n"))
    }

    /// What the simulator has on a GPU: `off`, or its GPU instances, with the widths of their
    /// compute instances unless one fills them. A pending mode adds `pending`.
    fn layout(&self, gpu: usize) -> String {
        let (machine, mode) = (&self.rig.machine, self.rig.machine.mig_mode(gpu));
        let describe = |instance: gpufrac_sim::mig::GpuInstance| {
            let mut widths: Vec<_> = machine.parts_of(instance).map(|part| part.width).collect();
            widths.sort_unstable();
            let name = instance.profile.name;
            if widths == [instance.profile.compute_slices] {
                name.into()
            } else {
                format!("{name}{widths:?}")
            }
        };
        let mut words: Vec<String> = machine.gpu_instances(gpu).map(describe).collect();
        words.sort();
        words.extend((!mode.current).then(|| "off".into()));
        words.extend((mode.current != mode.pending).then(|| "pending".into()));
        words.join(" ")
    }

    /// Of the devices with this name.
    fn uuids(&self, name: &str) -> Vec<String> {
        let instances = self.rig.machine.record().instances.into_iter();
        instances.filter(|instance| instance.name == name).map(|instance| instance.uuid).collect()
    }

    fn job_command(&self, flags: &str) -> Command {
        let mut command = self.command(&format!("run {flags} --"));
        command.arg(self.rig.compile("cli_tenant", &["-lcuda"]));
        command
    }

    #[track_caller]
    fn job(&self, flags: &str) -> Job {
        Job::started(Process::start(&mut self.job_command(flags)))
    }

    #[track_caller]
    fn daemon(&self, config: &str) -> Process {
        self.write("daemon.toml", &format!("{config}\n[metrics]\nlisten = 'off'"));
        let daemon = Process::start(&mut self.command("daemon --config daemon.toml"));
        eventually("the daemon to serve", || daemon.stderr().contains("serving").then_some(()));
        daemon
    }
}

impl Job {
    #[track_caller]
    fn started(mut process: Process) -> Self {
        let line = process.line();
        let (total, uuid) = line.split_once(' ').unwrap();
        Self { total_mib: total.parse::<u64>().unwrap() >> 20, uuid_hex: uuid.into(), process }
    }

    fn is_on(&self, uuid: &str) -> bool {
        uuid.replace('-', "").ends_with(&self.uuid_hex)
    }
}
