//! The same faults among swappable tenants that don't fit together, beside an unmanaged process.
//!
//! That process can spoil a restore in one window: from the shim's last reading of the card's free
//! memory to the end of the driver's restore, and only by taking more than `RESTORE_MARGIN`. The
//! table shows the victim as swapping in for all of that time.

use crate::faults::Blow;
use crate::node::Node;
use crate::setting;
use crate::tenant::{MIB, Role, Tenant};
use crate::unmanaged::{Piece, Unmanaged};
use crate::worker::{Order, State, Word};
use gpufrac_policy::swap::{RESTORE_MARGIN, Residence};
use gpufrac_sim::{ProcessState, Record, Spec, Timing};
use gpufrac_table::{Folder, ProcessSnapshot, SwapRequest};
use gpufrac_tests::Rig;
use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

const SWAP_SPEED: u64 = 300;
const TICK: Duration = Duration::from_millis(4);
/// After this long a stopped process counts as unresponsive.
const LONG_STOP: Duration = Duration::from_secs(6);
/// Two of the shim's samples. An estimate that it made while NVML failed stands until an exact one.
const RESAMPLING: Duration = Duration::from_secs(4);
/// The tenant whose quota is set aside throughout. It is more than its process ever asks for.
const FIXED: usize = 0;

fn tenants() -> Vec<Tenant> {
    // The last two are what NVML's injected failures lead to.
    let may_say = &["outside gpufrac", "goes on waiting", "read from outside it", "until NVML can"];
    let fixed = Role { processes: 1, may_say, ..Role::CROWDED };
    let granted = Role { is_swappable: true, ..fixed.clone() };
    let declared = Role { is_granted: false, processes: 2, ..granted.clone() };
    let roles = [
        ("fixed", Role { quota_mib: 5120..5121, ..fixed.clone() }),
        ("visitor", Role { is_granted: false, quota_mib: 1536..1537, ..fixed }),
        ("chat", Role { quota_mib: 11_000..15_000, model_mib: 9000, ..granted.clone() }),
        ("image", Role { quota_mib: 9000..12_000, model_mib: 7000, max_rest_ms: 600, ..granted }),
        ("train", Role { quota_mib: 11_000..11_001, model_mib: 3500, ..declared.clone() }),
        ("speech", Role { quota_mib: 7000..7001, model_mib: 1500, max_rest_ms: 300, ..declared }),
    ];
    roles.into_iter().map(|(name, role)| Tenant::new(name, 0, 0.2, role)).collect()
}

struct Run {
    unmanaged: Unmanaged,
    /// Under `RESTORE_MARGIN`.
    small: Option<Piece>,
    large: Option<Piece>,
    /// Whether a large piece may be taken inside the window.
    is_reckless: bool,
    /// The restores that one was taken during: the process, and how many it had had.
    endangered: BTreeSet<(u32, u64)>,
    lost: BTreeSet<u32>,
    /// The fixed tenant's process at the last look, and its refusals.
    fixed_refusals: (u32, u64),
    /// That process and its step, when a large piece was last held.
    crowded_step: (u32, u64),
    node: Node,
}

impl Run {
    fn start(seed: u64) -> Self {
        let timing = Timing::H100.with_faster_swaps(SWAP_SPEED);
        let spec = Spec { timing, ..Spec::of_model("RTX4090").unwrap() };
        let rig = Rig::new(&spec);
        let unmanaged = Unmanaged::start(&rig);
        Self {
            unmanaged,
            small: None,
            large: None,
            is_reckless: false,
            endangered: BTreeSet::new(),
            lost: BTreeSet::new(),
            fixed_refusals: (0, 0),
            crowded_step: (0, 0),
            node: Node::with(seed, rig, tenants()),
        }
    }

    fn suffer(&mut self, length: Duration) {
        let since = Instant::now();
        self.node.order_all(Order::Roam);
        self.node.kill_daemon();
        while since.elapsed() < length {
            match self.node.random.u16(..1000) {
                0..80 => self.node.cause_fault(),
                80..140 => self.swap_by_hand(),
                140..240 => self.strike_in_mid_swap(),
                240..400 => self.change_small_piece(),
                400..450 => self.give_large_piece(),
                450..480 => self.take_large_piece(),
                480..900 if self.is_reckless && !coming_in(&table(&self.node)).is_empty() => {
                    self.take_large_piece();
                }
                _ => {}
            }
            std::thread::sleep(TICK);
            self.watch();
        }
        self.give_large_piece();
        self.watch();
        self.node.end_faults();
    }

    fn swap_by_hand(&mut self) {
        let Some(process) = self.node.random.choice(table(&self.node)) else { return };
        let request = self.node.random.choice([SwapRequest::Out, SwapRequest::In]);
        request_swap(&self.node, &process, request);
        self.node.count("requests by hand", 1);
    }

    /// Swaps are brief, so few of the faults that strike at random would meet one.
    fn strike_in_mid_swap(&mut self) {
        let node = &mut self.node;
        let Some(moving) = table(node).into_iter().find(|it| it.swap.residence.is_moving()) else {
            return;
        };
        let (blow, what) = match node.random.u8(..150) {
            0..50 => (Blow::Kill, "kills in mid-swap"),
            50 => (Blow::Stop(LONG_STOP), "stops in mid-swap"),
            51..100 => (Blow::Stop(TICK * node.random.u32(..50)), "stops in mid-swap"),
            _ => return,
        };
        if node.workers().any(|it| it.process.pid() == moving.pid && it.state == State::Running) {
            node.strike(moving.pid, blow);
            node.count(what, 1);
        }
    }

    fn change_small_piece(&mut self) {
        match self.small.take() {
            Some(piece) => self.unmanaged.give(piece),
            None => {
                let bytes = self.node.random.u64(1..=RESTORE_MARGIN.0 - 2 * MIB);
                self.small = self.unmanaged.take(bytes);
                self.node.count("small unmanaged pieces", self.small.is_some().into());
            }
        }
    }

    fn give_large_piece(&mut self) {
        self.large.take().into_iter().for_each(|piece| self.unmanaged.give(piece));
    }

    /// Up to all that is free, and often just that.
    fn take_large_piece(&mut self) {
        if self.large.is_some() {
            return;
        }
        let percent = self.node.random.u64(1..150).min(100);
        self.large = while_still(&self.node, |node, table| {
            let (record, coming_in) = (node.rig.machine.record(), coming_in(table));
            if !coming_in.is_empty() && !self.is_reckless {
                return None;
            }
            let free_bytes = node.rig.machine.spec().memory_bytes - record.gpus[0].used_bytes;
            let piece =
                self.unmanaged.take((free_bytes * percent / 100 / (2 * MIB)).max(1) * 2 * MIB)?;
            self.endangered
                .extend(coming_in.iter().map(|&it| (it, record.checkpoint(it).restores)));
            Some(piece)
        });
        self.node.count("large unmanaged pieces", self.large.is_some().into());
        let is_endangered = |pid| self.endangered.iter().any(|it| it.0 == pid);
        self.node
            .workers()
            .filter(|it| is_endangered(it.process.pid()))
            .for_each(|it| it.endanger());
    }

    fn watch(&mut self) {
        self.check_fixed_refusals();
        let record = self.node.watch();
        self.check_swaps(&record);
    }

    /// Only a large unmanaged piece can explain one.
    fn check_fixed_refusals(&mut self) {
        let worker = &self.node.tenants[FIXED].workers[0];
        let (pid, steps) = (worker.process.pid(), worker.read(Word::Steps));
        let refusals = worker.read(Word::Refusals);
        let is_new = refusals > 0 && self.fixed_refusals != (pid, refusals);
        let is_explained = self.large.is_some() || self.crowded_step.0 == pid;
        assert!(!is_new || is_explained, "the fixed tenant said: {}", worker.process.stderr());
        self.fixed_refusals = (pid, refusals);
        // The step that is under way may have been refused already.
        if self.large.is_some() {
            self.crowded_step = (pid, steps + 1);
        } else if steps > self.crowded_step.1 {
            self.crowded_step = (0, 0);
        }
    }

    fn check_swaps(&mut self, record: &Record) {
        for process in &record.processes {
            let (pid, it) = (process.pid, process.checkpoint);
            let harm = [it.failed_checkpoints, it.blocked_cuda_calls, it.blocked_nvml_calls];
            assert_eq!(harm, [0; 3], "process {pid}: {it:?}");
            if it.failed_restores > 0 && self.lost.insert(pid) {
                let is_explained = self.endangered.contains(&(pid, it.restores));
                assert!(is_explained, "process {pid} was lost: {it:?}\n{:#?}", table(&self.node));
            }
        }
        for tenant in self.node.tenants.iter().filter(|it| !it.role.is_swappable) {
            for it in tenant.workers.iter().map(|it| record.checkpoint(it.process.pid())) {
                assert_eq!((it.state, it.checkpoints), (ProcessState::Running, 0));
            }
        }
    }

    /// Checks that every survivor finds its data intact, and that nothing has leaked. Returns the
    /// node for its counts.
    fn finish(mut self) -> Node {
        let since = Instant::now();
        self.node.restore_workers();
        self.node.watch_until_obeyed();
        self.watch();
        let Self { mut node, unmanaged, lost, .. } = self;
        drop(unmanaged);
        clear_obstacles(&mut node);
        let swappable = node.tenants.iter().filter(|it| it.role.is_swappable);
        let expected: usize = swappable.map(|it| it.role.processes).sum();
        node.watch_until("one companion for each process", |node| companions(node) == expected);
        node.watch_until("estimates to be replaced", |_| since.elapsed() > RESAMPLING);
        node.check_quotas_are_whole();
        node.check_all_leave();
        node.watch_until("the companions to exit", |node| companions(node) == 0);
        let swaps = node.watch().processes.into_iter().map(|it| it.checkpoint);
        for it in swaps.clone() {
            let harm = [it.failed_checkpoints, it.blocked_cuda_calls, it.blocked_nvml_calls];
            assert_eq!((harm, it.host_bytes), ([0; 3], 0), "{it:?}");
        }
        assert_eq!(swaps.clone().map(|it| it.failed_restores).sum::<u64>(), lost.len() as u64);
        node.count("swap-outs", swaps.clone().map(|it| it.checkpoints).sum());
        node.count("swap-ins", swaps.map(|it| it.restores).sum());
        node.count("losses", lost.len() as u64);
        println!("{:?}\nlongest time without a step: {:.1?}", node.counts, node.longest_stall);
        node
    }
}

fn folder(node: &Node) -> Folder {
    Folder::locate(Some(&node.rig.table_dir()))
}

fn table(node: &Node) -> Vec<ProcessSnapshot> {
    let folder = folder(node);
    let snapshot = folder.snapshot(folder.gpus().unwrap()[0], None, &Default::default(), None);
    snapshot.unwrap().tenants.into_iter().flat_map(|it| it.processes).collect()
}

fn request_swap(node: &Node, process: &ProcessSnapshot, request: Option<SwapRequest>) {
    let folder = folder(node);
    folder.request_swap(folder.gpus().unwrap()[0], process.member, request).unwrap();
}

/// A failed call keeps a process resident for ten seconds, unless it is asked to try again.
fn clear_obstacles(node: &mut Node) {
    node.watch_until("every obstacle to pass", |node| {
        let swappable = node.tenants.iter().filter(|it| it.role.is_swappable);
        let pids: Vec<_> =
            swappable.flat_map(|it| &it.workers).map(|it| it.process.pid()).collect();
        let mut stuck = table(node);
        stuck.retain(|it| pids.contains(&it.pid));
        // An obstacle isn't shown while the process is trying again.
        let is_trying = stuck.iter().any(|it| it.swap_request == Some(SwapRequest::Out));
        stuck.retain(|it| it.swap.obstacle.is_some());
        stuck.iter().for_each(|it| request_swap(node, it, Some(SwapRequest::Out)));
        stuck.is_empty() && !is_trying
    });
}

fn coming_in(table: &[ProcessSnapshot]) -> Vec<u32> {
    table.iter().filter(|it| it.swap.residence == Residence::SwappingIn).map(|it| it.pid).collect()
}

/// Stops every swappable process during `action`, so that the table that it is given stays true.
fn while_still<T>(node: &Node, action: impl FnOnce(&Node, &[ProcessSnapshot]) -> T) -> T {
    let workers = node.tenants.iter().filter(|it| it.role.is_swappable).flat_map(|it| &it.workers);
    let free = workers.filter(|it| matches!(it.state, State::Running | State::Exiting));
    node.rig.machine.frozen(|| free.clone().for_each(|it| it.process.stop()));
    let outcome = action(node, &table(node));
    free.for_each(|it| it.process.signal(libc::SIGCONT));
    outcome
}

/// They have left their parents, so they are known by their name and by this node's folder.
fn companions(node: &Node) -> usize {
    let variable = [b"GPUFRAC_DIR=", node.rig.table_dir().as_os_str().as_bytes()].concat();
    let is_companion = |process: &std::fs::DirEntry| {
        let read = |name| std::fs::read(process.path().join(name)).unwrap_or_default();
        read("comm") == b"gpufrac-swap\n"
            && read("environ").split(|&it| it == 0).any(|it| it == variable)
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter(is_companion).count()
}

fn long_run(is_reckless: bool) -> Node {
    let mut run = Run { is_reckless, ..Run::start(setting("GPUFRAC_CHAOS_SEED", 1)) };
    run.suffer(Duration::from_secs(setting("GPUFRAC_CHAOS_SWAP_SECONDS", 18)));
    let node = run.finish();
    for what in ["swap-ins", "kills in mid-swap", "stops in mid-swap", "large unmanaged pieces"] {
        assert!(node.counted(what) > 0, "the run was too short for any {what}");
    }
    node
}

#[test]
fn a_short_run_of_every_fault_with_swapping_on_loses_nobody() {
    let mut run = Run::start(setting("GPUFRAC_CHAOS_SEED", 1));
    run.suffer(Duration::from_secs(2));
    clear_obstacles(&mut run.node);
    let node = run.finish();
    assert!(node.counted("swap-ins") > 0 && node.counted("losses") == 0);
}

#[test]
#[ignore = "a soak test, which takes 25 s"]
fn no_mix_of_faults_loses_or_hangs_a_swappable_process_or_leaks() {
    assert_eq!(long_run(false).counted("losses"), 0);
}

#[test]
#[ignore = "a soak test, which takes 25 s"]
fn only_an_unmanaged_allocation_during_its_restore_loses_a_process_and_it_gets_an_error() {
    assert!(long_run(true).counted("losses") > 0, "the run was too short to spoil a restore");
}
