//! Amounts of memory.

use super::{Expected, Share, decimal};
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    #[must_use]
    pub const fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    #[must_use]
    pub const fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl std::iter::Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self(0), Self::saturating_add)
    }
}

/// For people: at most two decimal places of the largest unit that fits.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        let (shift, unit) =
            units.into_iter().find(|(shift, _)| self.0 >> shift > 0).unwrap_or((0, "B"));
        let count = (self.0 as f64 / (1u64 << shift) as f64 * 100.0).round() / 100.0;
        f.pad(&format!("{count} {unit}"))
    }
}

/// A memory quota, before the card's size is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Memory {
    Bytes(Bytes),
    Part(Share),
}

impl Memory {
    pub fn of(self, card: Bytes) -> Bytes {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Part(part) => Bytes(part.of(card.0)),
        }
    }
}

impl FromStr for Memory {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let parse = || {
            let text = text.trim().to_ascii_lowercase();
            let (number, unit) =
                text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
            let (shift, min) = match unit {
                // A small bare number is more likely a forgotten unit than a quota.
                "" | "b" => (0, Bytes::mib(1)),
                "k" | "ki" | "kb" | "kib" => (10, Bytes(1)),
                "m" | "mi" | "mb" | "mib" => (20, Bytes(1)),
                "g" | "gi" | "gb" | "gib" => (30, Bytes(1)),
                "t" | "ti" | "tb" | "tib" => (40, Bytes(1)),
                _ => return None,
            };
            let (above, below) = decimal(number)?;
            let bytes = Bytes((above.checked_mul(1 << shift)? / below).try_into().ok()?);
            (bytes >= min).then_some(Self::Bytes(bytes))
        };
        text.parse().ok().map(Self::Part).or_else(parse).ok_or(Expected(
            "a size such as 4GiB or 4096m, a part of the card such as 25% or 0.25, \
             or at least 1048576 bytes",
        ))
    }
}

/// Exact, and in a form that parses back.
impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Part(part) => part.fmt(f),
            Self::Bytes(bytes) if *bytes >= Bytes::mib(1) => bytes.0.fmt(f),
            Self::Bytes(bytes) => write!(f, "{}KiB", bytes.0 as f64 / 1024.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn every_size_suffix_is_a_power_of_1024() {
        for text in ["4GiB", "4Gi", "4G", "4096m", " 4 gb ", "4294967296", "4194304K"] {
            assert_eq!(text.parse(), Ok(Memory::Bytes(Bytes(4 << 30))), "{text}");
        }
        assert_eq!("1.5 gb".parse(), Ok(Memory::Bytes(Bytes::mib(1536))));
        for text in ["25%", "0.25", "1/4"] {
            assert_eq!(text.parse(), Ok(Memory::Part(Share::ratio(1, 4))), "{text}");
        }
    }

    #[test]
    fn sizes_that_cannot_be_meant_are_refused() {
        for text in ["4096", "1.5", "0", "0G", "G", "4GiBs", "4 G B", "-1G", "99999999999T", "4é"]
        {
            assert!(text.parse::<Memory>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_for_people() {
        let printed = [0, 512, 1536 << 20, 4 << 30].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(printed, ["0 B", "512 B", "1.5 GiB", "4 GiB"]);
    }

    proptest! {
        #[test]
        fn printed_quotas_read_back(bytes in prop_oneof![1u64..1 << 21, 1u64..], part in 1u32..) {
            for quota in [Memory::Bytes(Bytes(bytes)), Memory::Part(Share::from_billionths(part))] {
                prop_assert_eq!(quota.to_string().parse(), Ok(quota));
            }
        }
    }
}
