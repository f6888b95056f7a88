//! Reading YAML in bounded time and memory, as a tree whose nodes can be traced to their lines.
//!
//! The parser tells a position only with an error. So nodes are numbered as they are read, and a
//! node's line is found by reading the text again and failing at its number. Derived types
//! would bound no aliases, and would place an error about two fields at neither.

use anyhow::{Result, anyhow, ensure};
use gpufrac_policy::printable;
use serde::de::{self, DeserializeSeed, VariantAccess, Visitor};
use std::cell::Cell;
use std::fmt;

/// The parser's time grows with the square of the depth.
const MAX_DEPTH: usize = 64;
/// Of the file's own text, in a message.
const MAX_SHOWN_CHARS: usize = 80;

pub struct Node {
    pub value: Value,
    number: usize,
}

pub enum Value {
    Null,
    Bool(bool),
    /// `None` unless it is whole, and from 0 to `u32::MAX`.
    Number(Option<u32>),
    Text(String),
    List(Vec<Node>),
    /// Its keys are text. One that is repeated is there twice.
    Mapping(Vec<(Node, Node)>),
}

/// What is wrong with a node.
pub struct NodeError {
    number: usize,
    message: String,
}

impl Node {
    pub fn error(&self, message: impl Into<String>) -> NodeError {
        NodeError { number: self.number, message: message.into() }
    }

    pub fn text(&self) -> Option<&str> {
        if let Value::Text(text) = &self.value { Some(text) } else { None }
    }

    /// Its text as a message may show it.
    pub fn shown(&self) -> String {
        printable(self.text().unwrap_or_default()).chars().take(MAX_SHOWN_CHARS).collect()
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let Value::Mapping(pairs) = &self.value else { return None };
        pairs.iter().find(|(own, _)| own.text() == Some(key)).map(|(_, value)| value)
    }

    /// The keys and values of a mapping. `otherwise` is the message if it is something else.
    pub fn pairs(&self, otherwise: &str) -> Result<&[(Self, Self)], NodeError> {
        let Value::Mapping(pairs) = &self.value else { return Err(self.error(otherwise)) };
        let mut seen = std::collections::HashSet::new();
        match pairs.iter().find(|(key, _)| !seen.insert(key.text())) {
            Some((key, _)) => Err(key.error(format!("duplicate key `{}`", key.shown()))),
            None => Ok(pairs),
        }
    }

    /// The values of `keys` in a mapping that may have no others. A null counts as left out.
    pub fn fields<const N: usize>(
        &self,
        what: &str,
        keys: [&str; N],
    ) -> Result<[Option<&Self>; N], NodeError> {
        let expected = keys.join(", ");
        let pairs = self.pairs(&format!("{what} must be a mapping with the keys {expected}"))?;
        let is_known = |key: &Self| key.text().is_some_and(|key| keys.contains(&key));
        if let Some((key, _)) = pairs.iter().find(|(key, _)| !is_known(key)) {
            let message = format!("unknown field `{}`; {what} takes {expected}", key.shown());
            return Err(key.error(message));
        }
        Ok(keys.map(|key| self.get(key).filter(|node| !matches!(node.value, Value::Null))))
    }
}

/// A file, or a YAML text that is a value in one.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub text: &'a str,
    /// The file, if `text` is a value in it.
    pub within: Option<&'a str>,
}

impl Source<'_> {
    /// Its documents, but for empty ones. Each node takes a byte from `budget`, and a string its
    /// length too, since aliases can make a short text take gigabytes.
    pub fn read(self, budget: &Cell<usize>) -> Result<Vec<Node>> {
        let depth = |depth: usize, byte| match byte {
            b'[' | b'{' => Some(depth + 1).filter(|depth| *depth <= MAX_DEPTH),
            b']' | b'}' => Some(depth.saturating_sub(1)),
            _ => Some(depth),
        };
        ensure!(
            self.text.bytes().try_fold(0, depth).is_some(),
            "brackets may nest {MAX_DEPTH} deep at most"
        );
        let documents = self.walk(budget, None);
        ensure!(budget.get() > 0, "it may be 1 MiB at most with its aliases written out");
        let mut documents = documents.map_err(|error| self.invalid(&error))?;
        documents.retain(|document| !matches!(document.value, Value::Null));
        Ok(documents)
    }

    pub fn explain(self, NodeError { number, message }: NodeError) -> anyhow::Error {
        let found = self.walk(&Cell::new(usize::MAX), Some(number)).err();
        self.at(found.and_then(|error| error.location()).map(|at| at.line()), &message)
    }

    fn walk(self, budget: &Cell<usize>, stop: Option<usize>) -> serde_norway::Result<Vec<Node>> {
        let reader = Reader { budget, count: &Cell::new(0), stop, is_key: false };
        serde_norway::Deserializer::from_str(self.text).map(|it| reader.deserialize(it)).collect()
    }

    /// The parser's message is `PATH: PROBLEM at line L column C, while CONTEXT at line L column C`.
    fn invalid(self, error: &serde_norway::Error) -> anyhow::Error {
        let said = error.to_string();
        let tidy = |text| String::from_iter(printable(text).chars().take(4 * MAX_SHOWN_CHARS));
        if said.contains(PLAIN_KEY) {
            return self.at(error.location().map(|at| at.line()), &format!("expected {PLAIN_KEY}"));
        }
        // A character that no YAML may have is placed by its byte alone.
        if let Some((problem, offset)) = said.split_once(" at position ")
            && let Some(before) = offset.parse().ok().and_then(|at| self.text.get(..at))
        {
            let line = before.matches('\n').count() + 1;
            return self.at(Some(line), &format!("it is not valid YAML: {}", tidy(problem)));
        }
        let mut parts = said.split(" at line ");
        let problem = tidy(parts.next().unwrap_or_default());
        // A bracket or quote that is never closed is noticed far from where it was opened.
        let opened = parts.nth(1).and_then(|rest| rest.split(' ').next()?.parse::<usize>().ok());
        let line = error.location().map(|at| at.line());
        let opened = opened.filter(|opened| Some(*opened) != line).map(|opened| {
            format!(" in what starts on line {}", opened + self.lines_before().unwrap_or(0))
        });
        self.at(line, &format!("it is not valid YAML: {problem}{}", opened.unwrap_or_default()))
    }

    /// `message`, with the file's number for the text's `line`, and that line.
    fn at(self, line: Option<usize>, message: &str) -> anyhow::Error {
        let Some(line) = line else { return anyhow!("{message}") };
        let place = match self.lines_before() {
            Some(before) => format!("line {}", before + line),
            None => format!("line {line} of its value"),
        };
        let quoted = self.text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
        // Escaped, since the usual causes are tabs and pasted spaces that nobody can see.
        let quoted: String = quoted.trim_matches(' ').chars().take(MAX_SHOWN_CHARS).collect();
        match quoted.is_empty() {
            true => anyhow!("{place}: {message}"),
            false => anyhow!("{place}: {message}, in {quoted:?}"),
        }
    }

    /// `None` if the file has the text in quotes, and not line for line after a `|`.
    fn lines_before(self) -> Option<usize> {
        let Some(file) = self.within else { return Some(0) };
        let unindented = |text: &str| -> String {
            text.lines().flat_map(|line| ["\n", line.trim()]).chain(["\n"]).collect()
        };
        let file = unindented(file);
        Some(file[..file.find(&unindented(self.text))?].matches('\n').count())
    }
}

const PLAIN_KEY: &str = "a plain key before the colon, and not a list or a mapping";

#[derive(Clone, Copy)]
struct Reader<'a> {
    budget: &'a Cell<usize>,
    count: &'a Cell<usize>,
    /// The number of the node to fail at.
    stop: Option<usize>,
    /// A key is read as it is spelt, so that a config may be named `1.10` or `true`.
    is_key: bool,
}

impl Reader<'_> {
    fn node<E: de::Error>(
        self,
        bytes: usize,
        value: impl FnOnce() -> Result<Value, E>,
    ) -> Result<Node, E> {
        let number = self.count.replace(self.count.get() + 1);
        self.budget.set(self.budget.get().saturating_sub(bytes + 1));
        if self.budget.get() == 0 || self.stop == Some(number) {
            return Err(E::custom("stopped"));
        }
        value().map(|value| Node { value, number })
    }
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        match self.is_key {
            true => deserializer.deserialize_str(self),
            false => deserializer.deserialize_any(self),
        }
    }
}

macro_rules! scalars {
    ($($method:ident($($name:tt: $type:ty)?) => $value:expr),+ $(,)?) => {
        $(fn $method<E: de::Error>(self $(, $name: $type)?) -> Result<Node, E> {
            self.node(0, || Ok($value))
        })+
    };
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_key { PLAIN_KEY } else { "any value" })
    }

    scalars! {
        visit_unit() => Value::Null,
        visit_none() => Value::Null,
        visit_bool(value: bool) => Value::Bool(value),
        visit_u64(value: u64) => Value::Number(value.try_into().ok()),
        visit_i64(value: i64) => Value::Number(value.try_into().ok()),
        visit_u128(_: u128) => Value::Number(None),
        visit_i128(_: i128) => Value::Number(None),
        visit_f64(_: f64) => Value::Number(None),
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node, E> {
        self.node(text.len(), || Ok(Value::Text(text.into())))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let items = std::iter::from_fn(|| items.next_element_seed(self).transpose());
        self.node(0, || items.collect::<Result<_, _>>().map(Value::List))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut pairs: A) -> Result<Node, A::Error> {
        let key = Self { is_key: true, ..self };
        let pairs = std::iter::from_fn(|| pairs.next_entry_seed(key, self).transpose());
        self.node(0, || pairs.collect::<Result<_, _>>().map(Value::Mapping))
    }

    /// A value with a tag such as `!name`, which is passed over.
    fn visit_enum<A: de::EnumAccess<'de>>(self, tagged: A) -> Result<Node, A::Error> {
        tagged.variant::<de::IgnoredAny>()?.1.newtype_variant_seed(self)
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
            let wrapped = format!("kind: ConfigMap\ndata:\n  key: {aliases:?}");
            assert!(error(&wrapped).ends_with("with its aliases written out"));
        }
        assert_eq!(error(&" ".repeat((1 << 20) + 1)), "a layout file may be 1 MiB at most");
    }
}
