//! The file through which the daemon's grants reach the shims.

use crate::check::{self, GPU};
use gpufrac_policy::Bytes;
use gpufrac_table::Folder;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

pub fn run(input: &[u8]) {
    let dir = check::folder_with("grants", input);
    fs::set_permissions(dir.path().join("grants"), Permissions::from_mode(0o644)).unwrap();
    let folder = Folder::locate(Some(dir.path()));
    let Ok(grants) = folder.grants().map_err(check::error) else { return };
    let grants = grants.expect("a damaged file is an error, and not the same as no grants");
    let card = Bytes(10 << 30);
    for entry in folder.snapshot(GPU.uuid, Some(card), &grants, None).unwrap().tenants {
        assert!(entry.tenant.quota <= card);
    }
    folder.publish_grants(&grants).unwrap();
    assert_eq!(folder.grants().unwrap(), Some(grants));
}
