//! A daemon, and tenants of several processes, kept running and kept under watch.

use crate::tenant::{Role, Tenant};
use crate::worker::{Order, Word, Worker};
use fastrand::Rng;
use gpufrac_sim::{Record, Spec};
use gpufrac_tests::{Process, Rig, gpufrac};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const TENANTS_PER_GPU: u8 = 4;

pub struct Node {
    pub tenants: Vec<Tenant>,
    pub daemon: Option<Process>,
    /// A `gpufrac set` that is under way, and its tenant.
    resize: Option<(Process, usize)>,
    pub random: Rng,
    /// How many have been injected since the simulator's were last cleared.
    pub pending_faults: usize,
    pub counts: BTreeMap<&'static str, u64>,
    pub longest_stall: Duration,
    pub largest_excess_bytes: u64,
    /// What a new process is told. None is started once that is to exit.
    order: Order,
    program: PathBuf,
    /// Off while the table is garbage, when siblings can't know what each other hold.
    pub judges_quotas: bool,
    pub rig: Rig,
    _alone: MutexGuard<'static, ()>,
}

impl Node {
    pub fn start(seed: u64, gpus: u8) -> Self {
        let tenant = |number: u8| {
            let max_share = f64::from(number / gpus + 1) / 10.0;
            Tenant::new(&format!("t{number}"), (number % gpus).into(), max_share, Role::CROWDED)
        };
        let tenants = (0..TENANTS_PER_GPU * gpus).map(tenant).collect();
        Self::with(seed, Rig::new(&Spec { gpus: gpus.into(), ..Spec::default() }), tenants)
    }

    pub fn with(seed: u64, rig: Rig, tenants: Vec<Tenant>) -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        let config = format!("state_dir = {:?}\nmetrics.listen = 'off'", rig.dir().join("state"));
        std::fs::write(rig.dir().join("daemon.toml"), config).unwrap();
        let mut node = Self {
            tenants,
            daemon: None,
            resize: None,
            random: Rng::with_seed(seed),
            pending_faults: 0,
            counts: BTreeMap::new(),
            longest_stall: Duration::ZERO,
            largest_excess_bytes: 0,
            order: Order::Exit,
            program: rig.compile("chaos/worker", &["-lcuda"]),
            judges_quotas: true,
            rig,
            _alone,
        };
        node.confirm_grants();
        // Until one context has been measured on a GPU, the shim can't reserve for the next.
        node.order_all(Order::Saturate);
        node.watch();
        node.watch_until_obeyed();
        node
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = self.rig.bare(gpufrac());
        command.args(words.split_whitespace()).current_dir(self.rig.dir());
        command
    }

    pub fn workers(&mut self) -> impl Iterator<Item = &mut Worker> {
        self.tenants.iter_mut().flat_map(|tenant| &mut tenant.workers)
    }

    pub fn order_all(&mut self, order: Order) {
        self.order = order;
        self.workers().for_each(|worker| worker.order(order));
    }

    pub fn watch_until_obeyed(&mut self) {
        let order = self.order;
        self.watch_until(&format!("every process to {order:?}"), |node| {
            node.workers().all(|worker| worker.has_obeyed(order))
        });
    }

    pub fn count(&mut self, what: &'static str, amount: u64) {
        *self.counts.entry(what).or_default() += amount;
    }

    pub fn counted(&self, what: &str) -> u64 {
        self.counts.get(what).copied().unwrap_or_default()
    }

    pub fn start_daemon(&mut self) {
        if self.daemon.is_none() {
            self.daemon = Some(Process::start(&mut self.command("daemon --config daemon.toml")));
        }
    }

    /// Starts to resize a grant, unless one is being resized.
    pub fn resize(&mut self, tenant: usize) {
        if self.resize.is_none() && self.tenants[tenant].role.is_granted {
            let words = self.tenants[tenant].resize(&mut self.random);
            self.resize = Some((Process::start(&mut self.command(&words)), tenant));
        }
    }

    /// Returns once the daemon is up and has confirmed every tenant's grant.
    pub fn confirm_grants(&mut self) {
        self.watch_until("the daemon to confirm every grant", |node| {
            node.start_daemon();
            let doubtful = node.tenants.iter().position(Tenant::is_in_doubt);
            let is_serving = node.daemon.as_ref().is_some_and(|it| it.stderr().contains("serving"));
            doubtful.filter(|_| is_serving).inspect(|&tenant| node.resize(tenant));
            is_serving && doubtful.is_none()
        });
    }

    #[track_caller]
    pub fn watch_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        let since = Instant::now();
        while !is_done(self) {
            assert!(since.elapsed() < Duration::from_secs(120), "gave up waiting for {what}");
            std::thread::sleep(Duration::from_millis(10));
            self.watch();
        }
    }

    /// Replaces the processes that have ended, and judges everything by the simulator's record.
    pub fn watch(&mut self) -> Record {
        self.watch_daemon();
        (0..self.tenants.len()).for_each(|tenant| self.watch_workers(tenant));
        self.tenants.iter_mut().for_each(Tenant::prepare_for_record);
        let record = self.rig.machine.record();
        let judged = self.tenants.iter_mut().filter(|_| self.judges_quotas);
        let excesses = judged.map(|tenant| tenant.check_quota(&record));
        self.largest_excess_bytes = excesses.fold(self.largest_excess_bytes, u64::max);
        let misuser = record.processes.iter().find(|process| process.misuses > 0);
        assert_eq!(misuser, None, "a destroyed handle was used");
        self.count("records judged", 1);
        record
    }

    fn watch_daemon(&mut self) {
        if let Some(daemon) = &mut self.daemon
            && let Some(ending) = daemon.ending()
        {
            // It may refuse to start while NVML is failing.
            let said = daemon.stderr();
            let is_refusal = ending.code() == Some(1) && !said.contains("serving");
            assert!(is_refusal && said.contains("NVML"), "the daemon ended with {ending}: {said}");
            self.daemon = None;
        }
        if let Some((mut set, tenant)) = self.resize.take_if(|(set, _)| set.ending().is_some()) {
            match set.ending().and_then(|ending| ending.code()) {
                Some(0) => {
                    self.tenants[tenant].confirm_resize();
                    self.count("resizes", 1);
                }
                code => assert_eq!(code, Some(1), "`set` crashed: {}", set.stderr()),
            }
        }
    }

    fn watch_workers(&mut self, tenant: usize) {
        for mut worker in std::mem::take(&mut self.tenants[tenant].workers) {
            if let Some(stall) = worker.watch() {
                self.longest_stall = self.longest_stall.max(stall);
                self.tenants[tenant].workers.push(worker);
                continue;
            }
            self.count("allocations", worker.read(Word::Allocations));
            self.count("refusals", worker.read(Word::Refusals));
            self.count("captures", worker.read(Word::Captures));
            self.count("forks", worker.read(Word::Forks));
        }
        let settings = self.tenants[tenant].settings();
        let Tenant { role, gpu, workers, .. } = &mut self.tenants[tenant];
        while workers.len() < role.processes && self.order != Order::Exit {
            let mut command = self.rig.tenant(&self.program, &settings);
            command.env("CUDA_VISIBLE_DEVICES", gpu.to_string());
            workers.push(Worker::start(&mut command, role, self.random.u32(..), self.order));
        }
    }
}
