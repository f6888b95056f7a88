//! The grants file: a header and fixed-size records of little-endian words, replaced whole.

use crate::encoding::{
    LIMITS_WORDS, NAME_WORDS, decode_limits, decode_name, encode_limits, encode_name,
};
use crate::error::{Cause, Error};
use crate::folder::{Folder, open};
use crate::live::Live;
use gpufrac_policy::{Bytes, GpuUuid, Grant, Grants};
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// A tenant counts once for each GPU that it is granted.
pub const MAX_GRANTS: usize = 16_384;

const MAGIC: u64 = u64::from_le_bytes(*b"gpufracG");
/// Rises only when older readers would misread the file. New fields go in the spare words.
const VERSION: u64 = 1;

/// The header is a record too: magic, version, number of grants, reserve.
const RECORD_WORDS: usize = 32;
const RECORD_BYTES: usize = RECORD_WORDS * 8;
type Record = [u64; RECORD_WORDS];

const GPU_AT: usize = 0;
const OWNER_AT: usize = 2;
const LIMITS_AT: usize = 8;
const NAME_AT: usize = LIMITS_AT + LIMITS_WORDS;
const ANY_OWNER: u64 = u64::MAX;

fn words_at<const N: usize>(record: &Record, start: usize) -> [u64; N] {
    std::array::from_fn(|index| record[start + index])
}

fn encode(grant: &Grant) -> Record {
    let mut record = [0; RECORD_WORDS];
    for (index, half) in grant.gpu.0.as_chunks().0.iter().enumerate() {
        record[GPU_AT + index] = u64::from_le_bytes(*half);
    }
    record[OWNER_AT] = grant.owner_uid.map_or(ANY_OWNER, u64::from);
    record[LIMITS_AT..][..LIMITS_WORDS].copy_from_slice(&encode_limits(&grant.limits));
    record[NAME_AT..][..NAME_WORDS].copy_from_slice(&encode_name(&grant.name));
    record
}

fn decode(record: &Record) -> Grant {
    let gpu = u128::from(record[GPU_AT]) | u128::from(record[GPU_AT + 1]) << 64;
    Grant {
        name: decode_name(words_at(record, NAME_AT)),
        gpu: GpuUuid(gpu.to_le_bytes()),
        owner_uid: record[OWNER_AT].try_into().ok(),
        limits: decode_limits(words_at(record, LIMITS_AT)),
    }
}

impl Folder {
    pub(crate) fn grants_path(&self) -> PathBuf {
        self.path().join("grants")
    }

    /// Replaces every grant, and tells running shims to read them again.
    pub fn publish_grants(&self, grants: &Grants) -> Result<(), Error> {
        let path = self.grants_path();
        if grants.entries.len() > MAX_GRANTS {
            return Err(Cause::TooManyGrants.at(&path));
        }
        self.create()?;
        let mut header = [0; RECORD_WORDS];
        header[..4].copy_from_slice(&[
            MAGIC,
            VERSION,
            grants.entries.len() as u64,
            grants.reserve.0,
        ]);
        let records = [header].into_iter().chain(grants.entries.iter().map(encode));
        let bytes: Vec<u8> = records.flatten().flat_map(u64::to_le_bytes).collect();
        self.stage(&mut &bytes[..], 0o644, |staged| fs::rename(staged, &path))
            .map_err(|error| Cause::Io(error).at(&path))?;
        // A shim whose file can't be told still finds the new grants at its next upkeep.
        for live in self.gpus()?.into_iter().filter_map(|gpu| Live::open(self, gpu, true).ok()?) {
            live.announce_change();
            live.ring_all();
        }
        Ok(())
    }

    /// `None` if no daemon has published here. Only root and the folder's owner can grant, so a
    /// file that anyone else wrote, or could write, is passed over.
    pub fn grants(&self) -> Result<Option<Grants>, Error> {
        self.check()?;
        self.read_grants().map_err(|cause| cause.at(&self.grants_path()))
    }

    fn read_grants(&self) -> Result<Option<Grants>, Cause> {
        let path = self.grants_path();
        let file = open(&path, false);
        // A forgery that can't be opened is passed over too, or anyone could stop every tenant.
        let found = match file.as_ref().map_or_else(|_| path.symlink_metadata(), File::metadata) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            found => found?,
        };
        let is_trusted = found.uid() == 0 || found.uid() == fs::metadata(self.path())?.uid();
        if !is_trusted || found.mode() & 0o022 != 0 {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        // The first grants may have been published just after we tried to open them.
        let file = match file {
            Err(error) if error.kind() == ErrorKind::NotFound => return self.read_grants(),
            file => file?,
        };
        file.take(((MAX_GRANTS + 1) * RECORD_BYTES) as u64).read_to_end(&mut bytes)?;
        let mut records = bytes.as_chunks::<RECORD_BYTES>().0.iter().map(|bytes| -> Record {
            std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
        });
        match words_at(&records.next().ok_or(Cause::Damaged)?, 0) {
            [MAGIC, VERSION, count, reserve] if count == records.len() as u64 => {
                let entries = records.map(|record| decode(&record)).collect();
                Ok(Some(Grants { reserve: Bytes(reserve), entries }))
            }
            [MAGIC, version, ..] if version > VERSION => Err(Cause::Newer),
            _ => Err(Cause::Damaged),
        }
    }
}
