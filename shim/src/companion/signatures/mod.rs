//! The NVML functions that monitors poll, and what their arguments point to. Any other brings a
//! swapped-out process back.

use Argument::*;
use gpufrac_driver::nvml::*;

pub const MAX_ARGUMENTS: usize = 8;

#[derive(Clone, Copy)]
pub enum Argument {
    Value,
    Handle,
    HandleOut,
    /// A C string.
    Text,
    /// It points to this many bytes.
    Data(usize),
    /// The same, provided that the size in the structure's first word agrees.
    Versioned(usize),
    /// It points to entries of this size. The argument at that place says how many.
    Array(usize, usize),
    /// The same, where that argument points to the count.
    List(usize, usize),
}

/// How an argument travels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wire {
    Value,
    /// By its index, since each process has handles of its own.
    Device,
    DeviceOut,
    Buffer,
}

impl Wire {
    pub const ALL: [Self; 4] = [Self::Value, Self::Device, Self::DeviceOut, Self::Buffer];
}

const INT: Argument = Data(size_of::<u32>());
const LONG: Argument = Data(size_of::<u64>());

/// Names are given without `nvmlDeviceGet`, or else without `nvml`.
const SIGNATURES: &[(&str, &[Argument])] = &[
    ("Count Count_v2 SystemGetCudaDriverVersion SystemGetCudaDriverVersion_v2", &[INT]),
    ("SystemGetDriverVersion SystemGetNVMLVersion", &[Array(1, 1), Value]),
    ("SystemGetProcessName", &[Value, Array(1, 2), Value]),
    ("HandleByIndex HandleByIndex_v2", &[Value, HandleOut]),
    ("HandleByUUID HandleBySerial HandleByPciBusId HandleByPciBusId_v2", &[Text, HandleOut]),
    ("DeviceHandleFromMigDeviceHandle", &[Handle, HandleOut]),
    ("Name UUID Serial", &[Handle, Array(1, 2), Value]),
    (
        "Index MinorNumber Architecture Brand ComputeMode PersistenceMode DisplayActive DisplayMode \
         PerformanceState PowerState PowerUsage PowerManagementLimit PowerManagementDefaultLimit \
         EnforcedPowerLimit FanSpeed NumFans CurrPcieLinkGeneration CurrPcieLinkWidth NumGpuCores \
         MaxPcieLinkGeneration MaxPcieLinkWidth PcieReplayCounter MemoryBusWidth \
         DeviceIsMigDeviceHandle",
        &[Handle, INT],
    ),
    (
        "TotalEnergyConsumption CurrentClocksEventReasons CurrentClocksThrottleReasons",
        &[Handle, LONG],
    ),
    (
        "Temperature TemperatureThreshold ClockInfo MaxClockInfo FanSpeed_v2 PcieThroughput",
        &[Handle, Value, INT],
    ),
    (
        "MigMode EccMode CudaComputeCapability EncoderUtilization DecoderUtilization \
         PowerManagementLimitConstraints",
        &[Handle, INT, INT],
    ),
    ("Clock", &[Handle, Value, Value, INT]),
    ("TotalEccErrors", &[Handle, Value, Value, LONG]),
    ("MemoryInfo", &[Handle, Data(size_of::<nvmlMemory_t>())]),
    ("MemoryInfo_v2", &[Handle, Versioned(size_of::<nvmlMemory_v2_t>())]),
    ("BAR1MemoryInfo", &[Handle, Data(size_of::<nvmlBAR1Memory_t>())]),
    ("UtilizationRates", &[Handle, Data(size_of::<nvmlUtilization_t>())]),
    ("TemperatureV", &[Handle, Versioned(size_of::<nvmlTemperature_t>())]),
    ("PciInfo_v3", &[Handle, Data(size_of::<nvmlPciInfo_t>())]),
    ("FieldValues", &[Handle, Value, Array(size_of::<nvmlFieldValue_t>(), 1)]),
    (
        "ComputeRunningProcesses GraphicsRunningProcesses MPSComputeRunningProcesses",
        &[Handle, INT, List(size_of::<nvmlProcessInfo_v1_t>(), 1)],
    ),
    (
        "ComputeRunningProcesses_v2 GraphicsRunningProcesses_v2 MPSComputeRunningProcesses_v2 \
         ComputeRunningProcesses_v3 GraphicsRunningProcesses_v3 MPSComputeRunningProcesses_v3",
        &[Handle, INT, List(size_of::<nvmlProcessInfo_v2_t>(), 1)],
    ),
    (
        "ProcessUtilization",
        &[Handle, List(size_of::<nvmlProcessUtilizationSample_t>(), 2), INT, Value],
    ),
    ("Samples", &[Handle, Value, Value, INT, INT, List(size_of::<nvmlSample_t>(), 4)]),
];

pub fn of(function: &str) -> Option<&'static [Argument]> {
    let short = function.strip_prefix("nvmlDeviceGet").or(function.strip_prefix("nvml"))?;
    let found = SIGNATURES.iter().find(|(names, _)| names.split(' ').any(|name| name == short));
    found.map(|&(_, arguments)| arguments)
}

#[cfg(test)]
mod tests;
