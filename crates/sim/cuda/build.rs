use gpufrac_driver::cuda::ENTRY_POINTS;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// The version of CUDA whose functions all exist, simulated or not.
const COMPLETE_TO_VERSION: i32 = 13000;

fn main() -> io::Result<()> {
    // As in NVIDIA's library, references to its own exports must not reach a preloaded one.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");
    println!("cargo::rerun-if-changed=src");

    let lists = export_lists(Path::new("src"))?;
    let simulated: BTreeSet<&str> =
        lists.split(|character: char| !character.is_alphanumeric() && character != '_').collect();
    let required = ENTRY_POINTS.iter().filter(|entry| entry.since <= COMPLETE_TO_VERSION);
    let required: BTreeSet<&str> = required.map(|entry| entry.export).collect();
    let missing: Vec<&str> = required.difference(&simulated).copied().collect();
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    fs::write(out_dir.join("missing.rs"), format!("refuse! {{ {} }}", missing.join(" ")))
}

/// The text of the `exports!` list in each source file under `dir`.
fn export_lists(dir: &Path) -> io::Result<String> {
    let mut lists = String::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() {
            lists += &export_lists(&path)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = fs::read_to_string(&path)?;
            let list =
                source.split_once("\nexports! {").and_then(|(_, rest)| rest.split_once("\n}"));
            lists += list.map_or("", |(list, _)| list);
        }
    }
    Ok(lists)
}
