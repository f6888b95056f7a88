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
pub enum Blow {
    Kill,
    Stop(Duration),
    CloseDescriptors,
    Exit,
}

impl Node {
    /// One fault every 10 ms or so, until `kills` processes have been killed. Then none is left.
    pub fn suffer(&mut self, kills: u64) {
        let target = self.counted("kills") + kills;
        self.order_all(Order::Roam);
        while self.counted("kills") < target {
            self.cause_fault();
            std::thread::sleep(Duration::from_millis(8));
            self.watch();
        }
        self.end_faults();
    }

    pub fn cause_fault(&mut self) {
        let tenant = self.random.usize(..self.tenants.len());
        let workers = &self.tenants[tenant].workers;
        let pid = self.random.choice(workers).unwrap().process.pid();
        match self.random.u8(..100) {
            0..30 => self.strike(pid, Blow::Kill),
            30..42 => {
                let length = Duration::from_millis(self.random.u64(..1500));
                self.strike(pid, Blow::Stop(length));
            }
            42..50 => self.strike(pid, Blow::CloseDescriptors),
            50..55 => self.strike(pid, Blow::Exit),
            55..65 => self.resize(tenant),
            65 => self.kill_daemon(),
            66..75 => self.start_daemon(),
            _ if self.pending_faults == MAX_PENDING => self.clear_faults(),
            _ => self.fail_calls(),
        }
    }

    pub fn end_faults(&mut self) {
        self.clear_faults();
        self.workers().for_each(|worker| worker.resume());
        self.confirm_grants();
    }

    fn clear_faults(&mut self) {
        self.rig.machine.clear_faults();
        self.pending_faults = 0;
    }

    pub fn kill_daemon(&mut self) {
        let was_up = self.daemon.take().is_some();
        self.count("kills of the daemon", was_up.into());
    }

    fn fail_calls(&mut self) {
        let functions: Vec<_> = FUNCTIONS.split_whitespace().collect();
        // Beside swappable tenants, a fixed one's refusals are judged, so none may be made up.
        let may_refuse = !self.tenants.iter().any(|it| it.role.is_swappable);
        let fault = match self.random.u8(..10) {
            0 if may_refuse => Fault::RandomAllocations { seed: self.random.u64(..), one_in: 20 },
            1 => Fault::NvmlCall { passed: self.random.u64(..20), code: UNKNOWN },
            _ => {
                let function = self.random.choice(functions).unwrap();
                Fault::calls(function, UNKNOWN, self.random.u64(1..5))
            }
        };
        self.rig.machine.inject(fault);
        self.pending_faults += 1;
        self.count("driver faults", 1);
    }

    /// It does nothing to a process that is in no state for it.
    pub fn strike(&mut self, pid: u32, blow: Blow) {
        let mut workers = self.tenants.iter_mut().flat_map(|tenant| &mut tenant.workers);
        let Some(worker) = workers.find(|it| it.process.pid() == pid) else { return };
        let what = match (blow, worker.state) {
            (Blow::Kill, State::Running | State::Stopped { .. }) => {
                worker.kill();
                "kills"
            }
            (Blow::Stop(length), State::Running) => {
                self.rig.machine.frozen(|| worker.process.stop());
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
            _ => return,
        };
        self.count(what, 1);
    }
}
