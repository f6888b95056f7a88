//! Free address ranges, handed out by best fit.

use std::collections::{BTreeMap, BTreeSet};

pub struct Gaps {
    /// Each gap's length by its start, and the same gaps by length.
    by_start: BTreeMap<u64, u64>,
    by_length: BTreeSet<(u64, u64)>,
    /// Gaps don't join across multiples of this, so no block straddles one.
    boundary: u64,
}

impl Gaps {
    pub fn new(boundary: u64) -> Self {
        Self { by_start: BTreeMap::new(), by_length: BTreeSet::new(), boundary }
    }

    pub fn take(&mut self, bytes: u64) -> Option<u64> {
        let &(length, start) = self.by_length.range((bytes, 0)..).next()?;
        self.remove(start);
        if length > bytes {
            self.insert(start + bytes, length - bytes);
        }
        Some(start)
    }

    /// Frees a range, and returns the length of the gap that it is now part of.
    pub fn give(&mut self, mut start: u64, bytes: u64) -> u64 {
        let mut end = start + bytes;
        if !end.is_multiple_of(self.boundary) {
            end += self.remove(end).unwrap_or(0);
        }
        if let Some((&before, &length)) = self.by_start.range(..start).next_back()
            && before + length == start
            && !start.is_multiple_of(self.boundary)
        {
            self.remove(before);
            start = before;
        }
        self.insert(start, end - start);
        end - start
    }

    /// Withdraws the gap that starts here, and returns its length.
    pub fn remove(&mut self, start: u64) -> Option<u64> {
        let length = self.by_start.remove(&start)?;
        self.by_length.remove(&(length, start));
        Some(length)
    }

    fn insert(&mut self, start: u64, length: u64) {
        self.by_start.insert(start, length);
        self.by_length.insert((length, start));
    }
}
