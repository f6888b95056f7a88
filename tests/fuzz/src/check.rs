//! Promises that several parsers make.

use gpufrac_policy::{Bytes, Compute, Gpu, GpuUuid, Limits, Share, printable};
use std::fmt::{Debug, Display};
use std::fs;
use std::str::FromStr;
use tempfile::TempDir;

pub const GPU: Gpu = Gpu { uuid: GpuUuid([1; 16]), index: Some(0) };

/// An error is one line that is safe to print, and doesn't grow with the input.
#[track_caller]
pub fn error(error: impl Display) {
    const MAX_CHARACTERS: usize = 2500;
    let text = format!("{error:#}");
    assert!(!text.is_empty() && printable(&text) == text, "{text:?}");
    assert!(text.chars().count() <= MAX_CHARACTERS, "{text:?}");
}

#[track_caller]
pub fn value<T: FromStr<Err: Display>>(text: &str) -> Option<T> {
    text.parse().map_err(error).ok()
}

/// What is read prints in a form that reads the same.
#[track_caller]
pub fn round_trip<T: FromStr<Err: Display> + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    value(text).inspect(|read: &T| assert_eq!(value(&read.to_string()).as_ref(), Some(read)))
}

/// The table takes a share of nothing for none at all, which would be unlimited.
#[track_caller]
pub fn amounts(limits: &Limits) {
    assert_ne!(limits.memory_bytes.map(|set| set.value), Some(Bytes(0)));
    assert_ne!(limits.memory_part.map(|set| set.value), Some(Share::NONE));
    assert_ne!(limits.compute.map(|set| set.value), Some(Compute::Share(Share::NONE)));
    assert_ne!(limits.limit(), Some(Share::NONE));
}

/// For readers that take a path.
pub fn folder_with(file: &str, contents: &[u8]) -> TempDir {
    let dir = TempDir::with_prefix("gpufrac-fuzz-").unwrap();
    fs::write(dir.path().join(file), contents).unwrap();
    dir
}
