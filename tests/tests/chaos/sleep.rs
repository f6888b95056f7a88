//! Idle processes sleep, and are woken by their own calls and by damage to the table.

use gpufrac_policy::{Gpu, Grant, Grants, Source, TenantName};
use gpufrac_settings::Layer;
use gpufrac_table::{Folder, ProcessSnapshot, SLEEP_PERIOD, UPKEEP_PERIOD};
use gpufrac_tests::eventually;
use gpufrac_tests::shell::{Lab, Shell};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

const GIB: u64 = 1 << 30;
const OUT_OF_MEMORY: u64 = 2;
const TENANT: &str = "TENANT=a MEMORY=6GiB";

/// How often the shim's threads in these processes have gone back to waiting.
fn wakeups(pids: &[u32]) -> u64 {
    let threads = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).unwrap());
    let count = |status: String| {
        let line = status.lines().find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"))?;
        line.trim().parse::<u64>().ok().filter(|_| status.starts_with("Name:\tgpufrac"))
    };
    threads.filter_map(|it| count(fs::read_to_string(it.ok()?.path().join("status")).ok()?)).sum()
}

/// Returns their wake-ups so far.
#[track_caller]
pub fn await_sleep(pids: &[u32]) -> u64 {
    promptly("them to sleep", || {
        let before = wakeups(pids);
        std::thread::sleep(2 * UPKEEP_PERIOD);
        wakeups(pids) == before
    });
    wakeups(pids)
}

/// Sooner than a sleeper's own timer could bring it about.
#[track_caller]
fn promptly(what: &str, mut holds: impl FnMut() -> bool) {
    let since = Instant::now();
    eventually(what, || {
        assert!(since.elapsed() < SLEEP_PERIOD / 3, "gave up waiting for {what}");
        holds().then_some(())
    });
}

fn uuid(lab: &Lab, gpu: usize) -> gpufrac_policy::GpuUuid {
    lab.rig.machine.record().gpus[gpu].uuid.parse().unwrap()
}

fn folder(lab: &Lab) -> Folder {
    Folder::locate(Some(&lab.rig.table_dir()))
}

fn live_path(lab: &Lab, gpu: usize) -> PathBuf {
    lab.rig.table_dir().join(format!("{}.live", uuid(lab, gpu)))
}

/// Reading the table wakes nobody.
fn listed(lab: &Lab, gpu: usize) -> Vec<ProcessSnapshot> {
    let snapshot = folder(lab).snapshot(uuid(lab, gpu), None, &Grants::default(), None);
    snapshot.into_iter().flat_map(|it| it.tenants).flat_map(|it| it.processes).collect()
}

#[track_caller]
fn await_listed(lab: &Lab, gpu: usize, shells: &[&Shell]) {
    promptly("them to be in the table with what they hold", || {
        let listed = listed(lab, gpu);
        let is_listed = |shell: &&Shell| {
            listed.iter().any(|it| it.pid == shell.pid && it.held.0 >= shell.true_use_on(gpu))
        };
        shells.iter().all(is_listed)
    });
}

fn grant(lab: &Lab, settings: &str) {
    let (gpu, layer) = (uuid(lab, 0), Layer::from_file(settings).unwrap());
    let limits = layer.limits_on(Gpu { uuid: gpu, index: None }, Source::Grant).unwrap();
    let entries = vec![Grant { name: TenantName::lossy("a"), gpu, owner_uid: None, limits }];
    folder(lab).publish_grants(&Grants { entries, ..Grants::default() }).unwrap();
}

/// The first is the watcher.
fn sleepers<const N: usize>(lab: &Lab) -> [Shell<'_>; N] {
    let watcher = lab.tenant(TENANT);
    await_sleep(&[watcher.pid]);
    let mut watcher = Some(watcher);
    let shells = [(); N].map(|()| watcher.take().unwrap_or_else(|| lab.tenant(TENANT)));
    await_sleep(&shells.each_ref().map(|it| it.pid));
    shells
}

#[test]
fn idle_processes_sleep_through_jobs_and_grants_and_each_wakes_for_its_own_call() {
    let lab = Lab::default();
    let mut shells = ["plain", "pool-default", "vmm"].map(|path| {
        let mut shell = lab.tenant("TENANT=a FRACTION=0.5");
        shell.hold(path, GIB);
        shell.ok("spin 1000");
        shell
    });
    let pids = shells.each_ref().map(|it| it.pid);
    let before = await_sleep(&pids);
    for settings in ["TENANT=a", "FRACTION=0.1"] {
        let mut job = lab.tenant(settings);
        job.ok("spin 1000");
        std::thread::sleep(UPKEEP_PERIOD * 3 / 2);
    }
    grant(&lab, "GPUFRAC_MEMORY=5GiB");
    std::thread::sleep(UPKEEP_PERIOD);
    assert_eq!(wakeups(&pids), before);

    let (own, others) = (wakeups(&pids[..1]), wakeups(&pids[1..]));
    assert_eq!(shells[0].refusal("plain", GIB), OUT_OF_MEMORY);
    promptly("its upkeep to go on", || wakeups(&pids[..1]) > own + 2);
    assert_eq!(wakeups(&pids[1..]), others);
    await_sleep(&pids);
}

#[test]
fn a_process_stays_awake_while_it_allocates_launches_or_has_work_running() {
    let lab = Lab::default();
    let [mut allocating, mut launching, mut waiting] =
        ["FRACTION=0.1", "MEMORY=1GiB COMPUTE=off", "FRACTION=0.1"].map(|it| lab.tenant(it));
    let kernel = idle_kernel(&mut launching);
    waiting.ok("spin 100000000000");
    let idle = lab.tenant("FRACTION=0.1");
    let (pids, mut seen) = ([allocating.pid, launching.pid, waiting.pid, idle.pid], [0; 4]);
    promptly("only the idle one to sleep", || {
        for _ in 0..4 {
            let piece = allocating.hold("plain", 2 << 20);
            allocating.give(&piece);
            launching.ok(&format!("launch {kernel} 0"));
            std::thread::sleep(UPKEEP_PERIOD / 2);
        }
        let before = std::mem::replace(&mut seen, pids.map(|pid| wakeups(&[pid])));
        seen[3] == before[3]
    });
    // One that has ever slept has a second thread.
    let threads = pids.map(|pid| fs::read_dir(format!("/proc/{pid}/task")).unwrap().count());
    assert_eq!(threads.map(|count| count < threads[3]), [true, true, true, false]);
}

fn idle_kernel(shell: &mut Shell) -> u64 {
    let module = shell.get("cuModuleLoadData [0] '.version\t7.0\t.entry\tidle{}");
    shell.get(&format!("cuModuleGetFunction [0] {module} 'idle"))
}

#[test]
fn a_sleeper_whose_compute_was_off_is_metered_from_its_next_launch() {
    let lab = Lab::default();
    grant(&lab, "GPUFRAC_COMPUTE=off");
    let mut shell = lab.tenant("TENANT=a");
    let launch = format!("launch {} 0", idle_kernel(&mut shell));
    let pid = shell.pid;
    let timed_events = || lab.rig.machine.record().process(pid, 0).timed_events;
    shell.ok(&launch);
    await_sleep(&[pid]);
    assert_eq!(timed_events(), 0);
    grant(&lab, "GPUFRAC_COMPUTE_LIMIT=0.3");
    shell.ok(&launch);
    eventually("the launch to be timed", || (timed_events() > 0).then_some(()));
}

#[test]
fn sleepers_put_every_kind_of_damage_right_on_each_of_their_gpus() {
    let lab = Lab::with_gpus(2);
    let mut shells = [(); 3].map(|()| lab.tenant(TENANT));
    for shell in &mut shells {
        shell.open(1);
        shell.hold("plain", GIB);
    }
    let pids = shells.each_ref().map(|it| it.pid);
    let (path, dir) = (live_path(&lab, 1), lab.rig.table_dir());
    let file = || File::options().write(true).open(&path).unwrap();
    // The slots are 384 bytes long, and each one's second word is what it holds.
    let zero_held = |slot: u64| file().write_all_at(&[0; 8], 256 + 384 * slot + 8).unwrap();
    let damages: [&dyn Fn(); 6] = [
        &|| fs::remove_file(&path).unwrap(),
        &|| file().set_len(0).unwrap(),
        &|| zero_held(0),
        &|| zero_held(2),
        &|| fs::rename(&dir, lab.rig.dir().join("moved")).unwrap(),
        &|| fs::remove_dir_all(&dir).unwrap(),
    ];
    for damage in damages {
        await_sleep(&pids);
        damage();
        (0..2).for_each(|gpu| await_listed(&lab, gpu, &shells.each_ref()));
    }
    let mut newcomer = lab.start(TENANT);
    newcomer.open(1);
    assert_eq!(newcomer.refusal("plain", GIB), OUT_OF_MEMORY);
}

#[test]
fn a_sleeper_takes_the_place_of_a_watcher_that_is_killed() {
    let lab = Lab::default();
    let [watcher, first, second] = sleepers(&lab);
    watcher.process.signal(libc::SIGKILL);
    await_sleep(&[first.pid, second.pid]);
    fs::remove_file(live_path(&lab, 0)).unwrap();
    await_listed(&lab, 0, &[&first, &second]);
}

#[test]
fn while_the_watcher_is_stopped_a_newcomer_that_repairs_the_file_wakes_the_sleepers() {
    let lab = Lab::default();
    let [watcher, sleeper] = sleepers(&lab);
    watcher.process.stop();
    fs::write(live_path(&lab, 0), "").unwrap();
    let newcomer = lab.tenant(TENANT);
    await_listed(&lab, 0, &[&sleeper, &newcomer]);
}

#[test]
fn while_the_watcher_is_stopped_a_sleeper_rejoins_before_its_call_and_wakes_the_rest() {
    let lab = Lab::default();
    let [watcher, mut first, second] = sleepers(&lab);
    watcher.process.stop();
    fs::remove_file(live_path(&lab, 0)).unwrap();
    first.hold("plain", GIB);
    assert!(listed(&lab, 0).iter().any(|it| it.pid == first.pid));
    await_listed(&lab, 0, &[&first, &second]);
}

#[test]
fn a_watcher_that_can_have_no_inotify_instance_looks_every_second() {
    // The limit is that of the new user namespace alone.
    let script = r#"echo 0 >/proc/sys/user/max_inotify_instances && exec "$0""#;
    let flags = ["-r", "sh", "-c", script];
    let probe = Command::new("unshare").args(flags).arg("true").output();
    if !probe.is_ok_and(|probe| probe.status.success()) {
        return eprintln!("skipped: this user can't have a user namespace");
    }
    let lab = Lab::default();
    let mut watcher = lab.spawn(lab.rig.tenant("unshare", TENANT).args(flags).arg(&lab.program));
    watcher.open(0);
    let threads = || fs::read_dir(format!("/proc/{}/task", watcher.pid)).unwrap().count();
    let awake = threads();
    promptly("it to take the watch", || threads() > awake);
    let sleeper = lab.tenant(TENANT);
    await_sleep(&[sleeper.pid]);
    fs::remove_file(live_path(&lab, 0)).unwrap();
    await_listed(&lab, 0, &[&watcher, &sleeper]);
}

#[test]
fn an_idle_swappable_process_never_counts_as_stopped() {
    let lab = Lab::default();
    let (swappable, fixed) = (lab.tenant("MEMORY=2GiB SWAP=on"), lab.tenant("MEMORY=2GiB"));
    await_sleep(&[fixed.pid]);
    std::thread::sleep(3 * UPKEEP_PERIOD);
    assert!(listed(&lab, 0).iter().any(|it| it.pid == swappable.pid && it.is_responsive));
}
