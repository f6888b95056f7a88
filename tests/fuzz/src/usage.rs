//! The record that `gpufrac usage` reads.

use crate::check;
use gpufrac_store::usage;

pub fn run(input: &[u8]) {
    let good = br#"{"version":1,"id":"kept","first_seen_ms":12345678901234567}"#;
    let dir = check::folder_with("usage.jsonl", &[input, b"\n", good].concat());
    let history = usage::read(dir.path()).unwrap().unwrap();
    assert!(
        history.intervals.iter().any(|interval| interval.id == "kept"),
        "a bad line spoilt a good one"
    );
    for interval in history.intervals {
        assert_eq!(interval.version, usage::VERSION);
        assert!([interval.seconds, interval.gpu_seconds].iter().all(|seconds| seconds.is_finite()));
    }
}
