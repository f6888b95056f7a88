use super::*;
use crate::MAX_GRANTS;

#[test]
fn grants_read_back_as_they_were_published() {
    let table = Table::new();
    assert_eq!(table.folder.grants().unwrap(), None);
    let entries = vec![
        grant("a", "FRACTION=1/3 PRIORITY=high"),
        Grant { owner_uid: Some(0), ..grant(&"é".repeat(64), "MEMORY=4G COMPUTE=off") },
        Grant {
            owner_uid: Some(u32::MAX),
            gpu: "GPU-01020304-0506-0708-090a-0b0c0d0e0f10".parse().unwrap(),
            ..grant("c", "COMPUTE_LIMIT=0.3 MODE=observe")
        },
    ];
    for grants in
        [Grants { reserve: Bytes::mib(5), entries, ..Grants::default() }, Grants::default()]
    {
        table.folder.publish_grants(&grants).unwrap();
        assert_eq!(table.folder.grants().unwrap(), Some(grants));
    }
}

#[test]
fn a_process_keeps_only_the_grants_of_its_gpu_its_name_and_its_user() {
    let (table, other) = (Table::new(), GpuUuid([8; 16]));
    let mut entries = vec![
        grant("b", ""),
        Grant { gpu: other, ..grant("a", "") },
        Grant::for_user("us", 1000, other, Limits::default()),
        Grant::for_user("them", 1001, other, Limits::default()),
        Grant { gpu: other, owner_uid: Some(1000), ..grant("c", "") },
    ];
    table.folder.publish_grants(&Grants { entries: entries.clone(), ..Grants::default() }).unwrap();
    entries.truncate(3);
    let kept = table.folder.grants_concerning(GPU, &process("a", "")).unwrap().unwrap();
    assert_eq!(kept.entries, entries);
}

#[test]
fn too_many_grants_leave_the_old_ones_in_force() {
    let table = Table::new();
    let grants = |count| Grants { entries: vec![grant("a", ""); count], ..Grants::default() };
    table.folder.publish_grants(&grants(MAX_GRANTS)).unwrap();
    assert!(table.folder.publish_grants(&grants(MAX_GRANTS + 1)).is_err());
    assert_eq!(table.folder.grants().unwrap().unwrap().entries.len(), MAX_GRANTS);
}

#[test]
fn a_running_member_follows_its_grant() {
    let table = Table::new();
    let member = table.join("a", "");
    table.grant("a", "MEMORY=1000M");
    assert_eq!(quota_mib(&member), 1000);
    table.grant("a", "MEMORY=2000M");
    assert_eq!(quota_mib(&member), 2000);
    let elsewhere = Grant { gpu: GpuUuid([8; 16]), ..grant("a", "MEMORY=1000M") };
    table.folder.publish_grants(&Grants { entries: vec![elsewhere], ..Grants::default() }).unwrap();
    assert_eq!(quota_mib(&member), 0);
}

#[test]
fn a_member_that_cannot_be_metered_keeps_only_its_grants_quota() {
    let table = Table::new();
    let client = Declaration { is_under_mps: true, ..process("a", "") };
    let member = Member::join(&table.folder, GPU, CARD, client).unwrap();
    table.grant("a", "FRACTION=0.1 COMPUTE_LIMIT=0.2");
    assert_eq!(
        (quota_mib(&member), member.roster_snapshot().tenant().limits.is_metered()),
        (1000, false)
    );
    let grants = table.folder.grants().unwrap().unwrap();
    let seen = &table.folder.snapshot(GPU, None, &grants, None).unwrap().tenants[0].tenant;
    assert!(seen.is_under_mps && seen.limits.share().is_none() && seen.limits.limit().is_none());
}

#[test]
fn grants_that_are_lost_stay_in_force() {
    let losses: [fn(&Path); 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| fs::write(path, "rubbish").unwrap(),
        |path| chmod(path, 0o666),
    ];
    for lose in losses {
        let table = Table::new();
        table.grant("a", "MEMORY=1000M");
        let member = table.join("a", "");
        lose(&table.folder.path().join(crate::DAEMON_GRANTS));
        member.upkeep().unwrap();
        table.live().announce_change();
        assert_eq!(quota_mib(&member), 1000);
    }
}

#[test]
fn grants_that_others_could_have_written_are_passed_over() {
    let table = Table::new();
    let path = table.folder.path().join(crate::DAEMON_GRANTS);
    for mode in [0o664, 0o646] {
        table.grant("a", "FRACTION=1");
        chmod(&path, mode);
        assert_eq!(table.folder.grants().unwrap(), None);
    }
    table.grant("a", "FRACTION=1");
    let elsewhere = path.with_file_name("elsewhere");
    fs::rename(&path, &elsewhere).unwrap();
    std::os::unix::fs::symlink(&elsewhere, &path).unwrap();
    assert_eq!(table.folder.grants().unwrap(), None);

    table.grant("a", "FRACTION=1");
    if give_to_stranger(&path) {
        assert_eq!(table.folder.grants().unwrap(), None);
        assert!(give_to_stranger(table.folder.path()));
        assert!(table.folder.grants().unwrap().is_some());
    }
}

#[test]
fn a_forgery_that_cannot_be_opened_stops_nobody() {
    let table = Table::new();
    table.folder.create().unwrap();
    // Not even root can open a socket.
    std::os::unix::net::UnixListener::bind(table.folder.path().join(crate::DAEMON_GRANTS)).unwrap();
    chmod(&table.folder.path().join(crate::DAEMON_GRANTS), 0o666);
    assert_eq!(quota_mib(&table.join("a", "MEMORY=1000M")), 1000);
}

#[test]
fn damaged_or_newer_grants_stop_a_join_before_it_takes_a_slot() {
    type Damage = fn(&Path);
    let cases: [(Damage, &str); 5] = [
        (|path| fs::write(path, "").unwrap(), "cut short"),
        (|path| fs::write(path, &fs::read(path).unwrap()[..400]).unwrap(), "cut short"),
        (|path| poke(path, 0, 1), "not gpufrac's"),
        (|path| poke(path, 2, u64::MAX), "cut short"),
        (|path| poke(path, 1, 2), "newer gpufrac"),
    ];
    for (damage, cause) in cases {
        let table = Table::new();
        table.grant("a", "FRACTION=0.5");
        damage(&table.folder.path().join(crate::DAEMON_GRANTS));
        let error = table.try_join("a", "").err().unwrap();
        assert!(error.contains(cause), "{error}");
        assert!(table.folder.check_joinable([]).is_err());
        assert!(table.snapshot().tenants.is_empty());
    }
}

#[test]
fn only_the_gpus_that_a_change_affects_are_told() {
    let (table, other) = (Table::new(), GpuUuid([8; 16]));
    let mut grants = Grants { entries: vec![grant("a", "MEMORY=1000M")], ..Grants::default() };
    let member = table.join("a", "");
    let mut is_told = |change: &dyn Fn(&mut Grants)| {
        let before = member.roster_snapshot();
        change(&mut grants);
        table.folder.publish_grants(&grants).unwrap();
        !before.is_current()
    };
    let elsewhere = |grants: &mut Grants| {
        let name = format!("t{}", grants.entries.len());
        grants.entries.push(Grant { gpu: other, ..grant(&name, "MEMORY=1M") });
    };
    assert!(is_told(&|_| ()) && !is_told(&elsewhere));
    assert!(is_told(&|grants| grants.reserve = Bytes::mib(1)));
    assert!(is_told(&|grants| drop(grants.entries.remove(0))));
    assert!(is_told(&|grants| grants.siblings = vec![vec![GPU, other]]) && is_told(&elsewhere));
}
