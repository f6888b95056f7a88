//! Any value may be found in any shared word. These run with overflow checks.

use super::world::{World, next_random};
use super::*;
use crate::compute::Word;

const EXTREMES: [u64; 6] = [0, 1, 1 << 62, u64::MAX >> 1, 1 << 63, u64::MAX];

/// A tenant, a tenant of two processes, and a limited one.
fn mixed_world() -> World {
    let programs =
        [(0, share(20), HOG), (1, share(60), HOG), (1, share(60), HOG), (2, limit(20), HOG)];
    let mut world = World::new(H100, &programs);
    world.run(SECOND / 2);
    world
}

#[track_caller]
fn assert_recovers(mut world: World, case: &str) {
    world.run(SECOND / 2);
    let parts = world.run(SECOND);
    let is_near = parts.iter().zip([0.2, 0.3, 0.3, 0.2]).all(|(got, due)| (got - due).abs() < 0.05);
    assert!(is_near, "{parts:?} after {case}");
}

#[test]
fn shares_return_at_once_after_any_one_word_is_overwritten() {
    let of_seats: [fn(usize) -> Word; 6] = [
        Word::Want,
        Word::ActiveAt,
        Word::ServedAt,
        Word::VirtualTime,
        Word::ShareBucket,
        Word::LimitBucket,
    ];
    let of_seats = of_seats.into_iter().flat_map(|word| [0, 2].map(word));
    for word in of_seats.chain([Word::Turn, Word::Clock, Word::LightTime]) {
        for value in [0, u64::MAX >> 1, u64::MAX] {
            let mut world = mixed_world();
            world.scribble(|found| (found == word).then_some(value));
            assert_recovers(world, &format!("{value} in {word:?}"));
        }
    }
}

#[test]
fn shares_return_at_once_after_the_board_is_overwritten_again_and_again() {
    for case in 0..8 {
        let (mut world, mut seed) = (mixed_world(), case);
        for _ in 0..100 {
            world.scribble(|_| match next_random(&mut seed) >> 61 {
                0..3 => Some(next_random(&mut seed)),
                3..6 => Some(EXTREMES[(next_random(&mut seed) >> 33) as usize % EXTREMES.len()]),
                _ => None,
            });
            world.run(3 * MILLISECOND);
        }
        assert_recovers(world, &format!("seed {case}"));
    }
}

#[test]
fn no_report_of_the_others_time_makes_a_kernel_seem_free() {
    let mut world = world(H100, &[(share(50), bound(10, 1000)), (share(50), HOG)]);
    for step in 1..500 {
        world.scribble(|word| (word == Word::LightTime).then_some(step * SECOND));
        world.run(MILLISECOND);
        for process in &world.processes {
            assert!(process.scheduler.exposure(0).own_part(SECOND) >= SECOND / 4);
        }
    }
}
