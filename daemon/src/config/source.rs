//! The config's text, for errors that name and quote their line.

use super::value::Parsed;
use anyhow::{Error, Result, anyhow};
use gpufrac_policy::TenantName;
use std::fmt::Display;
use std::ops::Range;
use toml::Spanned;

/// A value whose parser is not its type's `FromStr`.
pub type Unparsed = Option<Spanned<Parsed<String>>>;

pub struct Source<'a> {
    text: &'a str,
    line_ends: Vec<usize>,
}

impl<'a> Source<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, line_ends: text.match_indices('\n').map(|(offset, _)| offset).collect() }
    }

    pub fn line(&self, span: Range<usize>) -> usize {
        self.line_ends.partition_point(|end| *end < span.start) + 1
    }

    /// The line's number and its text, cut short and safe to print.
    fn quote(&self, span: Range<usize>) -> String {
        let line = self.line(span);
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

    pub fn invalid(&self, span: Range<usize>, expected: impl Display) -> Error {
        anyhow!("{} is not valid: {expected:#}", self.quote(span))
    }

    pub fn parse<T, E: Display>(
        &self,
        value: Unparsed,
        parser: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(value) = value else { return Ok(None) };
        parser(&value.get_ref().0).map(Some).map_err(|error| self.invalid(value.span(), error))
    }

    pub fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let place = self.quote(error.span().unwrap_or_default());
        // The usual slip, which TOML reports as a malformed number.
        let is_bare = |(_, value): (&str, &str)| value.trim().starts_with(char::is_alphanumeric);
        let needs_quotes =
            place.split_once('=').is_some_and(is_bare) && !error.message().contains("duplicate");
        let hint =
            if needs_quotes { "; values such as \"20%\" and \"4GiB\" need quotes" } else { "" };
        anyhow!("{place} is not valid TOML: {}{hint}", error.message())
    }

    /// serde's messages quote the input whole and raw, so only what they expect is kept.
    pub fn schema_error(&self, error: &toml::de::Error) -> Error {
        let (span, message) = (error.span().unwrap_or_default(), error.message());
        let (found, expected) = message.rsplit_once(", expected ").unwrap_or_default();
        if let Some(key) = found.strip_prefix("unknown field `").and_then(|it| it.strip_suffix('`'))
        {
            let key: String = key.chars().take(TenantName::MAX_BYTES).collect();
            let known = expected.trim_start_matches("one of ").replace('`', "");
            // Tenants and groups are read by one struct, whose last keys belong to only one of them.
            let known = known.replace("owner, ", "owner (in a tenant), or in a group ");
            anyhow!("line {}: unknown key {key:?}: expected {known}", self.line(span))
        } else if found.starts_with("invalid type") {
            let expected = expected.replace("a map", "a [tenants.NAME] or [groups.NAME] table");
            self.invalid(span, format_args!("expected {expected}"))
        } else {
            self.invalid(span, message)
        }
    }
}
