//! The quota against the fake driver, with a table in a temporary folder.

use super::{GpuRef, Memory, OutParam, OutPtr, blocks, contexts, free, info, modules};
use crate::driver::fake::{self, Machine};
use crate::{Status, testing};
use gpufrac_driver::cuda::*;
use std::cell::{Cell, RefCell};
use tempfile::TempDir;

const MIB: u64 = 1 << 20;
const CONTEXT_MIB: u64 = (fake::CONTEXT_BYTES[0] + fake::CONTEXT_BYTES[1]) / MIB;
const REFUSED: Status<u64> = Err(CUDA_ERROR_OUT_OF_MEMORY);

struct Process {
    memory: Box<Memory>,
    gpu: GpuRef,
    /// The contexts that memory has said are gone.
    torn_down: RefCell<Vec<u64>>,
    dir: TempDir,
}

/// Runs `hook` for a call that does `create`. After an error the program must hold no handle.
fn creating(
    create: impl Fn(&mut Machine) -> Status<u64>,
    hook: impl FnOnce(&OutParam) -> Status,
) -> Status<u64> {
    let found = Cell::new(0_u64);
    let pass = || fake::with(&create).map(|handle| found.set(handle));
    // SAFETY: the place outlives the hook.
    let status = OutParam::with(&pass, unsafe { OutPtr::new(found.as_ptr()) }.unwrap(), hook);
    assert!(status.is_ok() || found.get() == 0, "the program was left a handle");
    status.map(|()| found.get())
}

impl Process {
    /// It has a context on GPU 0, and `spare_mib` of its quota left.
    fn new(spare_mib: u64, settings: &str) -> Self {
        let (memory, dir) =
            (Box::new(Memory::new(|_| Err(CUDA_ERROR_INVALID_DEVICE))), TempDir::new().unwrap());
        let settings = format!("MEMORY={}MiB {settings}", CONTEXT_MIB + spare_mib);
        let gpu = memory.on(testing::join(dir.path(), 0, &settings));
        let process = Self { memory, gpu, torn_down: RefCell::default(), dir };
        process.create_context(gpu).unwrap();
        process
    }

    /// What is charged on GPU 0, beyond one context.
    fn held_mib(&self) -> u64 {
        self.gpu.member.held().0 / MIB - CONTEXT_MIB
    }

    fn assert_agrees_with_card(&self) {
        assert_eq!(self.gpu.member.held().0, fake::with(|it| it.used_bytes(0)));
    }

    fn teardown(&self) -> impl Fn(&[CUcontext], &mut dyn FnMut() -> bool) {
        |contexts, destroy| {
            if destroy() {
                self.torn_down.borrow_mut().extend(contexts.iter().map(|&it| it as u64));
            }
        }
    }

    fn create_context(&self, gpu: GpuRef) -> Status<u64> {
        let hook = |out: &OutParam| contexts::create(&self.memory, &self.teardown(), gpu, out);
        creating(|it| Ok(it.create_context(gpu.device)), hook)
    }

    fn destroy_context(&self, context: u64) -> Status {
        let pass = || fake::with(|it| it.destroy(context));
        contexts::destroy(&self.memory, &self.teardown(), context as CUcontext, &pass)
    }

    fn allocate(&self, bytes: u64) -> Status<u64> {
        creating(|it| Ok(it.allocate(bytes)), |out| blocks::plain(&self.memory, out, bytes))
    }

    fn free(&self, address: u64) -> Status {
        free(&self.memory, address, &|| fake::with(|it| it.destroy(address)))
    }

    fn load_module(&self, bytes: u64) -> Status<u64> {
        let hook = |out: &OutParam| modules::load_module(&self.memory, out);
        creating(|it| Ok(it.allocate(bytes)), hook)
    }
}

#[test]
fn a_block_is_charged_in_whole_pages_until_it_is_freed() {
    let process = Process::new(100, "");
    let block = process.allocate(9 * MIB).unwrap();
    assert_eq!(process.held_mib(), 10);
    process.assert_agrees_with_card();
    assert_eq!(info(&process.memory, process.gpu).unwrap().free.0, 90 * MIB);
    process.free(block).unwrap();
    assert_eq!(process.held_mib(), 0);
}

#[test]
fn a_request_past_the_quota_never_reaches_the_driver() {
    let process = Process::new(100, "");
    process.allocate(100 * MIB).unwrap();
    let hook = |out: &OutParam| blocks::plain(&process.memory, out, 2 * MIB);
    assert_eq!(creating(|_| panic!("the driver was called"), hook), REFUSED);
    assert_eq!(process.held_mib(), 100);
}

#[test]
fn observing_charges_past_the_quota_and_refuses_nothing() {
    let process = Process::new(100, "MODE=observe");
    process.allocate(200 * MIB).unwrap();
    assert_eq!(process.held_mib(), 200);
}

#[test]
fn a_claim_is_held_during_the_call_and_rolled_back_if_the_driver_fails() {
    let process = Process::new(100, "");
    let fail = |_: &mut Machine| {
        assert_eq!(process.held_mib(), 60);
        Err(CUDA_ERROR_UNKNOWN)
    };
    let hook = |out: &OutParam| blocks::plain(&process.memory, out, 60 * MIB);
    assert_eq!(creating(fail, hook), Err(CUDA_ERROR_UNKNOWN));
    assert_eq!(process.held_mib(), 0);
}

#[test]
fn a_free_that_fails_leaves_the_block_charged() {
    let process = Process::new(100, "");
    let block = process.allocate(8 * MIB).unwrap();
    assert_eq!(free(&process.memory, block, &|| Err(CUDA_ERROR_UNKNOWN)), Err(CUDA_ERROR_UNKNOWN));
    assert_eq!(process.held_mib(), 8);
    process.free(block).unwrap();
    assert_eq!(process.held_mib(), 0);
}

#[test]
fn small_blocks_share_a_page_until_the_last_is_freed() {
    let process = Process::new(2, "");
    let blocks = [(); 4].map(|()| process.allocate(MIB / 2).unwrap());
    assert_eq!(process.allocate(MIB / 2), REFUSED);
    for block in blocks {
        assert_eq!(process.held_mib(), 2);
        process.free(block).unwrap();
    }
    assert_eq!(process.held_mib(), 0);
}

#[test]
fn a_small_block_that_turns_out_to_need_a_new_page_is_freed_again() {
    let process = Process::new(2, "");
    let [first, _] = [(); 2].map(|()| process.allocate(MIB).unwrap());
    // The page now has room, which the fake driver doesn't use again.
    free(&process.memory, first, &|| Ok(())).unwrap();
    assert_eq!(process.allocate(MIB), REFUSED);
    assert!(fake::with(|it| it.calls.contains(&"cuMemFree_v2")));
    process.assert_agrees_with_card();
}

#[test]
fn destroying_a_context_gives_back_what_it_owned_and_nothing_else() {
    let process = Process::new(1000, "");
    process.allocate(20 * MIB).unwrap();
    let second = process.create_context(process.gpu).unwrap();
    process.allocate(40 * MIB).unwrap();
    process.load_module(6 * MIB).unwrap();
    assert_eq!(process.held_mib(), 20 + CONTEXT_MIB + 46);
    process.destroy_context(second).unwrap();
    assert_eq!(process.held_mib(), 20);
    assert_eq!(*process.torn_down.borrow(), [second]);
}

#[test]
fn a_context_that_the_driver_fails_to_destroy_stays_charged() {
    let process = Process::new(1000, "");
    let context = process.create_context(process.gpu).unwrap() as CUcontext;
    let fail = || Err(CUDA_ERROR_UNKNOWN);
    assert_eq!(contexts::destroy(&process.memory, &process.teardown(), context, &fail), fail());
    assert_eq!(process.held_mib(), CONTEXT_MIB);
    assert!(process.torn_down.borrow().is_empty());
}

#[test]
fn a_second_context_that_does_not_fit_is_refused() {
    let process = Process::new(100, "");
    assert_eq!(process.create_context(process.gpu), REFUSED);
    process.assert_agrees_with_card();
}

#[test]
fn each_gpu_has_its_own_quota_and_a_free_finds_the_right_one() {
    let process = Process::new(10, "");
    let first = process.allocate(10 * MIB).unwrap();
    let other = process.memory.on(testing::join(process.dir.path(), 1, "MEMORY=1GiB"));
    process.create_context(other).unwrap();
    process.allocate(500 * MIB).unwrap();
    process.free(first).unwrap();
    assert_eq!((process.held_mib(), other.member.held().0 / MIB), (0, CONTEXT_MIB + 500));
}

#[test]
fn a_module_is_measured_and_one_past_the_quota_is_unloaded_with_or_without_nvml() {
    for lacks_nvml in [false, true] {
        fake::with(|it| *it = Machine::default());
        fake::with(|it| it.lacks_nvml = lacks_nvml);
        let process = Process::new(100, "");
        assert_eq!(process.gpu.nvml.is_unavailable(), lacks_nvml);
        let module = process.load_module(60 * MIB).unwrap();
        assert_eq!(process.held_mib(), 60);
        assert_eq!(process.load_module(60 * MIB), REFUSED);
        process.assert_agrees_with_card();
        modules::unload(&process.memory, module, &|| fake::with(|it| it.destroy(module))).unwrap();
        assert_eq!(process.held_mib(), 0);
    }
}

#[test]
fn a_query_of_our_own_that_fails_once_is_tried_again() {
    let process = Process::new(100, "");
    let current_gpu = || process.memory.current_gpu().map(|gpu| gpu.is_some());
    fake::with(|it| it.errors = vec![("cuCtxGetDevice", CUDA_ERROR_UNKNOWN)]);
    assert_eq!(current_gpu(), Ok(true));
    // Passing the program's call on now would leave it uncharged.
    fake::with(|it| it.errors = vec![("cuCtxGetDevice", CUDA_ERROR_UNKNOWN); 2]);
    assert_eq!(current_gpu(), Err(CUDA_ERROR_UNKNOWN));
}
