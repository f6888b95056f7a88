//! Names and limits as fixed runs of 64-bit words, for slots and grants alike.

use gpufrac_policy::{
    Bytes, Compute, Limits, Mode, Priority, Share, Source, Sourced, Swap, TenantName,
};

pub(crate) const NAME_WORDS: usize = TenantName::MAX_BYTES / 8;
pub(crate) const LIMITS_WORDS: usize = 7;
/// How many of those a slot keeps of its fallback.
pub(crate) const SET_WORDS: usize = 6;

/// A limit's top byte is 0 if it is unset, else 1 + its source. The rest is its value.
const SOURCE_SHIFT: u32 = 56;
const MAX_VALUE: u64 = (1 << SOURCE_SHIFT) - 1;

pub(crate) fn encode_name(name: &TenantName) -> [u64; NAME_WORDS] {
    let mut bytes = [0; TenantName::MAX_BYTES];
    bytes[..name.as_str().len()].copy_from_slice(name.as_str().as_bytes());
    std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
}

pub(crate) fn decode_name(words: [u64; NAME_WORDS]) -> TenantName {
    let bytes = words.map(u64::to_le_bytes);
    // Most names fill few words, and a large machine decodes thousands.
    let used = words.iter().rposition(|word| *word != 0).map_or(0, |last| last + 1);
    TenantName::lossy(String::from_utf8_lossy(bytes[..used].as_flattened()).trim_end_matches('\0'))
}

fn encode<T>(limit: Option<Sourced<T>>, value: impl Fn(T) -> u64) -> u64 {
    limit.map_or(0, |set| (set.source as u64 + 1) << SOURCE_SHIFT | value(set.value).min(MAX_VALUE))
}

fn decode<T>(word: u64, value: impl Fn(u64) -> Option<T>) -> Option<Sourced<T>> {
    let source = nth(Source::ALL, (word >> SOURCE_SHIFT).checked_sub(1)?)?;
    Some(Sourced::new(value(word & MAX_VALUE)?, source))
}

pub(crate) fn nth<T: Copy>(all: &[T], index: u64) -> Option<T> {
    all.get(usize::try_from(index).ok()?).copied()
}

fn share(billionths: u64) -> Option<Share> {
    u32::try_from(billionths).ok().filter(|&value| value > 0).map(Share::from_billionths)
}

pub(crate) fn encode_limits(limits: &Limits) -> [u64; LIMITS_WORDS] {
    [
        encode(limits.memory_bytes, |bytes| bytes.0),
        encode(limits.memory_part, |part| part.billionths().into()),
        encode(limits.compute, |compute| match compute {
            Compute::Share(share) => share.billionths().into(),
            Compute::Off => MAX_VALUE,
        }),
        encode(limits.compute_limit, |limit| limit.billionths().into()),
        encode(limits.priority, |priority| priority as u64),
        encode(limits.mode, |mode| mode as u64),
        encode(limits.swap, |swap| swap as u64),
    ]
}

pub(crate) fn decode_limits(words: [u64; LIMITS_WORDS]) -> Limits {
    Limits {
        memory_bytes: decode(words[0], |bytes| Some(Bytes(bytes))),
        memory_part: decode(words[1], share),
        compute: decode(words[2], |value| match value {
            MAX_VALUE => Some(Compute::Off),
            billionths => share(billionths).map(Compute::Share),
        }),
        compute_limit: decode(words[3], share),
        priority: decode(words[4], |index| nth(Priority::ALL, index)),
        mode: decode(words[5], |index| nth(Mode::ALL, index)),
        swap: decode(words[6], |index| nth(Swap::ALL, index)),
    }
}
