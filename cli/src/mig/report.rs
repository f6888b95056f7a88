//! `gpufrac mig list` and `profiles`.

use super::{Target, indented, survey};
use crate::text::{print, print_json};
use anyhow::Result;
use gpufrac_host::mig::{MigGpu, describe_process, layout_diagram};
use gpufrac_host::nvml::MigDevice;
use gpufrac_policy::mig::{Counts, GpuProfile, Instance, Layout, Model};
use gpufrac_text::{Table, left};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct ListArgs {
    #[command(flatten)]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ProfilesArgs {
    #[command(flatten)]
    shown: ListArgs,
    /// Those of this model, with no GPU: A100-40, H100, H200, …
    #[arg(long, value_parser = Model::named, conflicts_with_all = ["gpu", "simulate"])]
    model: Option<&'static Model>,
}

pub fn list(args: &ListArgs) -> Result<()> {
    let about = |gpu: &MigGpu| {
        let device = |device: &MigDevice| {
            json!({
                "number": device.number,
                "uuid": device.id,
                "profile": device.name.map(|name| name.to_string()),
                "gpu_instance": device.gpu_instance,
                "compute_instance": device.compute_instance,
                "start": gpu.place_of(device).map(|place| place.instance_start),
                "memory_bytes": device.memory.map(|memory| memory.0),
                "pids": device.pids,
            })
        };
        let devices = Vec::from_iter(gpu.devices.iter().map(device));
        vec![("devices", devices.into()), ("instances", gpu.layout.as_ref().map(instances).into())]
    };
    args.show(&survey(&args.target.host)?, about, device_lines)
}

pub fn profiles(ProfilesArgs { shown, model }: &ProfilesArgs) -> Result<()> {
    let about = |gpu: &MigGpu| {
        let profile = |profile: &GpuProfile| {
            json!({
                "name": profile.name.to_string(),
                "id": profile.id,
                "memory_bytes": profile.memory.0,
                "multiprocessors": profile.multiprocessors,
                "most": profile.max_instances,
                "free": free(gpu, profile),
                "memory_slices": profile.span,
                "starts": Vec::from_iter(profile.placements()),
                "compute_instance_slices": Vec::from_iter(widths(profile)),
            })
        };
        vec![("profiles", gpu.profiles.iter().map(profile).collect())]
    };
    let gpus = match model {
        Some(model) => vec![MigGpu::of_model(0, model)],
        None => survey(&shown.target.host)?,
    };
    shown.show(&gpus, about, profile_lines)
}

impl ListArgs {
    /// Each chosen GPU, with the fields that `about` adds or the lines that `body` puts under it.
    fn show(
        &self,
        gpus: &[MigGpu],
        about: impl Fn(&MigGpu) -> Vec<(&'static str, Value)>,
        body: fn(&MigGpu) -> Vec<String>,
    ) -> Result<()> {
        let gpus = self.target.among(gpus)?;
        if !self.json {
            let lines = |gpu: &MigGpu| [heading(gpu)].into_iter().chain(indented(body(gpu)));
            return print(&Vec::from_iter(gpus.into_iter().flat_map(lines)));
        }
        let object = |gpu: &MigGpu| {
            let mut object = json!({
                "index": gpu.index,
                "uuid": Some(&gpu.id).filter(|id| !id.is_empty()),
                "name": gpu.name,
                "device_filter": format!("0x{:08X}", gpu.pci_id),
                "mig_capable": gpu.mode.is_some(),
                "mig_enabled": gpu.is_enabled(),
                "mode_pending": gpu.is_pending(),
            });
            about(gpu).into_iter().for_each(|(key, value)| object[key] = value);
            object
        };
        print_json(&json!({ "gpus": Vec::from_iter(gpus.into_iter().map(object)) }))
    }
}

pub fn instances(layout: &Layout) -> Value {
    let instance = |instance: &Instance| {
        json!({
            "profile": instance.profile.name.to_string(),
            "start": instance.start,
            "memory_slices": instance.profile.span,
            "devices": Vec::from_iter(instance.places().map(|place| place.name.to_string())),
        })
    };
    layout.instances.iter().map(instance).collect()
}

fn heading(gpu: &MigGpu) -> String {
    let mode = match (gpu.mode.is_some(), gpu.is_enabled(), gpu.is_pending()) {
        _ if gpu.id.is_empty() => return gpu.name.clone(),
        (false, ..) => "has no MIG",
        (_, false, false) => "MIG off",
        (_, true, false) => "MIG on",
        (_, false, true) => "MIG off, on after a reset",
        (_, true, true) => "MIG on, off after a reset",
    };
    format!("GPU {} ({}): {mode}", gpu.index, gpu.name)
}

fn device_lines(gpu: &MigGpu) -> Vec<String> {
    let cells = |device: &MigDevice| {
        vec![
            format!("{}:{}", gpu.index, device.number),
            or_dash(device.name),
            format!("{}/{}", device.gpu_instance, device.compute_instance),
            or_dash(device.memory),
            device.id.clone(),
        ]
    };
    let columns = [("DEVICE", 6), ("PROFILE", 12), ("GI/CI", 6), ("MEMORY", 10), ("UUID", 0)];
    let mut rows = table(&columns, gpu.devices.iter().map(cells)).into_iter();
    let mut lines = match (gpu.devices.is_empty(), gpu.is_enabled()) {
        (false, _) => Vec::from_iter(rows.next()),
        (true, true) => vec!["no MIG device; `gpufrac mig create` makes one".into()],
        (true, false) => Vec::new(),
    };
    for (device, row) in gpu.devices.iter().zip(rows) {
        lines.push(row);
        lines.extend(device.pids.iter().map(|pid| format!("       {}", describe_process(*pid))));
    }
    if let Some(layout) = gpu.layout.as_ref().filter(|layout| !layout.instances.is_empty()) {
        let mut rows = layout_diagram(&gpu.profiles, layout);
        // No row above has the id of an instance without devices.
        for (row, instance) in rows[1..].iter_mut().zip(&layout.instances) {
            let id = gpu.instance_starts.iter().find(|(_, start)| *start == instance.start);
            row.extend(
                id.filter(|_| instance.parts.is_empty()).map(|(id, _)| format!(" (GI {id})")),
            );
        }
        lines.extend([String::new()].into_iter().chain(rows));
    }
    lines
}

fn profile_lines(gpu: &MigGpu) -> Vec<String> {
    if gpu.profiles.is_empty() {
        let note = "the driver lists its profiles only to root, or only once MIG is on";
        return Vec::from_iter(gpu.mode.map(|_| note.into()));
    }
    let cells = |profile: &GpuProfile| {
        vec![
            profile.name.to_string(),
            profile.id.to_string(),
            profile.memory.to_string(),
            profile.multiprocessors.to_string(),
            format!("{}/{}", or_dash(free(gpu, profile)), profile.max_instances),
            profile.span.to_string(),
            Vec::from_iter(profile.placements().map(|start| start.to_string())).join(","),
            Vec::from_iter(widths(profile).map(|width| format!("{width}c"))).join(" "),
        ]
    };
    let titles = ["PROFILE", "ID", "MEMORY", "SMS", "FREE", "SLICES", "STARTS", "COMPUTE"];
    let columns = Vec::from_iter(titles.into_iter().zip([12, 3, 11, 4, 5, 7, 14, 0]));
    table(&columns, gpu.profiles.iter().map(cells))
}

fn table(columns: &[(&str, u16)], rows: impl Iterator<Item = Vec<String>>) -> Vec<String> {
    let columns = Vec::from_iter(columns.iter().map(|(title, width)| left(title).at_least(*width)));
    Table::new(&columns, 1, rows).lines("")
}

/// How many more fit beside the instances that there are.
fn free(gpu: &MigGpu, profile: &GpuProfile) -> Option<u32> {
    let layout = gpu.layout.as_ref()?;
    let more = |count| Counts::from([(profile.name.with_width(0), count)]);
    (0..=profile.max_instances).rfind(|count| layout.adding(&gpu.profiles, &more(*count)).is_ok())
}

fn widths(profile: &GpuProfile) -> impl Iterator<Item = u8> {
    (1..=profile.name.slices).filter(|width| profile.offers(profile.name.with_width(*width)))
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
