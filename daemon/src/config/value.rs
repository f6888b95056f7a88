//! TOML values as text for the settings' parsers, with errors that name their line.

use anyhow::{Error, Result, anyhow};
use gpufrac_policy::{Expected, GpuSelector, PerGpu, TenantName};
use std::fmt::Display;
use std::str::FromStr;
use toml::de::{DeTable, DeValue};

pub struct Source<'a> {
    text: &'a str,
    line_ends: Vec<usize>,
}

impl<'a> Source<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, line_ends: text.match_indices('\n').map(|(offset, _)| offset).collect() }
    }

    fn line_at(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset) + 1
    }

    /// The line's number and its text, cut short and safe to print.
    fn quote(&self, offset: usize) -> String {
        let line = self.line_at(offset);
        let text = self.text.lines().nth(line - 1).unwrap_or_default();
        match text.trim_start_matches('\u{feff}').trim() {
            "" => format!("line {line}"),
            text => {
                // Pasted text brings spaces that TOML refuses and nobody can see.
                let text = text.replace('\t', " ").replace('\u{a0}', "\\u{a0}");
                format!("line {line}: `{}`", TenantName::lossy(&text))
            }
        }
    }

    pub fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let place = self.quote(error.span().map_or(0, |span| span.start));
        // The usual slip, which TOML reports as a malformed number.
        let is_bare = |(_, value): (&str, &str)| value.trim().starts_with(char::is_alphanumeric);
        let needs_quotes =
            place.split_once('=').is_some_and(is_bare) && !error.message().contains("duplicate");
        let hint =
            if needs_quotes { "; values such as \"20%\" and \"4GiB\" need quotes" } else { "" };
        anyhow!("{place} is not valid TOML: {}{hint}", error.message())
    }

    /// In the file's order.
    pub fn entries(&'a self, table: &'a DeTable<'a>) -> Vec<Entry<'a>> {
        let mut entries: Vec<_> = (table.iter())
            .map(|(key, value)| Entry {
                source: self,
                offset: key.span().start,
                key: key.get_ref(),
                value: value.get_ref(),
            })
            .collect();
        entries.sort_by_key(|entry| entry.offset);
        entries
    }
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    source: &'a Source<'a>,
    offset: usize,
    pub key: &'a str,
    value: &'a DeValue<'a>,
}

impl Entry<'_> {
    pub fn line(&self) -> usize {
        self.source.line_at(self.offset)
    }

    pub fn invalid(&self, expected: impl Display) -> Error {
        anyhow!("{} is not valid: {expected}", self.source.quote(self.offset))
    }

    pub fn unknown_key(&self, known: &str) -> Error {
        let key: String = self.key.chars().take(TenantName::MAX_BYTES).collect();
        anyhow!("line {}: unknown key {key:?}: expected {known}", self.line())
    }

    pub fn entries(&self, expected: &'static str) -> Result<Vec<Self>> {
        match self.value {
            DeValue::Table(table) => Ok(self.source.entries(table)),
            _ => Err(self.invalid(Expected(expected))),
        }
    }

    /// Empty for any other type, so that the parser answers with the forms that it takes.
    fn text(&self) -> String {
        let text = match self.value {
            DeValue::String(text) => Some(text.to_string()),
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).ok().map(|n| n.to_string())
            }
            DeValue::Float(number) => number.as_str().parse::<f64>().ok().map(|n| n.to_string()),
            _ => None,
        };
        text.unwrap_or_default()
    }

    pub fn parse_with<T, E: Display>(&self, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<T> {
        parse(&self.text()).map_err(|expected| self.invalid(expected))
    }

    /// One amount, a list in a string, or a table from GPU to amount.
    pub fn per_gpu<T: FromStr<Err = Expected>>(&self) -> Result<PerGpu<T>> {
        let entries = match self.value {
            DeValue::Table(table) if !table.is_empty() => self.source.entries(table),
            _ => return self.parse_with(str::parse),
        };
        let mut list = Vec::new();
        for entry in entries {
            let gpu: GpuSelector = entry.key.parse().map_err(|expected| entry.invalid(expected))?;
            entry.parse_with(T::from_str)?;
            list.push(format!("{gpu}={}", entry.text()));
        }
        list.join(",").parse().map_err(|expected| self.invalid(expected))
    }

    /// An array, or one or more items in a string.
    pub fn list<T: FromStr<Err = Expected>>(&self) -> Result<Vec<T>> {
        match self.value {
            DeValue::Array(items) if !items.is_empty() => (items.iter())
                .map(|item| Entry { offset: item.span().start, value: item.get_ref(), ..*self })
                .map(|item| item.parse_with(str::parse))
                .collect(),
            _ => self.parse_with(|text| text.split(',').map(str::parse).collect()),
        }
    }
}
