//! Layouts and refusals, for people.

use super::MigGpu;
use crate::snapshot::command;
use anyhow::{Error, anyhow};
use gpufrac_policy::mig::{Counts, GpuProfile, Instance, Layout, PlanError, ProfileName, Reason};

const LABEL_WIDTH: usize = 14;

/// A row for each GPU instance, with a `#` under each memory slice that it covers.
pub fn layout_diagram(profiles: &[GpuProfile], layout: &Layout) -> Vec<String> {
    let slices = 0..profiles.iter().map(|profile| profile.span).max().unwrap_or(0);
    let row = |label: &str, cell: &dyn Fn(u32) -> String| {
        format!("{label:LABEL_WIDTH$}{}", slices.clone().map(cell).collect::<Vec<_>>().join(" "))
    };
    let instance_row = |instance: &Instance| {
        let cell = |slice| if instance.slices().contains(&slice) { "#" } else { "." }.into();
        let parts: Vec<_> = instance.places().map(|place| place.name).collect();
        let note = match &parts[..] {
            [] => "  no compute instance".into(),
            [only] if only.is_whole() => String::new(),
            parts => {
                format!("  {}", join(parts.iter().map(|name| format!("{}c", name.width)), " + "))
            }
        };
        row(&instance.profile.name.to_string(), &cell) + &note
    };
    let header = row("memory slice", &|slice| slice.to_string());
    [header].into_iter().chain(layout.instances.iter().map(instance_row)).collect()
}

pub(super) fn refusal(gpu: &MigGpu, wanted: &Counts, refusal: &PlanError) -> Error {
    let MigGpu { index, name: card, profiles, .. } = gpu;
    let reason = match refusal.reason {
        Reason::NoSuchProfile(name) => {
            let name = shown(name);
            let offered = match profiles.iter().find(|profile| profile.name == name.whole()) {
                Some(whole) => {
                    let all = (1..=name.slices).map(|width| name.with_width(width));
                    let parts = join(all.filter(|name| whole.offers(*name)), ", ");
                    format!("a {} holds {parts}", whole.name)
                }
                None => format!("it has {}", join(profiles.iter().map(|it| it.name), ", ")),
            };
            return anyhow!("GPU {index} ({card}) has no profile {name}; {offered}");
        }
        Reason::TooMany { fit: 0, .. } => "its instances leave no room".into(),
        Reason::TooMany { name, fit, .. } => format!("there is room for {fit} x {}", shown(name)),
        Reason::ComputeSlices { needed, present } => {
            format!("it would take {needed} compute slices, and there are {present}")
        }
        Reason::NoPlacement => "every arrangement of them overlaps".into(),
    };
    let no_room = |(name, count): (&ProfileName, &u32)| {
        let profile = profiles.iter().find(|profile| profile.offers(*name))?;
        let starts = join(profile.placements(), "/");
        let span =
            if profile.span == 1 { "1 slice".into() } else { format!("{} slices", profile.span) };
        Some(format!(
            "{:LABEL_WIDTH$}no room for {count}: needs {span}, starting at {starts}",
            shown(*name)
        ))
    };
    let rows = layout_diagram(profiles, &refusal.closest)
        .into_iter()
        .chain(refusal.left_out.iter().rev().filter_map(no_room));
    anyhow!("{} won't fit GPU {index} ({card}): {reason}\n  {}", list(wanted), join(rows, "\n  "))
}

/// Such as `1 x 3g.20gb + 2 x 1g.5gb`.
pub(super) fn list(counts: &Counts) -> String {
    if counts.is_empty() {
        return "no devices".into();
    }
    join(counts.iter().rev().map(|(name, count)| format!("{count} x {}", shown(*name))), " + ")
}

/// The planner names an empty GPU instance by a width of 0.
fn shown(name: ProfileName) -> ProfileName {
    if name.width == 0 { name.whole() } else { name }
}

pub(super) fn join(items: impl Iterator<Item = impl ToString>, between: &str) -> String {
    items.map(|item| item.to_string()).collect::<Vec<_>>().join(between)
}

pub fn describe_process(pid: u32) -> String {
    command(pid).map_or(format!("process {pid}"), |name| format!("process {pid} ({name})"))
}
