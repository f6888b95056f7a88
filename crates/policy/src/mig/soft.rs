//! Soft profiles: the memory and compute of a MIG size, as limits on any GPU.

use super::{Model, ProfileName, Variant};
use crate::{Bytes, Expected, Share};
use std::fmt;
use std::str::FromStr;

/// A profile as a setting: `1g.10gb`, or `A100-80:1g.10gb` for that model's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    pub model: Option<&'static Model>,
    pub name: ProfileName,
}

/// What a profile amounts to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    pub memory: Bytes,
    pub compute: Share,
}

impl Profile {
    /// Its amounts on a card of this model, if that is a known one. A bare name that the card
    /// lacks stands for its nominal size and sevenths.
    pub fn on(self, card: Option<&Model>) -> Slice {
        self.model.or(card).and_then(|model| model.slice(self.name)).unwrap_or(Slice {
            memory: Bytes(u64::from(self.name.gigabytes) << 30),
            compute: Share::ratio(self.name.width.into(), 7),
        })
    }
}

impl Model {
    /// The memory of a device of this name, and its part of the multiprocessors that MIG offers.
    pub fn slice(&self, name: ProfileName) -> Option<Slice> {
        let (profile, whole) = (self.profile(name)?, self.profiles.last()?);
        let part = u64::from(profile.multiprocessors) * u64::from(name.width);
        let all = u64::from(whole.multiprocessors) * u64::from(name.slices);
        Some(Slice { memory: profile.memory, compute: Share::ratio(part, all) })
    }

    /// The smallest profile with at least this memory and this part of the compute.
    pub fn smallest_profile(&self, memory: Bytes, compute: Share) -> Option<ProfileName> {
        let names = self.profiles.iter().map(|profile| profile.name);
        names.filter(|name| name.variant == Variant::Plain).find(|name| {
            self.slice(*name).is_some_and(|has| has.memory >= memory && has.compute >= compute)
        })
    }
}

impl FromStr for Profile {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let Some((model, name)) = text.split_once(':') else {
            return Ok(Self { model: None, name: text.parse()? });
        };
        let (model, name) = (Model::named(model)?, name.parse()?);
        model.profile(name).map(|_| Self { model: Some(model), name }).ok_or(Expected(
            "a profile that this model has; `gpufrac mig profiles --model MODEL` lists them",
        ))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.model {
            Some(model) => f.pad(&format!("{}:{}", model.name, self.name)),
            None => self.name.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(profile: &str, card: &str) -> (u64, Share) {
        let slice = profile.parse::<Profile>().unwrap().on(Model::named(card).ok());
        (slice.memory.0 >> 20, slice.compute)
    }

    #[test]
    fn a_bare_name_is_the_cards_own_or_else_nominal() {
        assert_eq!(on("1g.10gb", "A100-80"), (9728, Share::ratio(1, 7)));
        assert_eq!(on("1g.10gb", "H100"), (9984, Share::ratio(16, 132)));
        assert_eq!(on("2g.12gb", "A30"), (11_968, Share::ratio(1, 2)));
        assert_eq!(on("2c.3g.71gb", "H200"), (71_168, Share::ratio(40, 132)));
        assert_eq!(on("1g.10gb", "H200"), (10_240, Share::ratio(1, 7)));
        assert_eq!(on("2c.3g.71gb", "T4"), (71 << 10, Share::ratio(2, 7)));
    }

    #[test]
    fn a_named_model_holds_on_any_card() {
        assert_eq!(on("a100-80:1g.10gb", "H100"), (9728, Share::ratio(1, 7)));
        for text in ["A100:1g.10gb", "A30:1g.10gb", "T4:1g.10gb", "A30:3c.4g.24gb", ":1g.6gb"] {
            assert!(text.parse::<Profile>().is_err(), "{text}");
        }
    }

    #[test]
    fn cards_are_known_by_family_and_size() {
        let model = |name, mib| Model::of_card(name, Bytes::mib(mib)).map(|model| model.name);
        assert_eq!(model("NVIDIA A100-SXM4-40GB", 40_339), Some("A100-40"));
        assert_eq!(model("NVIDIA A100 80GB PCIe", 81_920), Some("A100-80"));
        assert_eq!(model("NVIDIA H100 80GB HBM3", 81_079), Some("H100-80"));
        assert_eq!(model("NVIDIA H100 NVL", 95_830), None);
        assert_eq!(model("NVIDIA RTX A3000", 24_576), None);
    }

    #[test]
    fn the_smallest_profile_that_fits_is_named() {
        let model = Model::named("H100").unwrap();
        let smallest = |mib, percent| {
            let name = model.smallest_profile(Bytes::mib(mib), Share::ratio(percent, 100));
            name.map(|name| name.to_string())
        };
        assert_eq!(smallest(9984, 0).as_deref(), Some("1g.10gb"));
        assert_eq!(smallest(9985, 0).as_deref(), Some("1g.20gb"));
        assert_eq!(smallest(100, 30).as_deref(), Some("3g.40gb"));
        assert_eq!(smallest(90_000, 0), None);
    }
}
