//! Types a page's commands into shells, and compares what they print with what the page shows.
//!
//! - In a `console` block, a line that starts with a prompt is a command, and the lines up to the
//!   next prompt are its output. Each prompt, such as `$`, `root#` or `alice$`, has its own shell.
//! - A block marked `file=PATH` is saved there, by the shell that was used last.
//! - The next command waits for all the output shown, so a background job needs no `sleep`.
//!
//! With `GPUFRAC_BLESS=1`, the page is rewritten to show what its commands print.

use gpufrac_tests::{Process, repository};
use std::collections::BTreeMap;
use std::ops::Range;
use std::process::Command;
use std::time::Duration;

/// The words that differ between runs. `_` stands for what differs, and `*` for any other word.
const VARYING: [&str; 19] = [
    "(PID _",
    "to PID _",
    "idle for _",
    "back only to _ _",
    "_ s room",
    "_ s a job ahead",
    "user: _",
    "processes: _",
    "greedy-_",
    "MIG-_",
    "/_/table,",
    "\"/_/table\"",
    "I got _",
    "child got _",
    "and _ with none",
    "_ of * W",
    "after _ s.",
    "GiB in _ s",
    // The columns RECEIVED and THROTTLED of `status`.
    "_ * _ _ * / * *",
];
const DONE: &str = "the command has returned";
/// How long blessing waits for a background job's output.
const BLESS_PAUSE: Duration = Duration::from_secs(2);

struct Step {
    user: String,
    script: String,
    /// The page's lines that show its output.
    shown: Range<usize>,
}

fn split_prompt(line: &str) -> Option<(&str, &str)> {
    let (prompt, command) = line.split_once(' ')?;
    // A bare `#` heads a table's column.
    let user = prompt.strip_suffix(['$', '#']).filter(|_| prompt != "#")?;
    user.chars().all(char::is_alphabetic).then_some((user, command))
}

fn steps(lines: &[&str]) -> Vec<Step> {
    let fences: Vec<_> = (0..lines.len()).filter(|at| lines[*at].starts_with("```")).collect();
    let mut steps: Vec<Step> = Vec::new();
    for fence in fences.chunks(2) {
        let (info, body) = (lines[fence[0]], fence[0] + 1..fence[1]);
        if let Some((_, path)) = info.split_once(" file=") {
            let script = format!("cat >{path} <<'END'\n{}\nEND", lines[body].join("\n"));
            let user = steps.last().unwrap().user.clone();
            steps.push(Step { user, script, shown: 0..0 });
        } else if info == "```console" {
            for at in body {
                let shown = at + 1..at + 1;
                if let Some((user, command)) = split_prompt(lines[at]) {
                    steps.push(Step { user: user.into(), script: command.into(), shown });
                } else if lines[at - 1].ends_with('\\') {
                    let step = steps.last_mut().unwrap();
                    (step.script, step.shown) = (format!("{}\n{}", step.script, lines[at]), shown);
                } else {
                    steps.last_mut().unwrap().shown.end = shown.end;
                }
            }
        }
    }
    steps
}

/// The line's words, with `_` in place of those that differ between runs.
fn masked(line: &str) -> Vec<&str> {
    let fits = |(pattern, word): (&&str, &&str)| match pattern.split_once('_') {
        Some((start, end)) => word.starts_with(start) && word.ends_with(end),
        None => *pattern == "*" || pattern == word,
    };
    let mut words: Vec<_> = line.split_whitespace().collect();
    for pattern in VARYING.map(|pattern| Vec::from_iter(pattern.split(' '))) {
        for start in 0..(words.len() + 1).saturating_sub(pattern.len()) {
            if pattern.iter().zip(&words[start..]).all(fits) {
                let pairs = pattern.iter().zip(&mut words[start..]);
                pairs.filter(|(it, _)| it.contains('_')).for_each(|(it, word)| *word = it);
            }
        }
    }
    words
}

/// Whether they are the same, as far as the shorter goes.
fn agree(printed: &[String], shown: &[&str]) -> bool {
    printed.iter().zip(shown).all(|(printed, shown)| masked(printed) == masked(shown))
}

/// Returns what `script` prints, once it has returned and the `awaited` lines have come or can't.
fn run(shell: &mut Process, script: &str, awaited: &[&str]) -> Vec<String> {
    shell.send(&format!("{{ {script}\n}} </dev/null; echo {DONE}"));
    let (mut printed, mut has_returned) = (Vec::new(), false);
    while !has_returned || (printed.len() < awaited.len() && agree(&printed, awaited)) {
        match shell.line() {
            line if line == DONE => has_returned = true,
            line => {
                println!("{line}");
                printed.push(line);
            }
        }
    }
    printed
}

/// Runs `page`, and returns all that it printed. `bash` gives the shell of a prompt's user.
pub fn follow(page: &str, bash: impl Fn(&str) -> Command) -> String {
    let path = repository().join(page);
    let text = std::fs::read_to_string(&path).unwrap();
    let lines: Vec<_> = text.lines().collect();
    let is_blessing = std::env::var_os("GPUFRAC_BLESS").is_some();

    let (mut shells, mut outputs, mut mismatch) = (BTreeMap::new(), Vec::new(), None);
    for Step { user, script, shown } in steps(&lines) {
        println!("{user}$ {script}");
        let shell = shells.entry(user).or_insert_with_key(|user| {
            let mut shell = Process::start(&mut bash(user));
            shell.send("exec 2>&1; trap 'kill $(jobs -p) 2>/dev/null' EXIT");
            shell
        });
        let awaited = if is_blessing { &[] } else { &lines[shown.clone()] };
        let mut printed = run(shell, &script, awaited);
        if is_blessing {
            std::thread::sleep(BLESS_PAUSE);
            printed.extend(std::iter::from_fn(|| shell.try_line()));
        } else if printed.len() != awaited.len() || !agree(&printed, awaited) {
            mismatch = Some(shown.start);
            break;
        }
        outputs.push((shown, printed));
    }
    shells.into_values().for_each(|shell| drop(shell.finish()));
    if let Some(line) = mismatch {
        panic!("{page}:{line}: the command's output, printed above, is not what the page shows");
    }
    assert!(outputs.iter().any(|(_, printed)| !printed.is_empty()), "{page} shows no output");

    if is_blessing {
        let mut lines = lines.clone();
        for (shown, printed) in outputs.iter().rev() {
            lines.splice(shown.clone(), printed.iter().map(String::as_str));
        }
        std::fs::write(path, lines.join("\n") + "\n").unwrap();
    }
    outputs.into_iter().flat_map(|(_, printed)| printed).map(|line| line + "\n").collect()
}

#[test]
fn only_measured_figures_and_ids_may_differ() {
    let row = "  chat    70.0%   61.2%      -    0.4 s  54.52 / 55.43   1";
    assert_eq!(masked(row), masked("chat 70.0% - - 12.0 s 54.52 / 55.43 1"));
    for (old, new) in [("chat", "chit"), ("70.0", "71.0"), (" - ", " 5% "), ("55.43", "56.43")] {
        assert_ne!(masked(row), masked(&row.replace(old, new)));
    }
}
