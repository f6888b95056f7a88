//! What each driver function means for a process that may be swapped out.

use gpufrac_policy::swap::Obstacle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It counts as activity, and brings the process back. Any function not listed below is this.
    Work,
    /// Work after which the driver can't checkpoint the process.
    Pinning(Obstacle),
    /// Work that only gives something back, which a process that is exiting has no need to do.
    Release,
    /// It asks whether work has finished. While the process is out, all of it has.
    WorkQuery,
    /// `cuMemGetInfo`, which its hook can answer from the table.
    MemoryQuery,
    /// It concerns only the thread's context or the device's properties, and goes to the driver even
    /// while that is locked. The runtime makes such calls around every poll.
    Light,
    /// NVML. While the process is out, its companion answers.
    Monitor,
}

const LIGHT: &str = "cuInit cuDriverGetVersion cuGetErrorName cuGetErrorString cuGetProcAddress \
    cuCtxGetCurrent cuCtxSetCurrent cuCtxPushCurrent cuCtxPopCurrent cuCtxGetDevice cuCtxGetId \
    cuCtxGetApiVersion cuCtxGetFlags cuDevicePrimaryCtxGetState cuThreadExchangeStreamCaptureMode \
    cuDeviceGet cuDeviceGetCount cuDeviceGetAttribute cuDeviceGetName cuDeviceGetUuid \
    cuDeviceGetPCIBusId cuDeviceGetByPCIBusId cuDeviceGetProperties cuDeviceComputeCapability \
    cuDeviceTotalMem";

/// By how their names begin.
const PINNING: [(&str, Obstacle); 3] = [
    ("cuMemAllocManaged cuLibraryGetManaged", Obstacle::ManagedMemory),
    (
        "cuIpc cuMemExport cuMemImport cuMemPoolExport cuMemPoolImport cuMulticastCreate \
         cuMulticastAdd cuMulticastBind cuLogicalEndpoint",
        Obstacle::SharedMemory,
    ),
    ("cuGraphics cuGL cuEGL cuVDPAU cuImportExternal cuMemGetHandleForAddress", Obstacle::Interop),
];

const RELEASE_ENDINGS: &str = "Destroy Unload Release Unregister Free FreeAsync FreeHost Unmap";

impl Kind {
    /// `name` may have the suffix of a version.
    pub fn of(name: &str) -> Self {
        let name = name.split('_').next().unwrap_or(name);
        let begins = |(starts, _): &(&str, _)| starts.split(' ').any(|it| name.starts_with(it));
        match name {
            _ if name.starts_with("nvml") => Self::Monitor,
            "cuEventQuery" | "cuStreamQuery" => Self::WorkQuery,
            "cuMemGetInfo" => Self::MemoryQuery,
            _ if LIGHT.split(' ').any(|light| light == name) => Self::Light,
            _ if RELEASE_ENDINGS.split(' ').any(|ending| name.ends_with(ending)) => Self::Release,
            _ => PINNING.into_iter().find(begins).map_or(Self::Work, |(_, it)| Self::Pinning(it)),
        }
    }

    pub fn is_work(self) -> bool {
        matches!(self, Self::Work | Self::Pinning(_) | Self::Release)
    }
}

#[cfg(test)]
mod tests;
