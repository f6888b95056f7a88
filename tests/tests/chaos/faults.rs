//! What goes wrong.

use crate::node::Node;
use crate::worker::{Order, State};
use gpufrac_sim::Fault;
use std::time::{Duration, Instant};

/// Both CUDA's and NVML's unknown error.
const UNKNOWN: u32 = 999;
/// The simulator holds no more than 32 pending faults.
const MAX_PENDING: usize = 24;

/// What the workers call, then what the shim and the daemon call on their own account.
const FUNCTIONS: &str = "
    cuDevicePrimaryCtxRetain cuModuleLoadData cuLaunchKernel cuStreamSynchronize cuMemAlloc
    cuMemAllocPitch cuMemAllocAsync cuMemCreate cuArrayCreate cuMemFree cuMemRelease cuArrayDestroy
    cuStreamBeginCapture cuStreamEndCapture cuGraphInstantiateWithFlags cuGraphLaunch
    cuGraphExecDestroy cuDeviceGraphMemTrim

    cuCtxGetCurrent cuCtxGetDevice cuCtxPushCurrent cuDeviceGetUuid cuDeviceTotalMem cuMemGetInfo
    cuDeviceGetAttribute cuDeviceGetMemPool cuMemPoolGetAttribute cuMemPoolTrimTo cuGraphUpload
    cuGraphGetNodes cuGraphNodeGetType cuDeviceGetGraphMemAttribute cuStreamGetCtx cuStreamQuery
    cuStreamIsCapturing cuEventCreate cuEventRecord cuEventQuery cuEventElapsedTime cuStreamGetDevice
    cuStreamCreate
    nvmlInit nvmlDeviceGetHandleByUUID nvmlDeviceGetMemoryInfo nvmlDeviceGetComputeRunningProcesses";

#[derive(Clone, Copy)]
enum Blow {
    Kill,
    Stop,
    CloseDescriptors,
    Exit,
}

impl Node {
    /// One fault every 10 ms or so, until `kills` processes have been killed. Then none is left.
    pub fn suffer(&mut self, kills: u64) {
        let (mut killed, mut pending) = (0, 0);
        self.order_all(Order::Roam);
        while killed < kills {
            match self.random.u8(..100) {
                0..30 => killed += u64::from(self.strike(Blow::Kill)),
                30..42 => _ = self.strike(Blow::Stop),
                42..50 => _ = self.strike(Blow::CloseDescriptors),
                50..55 => _ = self.strike(Blow::Exit),
                55..65 => {
                    let tenant = self.random.usize(..self.tenants.len());
                    self.resize(tenant);
                }
                65 => self.kill_daemon(),
                66..75 => self.start_daemon(),
                _ if pending == MAX_PENDING => {
                    self.rig.machine.clear_faults();
                    pending = 0;
                }
                _ => {
                    self.fail_calls();
                    pending += 1;
                }
            }
            std::thread::sleep(Duration::from_millis(8));
            self.watch();
        }
        self.rig.machine.clear_faults();
        self.workers().for_each(|worker| worker.resume());
        self.confirm_grants();
    }

    pub fn kill_daemon(&mut self) {
        let was_up = self.daemon.take().is_some();
        self.count("kills of the daemon", was_up.into());
    }

    fn fail_calls(&mut self) {
        let functions: Vec<_> = FUNCTIONS.split_whitespace().collect();
        let fault = match self.random.u8(..10) {
            0 => Fault::RandomAllocations { seed: self.random.u64(..), one_in: 20 },
            1 => Fault::NvmlCall { passed: self.random.u64(..20), code: UNKNOWN },
            _ => {
                let function = self.random.choice(functions).unwrap();
                Fault::calls(function, UNKNOWN, self.random.u64(1..5))
            }
        };
        self.rig.machine.inject(fault);
        self.count("driver faults", 1);
    }

    /// Returns whether the process that it picked could be struck.
    fn strike(&mut self, blow: Blow) -> bool {
        let workers = &mut self.random.choice(&mut self.tenants).unwrap().workers;
        let worker = self.random.choice(workers).unwrap();
        let what = match (blow, worker.state) {
            (Blow::Kill, State::Running | State::Stopped { .. }) => {
                worker.kill();
                "kills"
            }
            (Blow::Stop, State::Running) => {
                self.rig.machine.frozen(|| worker.process.stop());
                let length = Duration::from_millis(self.random.u64(..1500));
                worker.state = State::Stopped { until: Instant::now() + length };
                "stops"
            }
            (Blow::CloseDescriptors, State::Running) => {
                worker.order(Order::CloseDescriptors);
                "closings of all descriptors"
            }
            (Blow::Exit, State::Running) => {
                worker.order(Order::Exit);
                "exits with work in flight"
            }
            _ => return false,
        };
        self.count(what, 1);
        true
    }
}
