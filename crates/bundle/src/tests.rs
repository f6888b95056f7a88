use super::*;
use tempfile::TempDir;

const OLD: Bundle = Bundle { id: "old", files: &[("lib.so", b"first")] };
const NEW: Bundle = Bundle { id: "new", files: &[("lib.so", b"second")] };

fn unpack(bundle: &Bundle, prefixes: &[&Path]) -> Result<PathBuf> {
    let prefixes: Vec<_> = prefixes.iter().map(PathBuf::from).collect();
    Ok(bundle.unpack(&prefixes, 0)?.join("lib.so"))
}

fn inode(path: &Path) -> u64 {
    fs::metadata(path).unwrap().ino()
}

#[test]
fn it_is_unpacked_once_and_an_upgrade_leaves_it_alone() {
    let prefix = TempDir::new().unwrap();
    let old = unpack(&OLD, &[prefix.path()]).unwrap();
    let first = inode(&old);
    assert_eq!(fs::read(unpack(&NEW, &[prefix.path()]).unwrap()).unwrap(), b"second");
    assert_eq!(inode(&unpack(&OLD, &[prefix.path()]).unwrap()), first);
    assert_eq!(fs::read(old).unwrap(), b"first");
}

#[test]
fn a_file_that_was_cut_short_or_opened_to_all_is_replaced_by_rename() {
    let prefix = TempDir::new().unwrap();
    let path = unpack(&OLD, &[prefix.path()]).unwrap();
    for (contents, mode) in [("fi", MODE), ("other", 0o777)] {
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        let in_use = fs::File::open(&path).unwrap();
        assert_eq!(fs::read(unpack(&OLD, &[prefix.path()]).unwrap()).unwrap(), b"first");
        assert_eq!(io::read_to_string(in_use).unwrap(), contents);
    }
}

#[test]
fn many_at_once_each_find_whole_files() {
    let prefix = TempDir::new().unwrap();
    let read = || fs::read(unpack(&OLD, &[prefix.path()]).unwrap()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| assert_eq!(read(), b"first"));
        }
    });
}

#[test]
fn a_folder_that_others_can_change_is_passed_over_untouched() {
    let [open, closed] = [(); 2].map(|()| TempDir::new().unwrap());
    fs::set_permissions(&open, Permissions::from_mode(0o777)).unwrap();
    let problem = unpack(&OLD, &[open.path()]).unwrap_err().to_string();
    assert!(problem.contains("other users can change"), "{problem}");
    let path = unpack(&OLD, &[open.path(), closed.path()]).unwrap();
    assert!(path.starts_with(closed.path().canonicalize().unwrap()));
    assert_eq!(fs::read_dir(open).unwrap().count(), 0);
}
