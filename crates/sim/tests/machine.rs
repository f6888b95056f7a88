//! The machine as several clients and a test see it. A dropped client is a process that has died.

use gpufrac_sim::card::Card;
use gpufrac_sim::client::{Client, Command};
use gpufrac_sim::{Fault, Machine, Spec, Timing, Utilisation};
use std::io::ErrorKind;
use std::sync::Arc;
use tempfile::TempDir;

const GIB: u64 = 1 << 30;

fn machine() -> (TempDir, Arc<Machine>) {
    let dir = TempDir::new().unwrap();
    let machine = Machine::create(dir.path(), &Spec { memory_bytes: 4 * GIB, ..Spec::default() });
    (dir, Arc::new(machine.unwrap()))
}

fn join(machine: &Arc<Machine>) -> Client {
    Client::join(machine.clone()).unwrap()
}

#[test]
fn a_machine_is_created_once_and_keeps_its_spec() {
    let dir = TempDir::new().unwrap();
    let spec = Spec {
        gpus: 8,
        timing: Timing::FREE,
        nvml_utilisation: Utilisation::Nonsense,
        mig_uuid: true,
        ..Spec::default()
    };
    let refusal = |spec: &Spec| Machine::create(dir.path(), spec).unwrap_err().kind();
    assert_eq!(
        refusal(&Spec { gpus: gpufrac_sim::MAX_GPUS + 1, ..Spec::default() }),
        ErrorKind::InvalidInput
    );
    Machine::create(dir.path(), &spec).unwrap();
    assert_eq!(refusal(&spec), ErrorKind::AlreadyExists);
    assert_eq!(Machine::open(dir.path()).unwrap().spec(), &spec);
}

#[test]
fn a_dead_clients_memory_is_there_for_the_next_allocation() {
    let (_dir, machine) = machine();
    let (first, second) = (join(&machine), join(&machine));
    assert!(first.take(0, 3 * GIB, true));
    assert!(!second.take(0, 3 * GIB, true));
    drop(first);
    assert!(second.take(0, 3 * GIB, true));
    let record = machine.record();
    let dead = record.processes[0].gpus[0];
    assert_eq!((dead.bytes, dead.peak_bytes, record.gpus[0].used_bytes), (0, 3 * GIB, 3 * GIB));
}

#[test]
fn exported_memory_lasts_until_its_last_holder_goes() {
    let (_dir, machine) = machine();
    let (owner, importer) = (join(&machine), join(&machine));
    assert!(owner.take(0, GIB, true));
    let export = owner.export(Some(0), GIB, 1).unwrap();
    let handle = owner.shareable_handle(export.id).unwrap();
    drop(export);
    assert_eq!(machine.record().processes[0].gpus[0].bytes, GIB);
    let import = importer.import(&handle).unwrap();
    drop((handle, owner));
    assert_eq!(importer.free_bytes(0), 3 * GIB);
    assert_eq!(machine.record().processes[1].gpus[0].bytes, 0);
    drop(import);
    assert_eq!(importer.free_bytes(0), 4 * GIB);
}

#[test]
fn nvml_lists_only_processes_with_a_context_and_not_all_their_memory() {
    let (_dir, machine) = machine();
    let client = join(&machine);
    assert!(client.take(0, GIB, true) && client.take(0, GIB, false));
    assert!(machine.view(Card::whole(0)).processes.is_empty());
    client.open_context(0).unwrap();
    let view = machine.view(Card::whole(0));
    assert_eq!((view.used_bytes, view.processes[0].bytes), (2 * GIB, GIB));
}

#[test]
fn a_waiter_returns_when_its_kernel_is_done() {
    let (_dir, machine) = machine();
    let client = join(&machine);
    let queue = client.open_queue(client.open_context(0).unwrap()).unwrap();
    client.wait(client.submit(queue, Command::Kernel { ns: 30_000_000, count: 1 }).unwrap());
    let usage = machine.record().process(std::process::id(), 0);
    assert_eq!((usage.busy_ns, usage.kernels), (30_001_700, 1));
}

#[test]
fn a_holder_that_dies_with_the_lock_hangs_nobody() {
    let (_dir, machine) = machine();
    let client = join(&machine);
    assert!(client.take(0, GIB, true));
    // SAFETY: the exit ends only the spawned thread, which is never joined and owns nothing.
    let die = || unsafe { libc::syscall(libc::SYS_exit, 0) };
    let (holding, held) = std::sync::mpsc::channel();
    let victim = machine.clone();
    std::thread::spawn(move || victim.frozen(|| holding.send(()).map(|()| die())));
    held.recv().unwrap();
    assert_eq!(client.free_bytes(0), 3 * GIB);
}

#[test]
fn named_faults_apply_to_every_version_and_then_run_out() {
    let (_dir, machine) = machine();
    machine.inject(Fault::calls("cuMemAlloc", 999, 2));
    let calls = ["cuMemAllocAsync", "cuMemAlloc_v2", "cuMemAlloc", "cuMemAlloc_v2"];
    assert_eq!(
        calls.map(|call| machine.injected_failure(call)),
        [None, Some(999), Some(999), None]
    );
}

#[test]
fn random_faults_repeat_with_their_seed_and_spare_frees() {
    let (_dir, machine) = machine();
    let failures = |call| {
        machine.inject(Fault::RandomAllocations { seed: 5, one_in: 4 });
        (0..1000).filter(|_| machine.injected_failure(call) == Some(2)).collect::<Vec<_>>()
    };
    assert_eq!(failures("cuMemCreate"), failures("cuMemAllocAsync_ptsz"));
    assert!((200..300).contains(&failures("cuMemCreate").len()));
    assert!(failures("cuMemFree_v2").is_empty());
}

#[test]
fn the_largest_machine_tells_its_gpus_apart_and_takes_pages_only_for_what_is_used() {
    use std::collections::HashSet;
    use std::os::unix::fs::MetadataExt;
    let (dir, gpus) = (tempfile::tempdir().unwrap(), gpufrac_sim::MAX_GPUS);
    let machine = Arc::new(Machine::create(dir.path(), &Spec { gpus, ..Spec::default() }).unwrap());
    let start = |gpu| {
        let client = Client::join(Arc::clone(&machine)).unwrap();
        assert!(client.open_context(gpu).is_some() && client.take(gpu, GIB, true));
        client
    };
    // More than one file of locks holds, and then the first to have come dies.
    let mut clients: Vec<_> = (0..3 * gpus).map(|nth| start(nth % gpus)).collect();
    clients.remove(0);
    let record = machine.record();
    assert_eq!(machine.view(Card::whole(0)).processes.len(), 2);
    let used = Vec::from_iter(record.gpus.iter().map(|gpu| gpu.used_bytes / GIB));
    assert_eq!(used, [vec![2], vec![3; gpus - 1]].concat());
    assert_eq!(HashSet::<_>::from_iter(record.gpus.iter().map(|gpu| &gpu.uuid)).len(), gpus);
    assert_eq!(HashSet::<_>::from_iter((0..gpus).map(gpufrac_sim::card::pci_bus)).len(), gpus);
    let taken_bytes = dir.path().join("machine").metadata().unwrap().blocks() * 512;
    assert!(taken_bytes < 16 << 20, "{taken_bytes}");
}

#[test]
fn a_full_machine_says_how_many_it_holds_and_takes_another_when_one_dies() {
    let dir = tempfile::tempdir().unwrap();
    let machine = Arc::new(Machine::create(dir.path(), &Spec::default()).unwrap());
    let join = || Client::join(Arc::clone(&machine));
    let mut clients: Vec<_> = (0..1152).map(|_| join().unwrap()).collect();
    assert_eq!(join().err().unwrap().to_string(), "the machine holds 1152 processes at most");
    clients.pop();
    assert!(join().is_ok());
}
