//! Builds the libraries with a second cargo, since stable cargo can't hand a crate another's `cdylib`.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const LIBRARIES: [(&str, &str); 3] = [
    ("gpufrac-shim", "libgpufrac.so"),
    ("gpufrac-sim-cuda", "libgpufrac_sim_cuda.so"),
    ("gpufrac-sim-nvml", "libgpufrac_sim_nvml.so"),
];
const SOURCES: [&str; 4] = ["Cargo.lock", "Cargo.toml", "crates", "shim"];

fn variable(name: &str) -> String {
    env::var(name).expect("Cargo sets it")
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let out_dir = PathBuf::from(variable("OUT_DIR"));
    let (mut files, mut digest) = (String::new(), DefaultHasher::new());
    // Checks and test builds have no use for them.
    if variable("PROFILE") == "release" && !cfg!(feature = "separate") {
        let built = build(&out_dir)?;
        for (_, name) in LIBRARIES {
            let path = built.join(name);
            digest.write(&fs::read(&path)?);
            files += &format!("({name:?}, include_bytes!({path:?})),");
        }
    }
    let id = format!("{}-{:016x}", variable("CARGO_PKG_VERSION"), digest.finish());
    fs::write(out_dir.join("bundle.rs"), format!("Bundle {{ id: {id:?}, files: &[{files}] }}"))
}

/// Returns the folder that holds them.
fn build(out_dir: &Path) -> io::Result<PathBuf> {
    for source in SOURCES {
        println!("cargo::rerun-if-changed=../../{source}");
    }
    let target = variable("TARGET");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--release", "--target", &target])
        .args(LIBRARIES.map(|(package, _)| format!("--package={package}")))
        // The outer cargo holds the locks of its own folders.
        .envs([("CARGO_TARGET_DIR", out_dir), ("CARGO_BUILD_BUILD_DIR", out_dir)])
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    assert!(status.success(), "cannot build the libraries");
    Ok(out_dir.join(target).join("release"))
}
