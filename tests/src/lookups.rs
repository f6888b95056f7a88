//! What the built shim exports, and how `cuGetProcAddress` answers with and without it.

use crate::{Process, shim};
use elf::ElfBytes;
use elf::endian::AnyEndian;
use gpufrac_driver::cuda::ENTRY_POINTS;
use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

/// Every version of every function in the headers that the `driver` crate was generated from.
pub fn declared_functions() -> impl Iterator<Item = &'static str> {
    let sources = [
        include_str!("../../crates/driver/src/cuda/functions.rs"),
        include_str!("../../crates/driver/src/nvml/functions.rs"),
    ];
    let lines = sources.into_iter().flat_map(str::lines);
    lines.filter_map(|line| line.strip_prefix("pub type ")?.split_whitespace().next())
}

fn exports_where(library: &Path, is_wanted: fn(u64) -> bool) -> BTreeSet<String> {
    let bytes = std::fs::read(library).unwrap();
    let library = ElfBytes::<AnyEndian>::minimal_parse(&bytes).unwrap();
    let (symbols, names) = library.dynamic_symbol_table().unwrap().unwrap();
    let defined =
        symbols.iter().filter(|symbol| !symbol.is_undefined() && is_wanted(symbol.st_size));
    defined.map(|symbol| names.get(symbol.st_name as usize).unwrap().into()).collect()
}

pub fn exports_of(library: &Path) -> BTreeSet<String> {
    exports_where(library, |_| true)
}

/// The shim exports every function of the driver's. One that has no hook is a stub of 16 bytes.
pub fn shim_hooks(name: &str) -> bool {
    static HOOKS: LazyLock<BTreeSet<String>> =
        LazyLock::new(|| exports_where(&shim(), |size| size != 16));
    HOOKS.contains(name)
}

/// Runs `programs/loader/sweep.c` over every name, at and just below every version that changed any.
pub fn sweep(command: &mut Command) -> String {
    let versions = ENTRY_POINTS.iter().flat_map(|entry| [entry.since - 1, entry.since]);
    let versions: BTreeSet<_> = versions.chain([0, 99_000]).collect();
    let names: BTreeSet<_> = ENTRY_POINTS.iter().map(|entry| entry.name).collect();
    let mut process = Process::start(command.args(versions.iter().map(i32::to_string)));
    for name in names.into_iter().chain(["cuMemAlloc_v2", "cuNoSuchFunction", "malloc"]) {
        process.send(name);
    }
    let finished = process.finish().succeeded();
    assert_eq!(finished.stderr, "");
    finished.stdout
}

/// Under the shim every answer must be the bare driver's, except that an export that the shim
/// hooks must be the shim's. Takes two commands that run `programs/loader/sweep.c`.
#[track_caller]
pub fn assert_same_answers(bare: &mut Command, preloaded: &mut Command) {
    let (bare, preloaded) = (sweep(bare), sweep(preloaded));
    let mut hooked = BTreeSet::new();
    for (bare, preloaded) in bare.lines().zip(preloaded.lines()) {
        let (answer, _file) = bare.rsplit_once(' ').unwrap();
        let (_, export) = answer.rsplit_once(' ').unwrap();
        if export.starts_with("cu") && shim_hooks(export) {
            assert_eq!(preloaded, format!("{answer} /libgpufrac.so"));
            hooked.insert(export);
        } else {
            assert_eq!(preloaded, bare);
        }
    }
    assert_eq!(bare.lines().count(), preloaded.lines().count());
    for export in ["cuGetProcAddress_v2", "cuMemAlloc_v2", "cuMemAllocAsync_ptsz"] {
        assert!(hooked.contains(export), "no lookup gave the hook for {export}");
    }
}
