use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(files) => files.map(|file| source(&file.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// Only one module's name may follow `crate::`. Anything else counts as an item of main.rs, which
/// imports every module.
#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut imports = BTreeMap::<String, BTreeSet<String>>::new();
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = file.unwrap().path();
        let (module, text) = (path.file_stem().unwrap().display().to_string(), source(&path));
        let names = text.split("crate::").skip(1).map(|rest| {
            rest.chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect::<String>()
        });
        imports.insert(module.clone(), names.filter(|name| *name != module).collect());
    }
    imports.retain(|module, _| module != "tests");
    assert!(imports["kubelet"].contains("claims"));
    let mut sorted = BTreeSet::new();
    while let Some(leaf) = imports.iter().find(|it| it.1.is_subset(&sorted)).map(|it| it.0.clone())
    {
        imports.remove(&leaf);
        sorted.insert(leaf);
    }
    assert!(imports.is_empty(), "these are in a circle, or import one: {imports:#?}");
}
