//! Labels on grants, which metrics carry.

use super::Result;
use gpufrac_api::Code;
use gpufrac_host::snapshot::Labels;

const MAX_LABELS: usize = 8;
/// As long as a name in Kubernetes.
const MAX_BYTES: usize = 253;

pub(super) fn check(labels: &Labels) -> Result<()> {
    let is_plain = |text: &String| text.len() <= MAX_BYTES && !text.contains(char::is_control);
    let are_plain =
        labels.iter().all(|(key, value)| !key.is_empty() && is_plain(key) && is_plain(value));
    (are_plain && labels.len() <= MAX_LABELS).then_some(()).ok_or_else(|| {
        Code::Invalid.because(format!(
            "a grant may have {MAX_LABELS} labels, each with a key; keys and values may have \
             {MAX_BYTES} bytes, and no control characters"
        ))
    })
}
