//! Reading and rewriting `/etc/ld.so.preload`. Every byte that isn't ours stays as it is.

use crate::libraries::SHIM;
use anyhow::{Context, Result};
use gpufrac_host::files::{self, Durability};
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub const FILE: &str = "/etc/ld.so.preload";
/// As glibc splits it. A `#` starts a comment.
pub const SEPARATORS: &str = " \t\n:";

pub struct List(Vec<u8>);

fn is_separator(byte: &u8) -> bool {
    SEPARATORS.as_bytes().contains(byte)
}

/// The line's entries, each with the separator after it, and its comment.
fn split(line: &[u8]) -> (impl Iterator<Item = &[u8]>, &[u8]) {
    let (entries, comment) = line.split_at(line.iter().take_while(|&&byte| byte != b'#').count());
    (entries.split_inclusive(is_separator), comment)
}

/// The entry's path, if it is the shim's. To the loader a carriage return is part of the name.
fn shim_in(entry: &[u8]) -> Option<&Path> {
    let path = |bytes| Path::new(OsStr::from_bytes(bytes));
    let name = entry.split(is_separator).next()?;
    path(name.trim_ascii()).ends_with(SHIM).then(|| path(name))
}

impl List {
    pub fn read() -> Result<Self> {
        match fs::read(FILE) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self(Vec::new())),
            bytes => bytes.map(Self).with_context(|| format!("cannot read {FILE}")),
        }
    }

    fn lines(&self) -> impl Iterator<Item = &[u8]> {
        self.0.split_inclusive(|&byte| byte == b'\n')
    }

    pub fn shims(&self) -> Vec<PathBuf> {
        self.lines().flat_map(|line| split(line).0).filter_map(shim_in).map(Into::into).collect()
    }

    /// With `shim` as our one entry, or with none.
    fn with(&self, shim: Option<&Path>) -> Self {
        let mut bytes = Vec::new();
        for line in self.lines() {
            let (entries, comment) = split(line);
            let mut kept: Vec<u8> = entries
                .filter(|it| shim_in(it).is_none())
                .chain([comment])
                .flatten()
                .copied()
                .collect();
            if kept != line && kept.trim_ascii().is_empty() {
                continue;
            }
            if !kept.ends_with(b"\n") && (line.ends_with(b"\n") || shim.is_some()) {
                kept.push(b'\n');
            }
            bytes.extend(kept);
        }
        bytes.extend(shim.iter().flat_map(|shim| [shim.as_os_str().as_bytes(), b"\n"].concat()));
        Self(bytes)
    }

    /// Makes `shim` our one entry, or leaves us none. Returns whether anything had to change.
    pub fn change(shim: Option<&Path>) -> Result<bool> {
        // A link stays a link.
        let path = fs::canonicalize(FILE).unwrap_or(FILE.into());
        let folder = path.parent().context("the list has no folder")?;
        let list = Self::read()?;
        if list.shims() == shim.as_slice() {
            return Ok(false);
        }
        let changed = list.with(shim);
        if changed.0.trim_ascii().is_empty() && path == Path::new(FILE) {
            fs::remove_file(FILE)
        } else {
            // Every program that starts reads the file, so it is never seen in part. All may read
            // it whatever the umask, since a user who can't runs unlimited.
            files::replace(&path, &changed.0, Durability::PowerCut)
        }
        .with_context(|| {
            format!("cannot change {FILE} (that takes root, and a writable {folder:?})")
        })?;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_entries_change() {
        let cases = [
            ("/a.so", "/a.so"),
            ("/a.so /x/libgpufrac.so:/b.so\n", "/a.so /b.so\n"),
            ("/a.so:libgpufrac.so\n/b.so\n", "/a.so:\n/b.so\n"),
            ("# /x/libgpufrac.so\n\n/x/libgpufrac.so# ours\n", "# /x/libgpufrac.so\n\n# ours\n"),
            ("/x/libgpufrac.so\r\n/x/notlibgpufrac.so\n", "/x/notlibgpufrac.so\n"),
        ];
        for (before, without) in cases {
            let with = |shim| String::from_utf8(List(before.into()).with(shim).0).unwrap();
            assert_eq!(with(None), without);
            let wanted = format!("{}\n/lib/libgpufrac.so\n", without.trim_end());
            assert_eq!(with(Some(Path::new("/lib/libgpufrac.so"))), wanted);
        }
    }

    proptest::proptest! {
        #[test]
        fn others_entries_stay_in_order_and_ours_is_there_once_or_not_at_all(
            text in proptest::string::string_regex(r"(/a\.so|/x/|libgpufrac\.so|[ \t\n\r:#é]){0,16}").unwrap(),
        ) {
            // As the loader reads them.
            let others = |list: &List| {
                let text = String::from_utf8(list.0.clone()).unwrap();
                let lines = text.split('\n').filter_map(|line| line.split('#').next());
                let entries = lines.flat_map(|line| line.split(|it| SEPARATORS.contains(it)));
                let is_others = |it: &&str| !it.trim().is_empty() && shim_in(it.as_bytes()).is_none();
                Vec::from_iter(entries.filter(is_others).map(String::from))
            };
            let before = List(text.into());
            for shim in [None, Some(Path::new("/lib/libgpufrac.so"))] {
                let after = before.with(shim);
                assert_eq!(after.shims(), shim.as_slice());
                assert_eq!(others(&after), others(&before));
            }
        }
    }
}
