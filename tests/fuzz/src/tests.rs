use super::*;
use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

/// Edits are spread over a seed, so that a long one costs no more than a short one.
const PLACES: usize = 64;

fn variants(seed: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let edited = |at: usize| {
        let with = [&b""[..], b"0", b"-", b"\n", b"\x1b", b"\xff"];
        let replaced = with.map(|with| [&seed[..at], with, &seed[at + 1..]].concat());
        replaced.into_iter().chain([seed[..at].to_vec()])
    };
    let places = (0..seed.len()).step_by(seed.len() / PLACES + 1);
    [seed.to_vec()].into_iter().chain(places.flat_map(edited))
}

#[test]
fn every_target_keeps_its_promises_on_its_seeds_and_near_them() {
    for (name, target) in TARGETS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(name);
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            for input in variants(&fs::read(&path).unwrap()) {
                let shown = input.escape_ascii();
                assert!(catch_unwind(|| target(&input)).is_ok(), "from {path:?}: {shown}");
            }
        }
    }
}
