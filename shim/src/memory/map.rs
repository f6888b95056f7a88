//! A hash map for addresses and handles. The driver chooses them, so one multiplication will do.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasherDefault, Hasher};

pub type Map<Value, Key = u64> = HashMap<Key, Value, BuildHasherDefault<AddressHasher>>;
pub type Set = HashSet<u64, BuildHasherDefault<AddressHasher>>;

/// Spreads aligned numbers over all 64 bits.
#[inline]
pub fn scatter(key: u64) -> u64 {
    let product = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}

#[derive(Default)]
pub struct AddressHasher(u64);

impl Hasher for AddressHasher {
    #[inline]
    fn write_u64(&mut self, key: u64) {
        self.0 = scatter(self.0 ^ key);
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

/// A block's size in the 512-byte units that the driver rounds to. Half the size of a byte count,
/// which keeps the record of a block to 16 bytes.
#[derive(Clone, Copy)]
pub struct Units(u32);

impl Units {
    const BYTES: u64 = 512;

    #[inline]
    pub fn holding(bytes: u64) -> Self {
        Self(bytes.div_ceil(Self::BYTES).try_into().unwrap_or(u32::MAX))
    }

    #[inline]
    pub fn bytes(self) -> u64 {
        u64::from(self.0) * Self::BYTES
    }
}
