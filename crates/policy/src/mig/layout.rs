//! How one card is cut up, and the steps from one such layout to another.

use super::{GpuProfile, ProfileName};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

/// How many devices of each name.
pub type Counts = BTreeMap<ProfileName, u32>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub is_enabled: bool,
    /// In the order of their starts.
    pub instances: Vec<Instance>,
}

/// A GPU instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub profile: GpuProfile,
    /// Its first memory slice.
    pub start: u32,
    /// In the order of their starts.
    pub parts: Vec<Part>,
}

/// A compute instance, on some of its GPU instance's compute slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part {
    pub start: u32,
    pub width: u8,
}

/// A device, and where it is on its card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub instance_start: u32,
    pub part_start: u32,
    pub name: ProfileName,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    DestroyDevice(Place),
    DestroyInstance(GpuProfile, u32),
    SetMode(bool),
    CreateInstance(GpuProfile, u32),
    CreateDevice(Place),
}

impl Part {
    pub fn slices(self) -> Range<u32> {
        self.start..self.start + u32::from(self.width)
    }
}

impl Instance {
    pub fn slices(&self) -> Range<u32> {
        self.start..self.start + self.profile.span
    }

    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.parts.iter().map(|part| Place {
            instance_start: self.start,
            part_start: part.start,
            name: self.profile.name.with_width(part.width),
        })
    }
}

impl Layout {
    /// MIG on or off, with no instances.
    pub const fn bare(is_enabled: bool) -> Self {
        Self { is_enabled, instances: Vec::new() }
    }

    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.instances.iter().flat_map(Instance::places)
    }

    pub fn has(&self, place: Place) -> bool {
        self.places().any(|own| own == place)
    }

    pub fn has_instance(&self, other: &Instance) -> bool {
        let is_same =
            |own: &Instance| (own.start, own.profile.name) == (other.start, other.profile.name);
        self.instances.iter().any(is_same)
    }

    pub fn counts(&self) -> Counts {
        count(self.places().map(|place| place.name))
    }

    /// Without this device. Its GPU instance stays.
    pub fn remove(&mut self, place: Place) {
        for instance in self.instances.iter_mut().filter(|it| it.start == place.instance_start) {
            instance.parts.retain(|part| part.start != place.part_start);
        }
    }

    pub fn sort(&mut self) {
        self.instances.sort_by_key(|instance| instance.start);
        self.instances.iter_mut().for_each(|instance| instance.parts.sort());
    }

    /// In an order that the driver accepts. What both layouts have is left alone.
    pub fn steps_to(&self, target: &Self) -> Vec<Step> {
        let gone = self.instances.iter().filter(|instance| !target.has_instance(instance));
        let new = target.instances.iter().filter(|instance| !self.has_instance(instance));
        let mode = (self.is_enabled != target.is_enabled).then_some(target.is_enabled);
        (self.places().filter(|place| !target.has(*place)).map(Step::DestroyDevice))
            .chain(gone.map(|instance| Step::DestroyInstance(instance.profile, instance.start)))
            .chain(mode.map(Step::SetMode))
            .chain(new.map(|instance| Step::CreateInstance(instance.profile, instance.start)))
            .chain(target.places().filter(|place| !self.has(*place)).map(Step::CreateDevice))
            .collect()
    }
}

pub fn count(names: impl IntoIterator<Item = ProfileName>) -> Counts {
    let mut counts = Counts::new();
    names.into_iter().for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, kind, name, start) = match *self {
            Self::SetMode(true) => return f.write_str("turn MIG on"),
            Self::SetMode(false) => return f.write_str("turn MIG off"),
            Self::DestroyDevice(at) => ("destroy", "compute", at.name, at.instance_start),
            Self::CreateDevice(at) => ("create", "compute", at.name, at.instance_start),
            Self::DestroyInstance(profile, start) => ("destroy", "GPU", profile.name, start),
            Self::CreateInstance(profile, start) => ("create", "GPU", profile.name, start),
        };
        write!(f, "{verb} {kind} instance {name} at slice {start}")
    }
}
