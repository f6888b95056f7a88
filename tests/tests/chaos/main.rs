//! Every fault at once, judged by the simulator's record.
//!
//! `GPUFRAC_CHAOS_KILLS` sets the length of the run and `GPUFRAC_CHAOS_SEED` its dice. The seed
//! fixes what is tried, but not where in its work a process is when that strikes.
//! `GPUFRAC_CHAOS_POINTS` is how near their shares tenants must come back.
//! `GPUFRAC_CHAOS_SWAP_SECONDS` is the length of each long run with swapping on.

mod faults;
mod garbage;
mod node;
mod recovery;
mod sleep;
mod swapping;
mod tenant;
mod truncation;
mod unmanaged;
mod worker;

use node::Node;

/// Recovery is checked after each round.
const KILLS_PER_ROUND: u64 = 250;

fn setting(name: &str, default: u64) -> u64 {
    let number = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is not a number"));
    std::env::var(name).map_or(default, number)
}

/// The target is 1. A holder that the host pauses loses GPU time, so a busy machine needs more.
fn max_points_off() -> f64 {
    setting("GPUFRAC_CHAOS_POINTS", 4) as f64
}

/// Shares may take this many windows to come back. Each miss is printed.
const WINDOWS: usize = 3;

fn points_off_at_last(node: &mut Node) -> f64 {
    for _ in 1..WINDOWS {
        match node.points_off() {
            points if points <= max_points_off() => return points,
            points => println!("still {points:.2} points off"),
        }
    }
    node.points_off()
}

/// The two long tests below, cut down to one round on two GPUs.
#[test]
fn a_short_run_of_every_fault_is_survived() {
    let mut node = Node::start(setting("GPUFRAC_CHAOS_SEED", 1), 2);
    // So few faults might not include this one.
    node.kill_daemon();
    node.suffer(40);
    // A process that starts while the table is garbage is refused.
    node.restore_workers();
    node.watch_until_obeyed();
    node.scribble(10);
    let points_off = points_off_at_last(&mut node);
    node.check_quotas_are_whole();
    node.check_all_leave();
    assert!(points_off <= max_points_off(), "shares stayed {points_off:.2} points off");
}

#[test]
#[ignore = "a soak test, which takes most of a minute"]
fn no_mix_of_faults_passes_a_quota_leaks_or_takes_a_survivor_down() {
    let (seed, kills) = (setting("GPUFRAC_CHAOS_SEED", 1), setting("GPUFRAC_CHAOS_KILLS", 500));
    let mut node = Node::start(seed, 4);
    let mut points_off = Vec::new();
    for killed in (0..kills).step_by(KILLS_PER_ROUND.try_into().unwrap()) {
        let round = KILLS_PER_ROUND.min(kills - killed);
        node.suffer(round);
        let points = points_off_at_last(&mut node);
        println!("after {} kills: {points:.2} points off", killed + round);
        points_off.push(points);
        node.check_quotas_are_whole();
    }
    node.check_all_leave();
    println!("seed {seed}: {:#?}", node.counts);
    println!("longest time without a step: {:.1?}", node.longest_stall);
    println!("most over a quota inside a refused call: {} MiB", node.largest_excess_bytes >> 20);
    assert!(
        node.counts.values().all(|&count| count > 0),
        "the run was too short to try everything"
    );
    assert!(
        points_off.iter().all(|&points| points <= max_points_off()),
        "shares did not come back"
    );
}

#[test]
#[ignore = "a soak test, which takes 20 s"]
fn random_bytes_in_the_live_table_take_nobody_down_and_are_put_right() {
    let mut node = Node::start(setting("GPUFRAC_CHAOS_SEED", 1), 4);
    node.scribble(200);
    let points_off = node.points_off();
    node.check_quotas_are_whole();
    node.check_all_leave();
    println!("longest time without a step: {:.1?}", node.longest_stall);
    assert!(
        points_off <= max_points_off(),
        "shares came back only to within {points_off:.2} points"
    );
}
