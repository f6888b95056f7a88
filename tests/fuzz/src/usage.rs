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
    assert!(history.begins_ms.is_some_and(|ms| ms <= 12_345_678_901_234_567));
    for interval in history.intervals {
        assert_eq!(interval.version, usage::VERSION);
        let seconds = [interval.seconds, interval.gpu_seconds, interval.idle_byte_seconds];
        assert!(seconds.into_iter().chain(interval.idle_seconds).all(f64::is_finite));
    }
}
