//! The files that `cargo build --release` gives, which are what the tests run.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Built on first use, because `cargo test` doesn't build shared libraries. `GPUFRAC_TEST_PRODUCT`
/// names a folder of other builds to test, such as released ones.
pub fn product_dir() -> &'static Path {
    static DIR: LazyLock<PathBuf> = LazyLock::new(|| {
        if let Some(dir) = std::env::var_os("GPUFRAC_TEST_PRODUCT") {
            return dir.into();
        }
        let mut build = Command::new(env!("CARGO"));
        // Cargo sets these for a test. Build scripts watch them, and would run again each time.
        for (name, _) in std::env::vars_os() {
            if name.to_str().is_some_and(|name| {
                name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
            }) {
                build.env_remove(name);
            }
        }
        let built =
            build.args(["build", "--release", "--quiet"]).current_dir(repository()).status();
        assert!(built.unwrap().success(), "cargo build --release failed");
        // This test is TARGET/PROFILE/deps/NAME.
        std::env::current_exe().unwrap().ancestors().nth(3).unwrap().join("release")
    });
    &DIR
}

pub fn shim() -> PathBuf {
    product_dir().join("libgpufrac.so")
}

pub fn gpufrac() -> PathBuf {
    product_dir().join("gpufrac")
}
