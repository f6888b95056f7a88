//! The bytes that shims of other versions read and write. Images keep their shim for years, so a
//! number here may be added to, and never changed.

use super::busy_process::{BusyProcess, NOW};
use super::*;
use crate::layout::*;
use crate::{Refusal, RefusalCause};
use gpufrac_scheduler::{SharedState, State, Word};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

const FILE_BYTES: usize = 590_336;
const SLOTS_AT: usize = 256;
const SCHEDULE_AT: usize = 393_472;
const SLOT_WORDS_AT: usize = 393_728;
const ACCOUNTS_AT: usize = 459_264;

const EVERY_LIMIT: &str = "MEMORY=3G COMPUTE=0.25 COMPUTE_LIMIT=0.5 PRIORITY=high MODE=observe";

const REFUSAL: Refusal = Refusal {
    cause: RefusalCause::Quota(Source::File),
    requested: Bytes(12_345),
    used: Bytes::mib(500),
    limit: Bytes::mib(8192),
};

fn text(bytes: &[u8; 8]) -> u64 {
    u64::from_le_bytes(*bytes)
}

/// `count` words, which are zero but for `set`.
fn zeros_but(count: usize, set: &[(usize, u64)]) -> Vec<u64> {
    let mut words = vec![0; count];
    set.iter().for_each(|&(index, value)| words[index] = value);
    words
}

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

impl Table {
    fn words(&self, offset: usize, count: usize) -> Vec<u64> {
        let bytes = fs::read(self.folder.live_path(GPU)).unwrap();
        bytes[offset..][..count * 8].as_chunks().0.iter().map(text).collect()
    }
}

macro_rules! assert_fields {
    ($part:ty, $bytes:expr, $($field:ident $offset:expr),+) => {
        assert_eq!(size_of::<$part>(), $bytes, stringify!($part));
        $(assert_eq!(offset_of!($part, $field), $offset, stringify!($part.$field));)+
    };
}

#[test]
fn no_field_of_the_live_file_moves() {
    assert_fields!(Layout, FILE_BYTES, header 0, slots SLOTS_AT, schedule SCHEDULE_AT);
    assert_fields!(Schedule, FILE_BYTES - SCHEDULE_AT,
        header 0, slots SLOT_WORDS_AT - SCHEDULE_AT, accounts ACCOUNTS_AT - SCHEDULE_AT);
    assert_fields!(Header, 256, magic 0, memory_version 8, scheduler_version 16, card_bytes 24,
        epoch 32, slots_used 40, accounts_used 48, context_bytes 56, watcher 96, watched_until 104);
    assert_fields!(Slot, 384, state 0, held_bytes 8, goal_bytes 16, refusals 24, key 32,
        is_named 40, owner_uid 48, pid 56, limits 64, name 128, pid_namespace 256, peak_bytes 264,
        former_peak_bytes 272, is_under_mps 280);
    assert_fields!(SchedulerHeader, 256, lease 32, min_vtime 40);
    assert_fields!(SlotWords, 64, account 0, served_at 24, futex 32, generation 36, status 40,
        busy_until 48);
    assert_fields!(Account, 128, key 0, gpu_time_ns 8, throttled_ns 16, refusals 48,
        vtime 72, share_bucket 80, limit_bucket 88, rates 96);
}

#[test]
fn keys_are_the_same_hashes() {
    let name = TenantName::lossy("träin");
    let keys = [
        TenantKey::named(1000, &name),
        TenantKey::granted(&name),
        TenantKey::container(4_026_531_841, &name),
        TenantKey::file((23, 42), b"cache"),
    ];
    assert_eq!(
        keys.map(|key| key.0),
        [
            0x60a3_6739_be0c_207e,
            0x047b_4815_b76b_3288,
            0x852e_a233_0b6c_cf4d,
            0x2835_19fa_a95f_715e
        ]
    );
}

#[test]
fn every_limit_keeps_its_code() {
    use crate::encoding::{decode_limits, encode_limits};
    let part = Some(Sourced::new(Share::ratio(1, 5), Source::File));
    let (grant, file, environment) = (1 << 56, 2 << 56, 3 << 56);
    let cases = [
        (Limits { memory_part: part, ..Limits::default() }, 1, file | 200_000_000),
        (limits("MEMORY=3G", Source::Grant), 0, grant | 3 << 30),
        (limits("COMPUTE=1", Source::File), 2, file | 1_000_000_000),
        (limits("COMPUTE=off", Source::Grant), 2, grant | 0xff_ffff_ffff_ffff),
        (limits("COMPUTE_LIMIT=0.5", Source::Environment), 3, environment | 500_000_000),
        (limits("PRIORITY=low", Source::Grant), 4, grant),
        (limits("PRIORITY=normal", Source::Grant), 4, grant | 1),
        (limits("PRIORITY=high", Source::Grant), 4, grant | 2),
        (limits("MODE=enforce", Source::Grant), 5, grant),
        (limits("MODE=observe", Source::Grant), 5, grant | 1),
        (limits("SWAP=off", Source::Grant), 6, grant),
        (limits("SWAP=on", Source::File), 6, file | 1),
    ];
    for (limits, index, code) in cases {
        let words = zeros_but(7, &[(index, code)]).try_into().unwrap();
        assert_eq!((encode_limits(&limits), decode_limits(words)), (words, limits));
    }
}

#[test]
fn a_member_writes_these_words_in_this_file() {
    let table = Table::new();
    let member = table.join("träining", EVERY_LIMIT);
    member.reserve(Bytes(5000)).unwrap();
    member.note_refusal(REFUSAL);
    let path = table.folder.path().join("GPU-07070707-0707-0707-0707-070707070707.live");
    assert_eq!(path.metadata().unwrap().len(), FILE_BYTES as u64);
    let header = [text(b"gpufracL"), 1, 2, CARD.0, 2, 1, 1];
    assert_eq!(table.words(0, 32), [&header[..], &[0; 25]].concat());

    let (key, environment) = (member.roster_snapshot().tenant().key.0, 3 << 56);
    let limits = [3 << 30, 0, 250_000_000, 500_000_000, 2, 1];
    let expected = [
        &[3, 5000, 0, 1, key, 1, 1000, 7][..],
        &limits.map(|value| if value == 0 { 0 } else { environment | value }),
        &[0; 2],
        &zeros_but(16, &[(0, text(b"tr\xc3\xa4inin")), (1, b'g'.into())]),
        &zeros_but(16, &[(0, crate::mapping::pid_namespace()), (1, 5000)]),
    ];
    assert_eq!(table.words(SLOTS_AT, 48), expected.concat());
}

#[test]
fn a_refusal_is_these_words_and_the_first_schedulers_rates_are_none() {
    use RefusalCause::*;
    let table = Table::new();
    let member = table.join("a", "");
    let read = || table.folder.counters(GPU).unwrap().accounts[&process("a", "").key].last_refusal;
    let quotas = [Source::Grant, Source::File, Source::Environment].map(Quota);
    for (cause, code) in quotas.into_iter().chain([Subtenant, Grants, Card]).zip(1..) {
        let refusal = Refusal { cause, ..REFUSAL };
        member.note_refusal(refusal);
        let words = [code, code << 56 | 12_345, code << 56 | 8192 << 28 | 500];
        assert_eq!(table.words(ACCOUNTS_AT + 48, 3), words);
        assert_eq!([read(), member.last_refusal()], [Some(refusal); 2]);
    }
    member.note_refusal(Refusal { requested: Bytes(u64::MAX), ..REFUSAL });
    assert_eq!(read(), Some(Refusal { requested: Bytes((1 << 56) - 1), ..REFUSAL }));

    for (offset, count) in [(56, 1), (64, 1), (56, 2)] {
        member.note_refusal(REFUSAL);
        let rates = to_bytes(&vec![1_000_000_000; count]);
        table.file().write_all_at(&rates, (ACCOUNTS_AT + offset) as u64).unwrap();
        assert_eq!([read(), member.last_refusal()], [None, Some(REFUSAL)]);
    }
}

/// Runs a lock command on one byte, and returns the lock that it leaves.
fn lock(file: &fs::File, command: i32, byte: i64) -> libc::flock {
    let l_type = libc::F_WRLCK.try_into().unwrap();
    let mut lock = libc::flock { l_type, l_whence: 0, l_start: byte, l_len: 1, l_pid: 0 };
    // SAFETY: the descriptor is open, and both commands take one `flock`.
    assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) }, 0);
    lock
}

#[test]
fn a_slot_is_alive_while_its_byte_is_locked() {
    let table = Table::new();
    let other = table.file();
    lock(&other, libc::F_OFD_SETLK, 0);
    let key = process("a", "").key.0;
    other.write_all_at(&to_bytes(&[7, 600 << 20, 0, 0, key]), SLOTS_AT as u64).unwrap();
    other.write_all_at(&to_bytes(&[1]), 40).unwrap();

    let member = table.join("a", "MEMORY=1000M");
    let ours = lock(&other, libc::F_OFD_GETLK, 1);
    assert_eq!(
        (ours.l_type.into(), ours.l_start, ours.l_len, ours.l_pid),
        (libc::F_WRLCK, 1, 1, -1)
    );
    assert!(member.reserve(Bytes::mib(401)).is_err());
    drop(other);
    member.reserve(Bytes::mib(1000)).unwrap();
    assert_eq!(table.words(SLOTS_AT, 1), [8]);
}

#[test]
fn the_scheduler_writes_these_words() {
    let table = Table::new();
    let members = ["a", "b"].map(|name| table.join(name, "COMPUTE=0.5"));
    let mut processes = BusyProcess::start(members.each_ref().map(|it| it.scheduler_slot(None)));
    processes.iter_mut().for_each(BusyProcess::review);
    assert_eq!(processes.each_ref().map(BusyProcess::state), [State::Holding, State::Waiting]);
    let now = NOW.cast_unsigned();
    let expiring = |micros: u64, tag: u64| (now + micros * 1000) >> 10 << 12 | tag;
    let (zero_time, busy_until) = (0x61c8, now + 50_160_000);
    assert_eq!(table.words(SCHEDULE_AT, 6), [0, 0, 0, 0, expiring(50_160, 1), zero_time]);
    assert_eq!(
        table.words(SLOT_WORDS_AT, 7),
        [0, 0, 0, now, 3 << 32, expiring(125_400, 0b1_0011), busy_until]
    );
    assert_eq!(
        table.words(SLOT_WORDS_AT + 64, 7),
        [1, 0, 0, 0, 3 << 32, expiring(125_400, 0b1_0001_0011), busy_until]
    );
    let now_time = 0x1_0000_0000_e27e;
    let (key, rates) = (process("a", "").key.0, 500_000_000 << 32 | 1_000_000_000);
    assert_eq!(
        table.words(ACCOUNTS_AT, 13),
        [key, 0, 0, 0, 0, 0, 0, 0, 0, zero_time, now_time, now_time, rates]
    );

    // The holder leaves, which bills its four launches, offers the lease and wakes the other.
    processes[0].finish();
    assert_eq!(table.words(SCHEDULE_AT + 32, 1), [expiring(60_160, 2)]);
    assert_eq!(table.words(SLOT_WORDS_AT + 64 + 32, 1), [3 << 32 | 1]);
    assert_eq!(table.words(ACCOUNTS_AT + 8, 1), [4 * 2_090_000]);
}

#[test]
fn a_file_of_the_first_scheduler_is_shared_as_it_is_and_that_schedulers_words_are_left_alone() {
    let table = Table::new();
    table.file().write_all_at(&to_bytes(&[1]), 16).unwrap();
    let members = ["a", "b"].map(|name| table.join(name, "COMPUTE=0.5"));
    let slots = members.each_ref().map(|member| member.scheduler_slot(None));
    let its_words =
        [(SCHEDULE_AT, 4), (SLOT_WORDS_AT + 8, 2), (ACCOUNTS_AT + 24, 3), (ACCOUNTS_AT + 56, 2)];
    for (offset, count) in its_words {
        table.file().write_all_at(&to_bytes(&vec![7; count]), offset as u64).unwrap();
    }
    let mut processes = BusyProcess::start(slots);
    processes.iter_mut().for_each(BusyProcess::review);
    assert_eq!(processes.each_ref().map(BusyProcess::state), [State::Holding, State::Waiting]);
    processes[0].finish();
    members[0].upkeep().unwrap();
    assert_eq!(table.words(16, 1), [1]);
    for (offset, count) in its_words {
        assert_eq!(table.words(offset, count), vec![7; count], "at {offset}");
    }
}

/// A file of two grants, and what it means.
fn grants_file() -> (Vec<u64>, Grants) {
    let gpu = "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f".parse().unwrap();
    let entries = vec![
        Grant { gpu, ..grant("chat", "MEMORY=3G PRIORITY=high") },
        Grant::for_user("ada", 1000, gpu, limits("FRACTION=0.25", Source::Grant)),
    ];
    let record = |owner, rest: &[(usize, u64)]| {
        let start = [(0, 0x0706_0504_0302_0100), (1, 0x0f0e_0d0c_0b0a_0908), (2, owner)];
        zeros_but(32, &[&start, rest].concat())
    };
    let (granted, quarter) = (1 << 56, 1 << 56 | 250_000_000);
    let words = [
        zeros_but(32, &[(0, text(b"gpufracG")), (1, 1), (2, 2), (3, 5 << 20)]),
        record(u64::MAX, &[(8, granted | 3 << 30), (12, granted | 2), (16, text(b"chat\0\0\0\0"))]),
        record(1000, &[(9, quarter), (10, quarter), (16, text(b"user:ada"))]),
    ];
    (words.concat(), Grants { reserve: Bytes::mib(5), entries, ..Grants::default() })
}

#[test]
fn grants_are_written_and_read_as_these_bytes_whatever_the_spare_words_hold() {
    let (table, (mut words, grants)) = (Table::new(), grants_file());
    let path = table.folder.path().join("grants");
    table.folder.publish_grants(&grants).unwrap();
    assert_eq!(fs::read(&path).unwrap(), to_bytes(&words));
    assert_eq!(table.folder.grants().unwrap().unwrap(), grants);

    words[4..32].fill(u64::MAX);
    for record in words[32..].chunks_mut(32) {
        record[3..8].fill(u64::MAX);
        record[14..16].fill(u64::MAX);
    }
    fs::write(&path, to_bytes(&words)).unwrap();
    assert_eq!(table.folder.grants().unwrap().unwrap(), grants);
}

#[test]
fn a_later_versions_spare_words_and_longer_file_are_left_alone() {
    let table = Table::new();
    let later = table.join("a", "MEMORY=1000M");
    later.reserve(Bytes::mib(600)).unwrap();
    later.scheduler_slot(None);
    let spares = [
        (64, 24),
        (SLOTS_AT + 368, 2),
        (SCHEDULE_AT + 48, 26),
        (ACCOUNTS_AT + 104, 3),
        (FILE_BYTES, 1000),
    ];
    // Its limits' spare words, and what one that has gone left in the next slot.
    let others = [(SLOTS_AT + 112, 2), (SLOTS_AT + 384 + 288, 12)];
    for (offset, count) in spares.into_iter().chain(others) {
        table.file().write_all_at(&vec![0xff; count * 8], offset as u64).unwrap();
    }
    let member = table.join("a", "");
    member.upkeep().unwrap();
    assert!(member.scheduler_slot(None).is_shared());
    assert_eq!(member.used_and_free(), (Bytes::mib(600), Bytes::mib(400)));
    for (offset, count) in spares {
        assert_eq!(table.words(offset, count), vec![u64::MAX; count], "at {offset}");
    }
    assert_eq!(table.words(SLOTS_AT + 384 + 288, 12), [0; 12]);
}

#[test]
fn a_later_scheduler_keeps_its_words_and_quotas_still_hold() {
    let table = Table::new();
    table.file().write_all_at(&to_bytes(&[3]), 16).unwrap();
    let [first, second] = ["a", "a"].map(|name| table.join(name, "MEMORY=1000M"));
    first.reserve(Bytes::mib(600)).unwrap();
    assert!(second.reserve(Bytes::mib(600)).is_err());
    second.note_refusal(REFUSAL);
    let slot = second.scheduler_slot(None);
    slot.store(Word::Lease, 1);
    second.upkeep().unwrap();
    table.grant("b", "");
    assert!(!slot.is_shared() && slot.peers().is_empty());
    assert_eq!(table.words(16, 1), [3]);
    assert!(table.words(SCHEDULE_AT, (FILE_BYTES - SCHEDULE_AT) / 8).iter().all(|&word| word == 0));
}
