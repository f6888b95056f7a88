//! The settings file: `NAME=value` lines, as a shell or systemd would take them.

use crate::{BadSetting, Layer};
use gpufrac_policy::Expected;

impl Layer {
    pub fn from_file(text: &str) -> Result<Self, BadSetting> {
        let mut layer = Self::default();
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        for (index, line) in text.split(['\n', '\r']).map(str::trim).enumerate() {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            layer.assign(line).map_err(|expected| BadSetting {
                line: Some(index + 1),
                assignment: line.into(),
                expected,
            })?;
        }
        Ok(layer)
    }

    fn assign(&mut self, line: &str) -> Result<(), Expected> {
        let line = line.strip_prefix("export ").unwrap_or(line);
        let (name, value) = line.split_once('=').ok_or(Expected("NAME=value"))?;
        self.set(&name.trim().to_ascii_uppercase(), unquote(value)?)?;
        // Otherwise each working directory would have a table, and a quota, of its own.
        if self.dir.iter().chain(&self.sysroot).any(|path| path.is_relative()) {
            return Err(Expected("a path that starts with /"));
        }
        Ok(())
    }
}

/// The value without its quotes or a comment after it.
fn unquote(value: &str) -> Result<&str, Expected> {
    let Some(quote) = value.trim().chars().next().filter(|first| matches!(first, '"' | '\''))
    else {
        let comment = [" #", "\t#"].into_iter().filter_map(|start| value.find(start)).min();
        return Ok(&value[..comment.unwrap_or(value.len())]);
    };
    match value.trim()[1..].split_once(quote) {
        Some((inside, rest)) if rest.is_empty() || rest.trim().starts_with('#') => Ok(inside),
        _ => Err(Expected("a closing quote at the end of the value")),
    }
}
