use super::*;

const SIBLING: GpuUuid = GpuUuid([8; 16]);
const APART: GpuUuid = GpuUuid([9; 16]);

fn publish(table: &Table, entries: Vec<Grant>) -> Grants {
    let grants = Grants { entries, siblings: vec![vec![GPU, SIBLING]], ..Grants::default() };
    table.folder.publish_grants(&grants).unwrap();
    grants
}

fn join(table: &Table, gpu: GpuUuid, owner_uid: u32) -> Member {
    Member::join(&table.folder, gpu, CARD, Declaration { owner_uid, ..process("any", "") }).unwrap()
}

/// Users 1 and 2 each have 6,000 of the 10,000 MiB, on either device.
fn users() -> Vec<Grant> {
    let limits = limits("MEMORY=6000M", Source::Grant);
    let grant = |uid, gpu| Grant::for_user(&format!("u{uid}"), uid, gpu, limits);
    vec![grant(1, GPU), grant(1, SIBLING), grant(2, GPU), grant(2, SIBLING)]
}

/// Has both claim `mib` at the same moment, many times.
fn assert_exactly_one_wins(members: &[Member; 2], mib: u64) {
    for _ in 0..300 {
        let start = std::sync::Barrier::new(2);
        let claim = |member: &Member| {
            start.wait();
            member.reserve(Bytes::mib(mib)).is_ok()
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(|| claim(&members[0]));
            assert_ne!(claim(&members[1]), other.join().unwrap());
        });
        members.iter().for_each(|member| member.release(member.held()));
    }
}

#[test]
fn siblings_are_written_as_grants_on_no_gpu_and_for_no_user() {
    let table = Table::new();
    let elsewhere = Grant { gpu: APART, ..grant("c", "") };
    let grants = publish(&table, vec![Grant { gpu: SIBLING, ..grant("b", "") }, elsewhere]);
    assert_eq!(table.folder.grants().unwrap().unwrap(), grants);
    let kept = table.folder.grants_concerning(GPU, &process("a", "")).unwrap().unwrap();
    assert_eq!(kept.entries, grants.entries[..1]);

    let bytes = fs::read(table.folder.path().join(crate::DAEMON_GRANTS)).unwrap();
    let words = Vec::from_iter(bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
    assert_eq!((words[1], words[2], words.len()), (1, 4, 5 * 32));
    let (kind, uuid) = (u64::from_le_bytes(*b"sibling\0"), u64::from_le_bytes([8; 8]));
    assert_eq!(words[64..71], [0, 0, u32::MAX.into(), kind, 0, uuid, uuid]);
    assert_eq!(words[71..96], [0; 25]);
}

#[test]
fn ungranted_tenants_on_siblings_share_what_the_grants_leave() {
    let table = Table::new();
    let grants = publish(&table, vec![grant("a", "MEMORY=7000M")]);
    let members = [GPU, SIBLING].map(|gpu| join(&table, gpu, 3));
    assert_eq!(members.each_ref().map(quota_mib), [3000; 2]);
    assert_exactly_one_wins(&members, 2000);
    members[0].reserve(Bytes::mib(2000)).unwrap();
    assert_eq!(members[1].used_and_free(), (Bytes(0), Bytes::mib(1000)));
    let seen = table.folder.snapshot(SIBLING, None, &grants, None).unwrap();
    assert_eq!(seen.ungranted_memory, Some(Bytes::mib(1000)));
    members[1].reserve(Bytes::mib(1000)).unwrap();
    table.join("a", "").reserve(Bytes::mib(7000)).unwrap();
    join(&table, APART, 3).reserve(CARD).unwrap();
}

#[test]
fn a_users_own_grant_is_set_aside_on_every_sibling_while_they_are_there() {
    let table = Table::new();
    publish(&table, users());
    let (users, stranger) =
        ([join(&table, GPU, 1), join(&table, SIBLING, 2)], join(&table, SIBLING, 3));
    assert_exactly_one_wins(&users, 1);
    users[0].reserve(Bytes::mib(1)).unwrap();
    let shortage = Shortage::Memory { wanted: Bytes::mib(6000), left: Bytes::mib(4000) };
    assert_eq!(users[1].reserve(Bytes::mib(1)).unwrap_err().shortage, Some(shortage));
    assert!(stranger.reserve(Bytes::mib(4001)).is_err());
    stranger.reserve(Bytes::mib(4000)).unwrap();
    users[0].release(Bytes::mib(1));
    users[1].reserve(Bytes::mib(6000)).unwrap();
}

#[test]
fn a_user_cannot_arrive_into_a_siblings_named_grant() {
    let table = Table::new();
    publish(&table, [users(), vec![grant("a", "MEMORY=5000M")]].concat());
    assert!(join(&table, SIBLING, 1).reserve(Bytes::mib(1)).unwrap_err().shortage.is_some());
}
