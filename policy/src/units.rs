//! Amounts of memory and parts of a GPU, and the ways people write them.

use std::fmt;
use std::str::FromStr;

/// A value was refused. Holds the forms that would have been accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected(pub &'static str);

impl fmt::Display for Expected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expected {}", self.0)
    }
}

impl std::error::Error for Expected {}

/// An unsigned decimal as numerator and denominator, so that `0.1` is exact.
fn decimal(text: &str) -> Option<(u128, u128)> {
    /// Further places are below every unit here, and would overflow the products.
    const PLACES: usize = 12;
    let text = text.trim();
    let (whole, places) = text.split_once('.').unwrap_or((text, ""));
    if !whole.bytes().chain(places.bytes()).all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let places = &places[..places.len().min(PLACES)];
    let numerator = format!("{whole}{places}").parse().ok()?;
    Some((numerator, 10u128.pow(u32::try_from(places.len()).ok()?)))
}

/// A part of a GPU, from none to all of it, in billionths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share(u32);

impl Share {
    pub const NONE: Self = Self(0);
    pub const WHOLE: Self = Self(1_000_000_000);

    /// More than the whole becomes the whole.
    pub const fn from_billionths(billionths: u32) -> Self {
        if billionths < Self::WHOLE.0 { Self(billionths) } else { Self::WHOLE }
    }

    pub const fn billionths(self) -> u32 {
        self.0
    }

    pub fn as_f64(self) -> f64 {
        f64::from(self.0) / f64::from(Self::WHOLE.0)
    }

    /// This part of `amount`, rounded down, so that parts that total 1 always fit.
    pub fn of(self, amount: u64) -> u64 {
        let part = u128::from(amount) * u128::from(self.0) / u128::from(Self::WHOLE.0);
        u64::try_from(part).unwrap_or(amount)
    }

    /// The amount of which `part` is this part.
    pub fn whole_of(self, part: u64) -> u64 {
        let whole = u128::from(part) * u128::from(Self::WHOLE.0) / u128::from(self.0.max(1));
        u64::try_from(whole).unwrap_or(u64::MAX)
    }

    /// `part` over `whole`, at most 1.
    pub fn ratio(part: u64, whole: u64) -> Self {
        let billionths = u128::from(part) * u128::from(Self::WHOLE.0) / u128::from(whole.max(1));
        Self::from_billionths(billionths.try_into().unwrap_or(u32::MAX))
    }
}

impl FromStr for Share {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let parse = || {
            let text = text.trim();
            let (part, total) = match text.strip_suffix('%') {
                Some(percent) => (percent, "100"),
                None => text.split_once('/').unwrap_or((text, "1")),
            };
            let (part, total) = (decimal(part)?, decimal(total)?);
            let (above, below) = (part.0.checked_mul(total.1)?, total.0.checked_mul(part.1)?);
            let billionths = above.checked_mul(Self::WHOLE.0.into())?.checked_div(below)?;
            (billionths > 0 && above <= below).then_some(Self(billionths.try_into().ok()?))
        };
        parse().ok_or(Expected("a fraction above 0 and at most 1, such as 0.2, 20% or 4/20"))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_f64().fmt(f)
    }
}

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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
            let (shift, least) = match unit {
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
            (bytes >= least).then_some(Self::Bytes(bytes))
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

/// A compute share, or none and no metering either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Compute {
    Share(Share),
    Off,
}

impl FromStr for Compute {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        if text.trim().eq_ignore_ascii_case("off") {
            return Ok(Self::Off);
        }
        text.parse().map(Self::Share).map_err(|_| {
            Expected("a fraction above 0 and at most 1, such as 0.2, 20% or 4/20, or off")
        })
    }
}

impl fmt::Display for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Share(share) => share.fmt(f),
            Self::Off => f.pad("off"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn fractions_read_in_every_form() {
        for text in
            ["0.2", ".2", " 20% ", "20 %", "4/20", "4 / 20", "0.5/2.5", "0.20000000000000001"]
        {
            assert_eq!(text.parse(), Ok(Share(200_000_000)), "{text}");
        }
        assert_eq!("1".parse(), Ok(Share::WHOLE));
    }

    #[test]
    fn fractions_outside_the_range_are_refused() {
        let texts = ["", ".", "0", "0%", "1.01", "20", "101%", "-0.2", "+0.2", "1/0", "0/0", "nan"];
        for text in texts.into_iter().chain(["0,2", "1e-1", "0.0000000001", "1.0000000001"]) {
            assert!(text.parse::<Share>().is_err(), "{text}");
        }
    }

    #[test]
    fn every_size_suffix_is_a_power_of_1024() {
        for text in ["4GiB", "4Gi", "4G", "4096m", " 4 gb ", "4294967296", "4194304K"] {
            assert_eq!(text.parse(), Ok(Memory::Bytes(Bytes(4 << 30))), "{text}");
        }
        assert_eq!("1.5 gb".parse(), Ok(Memory::Bytes(Bytes::mib(1536))));
        for text in ["25%", "0.25", "1/4"] {
            assert_eq!(text.parse(), Ok(Memory::Part(Share(250_000_000))), "{text}");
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
        fn equal_parts_always_fit(parts in 1u64..200, card: u64) {
            let part: Share = format!("1/{parts}").parse()?;
            prop_assert!(u128::from(part.of(card)) * u128::from(parts) <= u128::from(card));
        }

        #[test]
        fn printed_quotas_read_back(bytes in prop_oneof![1u64..1 << 21, 1u64..], part in 1u32..) {
            for quota in [Memory::Bytes(Bytes(bytes)), Memory::Part(Share::from_billionths(part))] {
                prop_assert_eq!(quota.to_string().parse(), Ok(quota));
            }
        }
    }
}
