//! The grants files: a header and fixed-size records of little-endian words, replaced whole. The
//! daemon writes one and Slurm's hooks another, so that neither needs the other. Readers get both.
//!
//! Before the grants comes a record for each MIG compute instance that has siblings. A shim that
//! doesn't know these reads them as grants on no GPU and for no user, and so passes them over.

use crate::encoding::{
    LIMITS_WORDS, NAME_WORDS, decode_limits, decode_name, encode_limits, encode_name,
};
use crate::error::{Cause, Error};
use crate::folder::{Folder, open};
use crate::live::Live;
use gpufrac_policy::{Bytes, Declaration, GpuUuid, Grant, Grants, TenantName};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A tenant counts once for each GPU that it is granted.
pub const MAX_GRANTS: usize = 16_384;

pub const DAEMON_GRANTS: &str = "grants";
pub const SLURM_GRANTS: &str = "slurm-grants";

const MAGIC: u64 = u64::from_le_bytes(*b"gpufracG");
/// Rises only when older readers would misread the file. New fields go in the spare words.
const VERSION: u64 = 1;

/// The header is a record too: magic, version, number of other records, reserve.
const RECORD_WORDS: usize = 32;
const RECORD_BYTES: usize = RECORD_WORDS * 8;
type Record = [u64; RECORD_WORDS];
/// Whether to keep a grant, given the sets of siblings by number.
type Filter<'a> = &'a dyn Fn(&Record, &BTreeMap<u64, Vec<GpuUuid>>) -> bool;

const GPU_AT: usize = 0;
const OWNER_AT: usize = 2;
/// These three are a sibling's: [`SIBLING`], the number of its set, and its UUID.
const KIND_AT: usize = 3;
const SET_AT: usize = 4;
const DEVICE_AT: usize = 5;
const LIMITS_AT: usize = 8;
const NAME_AT: usize = 16;
const ANY_OWNER: u64 = u64::MAX;
/// The kernel gives no process this ID.
const NO_OWNER: u64 = u32::MAX as u64;
const SIBLING: u64 = u64::from_le_bytes(*b"sibling\0");

fn words_at<const N: usize>(record: &Record, start: usize) -> [u64; N] {
    std::array::from_fn(|index| record[start + index])
}

fn encode(grant: &Grant) -> Record {
    let mut record = [0; RECORD_WORDS];
    put_uuid(&mut record, GPU_AT, grant.gpu);
    record[OWNER_AT] = grant.owner_uid.map_or(ANY_OWNER, u64::from);
    record[LIMITS_AT..][..LIMITS_WORDS].copy_from_slice(&encode_limits(&grant.limits));
    record[NAME_AT..][..NAME_WORDS].copy_from_slice(&encode_name(&grant.name));
    record
}

fn encode_sibling(set: u64, device: GpuUuid) -> Record {
    let mut record = [0; RECORD_WORDS];
    (record[OWNER_AT], record[KIND_AT], record[SET_AT]) = (NO_OWNER, SIBLING, set);
    put_uuid(&mut record, DEVICE_AT, device);
    record
}

fn put_uuid(record: &mut Record, start: usize, uuid: GpuUuid) {
    for (index, half) in uuid.0.as_chunks().0.iter().enumerate() {
        record[start + index] = u64::from_le_bytes(*half);
    }
}

fn uuid_at(record: &Record, start: usize) -> GpuUuid {
    GpuUuid((u128::from(record[start]) | u128::from(record[start + 1]) << 64).to_le_bytes())
}

fn read_record(file: &mut impl Read) -> Result<Record, Cause> {
    let mut bytes = [[0; 8]; RECORD_WORDS];
    match file.read_exact(bytes.as_flattened_mut()) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(Cause::Damaged),
        read => Ok(read.map(|()| bytes.map(u64::from_le_bytes))?),
    }
}

fn decode(record: &Record) -> Grant {
    Grant {
        name: decode_name(words_at(record, NAME_AT)),
        gpu: uuid_at(record, GPU_AT),
        owner_uid: record[OWNER_AT].try_into().ok(),
        limits: decode_limits(words_at(record, LIMITS_AT)),
    }
}

fn may_cover(process: &Declaration) -> impl Fn(&Record) -> bool {
    let (name, owner) = (encode_name(&process.name), u64::from(process.owner_uid));
    let is_a_users = |record: &Record| {
        record[NAME_AT].to_le_bytes().starts_with(TenantName::USER_PREFIX.as_bytes())
    };
    move |record| {
        words_at(record, NAME_AT) == name || (record[OWNER_AT] == owner && is_a_users(record))
    }
}

/// The GPUs whose grants differ, with their siblings. `None` if the change affects every GPU.
fn changed_gpus(old: &Grants, new: &Grants) -> Option<Vec<GpuUuid>> {
    let mut by_gpu = BTreeMap::<_, [Vec<_>; 2]>::new();
    for (side, grants) in [old, new].into_iter().enumerate() {
        grants.entries.iter().for_each(|it| by_gpu.entry(it.gpu).or_default()[side].push(it));
    }
    let changed = by_gpu.into_iter().filter(|(_, [old, new])| old != new);
    let gpus = changed.flat_map(|(gpu, _)| new.siblings_of(gpu).chain([gpu]));
    (old.reserve == new.reserve && old.siblings == new.siblings).then(|| gpus.collect())
}

impl Folder {
    /// Replaces the daemon's grants, and tells the shims on the GPUs that this affects to read them again.
    pub fn publish_grants(&self, grants: &Grants) -> Result<(), Error> {
        self.publish(DAEMON_GRANTS, grants)
    }

    /// The same for those of Slurm's jobs.
    pub fn publish_allocations(&self, entries: Vec<Grant>) -> Result<(), Error> {
        self.publish(SLURM_GRANTS, &Grants { entries, ..Grants::default() })
    }

    fn publish(&self, file: &str, grants: &Grants) -> Result<(), Error> {
        let path = self.path().join(file);
        let sets = (0..).zip(&grants.siblings);
        let siblings = sets.flat_map(|(at, set)| set.iter().map(move |it| encode_sibling(at, *it)));
        let records: Vec<_> = siblings.chain(grants.entries.iter().map(encode)).collect();
        if records.len() > MAX_GRANTS {
            return Err(Cause::TooManyGrants.at(&path));
        }
        self.create()?;
        let changed =
            self.grants_in(file).ok().flatten().and_then(|old| changed_gpus(&old, grants));
        let mut header = [0; RECORD_WORDS];
        header[..4].copy_from_slice(&[MAGIC, VERSION, records.len() as u64, grants.reserve.0]);
        let records = [header].into_iter().chain(records);
        let bytes: Vec<u8> = records.flatten().flat_map(u64::to_le_bytes).collect();
        self.stage(&mut &bytes[..], 0o644, |staged| fs::rename(staged, &path))
            .map_err(|error| Cause::Io(error).at(&path))?;
        // A shim whose file can't be told still finds the new grants at its next upkeep.
        let gpus = changed.map_or_else(|| self.gpus(), Ok)?;
        for live in gpus.into_iter().filter_map(|gpu| Live::open(self, gpu, true).ok()?) {
            live.announce_change();
            live.wake_all();
            live.wake_swappers();
        }
        Ok(())
    }

    /// `None` if nobody has published here. Only root and the folder's owner can grant, so a
    /// file that anyone else wrote, or could write, is passed over.
    pub fn grants(&self) -> Result<Option<Grants>, Error> {
        self.grants_where(&|_, _| true)
    }

    /// Those of one of the two files.
    pub fn grants_in(&self, file: &str) -> Result<Option<Grants>, Error> {
        self.grants_in_where(file, &|_, _| true)
    }

    /// All grants, less those that are neither `process`'s nor on `gpu` or its siblings: a machine may
    /// have thousands.
    pub fn grants_concerning(
        &self,
        gpu: GpuUuid,
        process: &Declaration,
    ) -> Result<Option<Grants>, Error> {
        let is_its_own = may_cover(process);
        self.grants_where(&|record, siblings| {
            let on = uuid_at(record, GPU_AT);
            on == gpu
                || siblings.values().any(|set| set.contains(&gpu) && set.contains(&on))
                || is_its_own(record)
        })
    }

    /// Only those that may be `process`'s.
    pub fn grants_of(&self, process: &Declaration) -> Result<Option<Grants>, Error> {
        let is_its_own = may_cover(process);
        self.grants_where(&|record, _| is_its_own(record))
    }

    /// Whether anyone has published here. Fails if reading the grants would.
    pub fn check_grants(&self) -> Result<bool, Error> {
        Ok(self.grants_where(&|_, _| false)?.is_some())
    }

    fn grants_where(&self, keeps: Filter) -> Result<Option<Grants>, Error> {
        let mut grants = self.grants_in_where(DAEMON_GRANTS, keeps)?;
        if let Some(slurms) = self.grants_in(SLURM_GRANTS)? {
            grants.get_or_insert_default().add_allocations(slurms.entries);
        }
        Ok(grants)
    }

    fn grants_in_where(&self, file: &str, keeps: Filter) -> Result<Option<Grants>, Error> {
        self.check()?;
        let path = self.path().join(file);
        self.read_grants(&path, keeps).map_err(|cause| cause.at(&path))
    }

    fn read_grants(&self, path: &Path, keeps: Filter) -> Result<Option<Grants>, Cause> {
        let file = open(path, false);
        // A forgery that can't be opened is passed over too, or anyone could stop every tenant.
        let found = match file.as_ref().map_or_else(|_| path.symlink_metadata(), File::metadata) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            found => found?,
        };
        let is_trusted = found.uid() == 0 || found.uid() == fs::metadata(self.path())?.uid();
        if !is_trusted || found.mode() & 0o022 != 0 {
            return Ok(None);
        }
        // The first grants may have been published just after we tried to open them.
        let file = match file {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return self.read_grants(path, keeps);
            }
            file => file?,
        };
        let records = (found.len() / RECORD_BYTES as u64).min(MAX_GRANTS as u64 + 1);
        let mut file = BufReader::with_capacity(64 * RECORD_BYTES, file);
        match words_at(&read_record(&mut file)?, 0) {
            [MAGIC, VERSION, count, reserve] if Some(count) == records.checked_sub(1) => {
                let (mut entries, mut sets) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
                for _ in 0..count {
                    let record = read_record(&mut file)?;
                    if record[KIND_AT] == SIBLING {
                        sets.entry(record[SET_AT]).or_default().push(uuid_at(&record, DEVICE_AT));
                    } else if keeps(&record, &sets) {
                        entries.push(decode(&record));
                    }
                }
                let siblings = sets.into_values().collect();
                Ok(Some(Grants { reserve: Bytes(reserve), entries, siblings }))
            }
            [MAGIC, version, ..] if version > VERSION => Err(Cause::Newer),
            _ => Err(Cause::Damaged),
        }
    }
}
