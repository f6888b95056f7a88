//! Checks of NVIDIA's driver. It is asked from a child, since a broken one can crash or hang.

use super::{Finding, Lab};
use crate::host::Host;
use crate::libraries;
use anyhow::{Context, Result, bail};
use gpufrac_driver::cuda::{self, ENTRY_POINTS, functions};
use gpufrac_host::Card;
use gpufrac_policy::GpuUuid;
use libloading::Library;
use serde::{Deserialize, Serialize};
use std::ffi::{CStr, CString, OsStr};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::ptr::null_mut;

/// The shim leaves gpufrac's own commands alone, except for the second.
pub const BARE_PROBE: &str = "ask-driver";
pub const HELD_PROBE: &str = "probe-driver";
const PROBE_TIMEOUT_S: u32 = 60;
/// In the shim's warning about a function that it can't hook.
const UNHOOKED: &str = "escape the limits";

#[derive(Serialize, Deserialize)]
enum Answer {
    NoLibrary(String),
    NoStart(cuda::CUresult),
    Started(Started),
}

/// The driver, and the first GPU that it shows.
#[derive(Serialize, Deserialize)]
struct Started {
    version: i32,
    gpu_name: String,
    uuid: Option<[u8; 16]>,
    is_under_mps: bool,
    is_integrated: bool,
}

/// The child's side.
pub fn probe() -> Result<()> {
    // SAFETY: `alarm` takes an integer. Its signal ends a child that is stuck.
    unsafe { libc::alarm(PROBE_TIMEOUT_S) };
    let answer = ask()
        .unwrap_or_else(|error| Answer::NoLibrary(format!("{:#}", anyhow::Error::from(error))));
    // On a line of its own, since some preloads print too.
    Ok(writeln!(std::io::stdout(), "\n{}", serde_json::to_string(&answer)?)?)
}

fn ask() -> Result<Answer, libloading::Error> {
    let (mut version, mut name, mut uuid) = (0, [0u8; 256], None);
    let (mut mps, mut integrated) = (0, 0);
    // SAFETY: the library is never closed, each function has its header's signature, and every
    // output is a local of the right type. `name` is longer than the length given.
    unsafe {
        let driver =
            Box::leak(Box::new(Library::new(OsStr::from_bytes(cuda::LIBRARY.to_bytes()))?));
        macro_rules! call {
            ($name:ident $arguments:tt) => {
                driver.get::<functions::$name>(stringify!($name).as_bytes())?$arguments
            };
        }
        let status = call!(cuInit(0));
        if status != cuda::CUDA_SUCCESS {
            return Ok(Answer::NoStart(status));
        }
        call!(cuDriverGetVersion(&raw mut version));
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, 0));
        call!(cuDeviceGetAttribute(&raw mut mps, cuda::CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 0));
        call!(cuDeviceGetAttribute(&raw mut integrated, cuda::CU_DEVICE_ATTRIBUTE_INTEGRATED, 0));
        // Drivers before CUDA 11.4 have only the first version, which knows nothing of MIG.
        let get = |name: &str| driver.get::<functions::cuDeviceGetUuid_v2>(name.as_bytes());
        if let Ok(get_uuid) = get("cuDeviceGetUuid_v2").or_else(|_| get("cuDeviceGetUuid")) {
            let mut bytes = [0u8; 16];
            uuid = (get_uuid((&raw mut bytes).cast(), 0) == cuda::CUDA_SUCCESS).then_some(bytes);
        }
        // Every lookup that a CUDA runtime could make. Drivers before CUDA 12 lack this function.
        if let Ok(resolve) = driver.get::<functions::cuGetProcAddress_v2>(b"cuGetProcAddress_v2") {
            for entry in ENTRY_POINTS.iter().filter(|entry| entry.since <= version) {
                let function = CString::new(entry.name).unwrap_or_default();
                let flags = match entry.per_thread {
                    true => cuda::CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM,
                    false => cuda::CU_GET_PROC_ADDRESS_DEFAULT,
                };
                for asked in [entry.since, version] {
                    resolve(function.as_ptr(), &mut null_mut(), asked, flags.into(), null_mut());
                }
            }
        }
    }
    let gpu_name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
    let (is_under_mps, is_integrated) = (mps != 0, integrated != 0);
    Ok(Answer::Started(Started { version, gpu_name, uuid, is_under_mps, is_integrated }))
}

fn answer_in(stdout: &str) -> Option<Answer> {
    stdout.lines().rev().find_map(|line| serde_json::from_str(line).ok())
}

/// The first GPU that CUDA shows a program with these variables.
pub fn first_gpu<'a>(
    host: &Host,
    variables: impl Iterator<Item = (&'a str, &'a str)>,
) -> Option<GpuUuid> {
    let mut command = Command::new(libraries::this_program().ok()?);
    host.enter(command.args(["doctor", BARE_PROBE]).envs(variables));
    match answer_in(&libraries::stdout_of(&mut command).ok()?)? {
        Answer::Started(started) => started.uuid.map(GpuUuid),
        _ => None,
    }
}

/// The child's answer, and its stderr.
fn run(command: &mut Command, probe: &str) -> Result<(Answer, String)> {
    let output = command.args(["doctor", probe]).output().context("cannot start a child")?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    match answer_in(&stdout) {
        Some(answer) => Ok((answer, stderr.into())),
        None => bail!("the driver crashed or hung when it was started ({})", output.status),
    }
}

/// The second finding is for an integrated GPU only.
pub fn check(host: &Host) -> (Finding, Option<Finding>) {
    let answer = libraries::this_program().map(Command::new).and_then(|mut command| {
        host.enter(&mut command);
        run(&mut command, BARE_PROBE)
    });
    let answer = answer.map(|(answer, _)| answer);
    let is_integrated = matches!(&answer, Ok(Answer::Started(started)) if started.is_integrated);
    (judge(answer), is_integrated.then(explicit_sizes))
}

fn explicit_sizes() -> Finding {
    Finding::warning(
        "this GPU is integrated, so model servers size themselves by the host's free memory, and \
         are then refused at their quota",
        "give sizes that fit the quota beside the weights, such as: vLLM \
         `--kv-cache-memory-bytes 4G`; SGLang `--max-total-tokens 32768`; llama.cpp `--fit off \
         --ctx-size 8192 --n-gpu-layers 99`; Ollama `OLLAMA_CONTEXT_LENGTH=8192 \
         OLLAMA_NUM_PARALLEL=1 OLLAMA_MAX_LOADED_MODELS=1`",
    )
}

fn judge(answer: Result<Answer>) -> Finding {
    match answer {
        Err(error) => Finding::failed(format!("{error:#}"), advice_for(cuda::CUDA_ERROR_UNKNOWN)),
        Ok(Answer::NoLibrary(why)) => Finding::failed(
            format!("NVIDIA's driver does not load: {why}"),
            "install NVIDIA's driver, or give the container a GPU; with no GPU, try --simulate",
        ),
        Ok(Answer::NoStart(status)) => {
            Finding::failed(format!("cuInit fails with error {status}"), advice_for(status))
        }
        Ok(Answer::Started(Started { version, gpu_name, is_under_mps, .. })) => {
            let found = format!("CUDA {}.{}, on {gpu_name}", version / 1000, version % 1000 / 10);
            if is_under_mps {
                Finding::warning(
                    format!("{found}, under MPS, where quotas hold but shares and limits don't"),
                    "stop MPS: `echo quit | nvidia-cuda-mps-control`",
                )
            } else if i64::from(version) > cuda::CUDA_VERSION.into() {
                Finding::warning(
                    format!("{found}; functions that are new in it are not limited"),
                    "upgrade gpufrac",
                )
            } else {
                Finding::ok(found)
            }
        }
    }
}

fn advice_for(status: cuda::CUresult) -> &'static str {
    match status {
        cuda::CUDA_ERROR_NO_DEVICE | cuda::CUDA_ERROR_INVALID_DEVICE => {
            "check CUDA_VISIBLE_DEVICES against `nvidia-smi -L`, and that this user or container \
             may open /dev/nvidia*"
        }
        cuda::CUDA_ERROR_STUB_LIBRARY => "take the toolkit's stubs folder out of LD_LIBRARY_PATH",
        cuda::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
        | cuda::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "the library and the kernel module differ: reboot after a driver upgrade, and take any \
             compat folder out of LD_LIBRARY_PATH"
        }
        cuda::CUDA_ERROR_SYSTEM_NOT_READY => "start the nvidia-fabricmanager service",
        _ => "this is without gpufrac: look at `nvidia-smi` and `dmesg`, and reload the driver",
    }
}

pub fn check_nvml(cards: &Result<Vec<Card>>) -> Finding {
    const LOST: &str = "contexts are charged by estimate, and the daemon can't start";
    const ADVICE: &str = "get `nvidia-smi` to work; a container needs `utility` in \
                          NVIDIA_DRIVER_CAPABILITIES";
    match cards.as_deref() {
        Ok([]) => Finding::warning(format!("it lists no GPU, so {LOST}"), ADVICE),
        Ok([_]) => Finding::ok("it lists 1 GPU"),
        Ok(cards) => Finding::ok(format!("it lists {} GPUs", cards.len())),
        Err(error) => Finding::warning(format!("{error:#}, so {LOST}"), ADVICE),
    }
}

pub fn check_hooks(lab: &Lab) -> Result<Finding> {
    let (answer, stderr) =
        run(lab.child()?.env("GPUFRAC_MEMORY", "100%").env("GPUFRAC_LOG", "warn"), HELD_PROBE)?;
    if !matches!(answer, Answer::Started(_)) {
        bail!("the driver does not start under the library: {}", stderr.trim());
    }
    match stderr.lines().find(|line| line.contains(UNHOOKED)) {
        Some(line) => Ok(Finding::explained(line.trim_start_matches("gpufrac: "))),
        None => {
            Ok(Finding::ok("the driver offers no allocation or launch function in an unknown form"))
        }
    }
}
