//! The host's memory, which only checkpoints use, and the `proc/meminfo` that shows it.

use crate::Machine;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

impl Machine {
    pub(crate) fn available_host_bytes(&self) -> u64 {
        self.spec().host_memory_bytes.saturating_sub(self.shared().checkpoints.host_bytes())
    }

    /// Needs the lock. It fails for a process that may use the machine but not write its folder.
    pub(crate) fn publish_host_memory(&self) -> io::Result<()> {
        let line = |name: &str, bytes: u64| format!("{name:<16}{:>8} kB\n", bytes / 1024);
        let text = [
            line("MemTotal:", self.spec().host_memory_bytes),
            line("MemFree:", self.available_host_bytes()),
            line("MemAvailable:", self.available_host_bytes()),
        ];
        let dir = self.dir().join("proc");
        let draft = dir.join(".meminfo");
        fs::create_dir_all(&dir)?;
        // Another user's process may have been killed before its rename.
        fs::remove_file(&draft).ok();
        fs::write(&draft, text.concat())?;
        fs::set_permissions(&draft, Permissions::from_mode(0o644))?;
        fs::rename(draft, dir.join("meminfo"))
    }
}
