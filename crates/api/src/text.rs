//! Values in JSON, written as they are on the command line.

use gpufrac_policy::{Expected, printable};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use std::fmt::Display;
use std::str::FromStr;

/// Written as a string, and read from a string or a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Text<T>(pub T);

impl<T: Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de, T: FromStr<Err = Expected>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match Value::deserialize(deserializer)? {
            Value::String(text) => text,
            Value::Number(number) => number.as_f64().unwrap_or_default().to_string(),
            // So that the parser answers with the forms that it takes.
            _ => String::new(),
        };
        text.parse().map(Self).map_err(D::Error::custom)
    }
}

/// A parser's message, which may quote any of its input, as one short line. Its end says where.
pub fn abbreviate(message: impl Display) -> String {
    const KEPT_AT_EACH_END: usize = 200;
    let mut characters: Vec<_> = printable(&message.to_string()).chars().collect();
    if characters.len() > 2 * KEPT_AT_EACH_END {
        characters.splice(KEPT_AT_EACH_END..characters.len() - KEPT_AT_EACH_END, ['…']);
    }
    characters.into_iter().collect()
}
