//! The folder that holds the table, and how files get into it.

use crate::error::{Cause, Error};
use crate::live::Live;
use gpufrac_policy::GpuUuid;
use std::ffi::CString;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

const LIVE_SUFFIX: &str = ".live";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Folder {
    path: PathBuf,
    /// Its name can be guessed and its parent is open to all, so its owner and mode are checked.
    is_private: bool,
}

/// Tells a file from a later one at the same path.
pub(crate) fn file_id(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

pub(crate) fn user() -> u32 {
    // SAFETY: `geteuid` takes nothing and can't fail.
    unsafe { libc::geteuid() }
}

impl Folder {
    /// The folder that every user of a machine shares, where it exists.
    pub const SYSTEM: &str = "/run/gpufrac";

    /// The `chosen` folder, else the machine's, else this user's own. Creates nothing.
    pub fn locate(chosen: Option<&Path>) -> Self {
        match chosen.or(Some(Path::new(Self::SYSTEM)).filter(|path| path.is_dir())) {
            // Absolute, because the program may change its working directory.
            Some(path) => {
                Self { path: std::path::absolute(path).unwrap_or(path.into()), is_private: false }
            }
            None => Self { path: format!("/dev/shm/gpufrac-{}", user()).into(), is_private: true },
        }
    }

    #[cfg(test)]
    pub(crate) fn private(path: PathBuf) -> Self {
        Self { path, is_private: true }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Creates the folder if it is missing.
    pub fn create(&self) -> Result<(), Error> {
        let mode = if self.is_private { 0o700 } else { 0o777 };
        (DirBuilder::new().recursive(true).mode(mode).create(&self.path))
            .map_err(|error| Cause::Io(error).at(&self.path))?;
        self.check()
    }

    /// Finds, without taking a slot, what would stop this process from joining any of `gpus`.
    pub fn check_joinable(&self, gpus: impl IntoIterator<Item = GpuUuid>) -> Result<(), Error> {
        self.create()?;
        self.grants()?;
        for gpu in gpus {
            if Live::open(self, gpu, true)?.is_none() {
                check_writable(&self.path).map_err(|error| Cause::Io(error).at(&self.path))?;
            }
        }
        Ok(())
    }

    /// Refuses a per-user folder that someone else could have prepared.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let is_open =
            |found: Metadata| !found.is_dir() || found.uid() != user() || found.mode() & 0o077 != 0;
        if self.is_private && fs::symlink_metadata(&self.path).is_ok_and(is_open) {
            return Err(Cause::NotPrivate.at(&self.path));
        }
        Ok(())
    }

    pub(crate) fn live_path(&self, gpu: GpuUuid) -> PathBuf {
        self.path.join(format!("{gpu}{LIVE_SUFFIX}"))
    }

    /// The GPUs that have live state here.
    pub fn gpus(&self) -> Result<Vec<GpuUuid>, Error> {
        let entries = match fs::read_dir(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(|error| Cause::Io(error).at(&self.path))?,
        };
        let mut gpus: Vec<_> = (entries.flatten())
            .filter_map(|entry| entry.file_name().to_str()?.strip_suffix(LIVE_SUFFIX)?.parse().ok())
            .collect();
        gpus.sort();
        Ok(gpus)
    }

    /// Writes `contents` under a passing name, for `publish` to give it its real one whole.
    ///
    /// Whoever may read or write the folder may do so to the file, within `most_mode`. Writing
    /// every byte makes a full file system an error now instead of a SIGBUS later.
    pub(crate) fn stage(
        &self,
        contents: &mut dyn io::Read,
        most_mode: u32,
        publish: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let folder = fs::metadata(&self.path)?;
        let mode = folder.mode() & most_mode;
        // Forked children inherit the hasher's keys, so the PID goes in too.
        let unique = RandomState::new().hash_one(std::process::id());
        let staged = self.path.join(format!(".staged-{unique:016x}"));
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&staged)?;
        // The mode means the folder's owner and group. Only root can give the file to that owner.
        let _ = fchown(&file, Some(folder.uid()), Some(folder.gid()))
            .or_else(|_| fchown(&file, None, Some(folder.gid())));
        let result = io::copy(contents, &mut file)
            .and_then(|_| file.flush())
            .and_then(|()| file.set_permissions(Permissions::from_mode(mode)))
            .and_then(|()| publish(&staged));
        // After a rename it is already gone.
        let _ = fs::remove_file(&staged);
        result
    }
}

fn check_writable(folder: &Path) -> io::Result<()> {
    let path = CString::new(folder.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string.
    match unsafe { libc::faccessat(libc::AT_FDCWD, path.as_ptr(), libc::W_OK, libc::AT_EACCESS) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Opens a file of the table, without following a link or waiting on a pipe left in its place.
pub(crate) fn open(path: &Path, write: bool) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(write)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)
}
