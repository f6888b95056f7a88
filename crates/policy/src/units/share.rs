//! Parts of a GPU.

use super::{Expected, decimal};
use std::fmt;
use std::str::FromStr;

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

    proptest! {
        #[test]
        fn equal_parts_always_fit(parts in 1u64..200, card: u64) {
            let part: Share = format!("1/{parts}").parse()?;
            prop_assert!(u128::from(part.of(card)) * u128::from(parts) <= u128::from(card));
        }
    }
}
