use super::*;
use crate::now_ns;
use gpufrac_scheduler::Status;
use std::time::Duration;

impl Table {
    /// Makes the slot's last work half as old as the clock, and returns that age.
    fn backdate(&self, slot: usize) -> Duration {
        let age_ns = now_ns() / 2;
        let status = Status::of_newcomer((now_ns() - age_ns).cast_signed());
        self.live().layout().schedule.slots[slot].status.store(status, SeqCst);
        Duration::from_nanos(age_ns)
    }
}

#[test]
fn a_tenant_is_idle_since_the_latest_work_or_arrival_of_its_processes() {
    let table = Table::new();
    let _first = table.join("a", "MEMORY=1G");
    let age = table.backdate(0);
    assert!(table.snapshot().tenants[0].idle.unwrap() >= age);
    let _second = table.join("a", "MEMORY=1G");
    assert!(table.snapshot().tenants[0].idle.unwrap() < age);
}

#[test]
fn a_worker_that_has_exited_still_counts() {
    let table = Table::new();
    let _parent = table.join("a", "MEMORY=1G");
    let age = table.backdate(0);
    leave_corpse(&table, 1, "a", Bytes(0));
    table.live().note_arrival(1);
    assert!(table.snapshot().tenants[0].idle.unwrap() < age);
}

#[test]
fn idle_time_is_unknown_without_metering_or_from_a_former_owners_status() {
    let table = Table::new();
    let _unmetered = table.join("a", "MEMORY=1G COMPUTE=off");
    assert_eq!(table.snapshot().tenants[0].idle, None);

    let table = Table::new();
    let _member = table.join("a", "MEMORY=1G");
    assert!(table.snapshot().tenants[0].idle.is_some());
    table.live().layout().slots[0].state.fetch_add(2, SeqCst);
    assert_eq!(table.snapshot().tenants[0].idle, None);
}
