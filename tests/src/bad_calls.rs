//! Calls with null, zero and made-up arguments, for every CUDA function that the shim hooks.

use crate::lookups::{exports_of, shim_hooks};
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

/// The most that `memory_shell.c` passes. Only `cuLaunchKernel` has more.
const MAX_ARGUMENTS: usize = 10;

/// The types that are pointers in disguise.
static HANDLES: LazyLock<BTreeSet<&str>> = LazyLock::new(|| {
    let lines = include_str!("../../crates/driver/src/cuda/types.rs").lines();
    lines.filter_map(|line| Some(line.strip_prefix("pub type ")?.split_once(" = *")?.0)).collect()
});

/// A zeroed buffer for a pointer. For anything else a number that is no handle, address or device.
fn made_up(function: &str, kind: &str, handle: &'static str) -> &'static str {
    let is_unified = matches!(function.split('_').next(), Some("cuMemcpy" | "cuMemcpyAsync"));
    match kind {
        // These take an address that the driver doesn't know for the host's.
        "CUdeviceptr" if is_unified => "[0]",
        _ if kind.starts_with('*') => "[0]",
        _ if kind.ends_with("Fn") || kind.ends_with("Callback") => "0",
        _ if HANDLES.contains(kind) => handle,
        _ => "3",
    }
}

/// Lines for `memory_shell.c`: every argument made up, every argument zero, and both with each
/// argument in turn the other way. Only for functions that the driver in `driver_dir` has.
///
/// `handle` is the made-up one. It has to be 0 for NVIDIA's driver, which follows any other.
pub fn bad_calls(driver_dir: &Path, handle: &'static str) -> Vec<String> {
    let exports = exports_of(&driver_dir.join("libcuda.so.1"));
    let declarations = include_str!("../../crates/driver/src/cuda/functions.rs").split("pub type ");
    let mut lines = Vec::new();
    for (name, signature) in declarations.filter_map(|it| it.split_once(" =")) {
        let Some((_, parameters)) = signature.split_once('(') else { continue };
        let parameters = parameters.split(')').next().unwrap().split(',');
        let kinds: Vec<_> = parameters.filter_map(|it| Some(it.split_once(": ")?.1)).collect();
        if !shim_hooks(name) || !exports.contains(name) || kinds.len() > MAX_ARGUMENTS {
            continue;
        }
        for is_made_up in [true, false] {
            for odd in 0..=kinds.len() {
                let word = |(at, kind)| {
                    if is_made_up != (at == odd) { made_up(name, kind, handle) } else { "0" }
                };
                let words: Vec<_> = kinds.iter().copied().enumerate().map(word).collect();
                lines.push(format!("{name} {}", words.join(" ")));
            }
        }
    }
    lines.sort();
    lines.dedup();
    assert!(lines.len() > 500, "only {} calls were found", lines.len());
    lines
}
