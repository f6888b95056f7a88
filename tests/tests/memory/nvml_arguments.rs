//! Null pointers, short buffers and wrong versions get what `nvml.h` says, with or without the shim.

use gpufrac_driver::nvml::*;
use gpufrac_sim::{Fault, Spec, Utilisation};
use gpufrac_tests::shell::{Lab, Shell};
use gpufrac_tests::{declared_functions, shim_hooks};

const INVALID: u32 = NVML_ERROR_INVALID_ARGUMENT;
const SHORT: u32 = NVML_ERROR_INSUFFICIENT_SIZE;
const MISMATCH: u32 = NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
const UNINITIALIZED: u32 = NVML_ERROR_UNINITIALIZED;
const DETAILS: &str = "nvmlDeviceGetRunningProcessDetailList";
const SAMPLES: &str = "nvmlDeviceGetProcessUtilization";
const SAMPLE_DETAILS: &str = "nvmlDeviceGetProcessesUtilizationInfo";

/// A shell that has NVML started.
struct Caller<'a> {
    shell: Shell<'a>,
    gpu: u64,
    /// Host memory, for the lists that a structure points to.
    array: u64,
}

impl<'a> Caller<'a> {
    fn new(mut shell: Shell<'a>) -> Self {
        shell.ok("nvmlInit_v2");
        let gpu = shell.get("nvmlDeviceGetHandleByIndex_v2 0 [0]");
        Self { gpu, array: shell.get("cuMemAllocHost_v2 [0] 4096"), shell }
    }

    /// In `call`, `GPU` is the handle, `ARRAY` the host memory, and `ROOM` a buffer of 32 words.
    fn ask(&mut self, call: &str) -> (u32, Vec<u64>) {
        let call = call
            .replace(" GPU", &format!(" {}", self.gpu))
            .replace("ARRAY", &self.array.to_string())
            .replace("ROOM", &format!("[{}]", ["0"; 32].join(",")));
        let answer = self.shell.ask(&call);
        (answer[0].try_into().unwrap(), answer[1..].to_vec())
    }
}

/// The first word of a structure of `bytes`, with the 32-bit field that follows its version.
fn head(bytes: u64, version: u64, field: u32) -> u64 {
    bytes | version << 24 | u64::from(field) << 32
}

fn details(version: u64, mode: u32, room: u32, array: &str) -> String {
    format!("{DETAILS} GPU [{},{room},{array}]", head(24, version, mode))
}

fn sample_details(version: u64, room: u32, array: &str) -> String {
    format!("{SAMPLE_DETAILS} GPU [{},0,{array}]", head(24, version, room))
}

/// Calls with their statuses, on a GPU where the caller sees two to four compute processes.
fn cases() -> Vec<(String, u32)> {
    let mut cases = Vec::new();
    let mut add = |functions: &[&str], calls: &[(&str, u32)]| {
        for function in functions {
            cases
                .extend(calls.iter().map(|(rest, status)| (format!("{function} {rest}"), *status)));
        }
    };
    add(&["nvmlDeviceGetCount", "nvmlDeviceGetCount_v2"], &[("[0]", 0), ("0", INVALID)]);
    add(
        &["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetHandleByIndex_v2"],
        &[("0 [0]", 0), ("1 [0]", INVALID), ("0 0", INVALID)],
    );
    add(
        &["nvmlDeviceGetHandleByPciBusId", "nvmlDeviceGetHandleByPciBusId_v2"],
        &[
            ("'0000:18:00.0 [0]", 0),
            ("'18:00.0 0", INVALID),
            ("'0000:19:00.0 [0]", NVML_ERROR_NOT_FOUND),
            ("'nowhere [0]", INVALID),
            ("0 [0]", INVALID),
        ],
    );
    add(
        &["nvmlDeviceGetHandleByUUID", "nvmlDeviceGetHandleBySerial"],
        &[("'0123 [0]", NVML_ERROR_NOT_FOUND), ("0 [0]", INVALID)],
    );
    let uuid = |version, kind| {
        let bytes = u128::from_le_bytes(gpufrac_sim::card::Card::whole(0).uuid_bytes());
        let (low, high) = (bytes & u128::from(u64::MAX), bytes >> 64);
        format!("[{},{low},{high},0,0,0,0] [0]", head(52, version, kind))
    };
    add(
        &["nvmlDeviceGetHandleByUUIDV"],
        &[
            (&uuid(1, NVML_UUID_TYPE_BINARY), 0),
            (&uuid(1, NVML_UUID_TYPE_NONE), INVALID),
            (&uuid(2, NVML_UUID_TYPE_BINARY), MISMATCH),
            ("0 [0]", INVALID),
        ],
    );
    add(&["nvmlSystemGetDriverVersion"], &[("ROOM 80", 0), ("ROOM 4", SHORT), ("0 80", INVALID)]);
    add(&["nvmlSystemGetProcessName"], &[("1 ROOM 0", INVALID), ("1 0 64", INVALID)]);
    add(
        &["nvmlDeviceGetMemoryInfo", "nvmlDeviceGetUtilizationRates"],
        &[("GPU ROOM", 0), ("GPU 0", INVALID), ("0 ROOM", INVALID)],
    );
    let memory = |bytes, version| format!("GPU [{},0,0,0,0]", head(bytes, version, 0));
    add(
        &["nvmlDeviceGetMemoryInfo_v2"],
        &[(&memory(40, 2), 0), (&memory(40, 1), MISMATCH), (&memory(0, 2), MISMATCH)],
    );
    add(&["nvmlDeviceGetMemoryInfo_v2"], &[("GPU 0", INVALID), ("0 ROOM", INVALID)]);
    for (kind, if_short) in [("Compute", SHORT), ("Graphics", 0), ("MPSCompute", 0)] {
        for version in ["", "_v2", "_v3"] {
            add(
                &[&format!("nvmlDeviceGet{kind}RunningProcesses{version}")],
                &[
                    ("GPU [4] ROOM", 0),
                    ("GPU [1] ROOM", if_short),
                    ("GPU [0] ROOM", if_short),
                    ("GPU [0] 0", if_short),
                    ("GPU [1] 0", INVALID),
                    ("GPU [4] 0", INVALID),
                    ("GPU 0 ROOM", INVALID),
                    ("0 [4] ROOM", INVALID),
                ],
            );
        }
    }
    add(
        &[SAMPLES],
        &[
            ("GPU ROOM [4] 0", 0),
            ("GPU ROOM [1] 0", SHORT),
            ("GPU 0 [0] 0", SHORT),
            ("GPU 0 [4] 0", SHORT),
            ("GPU ROOM [4] 0x7fffffffffffffff", NVML_ERROR_NOT_FOUND),
            ("GPU 0 [0] 0x7fffffffffffffff", SHORT),
            ("GPU ROOM 0 0", INVALID),
            ("0 ROOM [4] 0", INVALID),
        ],
    );
    add(
        &["nvmlDeviceGetSamples GPU 1 0 [0]"],
        &[("[4] ROOM", 0), ("[0] 0", 0), ("[0] ROOM", INVALID), ("0 ROOM", INVALID)],
    );
    add(&[DETAILS, SAMPLE_DETAILS], &[("GPU 0", INVALID), ("0 ROOM", INVALID)]);
    cases.extend([
        (details(1, NVML_PROCESS_MODE_COMPUTE, 4, "ARRAY"), 0),
        (details(1, NVML_PROCESS_MODE_COMPUTE, 1, "ARRAY"), SHORT),
        (details(1, NVML_PROCESS_MODE_COMPUTE, 0, "0"), SHORT),
        (details(1, NVML_PROCESS_MODE_COMPUTE, 4, "0"), INVALID),
        (details(1, NVML_PROCESS_MODE_GRAPHICS, 0, "0"), 0),
        (details(1, NVML_PROCESS_MODE_ALL, 0, "0"), SHORT),
        (details(1, NVML_PROCESS_MODE_MAX, 4, "ARRAY"), INVALID),
        (details(2, NVML_PROCESS_MODE_COMPUTE, 4, "ARRAY"), INVALID),
        (sample_details(1, 4, "ARRAY"), 0),
        (sample_details(1, 1, "ARRAY"), SHORT),
        (sample_details(1, 4, "0"), SHORT),
        (sample_details(2, 4, "ARRAY"), MISMATCH),
    ]);
    cases
}

#[test]
fn each_hooked_function_answers_as_the_header_says_before_and_after_a_shutdown() {
    let cases = cases();
    let counts = |name: &str| name.starts_with("nvmlInit") || name == "nvmlShutdown";
    for name in declared_functions().filter(|name| name.starts_with("nvml") && shim_hooks(name)) {
        let is_called = cases.iter().any(|(call, _)| call.split(' ').next() == Some(name));
        assert!(is_called || counts(name), "{name} is hooked, and has no case here");
    }
    // With these figures every process always has a sample.
    let lab = Lab::new(&Spec { nvml_utilisation: Utilisation::Nonsense, ..Spec::default() });
    let tenant = || lab.tenant("MEMORY=4GiB TENANT=a");
    let _sibling = tenant();
    for (which, shell) in [("bare", lab.bare()), ("shim", tenant())] {
        let mut caller = Caller::new(shell);
        for (call, status) in &cases {
            assert_eq!(caller.ask(call).0, *status, "{which}: {call}");
        }
        caller.shell.ok("nvmlShutdown");
        for (call, _) in
            cases.iter().filter(|(call, _)| shim_hooks(call.split(' ').next().unwrap()))
        {
            assert_eq!(caller.ask(call).0, UNINITIALIZED, "{which}: {call}");
        }
        assert_eq!(caller.ask("nvmlSystemGetNVMLVersion ROOM 80").0, 0, "{which}");
    }
}

#[test]
fn a_sample_buffer_sized_while_the_tenant_was_idle_holds_its_samples_later() {
    let lab = Lab::default();
    let mut caller = Caller::new(lab.tenant("MEMORY=4GiB"));
    let (status, room) = caller.ask(&format!("{SAMPLES} GPU 0 [0] 0"));
    assert_eq!(status, SHORT);
    lab.rig.machine.set_nvml_utilisation(Utilisation::Nonsense);
    assert_eq!(caller.ask(&format!("{SAMPLES} GPU ARRAY [{}] 0", room[0])), (0, vec![1]));
}

#[test]
fn a_list_of_a_later_version_is_left_to_a_driver_that_knows_it() {
    let lab = Lab::default();
    let mut caller = Caller::new(lab.tenant("MEMORY=4GiB"));
    for (function, call) in [
        (DETAILS, details(2, NVML_PROCESS_MODE_COMPUTE, 4, "ARRAY")),
        (SAMPLE_DETAILS, sample_details(2, 4, "ARRAY")),
    ] {
        let (_, untouched) = caller.ask(&call);
        // The driver accepts it, and writes nothing.
        lab.rig.machine.inject(Fault::calls(function, NVML_SUCCESS, 1));
        assert_eq!(caller.ask(&call), (0, untouched), "{function}");
    }
}

#[test]
fn detail_lists_show_the_tenant_in_each_mode_that_covers_computing() {
    for nvml_foreign_pids in [false, true] {
        let lab = Lab::new(&Spec { nvml_foreign_pids, ..Spec::default() });
        let _other = lab.bare();
        let mut caller = Caller::new(lab.tenant("MEMORY=4GiB"));
        for (mode, count) in [
            (NVML_PROCESS_MODE_COMPUTE, 1),
            (NVML_PROCESS_MODE_GRAPHICS, 0),
            (NVML_PROCESS_MODE_MPS, 0),
            (NVML_PROCESS_MODE_ALL, 1),
        ] {
            let (status, list) = caller.ask(&details(1, mode, 4, "ARRAY"));
            assert_eq!((status, list[1]), (0, count), "mode {mode}");
        }
    }
}
