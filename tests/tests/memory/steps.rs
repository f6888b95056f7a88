//! A process is stopped, or killed, after each of its writes to the table in turn.
//!
//! It is run an instruction at a time. Others can see only those writes, so they are all the steps
//! that matter.

use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};
use gpufrac_tests::shell::{Lab, Shell, numbers};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

const SETTINGS: &str = "MEMORY=4GiB TENANT=a COMPUTE_LIMIT=0.9";
const QUOTA: u64 = 4 * GIB;
const PAGE: usize = 4096;
const THIS_THREAD: u32 = 0;
/// A stepped launch reads the clock seconds before it reads its limit's bucket. It would find the
/// bucket spent for as long as its sibling kept computing.
const MAX_COMPUTING_STEPS: u32 = 100;

/// The calls that lead up to the one to step through, and that one.
type Scene = (&'static [&'static str], &'static str);

const ALLOCATION: Scene = (&["cuInit 0", "cuCtxCreate_v2 [0] 0 0"], "cuMemAlloc_v2 [0] 1073741824");
const FREE: Scene = (&["cuInit 0", "cuCtxCreate_v2 [0] 0 0", "take plain 1073741824"], "give 0");
const SCENES: [Scene; 5] = [
    (&["cuInit 0", "nvmlInit_v2"], "cuCtxCreate_v2 [0] 0 0"),
    ALLOCATION,
    (&["cuInit 0", "cuCtxCreate_v2 [0] 0 0"], "take pool-default 1073741824"),
    FREE,
    (&["cuInit 0", "cuCtxCreate_v2 [0] 0 0"], "spin 100000"),
];

struct Traced<'a> {
    shell: Shell<'a>,
    shim: Vec<Range<u64>>,
    table: File,
    /// The pages of the table that are in use, by their offsets, as they were last seen.
    pages: Vec<(u64, [u8; PAGE])>,
}

impl<'a> Traced<'a> {
    /// Stopped before it reads `call`. `None`, with a note, where tracing is forbidden.
    fn start(lab: &'a Lab, (earlier, call): Scene) -> Option<Self> {
        let mut shell = lab.start(SETTINGS);
        earlier.iter().for_each(|call| _ = shell.ok(call));
        let maps = fs::read_to_string(format!("/proc/{}/maps", shell.pid)).unwrap();
        let shim = maps.lines().filter(|line| line.ends_with("/libgpufrac.so")).map(|line| {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            hex(start)..hex(end)
        });
        let path = lab.rig.table_dir().read_dir().unwrap().next().unwrap().unwrap().path();
        let bytes = fs::read(&path).unwrap();
        let pages = (0..).step_by(PAGE).zip(bytes.as_chunks().0.iter().copied());
        let pages = pages.filter(|(_, page)| *page != [0; PAGE]).collect();
        let mut traced =
            Self { shell, shim: shim.collect(), table: File::open(path).unwrap(), pages };
        if !traced.order(libc::PTRACE_SEIZE) {
            eprintln!("skipped: this user can't trace processes");
            return None;
        }
        share_a_core_with(traced.shell.pid);
        traced.run(libc::PTRACE_INTERRUPT);
        // The rest keeps it from blocking on its input before we have seen its answer.
        traced.shell.process.send(&format!("{call}\nrepeat 1000000 cuDriverGetVersion [0]"));
        Some(traced)
    }

    fn order(&self, request: u32) -> bool {
        // SAFETY: none of our requests reads or writes through the pointers.
        unsafe { libc::ptrace(request, self.shell.pid, null_mut::<u8>(), null_mut::<u8>()) == 0 }
    }

    fn run(&self, request: u32) {
        assert!(self.order(request));
        let mut status = 0;
        // SAFETY: it writes one integer.
        unsafe { libc::waitpid(self.shell.pid.try_into().unwrap(), &raw mut status, 0) };
        assert!(libc::WIFSTOPPED(status) && libc::WSTOPSIG(status) == libc::SIGTRAP, "{status:x}");
    }

    /// Elsewhere it may hold the simulator's lock, and so stop the GPU itself.
    fn is_in_shim(&self) -> bool {
        let state = fs::read_to_string(format!("/proc/{}/syscall", self.shell.pid)).unwrap();
        let counter = hex(state.trim().rsplit_once(" 0x").unwrap().1);
        self.shim.iter().any(|range| range.contains(&counter))
    }

    fn has_table_changed(&mut self) -> bool {
        let changed = self.pages.iter_mut().map(|(offset, page)| {
            let old = *page;
            self.table.read_exact_at(page, *offset).unwrap();
            old != *page
        });
        changed.filter(|&it| it).count() > 0
    }

    /// Runs it until the table changes. False if the call has succeeded first.
    fn advance(&mut self) -> bool {
        self.has_table_changed();
        let mut has_changed = false;
        loop {
            self.run(libc::PTRACE_SINGLESTEP);
            has_changed |= self.has_table_changed();
            if has_changed && self.is_in_shim() {
                return true;
            }
            if let Some(answer) = self.shell.process.try_line() {
                assert_eq!(numbers(&answer)[0], 0, "{}", self.shell.process.stderr());
                return false;
            }
        }
    }
}

/// A step is several times quicker if it wakes no other core.
fn share_a_core_with(pid: u32) {
    // SAFETY: it takes no arguments.
    let core = unsafe { libc::sched_getcpu() }.try_into().unwrap();
    pin(THIS_THREAD, core);
    pin(pid, core);
}

/// A core that the thread may not use is ignored.
fn pin(thread: u32, core: usize) {
    // SAFETY: zeroes are an empty set, and the call is given its size.
    unsafe {
        let mut cores = std::mem::zeroed();
        libc::CPU_SET(core, &mut cores);
        let thread = thread.try_into().unwrap();
        libc::sched_setaffinity(thread, size_of_val(&cores), &raw const cores);
    }
}

fn hex(text: &str) -> u64 {
    u64::from_str_radix(text, 16).unwrap()
}

fn assert_computes(shell: &mut Shell) {
    shell.ok("spin 100000");
    shell.ok("cuCtxSynchronize");
}

fn survivor(lab: &Lab) -> Shell<'_> {
    let mut shell = lab.tenant(SETTINGS);
    assert_computes(&mut shell);
    shell
}

#[test]
fn stopped_at_any_step_of_an_allocation_or_a_free_a_process_holds_up_nobody() {
    stop_at_steps(&[ALLOCATION, FREE]);
}

#[test]
#[ignore = "runs every call an instruction at a time, which takes 10 s"]
fn stopped_at_any_step_a_process_holds_up_nobody_and_costs_only_its_own() {
    stop_at_steps(&SCENES);
}

fn stop_at_steps(scenes: &[Scene]) {
    let lab = Lab::default();
    let mut sibling = survivor(&lab);
    let own_bytes = sibling.charged();
    for &scene in scenes {
        let Some(mut victim) = Traced::start(&lab, scene) else { return };
        let mut steps = 0;
        while victim.advance() {
            steps += 1;
            // All that the victim could come to have is left to it, and nothing more.
            let piece = sibling.hold("plain", QUOTA - own_bytes - CONTEXT - GIB - 40 * MIB);
            sibling.give(&piece);
            let room = QUOTA - sibling.true_use() - victim.shell.true_use();
            assert_eq!(sibling.refusal("plain", room + 1), OUT_OF_MEMORY, "{scene:?}, {steps}");
            if steps <= MAX_COMPUTING_STEPS || !scene.1.starts_with("spin") {
                assert_computes(&mut sibling);
            }
        }
        println!("{}: {steps} steps", scene.1);
        assert!(steps > 0, "{scene:?}");
    }
}

#[test]
#[ignore = "takes minutes, since each victim is stepped from the start"]
fn killed_at_any_step_a_process_leaves_nothing_behind() {
    let cores = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| {
        for core in 0..cores {
            scope.spawn(move || {
                pin(THIS_THREAD, core);
                kill_at_steps(core + 1, cores);
            });
        }
    });
}

fn kill_at_steps(first: usize, stride: usize) {
    let lab = Lab::default();
    let mut sibling = survivor(&lab);
    let own_bytes = sibling.charged();
    for scene in SCENES {
        for steps in (first..).step_by(stride) {
            let Some(mut victim) = Traced::start(&lab, scene) else { return };
            let has_more = (0..steps).all(|_| victim.advance());
            drop(victim);
            let piece = sibling.hold("plain", QUOTA - own_bytes - 2 * MIB);
            sibling.give(&piece);
            assert_eq!(sibling.charged(), own_bytes, "{scene:?}, {steps}");
            assert_computes(&mut sibling);
            if !has_more {
                break;
            }
        }
    }
}
