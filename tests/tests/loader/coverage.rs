//! Every function that could allocate, free, report memory or launch is hooked, or is excused with
//! a reason in `shim/unhooked.txt`.

use gpufrac_tests::{declared_functions, shim_hooks};
use std::collections::BTreeSet;

const EXCUSES: &str = include_str!("../../../shim/unhooked.txt");

/// Wide on purpose: a false match costs a line in the list, and a miss costs a hole in the quota.
const CUDA_WORDS: &[&str] = &[
    "Alloc",
    "Attach",
    "Create",
    "Destroy",
    "Detach",
    "Free",
    "Import",
    "Instantiate",
    "Ipc",
    "Launch",
    "Limit",
    "Load",
    "Map",
    "Mem",
    "Release",
    "Reset",
    "Restore",
    "Retain",
    "Trim",
    "Unload",
    "Unmap",
    "Upload",
];
/// These contain "Mem", but only move or describe data that is there already.
const COPY_WORDS: &[&str] = &["Memcpy", "Memset", "MemOp", "SharedMemConfig"];
const NVML_WORDS: &[&str] = &[
    "AccountingStats",
    "DeviceGetSamples",
    "GetAttributes",
    "MemoryInfo",
    "MemoryLimits",
    "MemoryUsage",
    "ProcessUtilization",
    "ProcessesUtilization",
    "RunningProcess",
    "UtilizationRates",
];

fn is_of_concern(export: &str) -> bool {
    let has_any = |words: &[&str]| words.iter().any(|word| export.contains(word));
    if export.starts_with("nvml") {
        has_any(NVML_WORDS)
    } else {
        has_any(CUDA_WORDS) && !has_any(COPY_WORDS)
    }
}

fn family(export: &str) -> &str {
    export.split('_').next().unwrap_or(export)
}

fn excused() -> BTreeSet<&'static str> {
    let mut names = BTreeSet::new();
    for paragraph in EXCUSES.split("\n\n") {
        assert!(paragraph.starts_with("# "), "no reason is given for {paragraph}");
        let lines = paragraph.lines().filter(|line| !line.starts_with('#'));
        names.extend(lines.flat_map(str::split_whitespace));
    }
    names
}

#[test]
fn every_function_of_concern_is_hooked_or_excused() {
    let (hooked, unhooked): (Vec<_>, Vec<_>) =
        declared_functions().partition(|export| shim_hooks(export));
    let hooked_families: BTreeSet<_> = hooked.into_iter().map(family).collect();
    // Once one version of a function is hooked, every other needs its own excuse.
    let needing_excuse: BTreeSet<_> = (unhooked.into_iter().filter(|export| is_of_concern(export)))
        .map(
            |export| if hooked_families.contains(family(export)) { export } else { family(export) },
        )
        .collect();
    let excused = excused();
    let missing: Vec<_> = needing_excuse.difference(&excused).collect();
    let stale: Vec<_> = excused.difference(&needing_excuse).collect();
    assert!(
        missing.is_empty() && stale.is_empty(),
        "hook these, or excuse them in shim/unhooked.txt: {missing:?}\n\
         take these out of it: {stale:?}"
    );
}
