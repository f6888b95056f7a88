use super::*;
use crate::folder::file_id;

fn is_linked(table: &Table) -> bool {
    let paths = [table.folder.live_path(GPU), table.folder.exported_live_path(GPU)];
    let [live, link] = paths.map(|path| path.metadata().ok().map(|found| file_id(&found)));
    live.is_some() && live == link
}

#[test]
fn an_export_makes_the_live_file_and_follows_it_when_either_is_deleted() {
    let table = Table::new();
    let export = table.folder.export(GPU).unwrap();
    assert!(is_linked(&table));
    for path in [table.folder.live_path(GPU), table.folder.exported_live_path(GPU)] {
        fs::remove_file(path).unwrap();
        table.folder.export(GPU).unwrap();
        assert!(is_linked(&table));
    }
    assert_eq!(fs::read_dir(export).unwrap().count(), 1);
    assert_eq!(table.folder.gpus().unwrap(), [GPU]);
}

#[test]
fn an_export_that_another_user_has_prepared_is_refused() {
    let table = Table::new();
    let (export, elsewhere) =
        (table.folder.export_path(GPU), table.folder.path().join("elsewhere"));
    fs::create_dir_all(&elsewhere).unwrap();
    let assert_refused = || {
        assert!(table.folder.export(GPU).unwrap_err().to_string().contains("remove it"));
        assert_eq!(table.folder.exported_gpus().unwrap(), []);
        assert_eq!(fs::read_dir(&export).unwrap().count(), 0);
    };
    std::os::unix::fs::symlink(&elsewhere, &export).unwrap();
    assert_refused();
    fs::remove_file(&export).and_then(|()| fs::rename(&elsewhere, &export)).unwrap();
    if give_to_stranger(&export) {
        assert_refused();
    }
}
