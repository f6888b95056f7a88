//! A host with podman, a simulated GPU, and images built on the spot.

use super::*;
use gpufrac_bench::load::{Load, Shape};
use gpufrac_sim::{DIR_VARIABLE, Machine, Spec, Usage};
use serde_json::{Value, json};
use std::time::Duration;

pub const CARD_GIB: u64 = 40;
const MS: u64 = 1_000_000;

/// `stock` has a shell and a CUDA program, `/app`. `gpufrac` is built on it.
const SET_UP: &str = r#"
    mkdir -p /var/lib/containers /etc/containers /etc/cdi
    mount -t tmpfs storage /var/lib/containers
    cat >/etc/containers/containers.conf <<END
[containers]
cgroups = "no-conmon"
netns = "none"
default_ulimits = []
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
pull_policy = "never"
END
    printf '[storage]\ndriver = "vfs"\ngraphroot = "/var/lib/containers/storage"\nrunroot = "/run/containers/storage"\n' >/etc/containers/storage.conf

    mkdir -p stock/bin stock/etc stock/tmp stock/usr/lib && chmod 1777 stock/tmp
    for program in sh env sleep setpriv; do cp "/usr/bin/$program" stock/bin; done
    cp release/bin/gpufrac stock/app
    ldd stock/app stock/bin/* release/lib/libgpufrac.so | grep -o '[[:space:]]/[^ ]*' | sort -u |
        xargs cp --dereference --parents -t stock
    tar c -C stock . | podman import --quiet --change ENV=PATH=/usr/bin:/bin - stock
    podman build --quiet --target layer --tag gpufrac-layer release
    podman build --quiet --build-arg BASE=stock --tag gpufrac release

    chmod 666 gpu/machine
    cp release/lib/gpufrac/libgpufrac_sim_cuda.so gpu/libcuda.so.1
    cp release/lib/gpufrac/libgpufrac_sim_nvml.so gpu/libnvidia-ml.so.1
    release/install
    install -d -m 1777 /run/gpufrac
"#;

pub struct Node {
    pub sandbox: Sandbox,
    machine: Machine,
}

/// A load in a container. PIDs repeat between those, so the record knows it by order of arrival.
pub struct Job {
    pub load: Load,
    pub index: usize,
}

/// Unlike kernels, which the driver alone would give unlike shares.
pub fn shapes() -> [Shape; 3] {
    [8 * MS, MS / 2, 2 * MS].map(Shape::saturating)
}

impl Node {
    pub fn new() -> Self {
        Self::with(Spec::default())
    }

    pub fn with(spec: Spec) -> Self {
        let sandbox = Sandbox::new();
        let spec = Spec { memory_bytes: CARD_GIB * GIB, ..spec };
        let machine = Machine::create(&sandbox.dir().join("gpu"), &spec).unwrap();
        sandbox.run(SET_UP);
        let node = Self { sandbox, machine };
        node.write("/etc/cdi/gpu.json", &node.gpu_spec().to_string());
        node
    }

    /// The driver's files, outside and inside a container.
    pub fn driver_mounts(&self) -> [(PathBuf, &str); 3] {
        let dir = self.machine.dir();
        [
            (dir.into(), "/gpu"),
            (dir.join("libcuda.so.1"), "/usr/lib/libcuda.so.1"),
            (dir.join("libnvidia-ml.so.1"), "/usr/lib/libnvidia-ml.so.1"),
        ]
    }

    /// It brings the driver, as NVIDIA's own spec does.
    fn gpu_spec(&self) -> Value {
        let mounts = self.driver_mounts().map(
            |(outside, inside)| json!({ "hostPath": outside, "containerPath": inside, "options": ["bind"] }),
        );
        let edits = json!({ "mounts": mounts });
        let devices = [json!({ "name": "all", "containerEdits": edits })];
        json!({ "cdiVersion": "0.5.0", "kind": "simulated.test/gpu", "devices": devices })
    }

    pub fn uuid(&self, gpu: usize) -> String {
        self.machine.record().gpus[gpu].uuid.clone()
    }

    /// Follows the manual's recipe for the first GPU, and returns its flags.
    pub fn table_mounts(&self) -> String {
        let live = format!("/run/gpufrac/{}.live", self.uuid(0));
        self.sandbox.run(&format!("umask 0; touch {live}"));
        format!("-v /run/gpufrac:/run/gpufrac:ro -v {live}:{live}")
    }

    pub fn write(&self, path: &str, text: &str) {
        Process::run(self.sandbox.shell(r#"printf %s "$2" >"$1""#).args([path, text])).succeeded();
    }

    /// `gpufrac WORDS` on the host.
    pub fn gpufrac(&self, words: &str) -> std::process::Command {
        let mut command = self.sandbox.shell(&format!("exec gpufrac {words}"));
        command.envs(self.machine.env());
        command
    }

    pub fn start_daemon(&self, config: &str) -> Process {
        self.write("daemon.toml", config);
        let daemon = Process::start(&mut self.gpufrac("daemon --config daemon.toml"));
        eventually("the daemon to serve", || daemon.stderr().contains("serving").then_some(()));
        daemon
    }

    /// The tenants that the host sees, by name.
    pub fn tenant_names(&self) -> Vec<String> {
        let status = Process::run(&mut self.gpufrac("status --json --interval-ms 0")).succeeded();
        let status: Value = serde_json::from_str(&status.stdout).unwrap();
        let tenants = status["gpus"][0]["tenants"].as_array().unwrap().iter();
        let mut names: Vec<_> = tenants.map(|one| one["name"].as_str().unwrap().into()).collect();
        names.sort();
        names
    }

    /// `podman run` with the GPU. `words` end in the image and the program.
    pub fn run(&self, words: &str, shape: &Shape) -> Job {
        self.start(
            &format!(
                "podman run -i --device simulated.test/gpu=all -e {DIR_VARIABLE}=/gpu {words}"
            ),
            shape,
        )
    }

    pub fn start(&self, words: &str, shape: &Shape) -> Job {
        let mut command = self.sandbox.shell(&format!(r#"exec {words} "$@""#));
        let mut load = Load::spawn(&mut command, shape).unwrap();
        load.ready().unwrap();
        Job { load, index: self.pids().len() - 1 }
    }

    /// Of every process that has used the GPU, as each sees its own.
    pub fn pids(&self) -> Vec<u32> {
        self.machine.record().processes.iter().map(|process| process.pid).collect()
    }

    pub fn usage(&self, index: usize) -> Usage {
        self.machine.record().processes[index].gpus[0]
    }

    /// The first of `jobs` allocates until it is refused. Together they then hold their quota.
    #[track_caller]
    pub fn assert_quota(&self, jobs: &mut [&mut Job], gib: u64) {
        let block_bytes = GIB / 8;
        assert!(jobs[0].load.fill(block_bytes.try_into().unwrap(), 1000).unwrap().refused);
        let held: u64 = jobs.iter().map(|job| self.usage(job.index).bytes).sum();
        let said = jobs[0].load.stderr();
        assert!(held <= gib * GIB && held + 2 * block_bytes > gib * GIB, "{held} bytes: {said}");
    }

    /// Of the time that the GPU is busy. The margin is for a loaded machine.
    #[track_caller]
    pub fn assert_shares(&self, promised: &[(usize, f64)]) {
        let busy_ns = || promised.iter().map(|(index, _)| self.usage(*index).busy_ns as f64);
        std::thread::sleep(Duration::from_millis(500));
        let before: Vec<_> = busy_ns().collect();
        std::thread::sleep(Duration::from_secs(3));
        let spent: Vec<_> = busy_ns().zip(before).map(|(after, before)| after - before).collect();
        let received: Vec<_> = spent.iter().map(|ns| ns / spent.iter().sum::<f64>()).collect();
        println!("received {received:.3?}");
        let is_near = received.iter().zip(promised).all(|(got, (_, due))| (got - due).abs() < 0.06);
        assert!(is_near, "{received:?} is not near {promised:?}");
    }

    /// Three jobs have 0.2, 0.5 and 0.3 of the card's memory and of its time.
    #[track_caller]
    pub fn assert_fractions(&self, jobs: &mut [Job; 3]) {
        let mut promised = Vec::new();
        for (job, tenths) in jobs.iter_mut().zip([2, 5, 3]) {
            self.assert_quota(&mut [job], CARD_GIB * tenths / 10);
            job.load.go().unwrap();
            promised.push((job.index, tenths as f64 / 10.0));
        }
        self.assert_shares(&promised);
    }
}

impl Drop for Node {
    /// Their processes would die with the sandbox, but their cgroups would stay.
    fn drop(&mut self) {
        self.sandbox.attempt("podman rm --all --force --time 0");
    }
}
