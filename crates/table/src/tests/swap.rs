//! What members say of swapping, and what that leaves for their neighbours.

use super::*;
use crate::{SwapRequest, now_ms};
use gpufrac_policy::swap::{MARGIN, Obstacle, Residence, Status, Wait};

fn swapped_out(table: &Table, name: &str, mib: u64) -> Member {
    let member = table.join(name, "SWAP=on");
    member.reserve(Bytes::mib(mib)).unwrap();
    member.update_swap_status(|status| status.residence = Residence::SwappedOut);
    member
}

#[test]
fn every_status_is_read_as_it_was_written_even_when_the_clock_wraps() {
    let table = Table::new();
    let live = table.live();
    let slot = &live.layout().slots[0];
    assert_eq!(slot.swap_status(7), (Status::default(), true));
    slot.set_swap_request(Some(SwapRequest::In));
    for now in [5000, (1 << 32) + 3, 65_536_000] {
        let obstacles = Obstacle::ALL.iter().copied().map(Some).chain([None]);
        for (obstacle, &residence) in obstacles.zip(Residence::ALL.iter().cycle()) {
            let wait = obstacle.map(|_| Wait { goal: Bytes((141 << 30) + 1), since: now - 9 });
            let status =
                Status { residence, obstacle, wait, idle_at: now + 20, turn_began_at: now - 4000 };
            slot.write_swap_status(&status, now);
            assert_eq!(slot.swap_status(now - 1), (status, true));
            assert_eq!(slot.swap_status(now + 2000), (status, true));
            assert_eq!(slot.swap_status(now + 5000), (status, false));
        }
    }
    assert_eq!(slot.swap_request(), Some(SwapRequest::In));
}

#[test]
fn memory_that_is_swapped_out_counts_against_its_quota_and_not_against_the_card() {
    let table = Table::new();
    let _out = swapped_out(&table, "a", 8000);
    let [sibling, other] = ["a", "b"].map(|name| table.join(name, "SWAP=on"));
    assert!(!sibling.reserve(Bytes::mib(2000)).unwrap_err().is_card_full);
    other.reserve(CARD.saturating_sub(MARGIN)).unwrap();
    assert!(sibling.reserve(Bytes::mib(2)).unwrap_err().is_card_full);
}

#[test]
fn a_tenant_with_no_quota_cannot_push_swappable_ones_into_a_grant() {
    let table = Table::new();
    table.grant("granted", "MEMORY=4000M");
    let (swappable, unlimited) = (table.join("a", "SWAP=on"), table.join("b", ""));
    swappable.reserve(Bytes::mib(5000)).unwrap();
    assert!(unlimited.reserve(Bytes::mib(1001)).unwrap_err().is_card_full);
    unlimited.reserve(Bytes::mib(1000)).unwrap();
    table.join("granted", "SWAP=on").reserve(Bytes::mib(4000)).unwrap();
}

#[test]
fn one_restore_runs_at_a_time_and_keeps_its_room_from_everyone() {
    let table = Table::new();
    let [first, second] =
        [("a", 4000), ("b", 1000)].map(|(name, mib)| swapped_out(&table, name, mib));
    first.note_unmanaged(Bytes::mib(3000));
    assert!(first.try_move(Residence::SwappingIn));
    assert!(!second.try_move(Residence::SwappingIn));
    assert_eq!(second.swap_status().residence, Residence::SwappedOut);
    let unlimited = table.join("c", "");
    assert!(unlimited.reserve(Bytes::mib(3001)).is_err());
    first.update_swap_status(|status| status.residence = Residence::Resident);
    unlimited.reserve(Bytes::mib(3001)).unwrap();
}

#[test]
fn a_status_that_was_overwritten_is_put_back() {
    let table = Table::new();
    let member = swapped_out(&table, "a", 4000);
    let live = table.live();
    live.layout().slots[0].swap_state.store(0, SeqCst);
    member.upkeep().unwrap();
    assert_eq!(live.layout().slots[0].swap_status(now_ms()).0.residence, Residence::SwappedOut);
}
