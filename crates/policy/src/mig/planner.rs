//! Finding places for a set of devices.
//!
//! The driver places each instance as it comes, so a set that fits can fail in the wrong order.
//! A card has at most eight slices, so the planner simply tries every arrangement, and takes the
//! one that disturbs the least and wastes the least.

use super::{Counts, GpuProfile, Instance, Layout, Part, Place, ProfileName};
use std::cmp::Reverse;
use std::ops::Range;

/// More than any card holds.
const TOO_MANY: usize = 9;

/// A set of devices doesn't fit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlanError {
    pub reason: Reason,
    /// The card with as many of them as fit, largest first.
    pub closest: Layout,
    /// Those that then have no room.
    pub left_out: Counts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    NoSuchProfile(ProfileName),
    /// Even with nothing else on the card, or nothing but what has to stay.
    TooMany {
        name: ProfileName,
        asked: u32,
        fit: u32,
    },
    ComputeSlices {
        needed: u32,
        present: u32,
    },
    /// Each profile can start at some memory slices only.
    NoPlacement,
}

impl Layout {
    /// This layout with more devices. A name of width 0 stands for an empty GPU instance.
    pub fn adding(&self, profiles: &[GpuProfile], wanted: &Counts) -> Result<Self, PlanError> {
        Planner { profiles, fixed: self, current: self, busy: &[] }.plan(wanted)
    }

    /// A layout of exactly these devices that keeps as much of this one as it can, and `busy`
    /// devices above all.
    pub fn becoming(
        &self,
        profiles: &[GpuProfile],
        wanted: &Counts,
        busy: &[Place],
    ) -> Result<Self, PlanError> {
        Planner { profiles, fixed: &Self::bare(true), current: self, busy }.plan(wanted)
    }
}

struct Planner<'a> {
    profiles: &'a [GpuProfile],
    fixed: &'a Layout,
    current: &'a Layout,
    busy: &'a [Place],
}

impl Planner<'_> {
    fn plan(&self, wanted: &Counts) -> Result<Layout, PlanError> {
        let copies = |(name, count): (&ProfileName, &u32)| {
            std::iter::repeat_n(*name, (*count as usize).min(TOO_MANY))
        };
        let names: Vec<_> = wanted.iter().rev().flat_map(copies).collect();
        self.best(&names).ok_or_else(|| self.refusal(wanted, &names))
    }

    fn best(&self, names: &[ProfileName]) -> Option<Layout> {
        let mut best = None;
        self.search(self.fixed, names, None, &mut |layout| {
            let score = self.score(layout);
            if best.as_ref().is_none_or(|(to_beat, _)| score > *to_beat) {
                best = Some((score, layout.clone()));
            }
        });
        let (_, mut layout) = best?;
        layout.sort();
        Some(layout)
    }

    /// Among equals the first found wins, which packs small instances into the lowest slices.
    fn score(&self, layout: &Layout) -> impl Ord + use<> {
        let end = self.profiles.iter().map(|profile| profile.span).max().unwrap_or(0);
        // The last memory slice has no compute slice of its own, so covering it wastes none.
        let wasted = |instance: &Instance| {
            let spare = instance.profile.span.saturating_sub(instance.profile.name.slices.into());
            spare.saturating_sub((instance.slices().end == end).into())
        };
        (
            self.busy.iter().filter(|place| layout.has(**place)).count(),
            self.current.places().filter(|place| layout.has(*place)).count(),
            Reverse(layout.instances.len()),
            self.current.instances.iter().filter(|instance| layout.has_instance(instance)).count(),
            Reverse(layout.instances.iter().map(wasted).sum::<u32>()),
        )
    }

    /// Equal names are placed in rising order, `after` the last, so no arrangement is found twice.
    fn search(
        &self,
        layout: &Layout,
        names: &[ProfileName],
        after: Option<Place>,
        found: &mut dyn FnMut(&Layout),
    ) {
        let Some((&name, rest)) = names.split_first() else { return found(layout) };
        let Some(profile) = self.profile(name) else { return };
        for instance_start in profile.placements() {
            for part_start in part_starts(name) {
                let place = Place { instance_start, part_start, name };
                if after.is_none_or(|after| after.name != name || after < place)
                    && let Some(next) = with_device(layout, profile, place)
                {
                    self.search(&next, rest, Some(place), found);
                }
            }
        }
    }

    fn profile(&self, name: ProfileName) -> Option<&GpuProfile> {
        self.profiles.iter().find(|profile| profile.offers(name))
    }

    /// As many of `names` as fit, taken in order, and their layout.
    fn fit_in_order(&self, names: impl Iterator<Item = ProfileName>) -> (Vec<ProfileName>, Layout) {
        let (mut fitted, mut layout) = (Vec::new(), self.fixed.clone());
        for name in names {
            if let Some(fuller) = self.best(&[&fitted[..], &[name]].concat()) {
                fitted.push(name);
                layout = fuller;
            }
        }
        (fitted, layout)
    }

    fn refusal(&self, wanted: &Counts, names: &[ProfileName]) -> PlanError {
        let is_offered = |name: &ProfileName| self.profile(*name).is_some();
        let (fitted, closest) = self.fit_in_order(names.iter().copied().filter(is_offered));
        let mut left_out = wanted.clone();
        fitted.iter().for_each(|name| *left_out.entry(*name).or_default() -= 1);
        left_out.retain(|_, count| *count > 0);
        PlanError { reason: self.reason(wanted, &left_out), closest, left_out }
    }

    fn reason(&self, wanted: &Counts, left_out: &Counts) -> Reason {
        if let Some(name) = left_out.keys().find(|name| self.profile(**name).is_none()) {
            return Reason::NoSuchProfile(*name);
        }
        for (&name, &asked) in wanted.iter().filter(|(name, _)| left_out.contains_key(name)) {
            let (fitted, _) = self.fit_in_order(std::iter::repeat_n(name, TOO_MANY));
            let fit = u32::try_from(fitted.len()).unwrap_or(u32::MAX);
            if fit < asked {
                return Reason::TooMany { name, asked, fit };
            }
        }
        let slices = |(name, count): (&ProfileName, &u32)| u32::from(name.width) * count;
        let needed = wanted.iter().chain(&self.fixed.counts()).map(slices).sum();
        let present = self.profiles.iter().map(|it| it.name.slices.into()).max().unwrap_or(0);
        if needed > present {
            Reason::ComputeSlices { needed, present }
        } else {
            Reason::NoPlacement
        }
    }
}

/// Compute instances are aligned as GPU instances are.
fn part_starts(name: ProfileName) -> impl Iterator<Item = u32> {
    let last = if name.width == 0 { 0 } else { name.slices - name.width };
    (0..=last.into()).step_by(name.width.next_power_of_two().into())
}

fn overlap(one: &Range<u32>, other: &Range<u32>) -> bool {
    one.start < other.end && other.start < one.end
}

/// Puts the device in the GPU instance that is there, or in a new one.
fn with_device(layout: &Layout, profile: &GpuProfile, place: Place) -> Option<Layout> {
    let part = Part { start: place.part_start, width: place.name.width };
    let mut new = Instance { profile: *profile, start: place.instance_start, parts: Vec::new() };
    let Some(nth) = layout.instances.iter().position(|old| overlap(&old.slices(), &new.slices()))
    else {
        let existing = layout.instances.iter().filter(|old| old.profile == *profile).count();
        return (existing < profile.max_instances as usize).then(|| {
            new.parts.extend((part.width > 0).then_some(part));
            Layout { is_enabled: true, instances: [&layout.instances[..], &[new]].concat() }
        });
    };
    let old = &layout.instances[nth];
    let has_room = old.parts.iter().all(|other| !overlap(&other.slices(), &part.slices()));
    (old.profile == *profile && old.start == new.start && part.width > 0 && has_room).then(|| {
        let mut layout = layout.clone();
        layout.instances[nth].parts.push(part);
        layout
    })
}
