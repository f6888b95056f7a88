//! Reading YAML in bounded time and memory, with errors that quote their line.

use anyhow::{Result, anyhow, ensure};
use gpufrac_policy::printable;
use serde::de::{self, DeserializeOwned, DeserializeSeed, VariantAccess, Visitor};
use std::cell::Cell;
use std::fmt;

/// The parser's time grows with the square of the depth.
const MAX_DEPTH: usize = 64;

/// Refuses what would take the parser minutes or gigabytes, though the text is short.
pub fn check_cost(text: &str, most_bytes: usize) -> Result<()> {
    let depth = |depth: usize, byte| match byte {
        b'[' | b'{' => Some(depth + 1).filter(|depth| *depth <= MAX_DEPTH),
        b']' | b'}' => Some(depth.saturating_sub(1)),
        _ => Some(depth),
    };
    ensure!(
        text.bytes().try_fold(0, depth).is_some(),
        "brackets may nest {MAX_DEPTH} deep at most"
    );
    let left = Cell::new(Some(most_bytes));
    // Any other mistake is for `read` to report.
    let _ = Budget(&left).deserialize(serde_norway::Deserializer::from_str(text));
    let mib = most_bytes >> 20;
    ensure!(left.get().is_some(), "it may be {mib} MiB at most with its aliases written out");
    Ok(())
}

pub fn read<T: DeserializeOwned>(text: &str) -> Result<T> {
    /// The parser's messages quote the file.
    const SHOWN_CHARACTERS: usize = 400;
    serde_norway::from_str(text).map_err(|error| {
        let message: String =
            printable(&error.to_string()).chars().take(SHOWN_CHARACTERS).collect();
        let line = error.location().and_then(|at| text.lines().nth(at.line().checked_sub(1)?));
        // Escaped, since the usual causes are tabs and pasted spaces that nobody can see.
        let line: String = line.unwrap_or_default().trim_matches(' ').chars().take(80).collect();
        if line.is_empty() { anyhow!(message) } else { anyhow!("{message}, in {line:?}") }
    })
}

/// Walks a document and keeps nothing. Each value costs a byte, and a string its length too.
#[derive(Clone, Copy)]
struct Budget<'a>(&'a Cell<Option<usize>>);

impl Budget<'_> {
    fn spend<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        self.0.set(self.0.get().and_then(|left| left.checked_sub(bytes)));
        self.0.get().map(drop).ok_or_else(|| E::custom("too large"))
    }
}

impl<'de> DeserializeSeed<'de> for Budget<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        self.spend(1).and_then(|()| deserializer.deserialize_any(self))
    }
}

macro_rules! free {
    ($($method:ident($($value:ty)?)),+) => {
        $(fn $method<E>(self $(, _: $value)?) -> Result<(), E> { Ok(()) })+
    };
}

impl<'de> Visitor<'de> for Budget<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    free!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        tagged.variant_seed(self)?.1.newtype_variant_seed(self)
    }
}

#[cfg(test)]
mod tests {
    use super::super::LayoutFile;

    fn error(text: &str) -> String {
        format!("{:#}", LayoutFile::read(text.as_bytes()).unwrap_err())
    }

    #[test]
    fn a_short_file_that_would_take_minutes_or_gigabytes_is_refused() {
        assert_eq!(error(&"[".repeat(1 << 19)), "brackets may nest 64 deep at most");
        for item in ["0,", "!tag x,"] {
            let aliases = format!("a: &a [{}]\nb: [{}]", item.repeat(9999), "*a,".repeat(9999));
            assert_eq!(error(&aliases), "it may be 1 MiB at most with its aliases written out");
        }
        assert_eq!(error(&" ".repeat((1 << 20) + 1)), "a layout file may be 1 MiB at most");
    }
}
