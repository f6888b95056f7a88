//! Reserving memory from one quota of 1,000 bytes.

use crate::*;

fn claim(member: &Arc<Member>, bytes: u64) -> JoinHandle<bool> {
    let member = Arc::clone(member);
    spawn(move || member.reserve(Bytes(bytes)).is_ok())
}

/// Processes of one tenant that all know of each other.
fn siblings<const N: usize>() -> [Arc<Member>; N] {
    let members = [(); N].map(|()| join(1));
    members.iter().for_each(|member| drop(member.roster_snapshot()));
    members
}

fn two_siblings_claim() {
    let [lower, higher] = siblings();
    let other = claim(&lower, 600);
    assert_ne!(higher.reserve(Bytes(600)).is_ok(), other.join().unwrap());
    assert_eq!(higher.used_and_free(), (Bytes(600), Bytes(400)));
}

fn a_member_and_a_newcomer_claim() {
    let member = join(1);
    let other = claim(&member, 600);
    assert_ne!(join(1).reserve(Bytes(600)).is_ok(), other.join().unwrap());
}

#[test]
fn of_two_claims_that_cannot_both_fit_exactly_one_wins() {
    check(1, two_siblings_claim);
}

#[test]
fn a_newcomer_and_a_member_that_has_not_heard_of_it_never_both_win() {
    check(1, a_member_and_a_newcomer_claim);
}

#[test]
#[ignore = "exhaustive, and takes 20 s"]
fn exactly_one_claim_wins_with_two_preemptions_too() {
    check(2, two_siblings_claim);
    check(2, a_member_and_a_newcomer_claim);
}

#[test]
fn a_dead_siblings_memory_goes_to_exactly_one_of_two_claims() {
    check(1, || {
        let [dead, lower, higher] = siblings();
        dead.reserve(CARD).unwrap();
        die(&dead);
        let other = claim(&lower, 600);
        assert_ne!(higher.reserve(Bytes(600)).is_ok(), other.join().unwrap());
    });
}
