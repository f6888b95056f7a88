use gpufrac_driver::cuda::{ENTRY_POINTS, EntryPoint};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    // A hook's address must be our own function, whoever else defines that name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    // The helper thread and the fork handler would outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libgpufrac.so");
    println!("cargo::rerun-if-changed=src");

    // The whole list would add 60 KiB to the library, and a thousand relocations to every start.
    let mut hooked = BTreeSet::new();
    find_hooked(Path::new("src"), &mut hooked)?;
    let is_wanted = |entry: &&EntryPoint| hooked.contains(entry.name);
    let entries: Vec<_> = ENTRY_POINTS.iter().filter(is_wanted).collect();
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    fs::write(out_dir.join("families.rs"), format!("{entries:?}"))
}

/// Adds the names in every `cuda::[…]` of a `hooks!` list under `path`, without their suffixes.
fn find_hooked(path: &Path, names: &mut BTreeSet<String>) -> io::Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| find_hooked(&entry?.path(), names));
    }
    if path.extension().is_some_and(|extension| extension == "rs") {
        for rest in fs::read_to_string(path)?.split("cuda::[").skip(1) {
            let exports = rest.split(']').next().unwrap_or_default().split(',');
            names.extend(exports.filter_map(|name| name.trim().split('_').next()).map(Into::into));
        }
    }
    Ok(())
}
