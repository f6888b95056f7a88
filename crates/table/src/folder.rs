//! The folder that holds the table.

use crate::error::{Cause, Error};
use gpufrac_policy::GpuUuid;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const LIVE_SUFFIX: &str = ".live";
pub(crate) const EXPORT_SUFFIX: &str = ".export";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Folder {
    path: PathBuf,
    /// Its name can be guessed and its parent is open to all, so its owner and mode are checked.
    pub(crate) is_private: bool,
}

/// Tells a file from a later one at the same path.
pub fn file_id(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

pub fn current_uid() -> u32 {
    // SAFETY: `geteuid` takes nothing and can't fail.
    unsafe { libc::geteuid() }
}

/// Fails where `ulimit -f` forbids a file of this size. Writing one would raise SIGXFSZ.
pub(crate) fn check_size_limit(bytes: u64) -> io::Result<()> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: it writes one `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit) };
    if bytes <= limit.rlim_cur {
        return Ok(());
    }
    Err(io::Error::other(format!("`ulimit -f` forbids a file of {} KiB", bytes.div_ceil(1024))))
}

impl Folder {
    /// The folder that every user of a machine shares, where it exists.
    pub const SYSTEM: &str = "/run/gpufrac";

    /// The `chosen` folder, else the machine's, else this user's own. Creates nothing.
    pub fn locate(chosen: Option<&Path>) -> Self {
        let Some(path) = chosen.or(Some(Path::new(Self::SYSTEM)).filter(|path| path.is_dir()))
        else {
            let path = format!("/dev/shm/gpufrac-{}", current_uid()).into();
            return Self { path, is_private: true };
        };
        // Absolute, because the program may change its working directory.
        Self { path: std::path::absolute(path).unwrap_or(path.into()), is_private: false }
    }

    /// False for the folder that a user has to themselves by default.
    pub fn is_shared(&self) -> bool {
        !self.is_private
    }

    /// If this folder is named as a user's private one is, the other users' beside it, by user.
    pub fn other_private_folders(&self) -> Vec<(u32, PathBuf)> {
        let user_of =
            |path: &Path| path.file_name()?.to_str()?.strip_prefix("gpufrac-")?.parse().ok();
        let Some((own, parent)) = user_of(&self.path).zip(self.path.parent()) else {
            return Vec::new();
        };
        let beside = fs::read_dir(parent).into_iter().flatten().flatten().map(|it| it.path());
        let folders = beside.filter_map(|path| Some((user_of(&path)?, path)));
        folders.filter(|(user, _)| *user != own).collect()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Shims take grants from root and from the folder's owner only.
    pub fn may_grant(&self, uid: u32) -> bool {
        uid == 0 || fs::metadata(&self.path).is_ok_and(|found| found.uid() == uid)
    }

    /// Creates the folder if it is missing.
    pub fn create(&self) -> Result<(), Error> {
        let mode = if self.is_private { 0o700 } else { 0o777 };
        (DirBuilder::new().recursive(true).mode(mode).create(&self.path))
            .map_err(|error| Cause::Io(error).at(&self.path))?;
        self.check()
    }

    /// Refuses a per-user folder that someone else could have prepared.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let is_open = |found: Metadata| {
            !found.is_dir() || found.uid() != current_uid() || found.mode() & 0o077 != 0
        };
        if self.is_private && fs::symlink_metadata(&self.path).is_ok_and(is_open) {
            return Err(Cause::NotPrivate.at(&self.path));
        }
        Ok(())
    }

    pub fn live_path(&self, gpu: GpuUuid) -> PathBuf {
        self.path.join(format!("{gpu}{LIVE_SUFFIX}"))
    }

    pub(crate) fn export_path(&self, gpu: GpuUuid) -> PathBuf {
        self.path.join(format!("{gpu}{EXPORT_SUFFIX}"))
    }

    pub(crate) fn exported_live_path(&self, gpu: GpuUuid) -> PathBuf {
        self.export_path(gpu).join("live")
    }

    /// The GPUs that have live state here.
    pub fn gpus(&self) -> Result<Vec<GpuUuid>, Error> {
        self.gpus_with(LIVE_SUFFIX)
    }

    pub(crate) fn gpus_with(&self, suffix: &str) -> Result<Vec<GpuUuid>, Error> {
        let entries = match fs::read_dir(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(|error| Cause::Io(error).at(&self.path))?,
        };
        let mut gpus: Vec<_> = (entries.flatten())
            .filter_map(|entry| entry.file_name().to_str()?.strip_suffix(suffix)?.parse().ok())
            .collect();
        gpus.sort_unstable();
        Ok(gpus)
    }
}

/// Opens a file of the table, without following a link or waiting on a pipe left in its place.
///
/// It appends: in a program that has closed its output, the descriptor may be the one printed to.
pub fn open(path: &Path, write: bool) -> io::Result<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    OpenOptions::new().read(true).append(write).custom_flags(flags).open(path)
}
