use crate::{MAX_GRANTS, MAX_PROCESSES};
use std::path::{Path, PathBuf};
use std::{fmt, io};

/// What went wrong with which file or folder of the table.
#[derive(Debug)]
pub struct Error {
    path: PathBuf,
    cause: Cause,
}

#[derive(Debug)]
pub(crate) enum Cause {
    Io(io::Error),
    NotPrivate,
    Foreign,
    Damaged,
    Newer,
    Full,
    TooManyGrants,
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Cause {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error { path: path.into(), cause: self }
    }
}

impl Error {
    /// The file could be read, and makes no sense to this version.
    pub fn is_in_contents(&self) -> bool {
        matches!(self.cause, Cause::Damaged | Cause::Newer)
    }

    pub(crate) fn is_read_only(&self) -> bool {
        matches!(&self.cause, Cause::Io(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem)
    }

    /// There was no room, or the file was deleted as it was being made.
    pub(crate) fn is_transient(&self) -> bool {
        use io::ErrorKind::{NotFound, StorageFull};
        matches!(&self.cause, Cause::Io(error) if matches!(error.kind(), NotFound | StorageFull))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ELSEWHERE: &str = "or set GPUFRAC_DIR to another folder";
        let path = &self.path;
        match &self.cause {
            Cause::Io(error) if self.is_read_only() => write!(
                f,
                "cannot use {path:?}: {error}; start the container again with this GPU's live \
                 file mounted for writing, {ELSEWHERE}"
            ),
            Cause::Io(error) => write!(f, "cannot use {path:?}: {error}; fix that, {ELSEWHERE}"),
            Cause::NotPrivate => write!(
                f,
                "{path:?} must be a folder that only this user owns and can open; \
                 remove it, or set GPUFRAC_DIR to another"
            ),
            Cause::Foreign => {
                write!(f, "{path:?} must be a folder of root's or of the table's owner; remove it")
            }
            Cause::Damaged => write!(f, "{path:?} is cut short or is not gpufrac's; remove it"),
            Cause::Newer => write!(f, "{path:?} was written by a newer gpufrac; upgrade this one"),
            Cause::Full => write!(
                f,
                "{path:?} already has {MAX_PROCESSES} processes, the most that can share one GPU"
            ),
            Cause::TooManyGrants => write!(f, "{path:?} holds at most {MAX_GRANTS} grants"),
        }
    }
}

impl std::error::Error for Error {}
