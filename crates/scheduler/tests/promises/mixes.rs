//! Generated mixes.

use crate::generator::mix;
use crate::promises::{Figure, Promise, figures};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::thread;

/// Each promise's figures with their seeds, worst first. Excused figures are kept apart.
type Results = BTreeMap<(Promise, Option<&'static str>), Vec<(Figure, u64)>>;

/// Uses every core.
fn run(seeds: Range<u64>) -> Results {
    let seeds = Mutex::new(seeds);
    let results = Mutex::new(Results::new());
    let next_seed = || seeds.lock().unwrap().next();
    let judge = || {
        while let Some(seed) = next_seed() {
            let mix = mix(seed);
            for figure in figures(&mix, &mix.judge()) {
                let key = (figure.promise, figure.excuse);
                results.lock().unwrap().entry(key).or_default().push((figure, seed));
            }
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().unwrap().get()).for_each(|_| _ = scope.spawn(judge));
    });
    let mut results = results.into_inner().unwrap();
    for all in results.values_mut() {
        all.sort_by_key(|&(_, seed)| seed);
        all.sort_by(|(one, _), (other, _)| other.shortfall().total_cmp(&one.shortfall()));
    }
    results
}

fn missed(all: &[(Figure, u64)]) -> usize {
    all.partition_point(|(figure, _)| figure.shortfall() > 0.0)
}

fn report(results: &Results) {
    for ((promise, excuse), all) in results {
        let at = |part: usize| all[all.len() / part].0.value;
        let worst = all
            .iter()
            .take(5)
            .map(|(it, seed)| format!("{:.3} (seed {seed}, tenant {})", it.value, it.tenant));
        println!(
            "{promise:?}{}: {} of {} missed; median {:.3}, 1 in 100 {:.3}, worst {}",
            excuse.map_or(String::new(), |excuse| format!(", where {excuse}")),
            missed(all),
            all.len(),
            at(2),
            at(100),
            worst.collect::<Vec<_>>().join(", ")
        );
    }
}

/// Some mixes miss, as docs/performance.md sets out. These bounds stop that from getting worse.
#[test]
fn generated_mixes_seldom_miss_a_promise() {
    let results = run(0..300);
    report(&results);
    let max_missed_percent = [
        (Promise::Speed, 7),
        (Promise::WithinShare, 6),
        (Promise::QuietNeighbour, 0),
        (Promise::Shares, 10),
        (Promise::LimitHolds, 1),
        (Promise::LimitReached, 4),
        (Promise::Newcomer, 5),
        (Promise::Busy, 7),
        (Promise::Collectives, 0),
    ];
    for (promise, percent) in max_missed_percent {
        let all = &results[&(promise, None)];
        assert!(100 * missed(all) <= percent * all.len(), "{promise:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let outcomes = |seed| format!("{:?}", mix(seed).judge());
    let first: Vec<_> = (0..=10).map(outcomes).collect();
    for (seed, pair) in (0..).zip(first.windows(2)) {
        assert_eq!(pair[0], outcomes(seed));
        assert_ne!(pair[0], pair[1]);
    }
}

/// `GPUFRAC_SEEDS` is a range such as `0..100000`, or one seed to show in full.
#[test]
#[ignore = "it is a measurement, and 100,000 mixes take an hour"]
fn many_mixes() {
    let seeds = std::env::var("GPUFRAC_SEEDS").expect("GPUFRAC_SEEDS says which mixes");
    if let Some((first, end)) = seeds.split_once("..") {
        return report(&run(first.parse().unwrap()..end.parse().unwrap()));
    }
    let mix = mix(seeds.parse().unwrap());
    let outcomes = mix.judge();
    println!("{mix:#?}\n{outcomes:#?}\n{:#?}", figures(&mix, &outcomes));
}
