//! The settings file, and the same lines as `GPUFRAC_*` variables.

use crate::check::{self, GPU};
use gpufrac_policy::Source;
use gpufrac_settings::Layer;

pub fn run(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let file = Layer::from_file(&text).map_err(check::error).ok();
    if !text.contains('\r') {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(Layer::from_file(&windows).ok(), file);
    }
    let lookup = |name: &str| variable(&text, name);
    let environment = Layer::from_variables(lookup).map_err(check::error).ok();
    for layer in file.iter().chain(&environment) {
        if let Ok(limits) = layer.limits_on(GPU, Source::File) {
            check::amounts(&limits);
            assert_eq!(limits.has_amount(), layer.selectors().next().is_some());
        }
    }
    // A value is refused or in force, never passed over.
    if let Some(layer) = environment {
        let is_set = |name| lookup(name).is_some_and(|value| !value.trim().is_empty());
        assert_eq!(is_set("GPUFRAC_FRACTION"), layer.fraction.is_some());
        assert_eq!(is_set("GPUFRAC_PROFILE"), layer.profile.is_some());
        assert_eq!(is_set("GPUFRAC_MEMORY"), layer.memory.is_some());
        assert_eq!(is_set("GPUFRAC_COMPUTE"), layer.compute.is_some());
        assert_eq!(is_set("GPUFRAC_COMPUTE_LIMIT"), layer.compute_limit.is_some());
    }
}

/// From lines of `NAME=value`.
pub fn variable(text: &str, name: &str) -> Option<String> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.into()))
}
