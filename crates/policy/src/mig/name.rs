//! Profile names, such as `1g.10gb+me` and `2c.3g.71gb`.

use crate::Expected;
use std::fmt;
use std::str::FromStr;

/// Engines that a profile has more or fewer of than its plain namesake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variant {
    Plain,
    Media,
    AllMedia,
    NoMedia,
    Graphics,
}

impl Variant {
    const ALL: [Self; 5] =
        [Self::Plain, Self::Media, Self::AllMedia, Self::NoMedia, Self::Graphics];

    fn suffix(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Media => "+me",
            Self::AllMedia => "+me.all",
            Self::NoMedia => "-me",
            Self::Graphics => "+gfx",
        }
    }
}

/// Names a MIG device: a compute instance, and the GPU instance that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProfileName {
    /// Compute slices of the GPU instance.
    pub slices: u8,
    /// The nominal size. The real one is a little less.
    pub gigabytes: u16,
    pub variant: Variant,
    /// How many of the slices the compute instance takes.
    pub width: u8,
}

impl ProfileName {
    /// The name of the GPU instance, and of a device that fills it.
    #[must_use]
    pub const fn whole(self) -> Self {
        self.with_width(self.slices)
    }

    #[must_use]
    pub const fn with_width(self, width: u8) -> Self {
        Self { width, ..self }
    }

    pub const fn is_whole(self) -> bool {
        self.width == self.slices
    }
}

impl FromStr for ProfileName {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        const MAX_SLICES: u8 = 8;
        let parse = || {
            let text = text.trim().to_ascii_lowercase();
            let (sizes, suffix) = text.split_once("gb")?;
            let variant = Variant::ALL.into_iter().find(|variant| variant.suffix() == suffix)?;
            let (slices, gigabytes) = sizes.split_once("g.").filter(|_| !sizes.contains('+'))?;
            let (width, slices) = slices.split_once("c.").unwrap_or((slices, slices));
            let (width, slices) = (width.parse().ok()?, slices.parse().ok()?);
            let gigabytes = gigabytes.parse().ok()?;
            ((1..=slices).contains(&width) && slices <= MAX_SLICES && gigabytes > 0)
                .then_some(Self { slices, gigabytes, variant, width })
        };
        parse().ok_or(Expected("a MIG profile such as 1g.10gb, 1g.10gb+me or 2c.3g.40gb"))
    }
}

impl fmt::Display for ProfileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { slices, gigabytes, variant, width } = *self;
        let part = if self.is_whole() { String::new() } else { format!("{width}c.") };
        f.pad(&format!("{part}{slices}g.{gigabytes}gb{}", variant.suffix()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_and_print_back() {
        for text in ["1g.10gb", "1g.10gb+me", "1g.24gb+me.all", "2g.48gb-me", "2c.3g.71gb"] {
            assert_eq!(text.parse::<ProfileName>().unwrap().to_string(), text);
        }
        assert_eq!(" 3C.3G.40GB ".parse::<ProfileName>().unwrap().to_string(), "3g.40gb");
    }

    #[test]
    fn impossible_names_are_refused() {
        for text in ["", "1g", "10gb", "0g.5gb", "1g.0gb", "9g.5gb", "4c.3g.40gb", "0c.3g.40gb"] {
            assert!(text.parse::<ProfileName>().is_err(), "{text}");
        }
        for text in ["1g.10gb+x", "+1g.10gb", "1g.10", "1g.99999gb", "1g.10gbé"] {
            assert!(text.parse::<ProfileName>().is_err(), "{text}");
        }
    }
}
