//! Several members in one process behave as several processes do, since each has its own locks.

mod busy_process;
mod exports;
mod folder;
mod format;
mod garbage;
mod grants;
mod idle;
mod members;
mod siblings;
mod swap;

use crate::live::Live;
use crate::slot::OwnProcess;
use crate::{Folder, GpuSnapshot, Member};
use gpufrac_policy::*;
use gpufrac_settings::Layer;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use tempfile::TempDir;

const GPU: GpuUuid = GpuUuid([7; 16]);
const CARD: Bytes = Bytes::mib(10_000);
const STRANGER_UID: u32 = 54_321;

struct Table {
    folder: Folder,
    _dir: TempDir,
}

impl Table {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { folder: Folder::locate(Some(&dir.path().join("table"))), _dir: dir }
    }

    fn try_join(&self, name: &str, settings: &str) -> Result<Member, String> {
        Member::join(&self.folder, GPU, CARD, process(name, settings))
            .map_err(|error| error.to_string())
    }

    fn join(&self, name: &str, settings: &str) -> Member {
        self.try_join(name, settings).unwrap()
    }

    fn live(&self) -> Live {
        Live::open_or_create(&self.folder, GPU).unwrap()
    }

    fn file(&self) -> fs::File {
        drop(self.live());
        fs::File::options().write(true).open(self.folder.live_path(GPU)).unwrap()
    }

    fn snapshot(&self) -> GpuSnapshot {
        self.folder.snapshot(GPU, None, &Grants::default(), None).unwrap()
    }

    fn grant(&self, name: &str, settings: &str) {
        let grants = Grants { entries: vec![grant(name, settings)], ..Grants::default() };
        self.folder.publish_grants(&grants).unwrap();
    }
}

/// `settings` are words such as `MEMORY=1G COMPUTE=0.2`.
fn limits(settings: &str, source: Source) -> Limits {
    let lines: Vec<_> = settings.split_whitespace().map(|word| format!("GPUFRAC_{word}")).collect();
    let layer = Layer::from_file(&lines.join("\n")).unwrap();
    layer.limits_on(Gpu { uuid: GPU, index: None }, source).unwrap()
}

fn process(name: &str, settings: &str) -> Declaration {
    let (name, limits) = (TenantName::lossy(name), limits(settings, Source::Environment));
    let key = TenantKey::named(1000, &name);
    Declaration { is_named: true, limits, ..Declaration::new(key, name, 1000, 7) }
}

fn grant(name: &str, settings: &str) -> Grant {
    let limits = limits(settings, Source::Grant);
    Grant { name: TenantName::lossy(name), gpu: GPU, owner_uid: None, limits }
}

/// What a killed process leaves: a slot that is in use, with no lock on it.
fn leave_corpse(table: &Table, index: usize, name: &str, held: Bytes) {
    let live = table.live();
    live.layout().header.slots_used.fetch_max(index as u64 + 1, SeqCst);
    let process =
        OwnProcess { gpu: GPU, card: CARD, declaration: process(name, ""), pid_namespace: 0 };
    live.layout().slots[index].occupy(&process, held);
    live.announce_change();
}

fn quota_mib(member: &Member) -> u64 {
    member.roster_snapshot().tenant().quota.0 >> 20
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// False, with a note, unless this is root.
fn give_to_stranger(path: &Path) -> bool {
    let given = std::os::unix::fs::chown(path, Some(STRANGER_UID), Some(STRANGER_UID));
    given.inspect_err(|error| eprintln!("skipped: can't give a file away: {error}")).is_ok()
}

/// Overwrites one of a file's 64-bit words.
fn poke(path: &Path, word: u64, value: u64) {
    use std::os::unix::fs::FileExt;
    let file = fs::OpenOptions::new().write(true).open(path).unwrap();
    file.write_all_at(&value.to_ne_bytes(), word * 8).unwrap();
}
