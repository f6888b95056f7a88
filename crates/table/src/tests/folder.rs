use super::*;
use std::os::unix::fs::{MetadataExt, symlink};

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o7777
}

fn private_table() -> Table {
    let mut table = Table::new();
    table.folder.is_private = true;
    table
}

#[track_caller]
fn assert_not_private(table: &Table) {
    let error = table.try_join("a", "").err().unwrap();
    assert!(error.contains("only this user"), "{error}");
    assert!(table.folder.grants().is_err());
    assert!(table.folder.snapshot(GPU, None, &Grants::default(), None).is_err());
}

#[test]
fn a_per_user_folder_is_created_closed_to_others() {
    let table = private_table();
    table.join("a", "");
    assert_eq!((mode(table.folder.path()), mode(&table.folder.live_path(GPU))), (0o700, 0o600));
}

#[test]
fn a_per_user_folder_that_someone_else_could_have_prepared_is_refused() {
    let table = private_table();
    let path = table.folder.path();
    fs::create_dir(path).unwrap();
    chmod(path, 0o770);
    assert_not_private(&table);

    chmod(path, 0o700);
    let elsewhere = path.with_file_name("elsewhere");
    fs::rename(path, &elsewhere).unwrap();
    symlink(&elsewhere, path).unwrap();
    assert_not_private(&table);

    fs::remove_file(path).and_then(|()| fs::rename(&elsewhere, path)).unwrap();
    if give_to_stranger(path) {
        assert_not_private(&table);
    }
    assert_eq!(fs::read_dir(path).unwrap().count(), 0);
}

#[test]
fn files_are_as_open_as_their_folder_but_grants_never_writable() {
    for (folder, live, grants) in [(0o1777, 0o666, 0o644), (0o770, 0o660, 0o640)] {
        let table = Table::new();
        table.folder.create().unwrap();
        chmod(table.folder.path(), folder);
        table.grant("a", "");
        table.join("a", "");
        assert_eq!(mode(&table.folder.live_path(GPU)), live);
        assert_eq!(mode(&table.folder.path().join(crate::DAEMON_GRANTS)), grants);
    }
}

#[test]
fn root_does_not_lock_a_user_out_of_their_own_folder() {
    let table = Table::new();
    table.folder.create().unwrap();
    if give_to_stranger(table.folder.path()) {
        table.join("a", "");
        let live = table.folder.live_path(GPU).metadata().unwrap();
        assert_eq!((live.uid(), live.gid()), (STRANGER_UID, STRANGER_UID));
    }
}

#[test]
fn a_link_in_place_of_the_table_is_not_followed() {
    let table = Table::new();
    drop(table.live());
    let (path, elsewhere) = (table.folder.live_path(GPU), table.folder.path().join("elsewhere"));
    fs::rename(&path, &elsewhere).and_then(|()| symlink(&elsewhere, &path)).unwrap();
    assert!(table.try_join("a", "").is_err());
}

#[test]
fn a_file_in_place_of_the_folder_is_named_in_the_error() {
    let table = Table::new();
    fs::write(table.folder.path(), "").unwrap();
    let error = table.try_join("a", "").err().unwrap();
    assert!(error.contains(table.folder.path().to_str().unwrap()), "{error}");
}

#[test]
fn the_folder_lists_the_gpus_in_use_and_nothing_else() {
    let table = Table::new();
    assert_eq!(table.folder.gpus().unwrap(), []);
    table.grant("a", "");
    table.join("a", "");
    fs::write(table.folder.path().join("notes.live"), "").unwrap();
    assert_eq!(table.folder.gpus().unwrap(), [GPU]);
}
