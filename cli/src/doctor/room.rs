//! Choosing the GPU for the trials. The table and NVML know what has room, with or without a daemon.

use super::{Finding, Lab, first_gpu, is_apart, trial::QUOTA};
use crate::run::numbering::{Numbering, VISIBLE_DEVICES};
use crate::text::percent;
use anyhow::{Context, Result};
use gpufrac_host::Card;
use gpufrac_policy::{
    Bytes, Declaration, Gpu, GpuUuid, Grants, Roster, Shortage, Source, TenantKey, TenantName,
};
use gpufrac_settings::declared_tenant;
use gpufrac_table::{GpuSnapshot, current_uid};
use std::cmp::Reverse;

/// Where the trials' children run.
pub struct Target {
    pub uuid: GpuUuid,
    /// As `CUDA_VISIBLE_DEVICES` takes it. Without NVML, children take the first GPU that they see.
    pub id: Option<String>,
}

/// Why a GPU won't do.
struct Unfit {
    /// The same words for all the GPUs that have the same trouble.
    why: String,
    free: Option<String>,
    is_own_jobs: bool,
}

impl Unfit {
    fn new(why: String, free: Option<String>) -> Self {
        Self { why, free, is_own_jobs: false }
    }

    fn beside_grants(what: String, free: impl ToString) -> Self {
        Self::new(format!("{what} doesn't fit beside the other grants"), Some(free.to_string()))
    }
}

/// Takes the visible GPU with the most room, where the trials disturb others least.
pub fn choose(lab: &Lab, numbering: &Numbering) -> Result<(Finding, Option<Target>)> {
    let listed = || numbering.cards.iter().map(|card| card.uuid);
    let mut visible = numbering.given().unwrap_or_else(|| listed().collect());
    if visible.is_empty() {
        visible.push(first_gpu(lab.host, std::iter::empty()).context("CUDA shows no GPU")?);
    }
    let grants = lab.host.folder.grants().ok().flatten().unwrap_or_default();
    let room_on = |uuid| room(lab, uuid, numbering.card(uuid), &grants);
    let name = |uuid| numbering.card(uuid).map_or("the first GPU".into(), label);
    let rooms: Vec<_> = visible.iter().map(|&uuid| (uuid, room_on(uuid))).collect();

    let fitting = rooms.iter().filter_map(|(uuid, room)| Some((*uuid, *room.as_ref().ok()?)));
    if let Some((uuid, _)) = fitting.min_by_key(|(_, room)| Reverse(*room)) {
        let why = if visible.len() > 1 { ", which has the most room" } else { "" };
        let found = Finding::ok(format!("the tests run on {}{why}", name(uuid)));
        let id = numbering.card(uuid).map(|card| card.id.clone());
        return Ok((found, Some(Target { uuid, id })));
    }

    let mut unfit: Vec<_> =
        rooms.into_iter().filter_map(|(uuid, room)| Some((name(uuid), room.err()?))).collect();
    unfit.sort_by(|(_, a), (_, b)| a.why.cmp(&b.why));
    let reasons: Vec<_> = unfit.chunk_by(|(_, a), (_, b)| a.why == b.why).map(describe).collect();
    let advice = match listed().find(|uuid| !visible.contains(uuid) && room_on(*uuid).is_ok()) {
        Some(hidden) => format!("unset {VISIBLE_DEVICES}, since {} has room", name(hidden)),
        None => "try again once jobs have ended; `gpufrac status` shows who has the room".into(),
    };
    let finding = match unfit.iter().all(|(_, it)| it.is_own_jobs) {
        true => Finding::skipped(reasons.join("; "), Some(&advice)),
        false => Finding::failed(reasons.join("; "), advice),
    };
    Ok((finding, None))
}

fn label(card: &Card) -> String {
    let device = card.mig_number.map(|number| format!("MIG device {number} of "));
    format!("{}GPU {}", device.unwrap_or_default(), card.index)
}

/// `gpus` have the same trouble.
fn describe(gpus: &[(String, Unfit)]) -> String {
    let item = |(name, unfit): &(String, Unfit)| match &unfit.free {
        Some(free) => format!("{name} has {free} free"),
        None => name.clone(),
    };
    format!("{}: {}", gpus[0].1.why, gpus.iter().map(item).collect::<Vec<_>>().join(", "))
}

/// The memory that is neither granted nor in use, and then the memory that is not in use.
fn room(
    lab: &Lab,
    uuid: GpuUuid,
    card: Option<&Card>,
    grants: &Grants,
) -> Result<(Option<Bytes>, Option<Bytes>), Unfit> {
    let child = child(lab);
    let gpu = Gpu { uuid, index: card.map(|card| card.index) };
    let is_left_out = lab.settings.file.limits_on(gpu, Source::File).is_err();
    if is_left_out || !is_apart(lab.settings) && grants.leave_out(&child, uuid) {
        return Err(Unfit::new("your grant or this machine's settings leave out".into(), None));
    }
    // A table that can't be read is the folder check's to report.
    let size = card.and_then(|card| card.memory);
    let table = lab.host.folder.snapshot(uuid, size, grants, Some(&child)).ok();
    if let Some(table) = table.as_ref().filter(|_| !is_apart(lab.settings)) {
        join(table)?;
    }
    let unused = lab.nvml.and_then(|nvml| nvml.free_memory(uuid));
    if let Some(unused) = unused.filter(|unused| *unused < QUOTA) {
        let why = format!("the test's {QUOTA} doesn't fit beside the memory in use");
        return Err(Unfit::new(why, Some(unused.to_string())));
    }
    let ungranted = table.and_then(|table| table.ungranted_memory);
    Ok((ungranted.into_iter().chain(unused).min(), unused))
}

/// What a child declares. It has none of the caller's variables, so only the file names its tenant.
fn child(lab: &Lab) -> Declaration {
    let mut settings = lab.settings.clone();
    settings.environment.tenant = None;
    let named = declared_tenant(&settings);
    let is_named = named.is_some();
    let (key, name) = named.unwrap_or((TenantKey(0), TenantName::lossy("doctor")));
    Declaration { is_named, ..Declaration::new(key, name, current_uid(), 0) }
}

/// Whether a child that can't have a table of its own may join this one. Its tenant comes first.
fn join(table: &GpuSnapshot) -> Result<(), Unfit> {
    let ours = &table.tenants[0];
    let name = &ours.tenant.name;
    // The strictest member sets a tenant's limits, so a child would impose its own on the others.
    if !ours.processes.is_empty() {
        let why = format!("the test would have to join tenant {name}, and would limit its jobs on");
        return Err(Unfit { is_own_jobs: true, ..Unfit::new(why, None) });
    }
    if table.card == Bytes(0) {
        return Ok(());
    }
    let tenants = table.tenants.iter().map(|entry| entry.tenant.clone()).collect();
    let roster = Roster { tenants, usable: table.usable, ..Roster::default() };
    // A named grant is set aside already. A user's own has to fit when they arrive.
    let shortage = ours.tenant.user.and_then(|_| roster.shortage(&ours.tenant, |it| it.is_present));
    let grant = |size: String| format!("{name}'s grant of {size}");
    match (shortage, table.free) {
        (Some(Shortage::Memory { wanted, left }), _) => {
            Err(Unfit::beside_grants(grant(wanted.to_string()), left))
        }
        (Some(Shortage::Time { wanted, left }), _) => {
            let wanted = format!("{} of the time", percent(wanted.as_f64()));
            Err(Unfit::beside_grants(grant(wanted), percent(left.as_f64())))
        }
        (None, Some(free)) if free < QUOTA && !ours.tenant.has_granted_memory() => {
            Err(Unfit::beside_grants(format!("the test's {QUOTA}"), free))
        }
        (None, _) => Ok(()),
    }
}
