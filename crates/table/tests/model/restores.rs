//! A restore, against a neighbour's claim and against another restore.

use crate::*;
use gpufrac_policy::swap::Residence;

const LARGE: Bytes = Bytes::mib(600);

fn join_large(tenant: u64, swap: Swap) -> Arc<Member> {
    let limits = Limits { swap: Some(Sourced::new(swap, Source::File)), ..Limits::default() };
    let declaration = Declaration { limits, ..declaration(tenant) };
    Member::join(&folder(), GPU, Bytes::mib(1000), declaration).unwrap().into()
}

fn swapped_out(tenant: u64) -> Arc<Member> {
    let member = join_large(tenant, Swap::On);
    member.reserve(LARGE).unwrap();
    member.update_swap_status(|status| status.residence = Residence::SwappedOut);
    member
}

#[test]
fn a_restore_and_a_claim_never_both_get_the_same_room() {
    check(1, || {
        let (restorer, neighbour) = (swapped_out(1), join_large(2, Swap::Off));
        drop(restorer.roster_snapshot());
        let claim = spawn(move || neighbour.reserve(LARGE).is_ok());
        assert!(!(restorer.try_move(Residence::SwappingIn) & claim.join().unwrap()));
    });
}

#[test]
fn two_restores_never_both_begin() {
    check(1, || {
        let (first, second) = (swapped_out(1), swapped_out(2));
        drop(first.roster_snapshot());
        let other = spawn(move || second.try_move(Residence::SwappingIn));
        assert!(!(first.try_move(Residence::SwappingIn) & other.join().unwrap()));
    });
}
