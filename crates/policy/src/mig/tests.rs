//! The planner, against a search that shares none of its code.

use super::*;
use std::collections::BTreeSet;

fn model(name: &str) -> &'static Model {
    Model::named(name).unwrap()
}

fn counts(names: &str) -> Counts {
    count(names.split_whitespace().map(|name| name.parse().unwrap()))
}

fn fresh(model: &Model, wanted: &Counts) -> Result<Layout, PlanError> {
    Layout::bare(false).becoming(model.profiles, wanted, &[])
}

/// Every set of GPU instances: each memory slice is left free or starts one of the profiles.
fn all_instance_sets(model: &Model, from: u32) -> Vec<Vec<ProfileName>> {
    if from >= 8 {
        return vec![Vec::new()];
    }
    let mut sets = all_instance_sets(model, from + 1);
    for profile in model.profiles.iter().filter(|profile| profile.starts & 1 << from != 0) {
        for mut set in all_instance_sets(model, from + profile.span) {
            set.push(profile.name);
            if set.iter().filter(|name| **name == profile.name).count()
                <= profile.max_instances as usize
            {
                sets.push(set);
            }
        }
    }
    sets
}

fn widths(slices: u8) -> &'static [u8] {
    match slices {
        1 => &[1],
        2 => &[1, 2],
        3 => &[1, 2, 3],
        4 => &[1, 2, 4],
        _ => &[1, 2, 3, 4, 7],
    }
}

/// Every way to put compute instances in `room` slices of a GPU instance.
fn all_fillings(name: ProfileName, room: u8) -> BTreeSet<Vec<ProfileName>> {
    let mut fillings = BTreeSet::from([Vec::new()]);
    for &width in widths(name.slices).iter().filter(|width| **width <= room) {
        for mut filling in all_fillings(name, room - width) {
            filling.push(name.with_width(width));
            filling.sort();
            fillings.insert(filling);
        }
    }
    fillings
}

fn assert_sound(layout: &Layout, wanted: &Counts) {
    assert_eq!(&layout.counts(), wanted);
    let memory: Vec<_> = layout.instances.iter().flat_map(Instance::slices).collect();
    assert!(memory.is_sorted_by(|a, b| a < b), "{layout:?}");
    for instance in &layout.instances {
        assert!(instance.profile.starts & 1 << instance.start != 0, "{layout:?}");
        let compute: Vec<_> = instance.parts.iter().flat_map(|part| part.slices()).collect();
        assert!(compute.is_sorted_by(|a, b| a < b), "{layout:?}");
        assert!(compute.iter().all(|slice| *slice < instance.profile.name.slices.into()));
    }
}

fn assert_agrees(model: &Model, wanted: &Counts, fits: bool) {
    let planned = fresh(model, wanted);
    assert_eq!(planned.is_ok(), fits, "{}: {wanted:?}", model.name);
    planned.iter().for_each(|layout| assert_sound(layout, wanted));
}

/// Up to eight instances, which is one more than any card holds.
fn assert_multisets_agree(models: &[&Model]) {
    for model in models {
        let fitting: BTreeSet<_> = all_instance_sets(model, 0).into_iter().map(count).collect();
        let mut multisets = vec![Vec::new()];
        for profile in model.profiles {
            let extend = |set: Vec<ProfileName>| {
                (0..=8 - set.len())
                    .map(move |more| [set.clone(), vec![profile.name; more]].concat())
            };
            multisets = multisets.into_iter().flat_map(extend).collect();
        }
        assert!(multisets.len() > 1000 && fitting.len() > 10);
        for wanted in multisets.into_iter().map(count) {
            assert_agrees(model, &wanted, fitting.contains(&wanted));
        }
    }
}

/// Every set that fits, and every set that is one device more.
fn assert_compute_instances_agree(models: &[&Model]) {
    for model in models {
        let mut fitting = BTreeSet::new();
        for instances in BTreeSet::from_iter(all_instance_sets(model, 0)) {
            let mut sets = vec![Vec::new()];
            for name in instances {
                let fillings = all_fillings(name, name.slices);
                let extend = |set: &Vec<_>| -> Vec<_> {
                    fillings.iter().map(|filling| [&set[..], filling].concat()).collect()
                };
                sets = sets.iter().flat_map(extend).collect();
            }
            fitting.extend(sets.into_iter().map(count));
        }
        let mut tried = fitting.clone();
        for name in model.profiles.iter().map(|profile| profile.name) {
            for (set, width) in
                fitting.iter().flat_map(|set| (1..=name.slices).map(move |w| (set, w)))
            {
                let mut larger = set.clone();
                *larger.entry(name.with_width(width)).or_default() += 1;
                tried.insert(larger);
            }
        }
        tried.iter().for_each(|wanted| assert_agrees(model, wanted, fitting.contains(wanted)));
    }
}

/// The other cards have the A100's slices, with more memory in each.
fn one_of_each_layout() -> [&'static Model; 2] {
    ["A30", "A100-40"].map(model)
}

#[test]
fn every_multiset_of_profiles_agrees_with_brute_force() {
    assert_multisets_agree(&one_of_each_layout());
}

#[test]
fn sets_with_compute_instances_agree_with_brute_force() {
    assert_compute_instances_agree(&one_of_each_layout());
}

#[test]
#[ignore = "exhaustive, and takes 10 s"]
fn every_model_agrees_with_brute_force() {
    let models = Vec::from_iter(Model::ALL);
    assert_multisets_agree(&models);
    assert_compute_instances_agree(&models);
}

#[test]
fn refusals_give_the_reason_and_what_fits() {
    let reason = |names| fresh(model("A100-40"), &counts(names)).unwrap_err().reason;
    let name = "2g.10gb".parse().unwrap();
    let refusal = fresh(model("A100-40"), &Counts::from([(name, u32::MAX)])).unwrap_err();
    assert_eq!(refusal.reason, Reason::TooMany { name, asked: u32::MAX, fit: 3 });
    assert_eq!(refusal.closest.counts(), Counts::from([(name, 3)]));
    assert_eq!(refusal.left_out, Counts::from([(name, u32::MAX - 3)]));
    assert_eq!(reason("7g.40gb 1g.5gb"), Reason::ComputeSlices { needed: 8, present: 7 });
    assert_eq!(reason("3g.20gb 3g.20gb 1g.5gb"), Reason::NoPlacement);
    assert_eq!(reason("1g.5gb 1g.18gb"), Reason::NoSuchProfile("1g.18gb".parse().unwrap()));
}

#[test]
fn a_change_keeps_what_matches_and_busy_devices_first() {
    let a100 = model("A100-40");
    let seven = fresh(a100, &counts(&"1g.5gb ".repeat(7))).unwrap();
    assert_eq!(seven.becoming(a100.profiles, &seven.counts(), &[]).as_ref(), Ok(&seven));
    for busy in seven.places() {
        let next =
            seven.becoming(a100.profiles, &counts("1g.5gb 1g.5gb 3g.20gb"), &[busy]).unwrap();
        assert!(next.has(busy));
        assert_eq!(seven.places().filter(|place| next.has(*place)).count(), 2);
    }
}

#[test]
fn compute_instances_share_a_gpu_instance() {
    let h200 = model("H200");
    let first = fresh(h200, &counts("1c.3g.71gb")).unwrap();
    let both = first.becoming(h200.profiles, &counts("1c.3g.71gb 1c.3g.71gb"), &[]).unwrap();
    assert_eq!(both.instances.len(), 1);
    assert!(matches!(first.steps_to(&both)[..], [Step::CreateDevice(_)]));
}
