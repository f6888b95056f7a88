use super::*;
use crate::MAX_PROCESSES;
use std::sync::Barrier;
use std::thread;

#[test]
fn one_name_is_one_budget_and_another_name_is_another() {
    let table = Table::new();
    let [first, sibling, other] = ["a", "a", "b"].map(|name| table.join(name, "MEMORY=1000M"));
    first.reserve(Bytes::mib(600)).unwrap();
    assert_eq!(sibling.reserve(Bytes::mib(401)).unwrap_err().used, Bytes::mib(600));
    sibling.reserve(Bytes::mib(400)).unwrap();
    other.reserve(Bytes::mib(1000)).unwrap();
    first.release(Bytes::mib(100));
    let used: Vec<_> = table.snapshot().tenants.iter().map(|tenant| tenant.used.0 >> 20).collect();
    assert_eq!(used, [900, 1000]);
}

#[test]
fn a_declaration_reads_back_as_it_was_made() {
    let table = Table::new();
    let name = "ü".repeat(TenantName::MAX_BYTES / 2);
    let settings = "MEMORY=3G COMPUTE=off COMPUTE_LIMIT=1/3 PRIORITY=low MODE=observe";
    table.join(&name, settings);
    assert_eq!(table.live().declarations(), [(0, process(&name, settings))]);
}

#[test]
fn a_stricter_newcomer_binds_those_who_came_before() {
    let table = Table::new();
    let first = table.join("a", "MEMORY=1000M");
    let before = first.roster_snapshot();
    table.join("a", "MEMORY=500M");
    assert!(!before.is_current());
    assert_eq!(quota_mib(&first), 500);
}

#[test]
fn members_that_create_the_table_together_get_one_file_and_a_slot_each() {
    const MEMBERS: usize = 16;
    let (table, start) = (Table::new(), Barrier::new(MEMBERS));
    thread::scope(|scope| {
        for _ in 0..MEMBERS {
            scope.spawn(|| {
                start.wait();
                table.join("a", "")
            });
        }
    });
    assert_eq!(table.snapshot().tenants[0].processes.len(), MEMBERS);
    assert_eq!(fs::read_dir(table.folder.path()).unwrap().count(), 1);
}

#[test]
fn of_two_claims_that_collide_exactly_one_wins() {
    let (table, step) = (Table::new(), Barrier::new(2));
    let rounds = |member: Member| -> Vec<bool> {
        let round = |_| {
            step.wait();
            let won = member.reserve(Bytes::mib(600)).is_ok();
            step.wait();
            member.release(member.held());
            won
        };
        (0..300).map(round).collect()
    };
    let [first, second] = ["a", "a"].map(|name| table.join(name, "MEMORY=1024M"));
    let (first, second) = thread::scope(|scope| {
        let other = scope.spawn(|| rounds(second));
        (rounds(first), other.join().unwrap())
    });
    assert!(first.iter().zip(second).all(|(&first, second)| first != second));
}

#[test]
fn a_rival_stopped_in_mid_claim_is_waited_for_once_and_costs_only_its_claim() {
    let table = Table::new();
    let [stopped, member] = ["a", "a"].map(|name| table.join(name, "MEMORY=1000M"));
    let claim = &stopped.roster_snapshot().own_slot().goal_bytes;
    claim.store(600 << 20, SeqCst);
    // A wait for each of these would take half an hour.
    let since = std::time::Instant::now();
    for _ in 0..10_000 {
        assert!(member.reserve(Bytes::mib(401)).is_err());
        member.reserve(Bytes::mib(400)).unwrap();
        member.release(Bytes::mib(400));
        member.upkeep().unwrap();
        assert!(since.elapsed().as_secs() < 100);
    }
    claim.store(0, SeqCst);
    member.upkeep().unwrap();
    assert_eq!(member.lock().stalled_claims, None);
    member.reserve(Bytes::mib(1000)).unwrap();
}

#[test]
fn the_dead_are_found_behind_a_member_that_is_stopped() {
    let table = Table::new();
    let (member, _stopped) = (table.join("a", ""), [(); 40].map(|()| table.join("b", "")));
    leave_corpse(&table, 41, "dead", Bytes(0));
    (0..3).for_each(|_| member.upkeep().unwrap());
    assert_eq!(member.roster_snapshot().roster().tenants.len(), 2);
}

#[test]
fn a_departure_is_noticed_though_whoever_found_it_died_before_saying_so() {
    let table = Table::new();
    let member = table.join("a", "");
    leave_corpse(&table, 1, "dead", Bytes(0));
    assert_eq!(member.roster_snapshot().roster().tenants.len(), 2);
    table.live().layout().slots[1].state.fetch_add(1, SeqCst);
    member.upkeep().unwrap();
    assert_eq!(member.roster_snapshot().roster().tenants.len(), 1);
}

#[test]
fn a_dead_siblings_memory_is_there_for_the_next_claim() {
    let table = Table::new();
    let member = table.join("a", "MEMORY=1000M");
    leave_corpse(&table, 1, "a", Bytes::mib(900));
    assert_eq!(table.snapshot().tenants[0].used, Bytes(0));
    member.reserve(Bytes::mib(1000)).unwrap();
}

#[test]
fn upkeep_finds_the_dead_and_spares_the_living() {
    let table = Table::new();
    let [first, _, third] = ["a", "b", "c"].map(|name| table.join(name, ""));
    (3..6).for_each(|index| leave_corpse(&table, index, "dead", Bytes(0)));
    assert_eq!(first.roster_snapshot().roster().tenants.len(), 4);
    third.upkeep().unwrap();
    assert_eq!(first.roster_snapshot().roster().tenants.len(), 3);
    assert!(!first.reclaim_dead());
}

#[test]
fn a_table_full_of_the_dead_has_room() {
    let table = Table::new();
    (0..MAX_PROCESSES).for_each(|index| leave_corpse(&table, index, "a", Bytes::mib(1)));
    assert_eq!(table.join("a", "").used_and_free(), (Bytes(0), CARD));
}

#[test]
fn a_table_full_of_the_living_says_so() {
    let table = Table::new();
    let holder = table.file();
    assert!((0..MAX_PROCESSES).all(|index| crate::liveness::try_lock(&holder, index).unwrap()));
    let error = table.try_join("a", "").err().unwrap();
    assert!(error.contains("already has 1024 processes"), "{error}");
}

#[test]
fn members_rejoin_a_deleted_table_with_what_they_hold() {
    let table = Table::new();
    table.grant("a", "MEMORY=1000M");
    let [first, second] = ["a", "a"].map(|name| table.join(name, ""));
    first.reserve(Bytes::mib(700)).unwrap();
    fs::remove_dir_all(table.folder.path()).unwrap();
    assert!(second.reserve(Bytes::mib(400)).is_err());
    first.upkeep().unwrap();
    second.upkeep().unwrap();
    assert_eq!(second.used_and_free(), (Bytes::mib(700), Bytes::mib(300)));
    assert_eq!(table.snapshot().tenants[0].processes.len(), 2);
}

#[test]
fn a_table_that_is_cut_short_or_has_lost_its_header_is_empty_and_a_newcomer_repairs_it() {
    let cases: [fn(&Path); 5] = [
        |path| fs::write(path, "").unwrap(),
        |path| fs::write(path, &fs::read(path).unwrap()[..16]).unwrap(),
        |path| fs::write(path, &fs::read(path).unwrap()[..4096]).unwrap(),
        |path| poke(path, 0, 1),
        |path| poke(path, 1, 0),
    ];
    for damage in cases {
        let table = Table::new();
        drop(table.live());
        damage(&table.folder.live_path(GPU));
        assert!(table.snapshot().tenants.is_empty());
        table.folder.check_joinable([GPU]).unwrap();
        let member = table.join("a", "");
        assert!(member.scheduler_slot(None).is_shared());
        assert_eq!(table.snapshot().tenants.len(), 1);
    }
}

#[test]
fn a_newer_table_or_a_link_to_a_private_file_is_refused_and_left_alone() {
    type Damage = fn(&Path);
    let plant = |path: &Path| {
        fs::write(path, "private").unwrap();
        fs::hard_link(path, path.with_file_name("original")).unwrap();
        chmod(path, 0o600);
        chmod(&path.with_file_name(""), 0o1777);
    };
    let cases: [(Damage, &str); 2] =
        [(plant, "not gpufrac's"), (|path| poke(path, 1, 2), "newer gpufrac")];
    for (damage, cause) in cases {
        let table = Table::new();
        drop(table.live());
        let path = table.folder.live_path(GPU);
        damage(&path);
        let before = fs::read(&path).unwrap();
        let error = table.try_join("a", "").err().unwrap();
        assert!(error.contains(cause) && error.contains(path.to_str().unwrap()), "{error}");
        assert_eq!(table.folder.check_joinable([GPU]).unwrap_err().to_string(), error);
        assert!(before == fs::read(&path).unwrap());
    }
}

#[test]
fn an_onlooker_learns_its_part_and_creates_nothing() {
    let table = Table::new();
    let observer = process("a", "FRACTION=0.25");
    let seen = table.folder.snapshot(GPU, Some(CARD), &Grants::default(), Some(&observer)).unwrap();
    assert_eq!(seen.tenants[0].tenant.quota, Bytes::mib(2500));
    assert!(!table.folder.path().exists());
}

#[test]
fn other_gpus_are_listed_again_only_after_the_folder_has_changed() {
    let table = Table::new();
    let here = table.join("a", "");
    // A folder that has only just changed could change again with no sign of it.
    assert!(!here.cross_gpu_activity().is_current(here.folder_changed_at()));
    let folder = fs::File::open(table.folder.path()).unwrap();
    folder.set_modified(std::time::UNIX_EPOCH).unwrap();
    let listed = here.cross_gpu_activity();
    assert!(listed.is_current(here.folder_changed_at()));
    Member::join(&table.folder, GpuUuid([8; 16]), CARD, process("a", "")).unwrap();
    assert!(!listed.is_current(here.folder_changed_at()));
}
