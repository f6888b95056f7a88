//! Claiming a slot, and reclaiming a dead process's.

use crate::*;

/// Exactly `living` are in the table, each in its own slot, and each knows of all the others.
fn assert_members(living: &[&Member]) {
    let place = |it: &&Member| (it.roster_snapshot().slot, it.process.declaration.clone());
    let mut expected: Vec<_> = living.iter().map(place).collect();
    expected.sort_by_key(|(slot, _)| *slot);
    assert_eq!(living[0].roster_snapshot().live.declarations(), expected);
    for member in living {
        assert_eq!(member.roster_snapshot().roster().tenants.len(), living.len());
    }
}

#[test]
fn processes_that_join_together_get_a_slot_each() {
    check(1, || {
        let other = spawn(|| join(1));
        assert_members(&[&join(2), &other.join().unwrap()]);
    });
}

#[test]
fn of_two_that_find_one_dead_slot_only_one_gets_it() {
    check(2, || {
        let dead = join(3);
        dead.reserve(CARD).unwrap();
        die(&dead);
        let other = spawn(|| join(1));
        assert_members(&[&join(2), &other.join().unwrap()]);
    });
}

#[test]
fn a_late_verdict_of_death_spares_the_slots_next_owner() {
    check(2, || {
        let (dying, watcher) = (join(3), join(2));
        let successor = spawn(move || {
            die(&dying);
            join(1)
        });
        watcher.reclaim_dead();
        assert_members(&[&watcher, &successor.join().unwrap()]);
    });
}

#[test]
fn a_slot_that_changes_hands_is_never_read_half_and_half() {
    fn join_as(number: u32) -> Member {
        let process = Declaration { pid: number, ..declaration(number.into()) };
        Member::join(&folder(), GPU, CARD, process).unwrap()
    }
    check(2, || {
        let dead = join_as(1);
        die(&dead);
        let successor = spawn(|| join_as(2));
        for (_, seen) in dead.lock().snapshot.live.declarations() {
            assert_eq!(seen.key.0, seen.pid.into());
        }
        successor.join().unwrap();
    });
}
