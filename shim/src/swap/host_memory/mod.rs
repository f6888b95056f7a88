//! How much more of the host's memory this process can take without waking the OOM killer.

use gpufrac_policy::Bytes;
use std::fs::read_to_string;
use std::path::Path;

/// What a swap-out leaves for the program, and for everybody else.
const HOST_MARGIN: Bytes = Bytes::mib(1024);
const CGROUP_MARGIN: Bytes = Bytes::mib(256);

/// A version of cgroups: where it is mounted, and its files' names.
struct Cgroups {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys in `memory.stat` for page cache, which the kernel drops to make room.
    cache: [&'static str; 2],
}

const VERSION_1: Cgroups = Cgroups {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};
const VERSION_2: Cgroups = Cgroups {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// The number after `key` on the line that starts with it.
fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

/// Nothing if the kernel won't say. `root` stands for `/`.
pub fn available(root: &Path) -> Bytes {
    let read = |path: &str| read_to_string(root.join(path)).unwrap_or_default();
    let host_kib = field(&read("proc/meminfo"), "MemAvailable:").unwrap_or(0);
    let mut available = Bytes(host_kib.saturating_mul(1024)).saturating_sub(HOST_MARGIN);
    for line in read("proc/self/cgroup").lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let version = match controllers {
            "" => VERSION_2,
            _ if controllers.split(',').any(|it| it == "memory") => VERSION_1,
            _ => continue,
        };
        // In a container the path may be the host's, and only its root is there.
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        let rooms = groups.filter_map(|it| version.room(&root.join(version.mount).join(it)));
        available = rooms.fold(available, Ord::min);
    }
    available
}

impl Cgroups {
    /// `None` if the group has no limit.
    fn room(&self, group: &Path) -> Option<Bytes> {
        let number = |file| read_to_string(group.join(file)).ok()?.trim().parse::<u64>().ok();
        let limit = self.limits.iter().copied().filter_map(number).min()?;
        let statistics = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cache = self.cache.iter().filter_map(|key| field(&statistics, key)).map(Bytes).sum();
        let used = Bytes(number(self.usage)?).saturating_sub(cache);
        Some(Bytes(limit).saturating_sub(used).saturating_sub(CGROUP_MARGIN))
    }
}

#[cfg(test)]
mod tests;
