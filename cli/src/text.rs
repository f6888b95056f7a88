//! Writing for people, and JSON for programs.

use anyhow::Result;
use serde::Serialize;
use std::fmt::Display;
use std::io::Write;

/// One line on stderr. Unlike `eprintln!`, it survives a reader that has gone.
pub fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("gpufrac: {message}\n").as_bytes());
}

/// Unlike `println!`, it returns an error if the reader has gone.
pub fn print(lines: &[String]) -> Result<()> {
    let text: String = lines.iter().flat_map(|line| [line.trim_end(), "\n"]).collect();
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&[serde_json::to_string_pretty(value)?])
}

/// To a tenth of a point.
pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub fn gib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}

/// As a shell would need it.
pub fn quoted(word: &str) -> String {
    let is_plain = |it: char| it.is_alphanumeric() || "_-./:,=+@%".contains(it);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
