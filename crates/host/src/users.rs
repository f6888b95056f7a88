//! Unix users and groups.

use gpufrac_policy::Expected;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::SystemTime;
use uzers::os::unix::GroupExt;

pub fn uid_of(name: &str) -> Option<u32> {
    uzers::get_user_by_name(name).map(|user| user.uid())
}

/// The login of each member by user ID, those whose primary group it is included.
pub fn members_of(group: &str) -> Option<BTreeMap<u32, String>> {
    static USER_LIST: Mutex<()> = Mutex::new(());
    let (group, mut members) = (uzers::get_group_by_name(group)?, BTreeMap::new());
    let _lock = USER_LIST.lock();
    // SAFETY: the lock keeps other threads from walking the C library's list at the same time.
    for user in unsafe { uzers::all_users() }.filter(|it| it.primary_group_id() == group.gid()) {
        members.entry(user.uid()).or_insert_with(|| user.name().to_string_lossy().into());
    }
    let listed = group.members().iter().map(|login| login.to_string_lossy().into_owned());
    members.extend(listed.filter_map(|login| Some((uid_of(&login)?, login))));
    Some(members)
}

/// The names of a user's groups, except for a private one: their primary group, if it has their
/// name and no other member.
pub fn shared_groups_of(uid: u32) -> BTreeSet<String> {
    let Some(user) = uzers::get_user_by_uid(uid) else { return BTreeSet::new() };
    let is_private = |group: &uzers::Group| {
        group.gid() == user.primary_group_id()
            && group.name() == user.name()
            && group.members().iter().all(|member| member == user.name())
    };
    let groups = user.groups().unwrap_or_default().into_iter().filter(|it| !is_private(it));
    groups.map(|group| group.name().to_string_lossy().into()).collect()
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
