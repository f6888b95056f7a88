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
    println!("cargo::rerun-if-changed=undeclared.txt");

    // The library is also the program that `src/companion` runs.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-e,gpufrac_start");

    let declared = declared_functions()?;
    let hooks = code_under(Path::new("src/hooks"))?;
    let words: BTreeSet<_> = hooks.split(|it: char| !it.is_alphanumeric() && it != '_').collect();
    let (hooked, unhooked): (Vec<_>, Vec<_>) =
        declared.iter().map(String::as_str).partition(|name| words.contains(name));
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));

    // The whole list would add 60 KiB to the library, and a thousand relocations to every start.
    let families: BTreeSet<_> = hooked.iter().filter_map(|name| name.split('_').next()).collect();
    let is_wanted = |entry: &&EntryPoint| families.contains(entry.name);
    let entries: Vec<_> = ENTRY_POINTS.iter().filter(is_wanted).collect();
    fs::write(out_dir.join("families.rs"), format!("{entries:?}"))?;

    let (mut exports, mut names, mut starts) = (String::new(), String::new(), Vec::new());
    // That one returns text, so it has no way to say that the library is missing. It never blocks.
    for name in unhooked.into_iter().filter(|&name| name != "nvmlErrorString") {
        exports += &format!("{} {name} ", starts.len());
        starts.push(names.len());
        names += &format!("{name}\0");
    }
    let count = starts.len();
    let source = format!(
        "stub_exports! {{ {exports} }}
        const NAMES: &[u8] = b{names:?};
        static NAME_STARTS: [u16; {count}] = {starts:?};
        const EXPORTS: usize = {count};"
    );
    fs::write(out_dir.join("unhooked.rs"), source)
}

/// Every version of every function in NVIDIA's headers, and those in `undeclared.txt`.
fn declared_functions() -> io::Result<BTreeSet<String>> {
    let undeclared = fs::read_to_string("undeclared.txt")?;
    let undeclared = undeclared.lines().filter(|line| !line.starts_with('#'));
    let mut names: BTreeSet<_> = undeclared.map(String::from).collect();
    for library in ["cuda", "nvml"] {
        let source = fs::read_to_string(format!("../crates/driver/src/{library}/functions.rs"))?;
        let types = source.lines().filter_map(|line| line.strip_prefix("pub type "));
        names.extend(types.filter_map(|rest| rest.split(' ').next()).map(String::from));
    }
    Ok(names)
}

/// The sources under `path`, without their comments. A function that the hooks name has a hook.
fn code_under(path: &Path) -> io::Result<String> {
    if path.is_dir() {
        return fs::read_dir(path)?.map(|entry| code_under(&entry?.path())).collect();
    }
    let source = fs::read_to_string(path)?;
    Ok(source.lines().filter_map(|line| line.split("//").next()).collect::<Vec<_>>().join("\n"))
}
