//! What the guarantees cite, in the second column of each table that has one headed "held by".

use super::*;
use gpufrac_tests::{Process, gpufrac};
use pulldown_cmark::{Tag, TagEnd};
use std::collections::HashSet;
use std::process::Command;

fn citations() -> Vec<String> {
    let (mut found, mut column, mut is_promises) = (Vec::new(), 0, false);
    for event in parse(&repository().join("docs/guarantees.md")) {
        match event {
            Event::Start(Tag::TableHead | Tag::TableRow) => column = 0,
            Event::Start(Tag::TableCell) => column += 1,
            Event::Text(text) if &*text == "held by" => is_promises = true,
            Event::End(TagEnd::Table) => is_promises = false,
            Event::Code(code) if is_promises && column == 2 => found.push(code.into_string()),
            _ => {}
        }
    }
    found
}

fn first_function(source: &str) -> Option<&str> {
    Some(source.split_once("fn ")?.1.split_once('(')?.0)
}

#[test]
fn every_test_row_and_check_that_the_guarantees_cite_exists() {
    let mut known = HashSet::new();
    for source in files("rs").iter().map(|file| fs::read_to_string(file).unwrap()) {
        let tests = source.split("#[test]").skip(1).filter_map(first_function);
        known.extend(tests.map(String::from));
    }

    let rows = Process::run(Command::new(gpufrac()).args(["bench", "--list"])).succeeded().stdout;
    for row in rows.lines().filter_map(|line| line.split_whitespace().next()) {
        let groups = row.match_indices('-').map(|(end, _)| &row[..end]);
        known.extend(groups.chain([row]).map(|name| format!("bench {name}")));
    }

    for (kind, package) in [("cluster", "kubernetes_test"), ("slurm", "slurm_test")] {
        let checks = repository().join("scripts").join(package).join("checks.py");
        let checks = fs::read_to_string(checks).unwrap();
        let (_, listed) = checks.split_once("\nCHECKS = [").unwrap();
        let names = listed.split(',').filter_map(|name| name.trim().rsplit('.').next());
        known.extend(names.map(|name| format!("{kind} {name}")));
    }

    let mut cited = citations();
    assert!(cited.len() > 50, "{cited:?}");
    cited.retain(|name| !known.contains(name));
    assert!(cited.is_empty(), "{cited:#?}");
}
