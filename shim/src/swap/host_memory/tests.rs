use super::*;

const GIB: u64 = 1 << 30;

fn available_with(files: &[(&str, String)]) -> Bytes {
    let root = tempfile::tempdir().unwrap();
    let meminfo = ("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   67108864 kB\n".into());
    for (path, text) in [meminfo].iter().chain(files) {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    available(root.path())
}

#[test]
fn the_tightest_of_the_host_and_every_enclosing_cgroup_counts() {
    assert_eq!(available_with(&[]), Bytes(63 * GIB));
    let nested = available_with(&[
        ("proc/self/cgroup", "0::/pods/one\n".into()),
        ("sys/fs/cgroup/pods/one/memory.max", "max\n".into()),
        ("sys/fs/cgroup/pods/memory.max", format!("{}\n", 16 * GIB)),
        ("sys/fs/cgroup/pods/memory.current", format!("{}\n", 15 * GIB)),
        ("sys/fs/cgroup/pods/memory.stat", format!("anon 1\ninactive_file {}\n", 4 * GIB)),
    ]);
    assert_eq!(nested, Bytes(5 * GIB).saturating_sub(CGROUP_MARGIN));
}

#[test]
fn a_container_with_version_1_finds_its_limit_at_the_root() {
    let contained = available_with(&[
        ("proc/self/cgroup", "4:cpu:/other\n3:memory:/docker/abc\n".into()),
        ("sys/fs/cgroup/memory/memory.limit_in_bytes", (8 * GIB).to_string()),
        ("sys/fs/cgroup/memory/memory.usage_in_bytes", GIB.to_string()),
    ]);
    assert_eq!(contained, Bytes(7 * GIB).saturating_sub(CGROUP_MARGIN));
}

#[test]
fn a_host_that_says_nothing_has_no_room() {
    assert_eq!(available(Path::new("/nonexistent")), Bytes(0));
}
