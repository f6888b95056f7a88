//! Which export `cuGetProcAddress` means by a name, a version and a stream flag.

/// One signature of a function, as `cudaTypedefs.h` lists it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryPoint {
    /// The name that callers ask for, without suffixes.
    pub name: &'static str,
    /// The CUDA version that introduced this signature.
    pub since: i32,
    /// Whether stream 0 means the calling thread's stream.
    pub per_thread: bool,
    /// The symbol that `libcuda.so.1` exports for it.
    pub export: &'static str,
}

pub(super) const fn entry(
    name: &'static str,
    since: i32,
    per_thread: bool,
    export: &'static str,
) -> EntryPoint {
    EntryPoint { name, since, per_thread, export }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unresolved {
    UnknownName,
    VersionTooLow,
}

/// The newest signature of `name` that `version` knows, per-thread if asked for and there is one.
pub fn resolve(name: &str, version: i32, per_thread: bool) -> Result<EntryPoint, Unresolved> {
    resolve_among(super::ENTRY_POINTS, name, version, per_thread)
}

/// As [`resolve`], for a caller that carries only some names' `entries`.
pub fn resolve_among(
    entries: &[EntryPoint],
    name: &str,
    version: i32,
    per_thread: bool,
) -> Result<EntryPoint, Unresolved> {
    let named = || entries.iter().filter(|entry| entry.name == name);
    let per_thread = per_thread && named().any(|entry| entry.per_thread);
    named().next().ok_or(Unresolved::UnknownName)?;
    named()
        .filter(|entry| entry.per_thread == per_thread && entry.since <= version)
        .max_by_key(|entry| entry.since)
        .copied()
        .ok_or(Unresolved::VersionTooLow)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn export(name: &str, version: i32, per_thread: bool) -> Result<&'static str, Unresolved> {
        resolve(name, version, per_thread).map(|entry| entry.export)
    }

    #[test]
    fn version_and_flag_choose_the_export() {
        assert_eq!(export("cuCtxCreate", 3020, false), Ok("cuCtxCreate_v2"));
        assert_eq!(export("cuCtxCreate", 12040, false), Ok("cuCtxCreate_v3"));
        assert_eq!(export("cuCtxCreate", 12050, true), Ok("cuCtxCreate_v4"));
        assert_eq!(export("cuLaunchKernel", 12000, true), Ok("cuLaunchKernel_ptsz"));
        assert_eq!(export("cuMemcpyHtoD", 12000, true), Ok("cuMemcpyHtoD_v2_ptds"));
        assert_eq!(export("cuGraphInstantiate", 12000, false), Ok("cuGraphInstantiate_v2"));
    }

    #[test]
    fn suffixed_names_and_early_versions_do_not_resolve() {
        assert_eq!(export("cuMemAlloc_v2", 12000, false), Err(Unresolved::UnknownName));
        assert_eq!(export("cuMemAllocAsync", 11000, false), Err(Unresolved::VersionTooLow));
    }
}
