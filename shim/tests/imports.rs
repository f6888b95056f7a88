//! Reads the shim's sources, and checks that their imports go one way.
//!
//! A file imports whatever it names by a path, and the file that defines each macro that it uses.
//! A file that writes an `impl` for another file's type is imported by that file, whose users can
//! call those methods.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The tokens of each file, by module path. The crate's root has the empty path.
type Sources = BTreeMap<String, Vec<String>>;
type Imports = BTreeSet<(String, String)>;

/// Words, `::` and single marks, without comments or strings.
fn tokens(mut rest: &str) -> Vec<String> {
    let mut tokens = Vec::new();
    while let Some(first) = rest.chars().next() {
        let is_word = |it: char| it.is_alphanumeric() || it == '_';
        let length = if rest.starts_with("//") {
            rest.find('\n').unwrap_or(rest.len())
        } else if first == '"' {
            let mut is_escaped = false;
            let is_end = |it| {
                let is_plain = !is_escaped;
                is_escaped = is_plain && it == '\\';
                is_plain && it == '"'
            };
            rest[1..].find(is_end).unwrap() + 2
        } else if is_word(first) {
            rest.find(|it| !is_word(it)).unwrap_or(rest.len())
        } else {
            first.len_utf8() + usize::from(rest.starts_with("::") || rest.starts_with("->"))
        };
        if !(first.is_whitespace() || first == '"' || rest.starts_with("//")) {
            tokens.push(rest[..length].into());
        }
        rest = &rest[length..];
    }
    tokens
}

fn child(module: &str, name: &str) -> String {
    if module.is_empty() { name.into() } else { format!("{module}::{name}") }
}

fn read(path: &Path, module: &str, sources: &mut Sources) {
    for entry in fs::read_dir(path).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module =
            if matches!(name, "lib" | "mod") { module.into() } else { child(module, name) };
        if path.is_dir() {
            read(&path, &module, sources);
        } else {
            sources.insert(module, tokens(&fs::read_to_string(&path).unwrap()));
        }
    }
}

/// Adds the files that the path or the `use` tree at the start of `tokens` leads to from `module`.
fn follow(sources: &Sources, module: &str, tokens: &[String], found: &mut Vec<String>) {
    if tokens[0] == "{" {
        let mut depth = 0;
        for (index, token) in tokens.iter().enumerate() {
            depth += i32::from(token == "{") - i32::from(token == "}");
            match (depth, token.as_str()) {
                (0, _) => return,
                (1, "{" | ",") if tokens[index + 1] != "}" => {
                    follow(sources, module, &tokens[index + 1..], found)
                }
                _ => {}
            }
        }
    }
    let parent = |module: &str| module.rsplit_once("::").map_or("", |it| it.0).to_owned();
    let next = match tokens[0].as_str() {
        "crate" => String::new(),
        "super" => parent(module),
        "self" => module.into(),
        "*" => {
            let children = sources.keys().filter(|it| parent(it) == module);
            return found.extend(children.cloned().chain([module.into()]));
        }
        name => child(module, name),
    };
    match (sources.contains_key(&next), tokens[1] == "::") {
        (true, true) => follow(sources, &next, &tokens[2..], found),
        (true, false) => found.push(next),
        (false, _) => found.push(module.into()),
    }
}

/// The name of the type that the `impl` block at the start of `tokens` is for.
fn implemented_type(tokens: &[String]) -> Option<&String> {
    let mut depth = 0;
    let header = tokens.iter().take_while(|it| !matches!(it.as_str(), "{" | "where"));
    let outside_generics = header.filter(|it| {
        depth += i32::from(*it == "<") - i32::from(*it == ">");
        depth == 0 && *it != ">"
    });
    outside_generics.last()
}

fn imports(sources: &Sources) -> Imports {
    let (mut macros, mut types) = (Vec::new(), Vec::new());
    for (module, tokens) in sources {
        for it in tokens.windows(3) {
            match it[0].as_str() {
                "macro_rules" => macros.push((&it[2], module)),
                "struct" | "enum" | "union" => types.push((&it[1], module)),
                _ => {}
            }
        }
    }
    let definers = |definitions: &[(&String, &String)], name: &String| -> Vec<String> {
        definitions.iter().filter(|it| it.0 == name).map(|it| it.1.clone()).collect()
    };
    let mut imports = Imports::new();
    for (module, tokens) in sources {
        let mut found = Vec::new();
        for (index, pair) in tokens.windows(2).enumerate() {
            let before = index.checked_sub(1).map_or(";", |it| &tokens[it]);
            if before == "use" || (pair[1] == "::" && before != "::") {
                follow(sources, module, &tokens[index..], &mut found);
            } else if pair[1] == "!" {
                found.extend(definers(&macros, &pair[0]));
            } else if pair[0] == "impl" && matches!(before, ";" | "}" | "]" | "{" | "unsafe") {
                let name = implemented_type(&tokens[index..]).unwrap();
                let owners = definers(&types, name);
                if !owners.contains(module) {
                    imports.extend(owners.into_iter().map(|owner| (owner, module.clone())));
                }
            }
        }
        imports.extend(found.into_iter().map(|other| (module.clone(), other)));
    }
    imports.retain(|(from, to)| from != to);
    imports
}

fn top_level(imports: &Imports) -> Imports {
    let top = |module: &String| module.split("::").next().unwrap().to_owned();
    imports.iter().map(|(from, to)| (top(from), top(to))).filter(|(from, to)| from != to).collect()
}

/// The imports that are part of a circle, or that lie between two.
fn circular(mut imports: Imports) -> Imports {
    loop {
        let (from, to): (BTreeSet<_>, BTreeSet<_>) = imports.iter().cloned().unzip();
        let count = imports.len();
        imports.retain(|import| to.contains(&import.0) && from.contains(&import.1));
        if imports.len() == count {
            return imports;
        }
    }
}

fn shims_imports() -> Imports {
    let mut sources = Sources::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "", &mut sources);
    imports(&sources)
}

#[test]
fn no_top_level_modules_import_each_other_in_a_circle() {
    assert_eq!(circular(top_level(&shims_imports())), Imports::new());
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    assert_eq!(circular(shims_imports()), Imports::new());
}

#[test]
fn memory_compute_and_the_loader_meet_only_above_themselves() {
    let imports = top_level(&shims_imports());
    for module in ["memory", "compute", "loader"] {
        assert!(imports.contains(&("hooks".into(), module.into())), "the sources were misread");
        for (_, other) in imports.iter().filter(|(from, _)| from == module) {
            let allowed = ["", "driver", "gate", "gpu", "log", "swap", "testing"];
            assert!(allowed.contains(&other.as_str()), "{module} imports {other}");
        }
    }
}

#[test]
fn each_way_to_import_can_close_a_circle() {
    let has_circle = |lower: &str, upper: &str| {
        let upper = format!("use crate::lower::Low; macro_rules! up {{ () => {{}} }} {upper}");
        let lower = format!("pub struct Low; {lower}");
        let files = [("", "mod lower; mod upper;"), ("lower", &lower), ("upper", &upper)];
        let sources = files.map(|(module, text)| (module.into(), tokens(text))).into();
        !circular(imports(&sources)).is_empty()
    };
    assert!(!has_circle("// crate::upper\nfn f() { g(\"crate::upper\\\" up!\") }", ""));
    assert!(has_circle("use crate::{Status, upper::{A, B}};", ""));
    assert!(has_circle("use super::*;", ""));
    assert!(has_circle("fn f() { super::upper::g() }", ""));
    assert!(has_circle("fn f() { up!() }", ""));
    assert!(has_circle("", "impl<T> Trait<T> for Low {}"));
}
