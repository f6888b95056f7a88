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

#[test]
fn of_two_claims_that_cannot_both_fit_exactly_one_wins() {
    check(2, || {
        let [lower, higher] = siblings();
        let other = claim(&lower, 600);
        assert_ne!(higher.reserve(Bytes(600)).is_ok(), other.join().unwrap());
        assert_eq!(higher.used_and_free(), (Bytes(600), Bytes(400)));
    });
}

#[test]
fn a_newcomer_and_a_member_that_has_not_heard_of_it_never_both_win() {
    check(2, || {
        let member = join(1);
        let other = claim(&member, 600);
        assert_ne!(join(1).reserve(Bytes(600)).is_ok(), other.join().unwrap());
    });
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
