use super::*;
use gpufrac_tests::{Process, product_dir};
use pulldown_cmark::{CodeBlockKind, Tag};
use std::os::unix::fs::symlink;
use std::process::Command;

/// The daemon opens no port and ends with the script, and a busy machine may need longer than
/// the README sleeps.
const PRELUDE: &str = r#"
    gpufrac() {
        [ "$1" != daemon ] || exec gpufrac "$@" --config <(echo 'metrics.listen = "off"')
        command gpufrac "$@"
    }
    sleep() {
        until gpufrac pick --simulate &>/dev/null; do kill -0 $daemon; command sleep 0.1; done
    }
    trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
"#;

/// The README's blocks in this language under "Try it", as one text.
fn blocks(language: &str) -> String {
    let events = parse(&repository().join("README.md"));
    let section = events
        .split(|event| matches!(event, Event::Start(Tag::Heading { .. })))
        .find(|section| section.first() == Some(&Event::Text("Try it".into())));
    let start = Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language.into())));
    let blocks = section.unwrap().windows(2).filter_map(|pair| match pair {
        [first, Event::Text(text)] if *first == start => Some(&**text),
        _ => None,
    });
    blocks.collect()
}

#[test]
fn the_readmes_commands_work_and_print_what_it_shows() {
    let clone = tempfile::tempdir().unwrap();
    fs::create_dir(clone.path().join("target")).unwrap();
    symlink(product_dir(), clone.path().join("target/release")).unwrap();
    symlink(repository().join("examples"), clone.path().join("examples")).unwrap();
    let mut bash = Command::new("bash");
    bash.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(&clone);
    bash.env(gpufrac_sim::DIR_VARIABLE, clone.path().join("machine"));
    let script = format!("{PRELUDE}{}", blocks("sh"));
    let printed = Process::run(bash.args(["-ec", &script])).succeeded().stdout;

    let shown = blocks("text");
    let [(printed_memory, printed_time), (shown_memory, shown_time)] =
        [&printed, &shown].map(|text| text.split_once("I got ").unwrap());
    assert_eq!(printed_memory, shown_memory);
    // A busy machine can only make it less. With no limit it would be 99.
    let percent = |text: &str| text.split_once('%').unwrap().0.parse::<u32>().unwrap();
    assert!(percent(printed_time) <= percent(shown_time) + 5, "{printed}");
}
