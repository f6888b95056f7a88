//! Telling a slip in one of our names from a variable that isn't ours to judge, such as one that
//! Kubernetes injects or that a later version reads.

use crate::{Layer, VARIABLES};

const PREFIX: &str = "GPUFRAC_";

/// What people write for a name, that no slip of the fingers explains.
const SYNONYMS: [(&str, &str); 15] = [
    ("VRAM", "MEMORY"),
    ("QUOTA", "MEMORY"),
    ("MEM_FRACTION", "MEMORY"),
    ("MEMORY_FRACTION", "MEMORY"),
    ("SHARE", "COMPUTE"),
    ("COMPUTE_SHARE", "COMPUTE"),
    ("COMPUTE_FRACTION", "COMPUTE"),
    ("LIMIT", "COMPUTE_LIMIT"),
    ("SM_LIMIT", "COMPUTE_LIMIT"),
    ("MAX_COMPUTE", "COMPUTE_LIMIT"),
    ("TENANT_NAME", "TENANT"),
    ("LOG_LEVEL", "LOG"),
    ("SWAPPABLE", "SWAP"),
    ("SWAPPING", "SWAP"),
    ("ENABLE_SWAP", "SWAP"),
];
/// Words that people add to `MEMORY` or `MEM`.
const MEMORY_WORDS: [&str; 9] = ["GPU", "LIMIT", "MAX", "QUOTA", "SIZE", "GB", "GIB", "MB", "MIB"];

/// The variable that `name` was probably meant to be, if it isn't one itself.
pub fn meant_for(name: &str, value: &str) -> Option<&'static str> {
    let is_ours = |start: &[u8]| start.eq_ignore_ascii_case(b"g");
    if !name.as_bytes().get(..1).is_some_and(is_ours) || VARIABLES.contains(&name) {
        return None;
    }
    let name = name.to_ascii_uppercase().replace('-', "_");
    let candidates = VARIABLES.into_iter().filter(|ours| *ours != super::TREE);
    let fits = |ours: &str| Layer::default().set(ours, value).is_ok();
    if ["GPUFRAC", "GPUFRACTION"].contains(&&*name) {
        // As a switch, 1 would mean the whole card anyway.
        return Some("GPUFRAC_FRACTION").filter(|ours| value.trim() != "1" && fits(ours));
    }
    let stem = name.strip_prefix(PREFIX).unwrap_or_default();
    let is_meant = |ours: &&str| {
        let our_stem = &ours[PREFIX.len()..];
        if stem.is_empty() {
            // The slip is in the prefix. `GPU_FRACTION` and `GPU_MEMORY` are other programs'.
            let prefix = name.strip_suffix(our_stem);
            return prefix.is_some_and(|prefix| distance(prefix, PREFIX) <= 1);
        }
        // Many words are one letter from a short one, as `NODE` is from `MODE`.
        let is_slip = match (our_stem.len(), distance(stem, our_stem)) {
            (_, 0) | (6.., 1) | (7.., 2) => true,
            (_, 1) => fits(ours) && *ours != "GPUFRAC_DIR",
            (6.., 2) => fits(ours) && *ours != "GPUFRAC_TENANT",
            _ => false,
        };
        let is_cut_short = stem.len() >= 3 && our_stem.starts_with(stem);
        let is_memory = our_stem == "MEMORY" && {
            let words: Vec<_> = stem.split('_').filter(|it| !MEMORY_WORDS.contains(it)).collect();
            matches!(words[..], ["MEM" | "MEMORY" | "VRAM"])
        };
        is_slip || is_cut_short || is_memory || SYNONYMS.contains(&(stem, our_stem))
    };
    candidates.filter(is_meant).min_by_key(|ours| distance(&name, ours))
}

/// How many letters have to be added, dropped, changed or swapped with the next.
fn distance(a: &str, b: &str) -> usize {
    let (a, b) = (a.as_bytes(), b.as_bytes());
    if a.len() > 2 * b.len() {
        return a.len();
    }
    let mut rows: Vec<Vec<usize>> = vec![(0..=b.len()).collect()];
    for i in 1..=a.len() {
        let mut row = vec![i];
        for j in 1..=b.len() {
            let changed = rows[i - 1][j - 1] + usize::from(a[i - 1] != b[j - 1]);
            let mut edits = changed.min(rows[i - 1][j] + 1).min(row[j - 1] + 1);
            if i > 1 && j > 1 && (a[i - 1], a[i - 2]) == (b[j - 2], b[j - 1]) {
                edits = edits.min(rows[i - 2][j - 2] + 1);
            }
            row.push(edits);
        }
        rows.push(row);
    }
    rows[a.len()][b.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meant(assignment: &str) -> Option<&'static str> {
        let (name, value) = assignment.split_once('=').unwrap();
        meant_for(name, value)
    }

    #[test]
    fn a_near_miss_names_what_was_meant() {
        for (assignment, wanted) in [
            ("GPUFRAC_FRACTON=0.2", "FRACTION"),
            ("GPUFRAC_FRACITON=much", "FRACTION"),
            ("GPUFRAC_FRAC=0.2", "FRACTION"),
            ("gpufrac_fraction=0.2", "FRACTION"),
            ("GPU_FRAC_FRACTION=0.2", "FRACTION"),
            ("GPUFRACTION=0.2", "FRACTION"),
            ("GPUFRAC_GPU_MEMORY=4G", "MEMORY"),
            ("GPUFRAC_MEM=4G", "MEMORY"),
            ("GPUFRAC_MEMROY=4G", "MEMORY"),
            ("GPUFRAC_MEMORY_LIMIT=4G", "MEMORY"),
            ("GPUFRAC_MAX_MEM=4G", "MEMORY"),
            ("GPUFARC_MEMORY=4G", "MEMORY"),
            ("GPUFRACMEMORY=4G", "MEMORY"),
            ("GPUFRAC_COMPUTELIMIT=0.3", "COMPUTE_LIMIT"),
            ("GPUFRAC_COMPUTE_LIM=0.3", "COMPUTE_LIMIT"),
            ("GPUFRAC_LIMIT=0.3", "COMPUTE_LIMIT"),
            ("GPUFRAC_COMP=0.3", "COMPUTE"),
            ("GPUFRAC_TENNANT=a", "TENANT"),
            ("GPUFRAC_MODES=observe", "MODE"),
            ("GPUFRAC_SWPA=on", "SWAP"),
            ("GPUFRAC_SWAPPABLE=on", "SWAP"),
        ] {
            assert_eq!(meant(assignment), Some(&*format!("{PREFIX}{wanted}")), "{assignment}");
        }
    }

    #[test]
    fn unrelated_names_are_left_alone() {
        for assignment in [
            "GPUFRAC_MEMORY=4G",
            "GPUFRAC_SERVICE_HOST=10.0.0.1",
            "GPUFRAC_SERVICE_PORT=9747",
            "GPUFRAC_PORT=tcp://10.0.0.1:9747",
            "GPUFRAC_PORT_9747_TCP_ADDR=10.0.0.1",
            "GPUFRAC_METRICS_PORT=tcp://10.0.0.1:9747",
            "GPUFRAC_MEMORY_SERVICE_HOST=10.0.0.1",
            "GPUFRAC_SWAP=on",
            "GPUFRAC_MEMORY_SWAP=4G",
            "GPUFRAC_SIM_DIR=/a",
            "GPUFRAC_NODE=gpu3",
            "GPUFRAC_MODEL=llama",
            "GPUFRAC_HOME=/opt",
            "GPUFRAC_BIN=/opt/bin",
            "GPUFRAC_LIB=/opt/lib",
            "GPUFRAC=/opt/bin/gpufrac",
            "GPUFRAC=1",
            "GPU_FRACTION=0.5",
            "GPU_MEMORY=4G",
        ] {
            assert_eq!(meant(assignment), None, "{assignment}");
        }
    }
}
