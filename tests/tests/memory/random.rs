//! Random calls from several processes, on a driver that fails at random. A seed replays a failure.

use crate::{GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::Fault;
use gpufrac_tests::shell::{Lab, Piece, Shell};

const QUOTA: u64 = 4 * GIB;
const STEPS: usize = 500;
const PATHS: &[&str] = &[
    "plain",
    "plain",
    "plain",
    "pitched",
    "array",
    "array-3d",
    "mipmap",
    "pool-default",
    "pool-per-thread",
    "pool-explicit",
    "pool-destroyed",
    "vmm",
    "vmm-released",
    "graph",
    "module",
    "library",
    "stack",
];

struct Dice(u64);

impl Dice {
    /// A linear congruential generator, of which only the top bits are any good.
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        usize::try_from(self.0 >> 33).unwrap() % limit
    }
}

struct Member<'a> {
    shell: Shell<'a>,
    /// Each with the request that got it.
    pieces: Vec<(Piece, String)>,
}

/// Small arrays can share pages with small blocks unseen, so with them the charge may be too high.
fn run(lab: &Lab, seed: u64, has_small_arrays: bool) {
    let settings = format!("MEMORY={QUOTA} TENANT=seed{seed}");
    let mut members = [(); 3].map(|()| Member { shell: lab.tenant(&settings), pieces: Vec::new() });
    lab.rig.machine.inject(Fault::RandomAllocations { seed, one_in: 7 });
    let (mut dice, mut granted, mut refused) = (Dice(seed), 0, 0);
    for step in 0..STEPS {
        let Member { shell, pieces } = &mut members[dice.below(3)];
        let action = if dice.below(5) < 2 && !pieces.is_empty() {
            let (piece, request) = pieces.swap_remove(dice.below(pieces.len()));
            shell.give(&piece);
            format!("giving back {request}")
        } else {
            let (path, max_bytes) = (PATHS[dice.below(PATHS.len())], 1 << (16 + dice.below(15)));
            let is_array = path.starts_with("array") || path == "mipmap";
            let min_bytes = if is_array && !has_small_arrays { 2 * MIB } else { 1 };
            let bytes = min_bytes + dice.below(max_bytes) as u64;
            match shell.take(path, bytes) {
                Ok(piece) => {
                    pieces.push((piece, format!("{path} {bytes}")));
                    granted += 1;
                }
                Err(status) => {
                    assert_eq!(status, OUT_OF_MEMORY, "seed {seed}, step {step}: {path} {bytes}");
                    refused += 1;
                }
            }
            format!("{path} {bytes}")
        };
        let charged = shell.charged();
        let true_use: u64 = members.iter().map(|member| member.shell.true_use()).sum();
        let case =
            format!("seed {seed}, step {step}, {action}: {charged} charged, {true_use} lost");
        assert!(true_use <= QUOTA, "{case}");
        let slack = if has_small_arrays { 32 * MIB } else { MIB };
        assert!((true_use..true_use + slack).contains(&charged), "{case}");
    }
    assert!(granted > STEPS / 4 && refused > STEPS / 20, "{granted} granted, {refused} refused");
    lab.rig.machine.clear_faults();
}

/// `MEMORY_TEST_SEEDS=24..1000` tries others.
#[test]
fn the_charge_equals_the_truth_after_every_call() {
    let seeds = std::env::var("MEMORY_TEST_SEEDS").unwrap_or("0..6".into());
    let (first, end) = seeds.split_once("..").expect("MEMORY_TEST_SEEDS is a range, such as 0..6");
    let lab = Lab::default();
    (first.parse().unwrap()..end.parse().unwrap()).for_each(|seed| run(&lab, seed, seed % 3 == 2));
}
