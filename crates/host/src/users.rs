//! Unix users and groups.

use gpufrac_policy::Expected;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;
use std::time::SystemTime;

pub fn uid_of(name: &str) -> Option<u32> {
    uzers::get_user_by_name(name).map(|user| user.uid())
}

fn text(pointer: *const c_char) -> String {
    // SAFETY: callers pass a string from an entry that the C library has just filled in.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

/// The login of each member by user ID, those whose primary group it is included.
pub fn members_of(group: &str) -> Option<BTreeMap<u32, String>> {
    /// `getgrnam` and `getpwent` answer in storage that the process shares.
    static DATABASE: Mutex<()> = Mutex::new(());
    let _alone = DATABASE.lock();
    let (name, mut listed, mut members) = (CString::new(group).ok()?, Vec::new(), BTreeMap::new());
    // SAFETY: each entry is read before the next call, under the lock. `gr_mem` ends in a null.
    unsafe {
        let group = libc::getgrnam(name.as_ptr()).as_ref()?;
        let logins = (0..).map(|at| group.gr_mem.add(at).read_unaligned());
        listed.extend(logins.take_while(|login| !login.is_null()).map(|login| text(login)));
        let gid = group.gr_gid;
        libc::setpwent();
        while let Some(user) = libc::getpwent().as_ref() {
            if user.pw_gid == gid {
                members.entry(user.pw_uid).or_insert_with(|| text(user.pw_name));
            }
        }
        libc::endpwent();
    }
    members.extend(listed.into_iter().filter_map(|login| Some((uid_of(&login)?, login))));
    Some(members)
}

/// A user's name or numeric ID.
pub fn parse_user(text: &str) -> Result<u32, Expected> {
    (text.trim().parse().ok().or_else(|| uid_of(text.trim())))
        .ok_or(Expected("the name of a user of this machine, or a numeric user ID"))
}

/// Changes when an account is added to this machine's own files, or a group is edited there.
pub fn files_stamp() -> [Option<SystemTime>; 2] {
    ["/etc/passwd", "/etc/group"].map(|path| std::fs::metadata(path).ok()?.modified().ok())
}
