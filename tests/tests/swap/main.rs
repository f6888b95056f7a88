//! Swapping, on a 24 GiB card, judged by the simulator's record.

mod calls;
mod failures;
mod obstacles;
mod pressure;

use gpufrac_policy::swap::{Obstacle, Residence};
use gpufrac_sim::{CheckpointRecord, ProcessState, Spec, Timing};
use gpufrac_table::{Folder, ProcessSnapshot, SwapRequest};
use gpufrac_tests::eventually;
use gpufrac_tests::shell::{Lab, Shell};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const OUT_OF_MEMORY: u64 = 2;

/// Its swaps are `speed` times as fast as a real card's.
fn card(speed: u64) -> Spec {
    Spec { timing: Timing::H100.with_faster_swaps(speed), ..Spec::of_model("RTX4090").unwrap() }
}

fn lab() -> Lab {
    Lab::new(&card(1000))
}

/// A tenant that holds a block, with its own PID written there.
struct Model<'a> {
    shell: Shell<'a>,
    address: u64,
}

impl<'a> Model<'a> {
    #[track_caller]
    fn load(lab: &'a Lab, name: &str, gib: u64) -> Self {
        Self::with(lab, &format!("SWAP=on TENANT={name} MEMORY={}GiB", gib + 1), gib)
    }

    #[track_caller]
    fn with(lab: &'a Lab, settings: &str, gib: u64) -> Self {
        let mut shell = lab.tenant(settings);
        let address = shell.hold("plain", gib * GIB).handle;
        shell.ok(&format!("cuMemcpyHtoD_v2 {address} [{}] 8", shell.pid));
        Self { shell, address }
    }

    fn send_request(&mut self) {
        self.shell.process.send(&format!("cuMemcpyDtoH_v2 [0] {} 8", self.address));
    }

    #[track_caller]
    fn expect_answer(&mut self) {
        let (answer, pid) = (self.shell.process.line(), self.shell.pid);
        assert_eq!(answer, format!("0 {pid}"), "{}", self.shell.process.stderr());
    }

    #[track_caller]
    fn answer(&mut self) {
        self.send_request();
        self.expect_answer();
    }
}

fn record(lab: &Lab, shell: &Shell) -> CheckpointRecord {
    lab.rig.machine.record().checkpoint(shell.pid)
}

fn is_out(lab: &Lab, shell: &Shell) -> bool {
    record(lab, shell).state == ProcessState::Checkpointed
}

fn folder(lab: &Lab) -> Folder {
    Folder::locate(Some(&lab.rig.table_dir()))
}

fn in_table(lab: &Lab, shell: &Shell) -> ProcessSnapshot {
    let gpu = folder(lab).gpus().unwrap().into_iter().min().unwrap();
    let tenants = folder(lab).snapshot(gpu, None, &Default::default(), None).unwrap().tenants;
    tenants.into_iter().flat_map(|it| it.processes).find(|it| it.pid == shell.pid).unwrap()
}

#[track_caller]
fn wait_until(lab: &Lab, shell: &Shell, residence: Residence) {
    eventually(&format!("{residence:?}"), || {
        (in_table(lab, shell).swap.residence == residence).then_some(())
    });
}

fn request(lab: &Lab, shell: &Shell, request: SwapRequest) {
    let gpu = folder(lab).gpus().unwrap().into_iter().min().unwrap();
    folder(lab).request_swap(gpu, in_table(lab, shell).member, Some(request)).unwrap();
}

/// What keeps it resident, if anything does.
#[track_caller]
fn swap_out(lab: &Lab, shell: &Shell) -> Option<Obstacle> {
    request(lab, shell, SwapRequest::Out);
    let done = eventually("an answer", || {
        Some(in_table(lab, shell)).filter(|it| it.swap_request.is_none())
    });
    done.swap.obstacle
}

#[track_caller]
fn wait_for_line(shell: &Shell, words: &str) {
    eventually(words, || shell.process.stderr().contains(words).then_some(()));
}

/// No call has blocked in the driver, and no step of a swap has failed.
#[track_caller]
fn assert_unharmed(lab: &Lab, shell: &Shell) {
    let it = record(lab, shell);
    let harm =
        [it.blocked_cuda_calls, it.blocked_nvml_calls, it.failed_checkpoints, it.failed_restores];
    assert_eq!(harm, [0; 4], "{it:?}");
}
