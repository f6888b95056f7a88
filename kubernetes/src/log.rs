//! The driver's log.

use std::io::Write;

pub fn say(line: impl std::fmt::Display) {
    // A closed log is no reason to stop.
    let _ = writeln!(std::io::stderr(), "gpufrac: {line:#}");
}
