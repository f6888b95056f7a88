//! The engine on a virtual clock. Where a figure is in microseconds, it is from a real H100.

use super::*;
use crate::fault::scramble;

const US: u64 = 1_000;
const MS: u64 = 1_000_000;
const TIMED: Command = Command::Event { timed: true };

struct Rig {
    engine: Box<Engine>,
    timing: Timing,
}

fn kernel(ns: u64) -> Command {
    Command::Kernel { ns, count: 1 }
}

impl Rig {
    fn new(timing: Timing) -> Self {
        let layout = std::alloc::Layout::new::<Engine>();
        // SAFETY: an engine is all atomics, for which zero is valid, and the box frees this layout.
        let engine = unsafe { Box::from_raw(std::alloc::alloc_zeroed(layout).cast::<Engine>()) };
        engine.advance(0, &timing);
        Self { engine, timing }
    }

    /// A queue in a new context of a process.
    fn client(&self, process: usize, gpu: usize) -> usize {
        self.engine.open_queue(self.engine.open_context(process, gpu).unwrap()).unwrap()
    }

    fn sibling(&self, queue: usize) -> usize {
        self.engine.open_queue(self.engine.queues[queue].context.link().unwrap()).unwrap()
    }

    fn submit(&self, queue: usize, command: Command) -> Fence {
        self.engine.submit(queue, command, &self.timing).unwrap()
    }

    fn pass(&self, ns: u64) {
        self.engine.advance(self.engine.now_ns() + ns, &self.timing);
    }

    /// Sleeps as a waiter does, and checks that it never oversleeps.
    fn wait(&self, fence: Fence) -> u64 {
        if self.engine.is_reached(fence) {
            return self.engine.reached_at_ns(fence);
        }
        while !self.engine.is_reached(fence) {
            let due_ns = self.engine.earliest_ns(fence, &self.timing);
            assert!(self.engine.now_ns() < due_ns && due_ns < NEVER);
            self.engine.advance(due_ns, &self.timing);
        }
        assert_eq!(self.engine.reached_at_ns(fence), self.engine.now_ns());
        self.engine.now_ns()
    }

    /// What events around one kernel read, and how long that takes, in microseconds.
    fn time_kernel(&self, queue: usize, ns: u64) -> (u64, u64) {
        let called_ns = self.engine.now_ns();
        let start = self.submit(queue, TIMED);
        self.pass(self.timing.launch_cpu_ns);
        self.submit(queue, kernel(ns));
        let end_ns = self.wait(self.submit(queue, TIMED));
        ((end_ns - self.engine.reached_at_ns(start)).div_ceil(US), (end_ns - called_ns) / US)
    }

    fn busy_ns(&self, process: usize) -> u64 {
        self.engine.meters[process][0].busy.total_ns.get()
    }

    fn switches(&self) -> u64 {
        self.engine.gpus[0].switches.get()
    }
}

#[test]
fn a_lone_context_is_never_switched_out() {
    let rig = Rig::new(Timing::H100);
    let queue = rig.client(0, 0);
    assert_eq!(rig.time_kernel(queue, 50 * MS).0, 50_006);
    assert_eq!((rig.busy_ns(0), rig.switches()), (50 * MS + 1_700, 0));
}

#[test]
fn events_beside_a_hog_include_only_the_slices_between_them() {
    let rig = Rig::new(Timing::H100);
    let (hog, queue) = (rig.client(0, 0), rig.client(1, 0));
    rig.submit(hog, kernel(1000 * MS));
    rig.time_kernel(queue, 0);
    let (read_us, wall_us) = rig.time_kernel(queue, 100 * US);
    assert_eq!(read_us, 104);
    assert!(wall_us.abs_diff(2487) < 15, "{wall_us}");
    assert!(rig.time_kernel(queue, 5 * MS).0.abs_diff(9800) < 50);
}

#[test]
fn hogs_share_equally_whatever_their_kernels() {
    let rig = Rig::new(Timing::H100);
    for (process, ns) in [MS, 20 * MS, 700 * MS].into_iter().enumerate() {
        let queue = rig.client(process, 0);
        (0..1000).for_each(|_| _ = rig.submit(queue, kernel(ns)));
    }
    rig.pass(3_300 + 300 * 2240 * US - 150 * US);
    assert_eq!([0, 1, 2].map(|process| rig.busy_ns(process)), [100 * 2090 * US; 3]);
    assert_eq!(rig.switches(), 300);
}

#[test]
fn streams_of_one_context_overlap_and_count_once() {
    let rig = Rig::new(Timing::FREE);
    let first = rig.client(0, 0);
    let second = rig.sibling(first);
    rig.submit(first, kernel(3 * MS));
    assert_eq!(rig.wait(rig.submit(second, kernel(5 * MS))), 5 * MS);
    assert_eq!(rig.busy_ns(0), 5 * MS);
}

#[test]
fn gpus_are_independent() {
    let rig = Rig::new(Timing::FREE);
    rig.submit(rig.client(0, 1), kernel(9 * MS));
    assert_eq!(rig.wait(rig.submit(rig.client(1, 0), kernel(9 * MS))), 9 * MS);
}

#[test]
fn a_full_queue_has_room_once_its_oldest_command_ends() {
    let rig = Rig::new(Timing::H100);
    let queue = rig.client(0, 0);
    let fences: Vec<Fence> = (0..1021).map(|_| rig.submit(queue, kernel(MS))).collect();
    assert_eq!(rig.engine.submit(queue, kernel(MS), &rig.timing), Err(fences[0]));
    rig.wait(fences[0]);
    assert!(rig.engine.submit(queue, kernel(MS), &rig.timing).is_ok());
}

#[test]
fn copies_queue_on_their_engine_and_ignore_time_slices() {
    let rig = Rig::new(Timing::FREE);
    rig.submit(rig.client(0, 0), kernel(100 * MS));
    let copy =
        |process, engine| rig.submit(rig.client(process, 0), Command::Copy { engine, ns: MS });
    let fences =
        [copy(1, CopyEngine::ToDevice), copy(2, CopyEngine::ToHost), copy(3, CopyEngine::ToDevice)];
    assert_eq!(fences.map(|fence| rig.wait(fence)), [MS, MS, 2 * MS]);
    assert_eq!((rig.busy_ns(1), rig.switches()), (0, 0));
}

#[test]
fn a_waiting_stream_leaves_the_gpu_to_others() {
    let rig = Rig::new(Timing::FREE);
    let (gated, other) = (rig.client(0, 0), rig.client(1, 0));
    let gate = rig.submit(gated, Command::Gate);
    let follower = rig.sibling(gated);
    rig.submit(follower, Command::Wait(gate));
    let end = rig.submit(follower, kernel(MS));
    assert_eq!(rig.wait(rig.submit(other, kernel(9 * MS))), 9 * MS);
    assert_eq!(rig.engine.earliest_ns(end, &rig.timing), NEVER);
    rig.engine.open_gate(gate, &rig.timing);
    assert_eq!(rig.wait(end), 10 * MS + 150 * US);
}

#[test]
fn a_rendezvous_holds_its_gpu_until_the_peer_starts() {
    let rig = Rig::new(Timing::FREE);
    let (near, far) = (rig.client(0, 0), rig.client(1, 1));
    let meeting = Command::Rendezvous { id: 7, parties: 2, ns: MS };
    for round in 1..=2 {
        let end = rig.submit(near, meeting);
        rig.submit(far, kernel(4 * MS));
        rig.submit(far, meeting);
        assert_eq!(rig.wait(end), round * 5 * MS);
    }
    assert_eq!(rig.busy_ns(0), 10 * MS);
}

#[test]
fn a_fault_drops_its_own_context_and_no_other() {
    let rig = Rig::new(Timing::FREE);
    let (doomed, neighbour) = (rig.client(0, 0), rig.client(1, 0));
    let long = rig.submit(rig.sibling(doomed), kernel(100 * MS));
    rig.submit(doomed, Command::Fault);
    assert!(rig.engine.has_faulted(0) && rig.engine.is_reached(long));
    assert_eq!(rig.wait(rig.submit(neighbour, kernel(MS))), MS + 150 * US);
    assert!(!rig.engine.has_faulted(1));
}

#[test]
fn a_closed_process_frees_the_gpu_at_once_and_its_marks_stay_reached() {
    let rig = Rig::new(Timing::FREE);
    let dropped = rig.submit(rig.client(0, 0), kernel(100 * MS));
    let end = rig.submit(rig.client(1, 0), kernel(MS));
    rig.pass(MS);
    rig.engine.close_process(0, &rig.timing);
    assert_eq!(rig.wait(end), 2 * MS);
    let reused = rig.submit(rig.client(2, 0), kernel(MS));
    assert!(reused.queue == dropped.queue && rig.engine.is_reached(dropped));
    assert_eq!(rig.wait(reused), 3 * MS + 150 * US);
}

#[test]
fn rebuilding_recovers_from_a_torn_list_of_active_queues() {
    let rig = Rig::new(Timing::FREE);
    let end = rig.submit(rig.client(0, 0), kernel(MS));
    rig.engine.active_count.set(0);
    rig.engine.rebuild(&rig.timing);
    assert_eq!(rig.wait(end), MS);
}

#[test]
fn samples_split_busy_time_between_periods() {
    let rig = Rig::new(Timing::FREE);
    rig.pass(150 * MS);
    rig.wait(rig.submit(rig.client(0, 0), kernel(80 * MS)));
    let busy = &rig.engine.gpus[0].busy;
    assert_eq!([0, 1, 2].map(|period| busy.in_period(period)), [50 * MS, 30 * MS, 0]);
}

/// Runs a random mix, advancing in steps of at most `step_ns`, and returns when each probe ended.
fn random_mix(seed: u64, step_ns: u64) -> Vec<u64> {
    let rig = Rig::new(Timing::H100);
    let mut draws = (seed << 32..).map(scramble);
    let mut draw = |below: u64| draws.next().unwrap() % below;
    let mut queues: Vec<usize> = (0..4).map(|process| rig.client(process, process / 3)).collect();
    queues.extend([rig.sibling(queues[0]), rig.sibling(queues[1])]);
    let mut ends_ns = Vec::new();
    for _ in 0..300 {
        let [queue, other] = [(); 2].map(|()| queues[index(draw(6))]);
        let command = match draw(8) {
            0 => TIMED,
            1 => Command::Wait(rig.engine.tail(other)),
            2 => Command::Copy { engine: CopyEngine::ToHost, ns: draw(MS) },
            3 if queue != other => {
                let meeting = Command::Rendezvous { id: draw(u64::MAX), parties: 2, ns: draw(MS) };
                rig.submit(other, meeting);
                meeting
            }
            _ => kernel(draw(3 * MS)),
        };
        let fence = rig.submit(queue, command);
        if draw(6) == 0 {
            ends_ns.push(rig.wait(fence));
        }
        let pause_ns = draw(300 * US);
        (0..pause_ns.div_ceil(step_ns))
            .for_each(|nth| rig.pass(step_ns.min(pause_ns - nth * step_ns)));
    }
    ends_ns
}

#[test]
fn waiters_never_oversleep_and_how_often_anyone_looks_changes_nothing() {
    for seed in 0..40 {
        assert_eq!(random_mix(seed, MS), random_mix(seed, 17 * US), "seed {seed}");
    }
}
