//! Generated mixes.

use crate::generator::mix;
use crate::promises::{Figure, Promise, figures};
use std::collections::BTreeMap;
use std::ops::Range;

type Results = BTreeMap<(Promise, Option<&'static str>), Vec<(Figure, u64)>>;

/// Each promise's figures with their seeds, worst first.
fn run(seeds: Range<u64>) -> Results {
    let mut results = Results::new();
    for seed in seeds {
        let mix = mix(seed);
        for figure in figures(&mix, &mix.judge()) {
            results.entry((figure.promise, figure.excuse)).or_default().push((figure, seed));
        }
    }
    results.values_mut().for_each(|all| all.sort_by(|a, b| b.0.shortfall().total_cmp(&a.0.shortfall())));
    results
}

fn report(results: &Results) {
    if std::env::var("BRIEF").is_ok() { for ((p, e), all) in results { if e.is_none() || *p == Promise::Speed { print!("{}{} {}/{:.2} ", &format!("{p:?}")[..4], e.map_or("", |e| &e[..1]), all.iter().filter(|f| f.0.shortfall() > 0.0).count(), all.iter().map(|f| f.0.shortfall().max(0.0)).sum::<f64>()); } } println!(); return; } // DEBUG
    for ((promise, excuse), all) in results {
        let missed = all.iter().filter(|(figure, _)| figure.shortfall() > 0.0).count();
        let at = |part: usize| all[all.len() / part].0.value;
        let worst = all.iter().take(missed.clamp(1, std::env::var("N").map_or(6, |n| n.parse().unwrap()))).map(|(it, seed)| format!(" {:.3} ({seed}/{})", it.value, it.tenant));
        println!(
            "{promise:?}{}: {missed} of {} missed; median {:.3}, 1 in 100 {:.3}, worst{}",
            excuse.map_or(String::new(), |excuse| format!(", where {excuse}")),
            all.len(),
            at(2),
            at(100),
            worst.collect::<String>()
        );
    }
}

/// `GPUFRAC_SEEDS=0..100000` says which. A single seed is shown in full.
#[test]
#[ignore = "it takes an hour"]
fn many_mixes() {
    let seeds = std::env::var("GPUFRAC_SEEDS").unwrap_or("0..100000".into());
    let Some((first, end)) = seeds.split_once("..") else {
        for seed in seeds.split(',') {
        let mix = mix(seed.parse().unwrap());
        let outcomes = mix.judge();
        println!("== {seed} {:?} {:?}", mix.hardware, mix.exit);
        for (tenant, o) in outcomes.iter().enumerate() {
            let j = mix.job_of(tenant);
            println!("x{} @{} {:?}\n   {:?} v{:.3}/{:.3} b{:.3}/{:.3}/{:.3} x{} long {}", mix.jobs.iter().filter(|j| j.tenant == tenant).count(), j.arrives_ns/1000000, format!("{:?}", j.program).replace(", has_collective: false, is_persistent: false","").replace("000,","k,").replace("copies: None, ","").replace("stream_waits: None, ","").replace("streams: 1, threads: 1, ",""), o.terms.map(|t| (t.share.as_f64(), t.limit.map(|l| l.as_f64()), t.priority)), o.speed, o.bare_speed, o.busy, o.bare_busy, o.alone_busy, o.excess_ns/1000000, o.longest_kernel_ns/1000000);
        }}
        return;
    };
    report(&run(first.parse().unwrap()..end.parse().unwrap()));
}
