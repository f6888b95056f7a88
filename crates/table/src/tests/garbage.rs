//! Stray writes to the live file, and how its members put it right.

use super::busy_process::{BusyProcess, NOW};
use super::*;
use crate::SchedulerSlot;
use crate::layout::{Account, Layout, Schedule, Slot, SlotWords};
use gpufrac_scheduler::{Relation, SharedState, Word};
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

const NAMES: [&str; 3] = ["a", "a", "b"];
const SETTINGS: &str = "MEMORY=1000M COMPUTE=0.25 COMPUTE_LIMIT=0.5";
/// The last is the least limit that a word can hold.
const EXTREMES: [u64; 6] = [0, 1, 2, u64::MAX - 1, u64::MAX, 1 << 56 | 1];

/// Members that hold 300 MiB each.
struct Scene {
    table: Table,
    members: [Member; 3],
    slots: [SchedulerSlot; 3],
}

impl Scene {
    fn new() -> Self {
        let table = Table::new();
        let members = NAMES.map(|name| table.join(name, SETTINGS));
        members.iter().for_each(|member| member.reserve(Bytes::mib(300)).unwrap());
        Self { slots: members.each_ref().map(|member| member.scheduler_slot(None)), members, table }
    }

    /// As each shim does when it next launches.
    fn refresh(&mut self) {
        for (slot, member) in self.slots.iter_mut().zip(&self.members) {
            if !slot.is_current() {
                *slot = member.scheduler_slot(Some(slot));
            }
        }
    }

    /// Everyone reads the garbage, and nobody can pass their own quota for it.
    fn carry_on(&mut self) {
        self.members[0].roster_snapshot().live.announce_change();
        self.refresh();
        for member in &self.members {
            assert!(member.reserve(Bytes::mib(701)).is_err());
            assert_eq!(member.held(), Bytes::mib(300));
        }
        _ = self.table.folder.snapshot(GPU, None, &Grants::default(), None);
        _ = self.table.folder.counters(GPU);
    }

    fn assert_recovers(&mut self, case: &str) {
        for _ in 0..2 {
            self.members.iter().for_each(|member| member.upkeep().unwrap());
            (0..2).for_each(|_| self.refresh());
        }
        let (live, expected) = (self.table.live(), NAMES.map(|name| process(name, SETTINGS)));
        let expected = expected.map(|process| Declaration { is_present: true, ..process });
        assert_eq!(live.declarations(), (0..).zip(expected).collect::<Vec<_>>(), "{case}");
        let before = self.table.snapshot();
        assert_eq!(before.card, CARD, "{case}");
        for (member, used_mib) in self.members.iter().zip([600, 600, 300]) {
            let free = Bytes::mib(1000 - used_mib);
            assert_eq!(member.used_and_free(), (Bytes::mib(used_mib), free), "{case}");
            assert_eq!(member.roster_snapshot().roster().tenants.len(), 2, "{case}");
            member.reserve(free).expect(case);
            member.release(free);
        }
        // Each bills through a neighbour's slot, and so into the account that it has published.
        for (slot, of) in self.slots.iter().zip([1, 2, 0]) {
            assert!(slot.is_shared() && slot.is_current(), "{case}");
            slot.add(Word::GpuTime(of), 1);
        }
        let billed = (self.table.snapshot().tenants.iter().zip(before.tenants))
            .map(|(after, before)| after.gpu_time_ns.wrapping_sub(before.gpu_time_ns))
            .collect::<Vec<_>>();
        assert_eq!(billed, [2, 1], "{case}");

        let epoch = live.epoch();
        self.members.iter().for_each(|member| member.upkeep().unwrap());
        assert_eq!(live.epoch(), epoch, "a sound table was repaired after {case}");
    }

    fn assert_admits_a_newcomer(&self) {
        let newcomer = self.table.join("a", SETTINGS);
        assert_eq!(newcomer.used_and_free(), (Bytes::mib(600), Bytes::mib(400)));
    }
}

#[test]
fn any_one_word_that_is_overwritten_is_put_right() {
    let schedule = offset_of!(Layout, schedule);
    let parts = [
        (0, 64),
        (offset_of!(Layout, slots) + size_of::<Slot>(), size_of::<Slot>()),
        // A slot that nobody has.
        (offset_of!(Layout, slots) + 3 * size_of::<Slot>(), 8),
        (schedule + offset_of!(Schedule, slots), 2 * size_of::<SlotWords>()),
        (schedule + offset_of!(Schedule, accounts), size_of::<Account>()),
    ];
    let mut scene = Scene::new();
    let file = scene.table.file();
    for offset in parts.into_iter().flat_map(|(start, bytes)| (start..start + bytes).step_by(8)) {
        for value in EXTREMES {
            file.write_all_at(&value.to_ne_bytes(), offset as u64).unwrap();
            scene.carry_on();
            scene.assert_recovers(&format!("{value:#x} at {offset}"));
        }
    }
    scene.assert_admits_a_newcomer();
}

#[test]
fn a_file_that_is_overwritten_whole_is_put_right() {
    let mut seed = 1_u64;
    let mut random = move || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        seed ^ seed >> 32
    };
    for filler in EXTREMES.map(Some).into_iter().chain([None; 4]) {
        let mut scene = Scene::new();
        let words = (0..size_of::<Layout>() / 8).map(|_| filler.unwrap_or_else(&mut random));
        let bytes: Vec<_> = words.flat_map(u64::to_ne_bytes).collect();
        scene.table.file().write_all_at(&bytes, 0).unwrap();
        scene.carry_on();
        scene.assert_recovers(&format!("{filler:x?} everywhere"));
        scene.assert_admits_a_newcomer();
    }
}

#[test]
fn slots_that_only_look_taken_do_not_fill_the_table() {
    let table = Table::new();
    table.live().layout().slots.iter().for_each(|slot| slot.state.store(1, SeqCst));
    assert_eq!(table.join("a", "").used_and_free(), (Bytes(0), CARD));
}

#[test]
fn a_rank_on_another_gpu_is_seen_but_garbage_there_is_not() {
    let table = Table::new();
    let here = table.join("a", "");
    let there = Member::join(&table.folder, GpuUuid([8; 16]), CARD, process("a", "")).unwrap();
    let relations = || Vec::from_iter(here.cross_gpu_activity().statuses(NOW).map(|(_, it)| it));
    let [rank] = BusyProcess::start([there.scheduler_slot(None)]);
    assert_eq!(relations(), [Relation::LaterRank]);
    rank.slot.store(Word::Status(0), u64::MAX);
    assert_eq!(relations(), []);
}
