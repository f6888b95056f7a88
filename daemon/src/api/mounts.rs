//! A process's mounts, from `/proc/PID/mountinfo`, which any user can read.
//!
//! procfs can't serve here. It leaves the escapes in paths, and it refuses the whole file if one path
//! is not UTF-8, so one such mount on the host would make the API read-only for everyone.

use std::ffi::OsString;
use std::fmt::Display;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// In the order in which they were mounted.
pub struct Mounts(Vec<Mount>);

struct Mount {
    source: Place,
    point: PathBuf,
    is_writable: bool,
}

/// A folder, named the same in every mount namespace.
#[derive(Debug, PartialEq, Eq)]
pub struct Place {
    device: Vec<u8>,
    /// From the root of its file system.
    path: PathBuf,
}

/// The kernel writes a space, tab, line break or backslash as three octal digits, such as `\040`.
fn unescape(field: &[u8]) -> Option<PathBuf> {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next()?.to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(3)?;
        path.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?);
        path.extend(rest);
    }
    Some(OsString::from_vec(path).into())
}

impl Mounts {
    pub fn of(process: impl Display) -> Option<Self> {
        std::fs::read(format!("/proc/{process}/mountinfo")).ok().map(|text| Self::parse(&text))
    }

    fn parse(text: &[u8]) -> Self {
        let mount = |line: &[u8]| {
            let mut fields = line.split(|&byte| byte == b' ').skip(2);
            let source = Place { device: fields.next()?.into(), path: unescape(fields.next()?)? };
            let point = unescape(fields.next()?)?;
            Some(Mount { source, point, is_writable: fields.next()?.starts_with(b"rw") })
        };
        Self(text.split(|&byte| byte == b'\n').filter_map(mount).collect())
    }

    /// Where the canonical `path` leads. The last mount above it hides the earlier ones.
    pub fn locate(&self, path: &Path) -> Option<Place> {
        let above = self.0.iter().filter(|mount| path.starts_with(&mount.point));
        let Mount { source, point, .. } = above.max_by_key(|it| it.point.as_os_str().len())?;
        let path = source.path.join(path.strip_prefix(point).ok()?);
        Some(Place { device: source.device.clone(), path })
    }

    pub fn has_root_of(&self, other: &Self) -> bool {
        self.locate(Path::new("/")) == other.locate(Path::new("/"))
    }

    /// Whether some path leads to `place` through a writable mount.
    pub fn can_write(&self, place: &Place) -> bool {
        self.0.iter().any(|Mount { source, is_writable, .. }| {
            *is_writable && source.device == place.device && place.path.starts_with(&source.path)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str =
        "1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:20 / /run rw,nosuid - tmpfs run rw\n";

    fn container(mounts: &[&str]) -> Mounts {
        let lines = mounts.iter().map(|mount| format!("9 8 {mount} - tmpfs run rw\n"));
        Mounts::parse(
            format!("8 7 0:50 / / rw - overlay o rw\n{}", String::from_iter(lines)).as_bytes(),
        )
    }

    #[test]
    fn only_a_writable_mount_of_the_folder_or_of_one_above_it_can_write_it() {
        let table = Mounts::parse(HOST.as_bytes()).locate(Path::new("/run/a b")).unwrap();
        for mount in [r"0:20 /a\040b /table rw", "0:20 / /host/run rw,nosuid"] {
            assert!(container(&[mount]).can_write(&table), "{mount}");
        }
        let read_only = r"0:20 /a\040b /table ro";
        for mount in [r"0:20 /a\040b/GPU /table/GPU rw", r"0:21 /a\040b /table rw", "0:20 /a /a rw"]
        {
            assert!(!container(&[read_only, mount]).can_write(&table), "{mount}");
        }
    }

    #[test]
    fn a_confined_service_has_the_hosts_root_and_a_container_has_not() {
        let host = Mounts::parse(HOST.as_bytes());
        assert!(Mounts::parse(HOST.replace("rw", "ro").as_bytes()).has_root_of(&host));
        for other in [container(&[]), container(&["8:1 /images/a / rw"]), Mounts::parse(b"")] {
            assert!(!other.has_root_of(&host));
        }
    }
}
