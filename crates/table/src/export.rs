//! Giving a container one GPU's live file to write, in a folder that it can only read.
//!
//! A mount of the file itself would vanish when the file is deleted. So the container mounts the
//! GPU's *export*, a folder with a hard link to the file, and the daemon keeps that link current.

use crate::error::{Cause, Error};
use crate::folder::{EXPORT_SUFFIX, Folder, file_id};
use crate::mapping::Mapping;
use gpufrac_policy::GpuUuid;
use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

impl Folder {
    /// Makes `gpu`'s live file, its export and the link between them, if need be, and
    /// returns the export's path.
    pub fn export(&self, gpu: GpuUuid) -> Result<PathBuf, Error> {
        self.create()?;
        let path = self.export_path(gpu);
        match DirBuilder::new().mode(0o755).create(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            // Whatever the umask, a container's users have to enter it.
            made => made.and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755))),
        }
        .map_err(|error| Cause::Io(error).at(&path))?;
        if !self.has_export(gpu) {
            return Err(Cause::Foreign.at(&path));
        }
        self.link_export(gpu).map(|()| path)
    }

    /// The GPUs that have exports here.
    pub fn exported_gpus(&self) -> Result<Vec<GpuUuid>, Error> {
        Ok(self.gpus_with(EXPORT_SUFFIX)?.into_iter().filter(|&gpu| self.has_export(gpu)).collect())
    }

    /// A runtime would follow a link that another user has left under that name.
    fn has_export(&self, gpu: GpuUuid) -> bool {
        let found = self.export_path(gpu).symlink_metadata();
        found.is_ok_and(|found| found.is_dir() && self.may_grant(found.uid()))
    }

    fn link_export(&self, gpu: GpuUuid) -> Result<(), Error> {
        let (live, link) = (self.live_path(gpu), self.exported_live_path(gpu));
        let id = |path: &Path| path.symlink_metadata().ok().map(|found| file_id(&found));
        if id(&link).is_some() && id(&link) == id(&live) {
            return Ok(());
        }
        Mapping::open_or_create(self, gpu)?;
        let staged = link.with_file_name(crate::staging::staged_name());
        let result = fs::hard_link(live, &staged).and_then(|()| fs::rename(&staged, &link));
        // A rename onto a link to the same file leaves both names.
        let _ = fs::remove_file(&staged);
        result.map_err(|error| Cause::Io(error).at(&link))
    }
}
