//! How a process knows which program it is part of.
//!
//! Its [`Tree`] comes down in a variable. Some parents don't pass that on: Go programs never see
//! what was added as they loaded, and others make up a child's environment. Then the program's
//! [tag](super::tag) picks out the ancestors whose variables count.

use super::own_command::is_own_command;
use super::tag::{TAGS, own_tag, setter, tag_for_file, tag_of, take_tag, watch_forks};
use super::{container, procfs};
use crate::{TREE, Tree, Variables};
use std::ffi::{CStr, CString, c_char};
use std::process::id as own_pid;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// The process that added the last level of [`TREE`] as it loaded, if it is running this image.
static ADDED_BY: AtomicU32 = AtomicU32::new(0);

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// To be called as the shim is loaded, before the program can start a child.
pub fn hand_down() {
    watch_forks();
    if !trusts_caller() || is_own_command() {
        return;
    }
    let (own, mut tree) = (own_variables(), inherited_tree());
    container::record(&own);
    if tree.descend(own, own_pid(), take_tag) {
        ADDED_BY.store(own_pid(), Relaxed);
    }
    if tree.0.is_empty() {
        return tag_for_file();
    }
    take_tag();
    let text = tree.to_string();
    if std::env::var_os(TREE).is_none_or(|found| found != *text) {
        export(&format!("{TREE}={text}"));
    }
}

/// This process's tree, as its variables are now. It tags the process if that begins a program.
pub(super) fn own_tree() -> Tree {
    let mut tree = inherited_tree();
    // A script may change its own variables before it loads its framework. Its children still
    // have the old ones, and the key.
    let replaced = tree.0.pop_if(|_| ADDED_BY.load(Relaxed) == setter());
    if tree.descend(own_variables(), setter(), take_tag)
        && let Some((level, replaced)) = tree.0.last_mut().zip(replaced)
    {
        level.key = replaced.key;
    }
    tree
}

/// The levels that come from this process's ancestors.
pub fn inherited_tree() -> Tree {
    let handed_down = std::env::var(TREE).ok().and_then(|text| Tree::decode(&text));
    let tag = || own_tag().filter(|tag| TAGS.contains(tag));
    handed_down.or_else(|| tag().map(from_ancestors)).unwrap_or_default()
}

fn from_ancestors(tag: u64) -> Tree {
    let tagged = procfs::ancestors().take_while(|&pid| tag_of(pid) == Some(tag));
    let mut tree = Tree::default();
    for pid in tagged.collect::<Vec<_>>().into_iter().rev() {
        let environment = procfs::environment(pid);
        let handed_down = environment.iter().find(|(name, _)| name == TREE);
        tree = handed_down.and_then(|(_, text)| Tree::decode(text)).unwrap_or(tree);
        tree.descend(Variables::from_iter(environment), pid, || tag);
    }
    tree
}

pub fn own_variables() -> Variables {
    own_environment().collect()
}

/// Lossy, so that a garbled amount is refused rather than passed over.
pub(super) fn own_environment() -> impl Iterator<Item = (String, String)> {
    let text =
        |it: std::ffi::OsString| it.into_string().unwrap_or_else(|it| it.to_string_lossy().into());
    std::env::vars_os().map(move |(name, value)| (text(name), text(value)))
}

/// A set-user-ID program must not create files wherever its caller says.
pub(super) fn trusts_caller() -> bool {
    // SAFETY: `getauxval` takes an integer.
    unsafe { libc::getauxval(libc::AT_SECURE) == 0 }
}

/// Puts `assignment` in the environment, in place of any other for [`TREE`].
///
/// Not by `setenv`: bash replaces that with one that can't be called yet. The old list is left
/// as it is, for whoever is still reading it.
fn export(assignment: &str) {
    let Ok(assignment) = CString::new(assignment) else { return };
    let is_ours = |entry: &CStr| entry.to_bytes().starts_with(format!("{TREE}=").as_bytes());
    // SAFETY: `environ` is null, or a list of C strings that ends with a null. The new list and
    // its new entry are never freed.
    unsafe {
        let entries = (0..).map_while(|index| Some(*environ.as_ref().map(|_| environ)?.add(index)));
        let others =
            entries.take_while(|it| !it.is_null()).filter(|&it| !is_ours(CStr::from_ptr(it)));
        let list = others.chain([assignment.into_raw(), std::ptr::null_mut()]);
        environ = list.collect::<Vec<_>>().leak().as_mut_ptr();
    }
}
