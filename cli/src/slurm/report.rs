//! A job's efficiency report, from its account in the table. The JSON form is public.

use super::advice::{Need, Sizes};
use super::{folder, job_id};
use crate::text::{percent, print, print_json};
use anyhow::{Context, Result};
use gpufrac_policy::mig::Model;
use gpufrac_policy::{Bytes, Share, Source, TenantKey, printable};
use gpufrac_settings::FILE;
use gpufrac_slurm::{Allocation, Node, Part, State};
use gpufrac_table::{Folder, now_ms};
use gpufrac_text::wrap;
use serde::Serialize;
use std::time::Duration;

const VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// The job's id [default: SLURM_JOB_ID]
    job: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
pub struct Report {
    version: u32,
    job_id: u32,
    node: String,
    seconds: f64,
    gpus: Vec<GpuUse>,
}

#[derive(Serialize)]
struct GpuUse {
    uuid: String,
    index: Option<u32>,
    name: Option<String>,
    /// `None` if the job has the whole GPU.
    shards: Option<u32>,
    shards_on_gpu: u32,
    /// The job's quota, or the whole GPU's memory.
    memory_bytes: u64,
    peak_bytes: u64,
    gpu_seconds: f64,
    /// Of the time since the job started.
    share: f64,
    /// Its last request that was refused.
    refusal: Option<Refusal>,
    /// Enough on any of this node's GPUs. `None` if it has no shards, or not enough.
    recommended_shards: Option<Sizes<u32>>,
    recommended_profile: Option<Sizes<String>>,
    /// The most that any of this node's GPUs has.
    #[serde(skip)]
    most_shards: u32,
}

#[derive(Clone, Copy, Serialize)]
struct Refusal {
    /// What the job would have held with it.
    wanted_bytes: u64,
    limit: Limit,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Limit {
    /// What Slurm gave it.
    Allocation,
    /// The GPU was full of other programs' memory.
    Card,
    /// A `GPUFRAC_*` setting of the job's or the machine's.
    Setting,
}

pub fn run(args: &Args) -> Result<()> {
    let folder = folder()?;
    let state = State::read(&folder)?;
    let job = args.job.or(job_id().ok().map(|named| state.own_job(named)));
    let job = job.context("give a job's id, or run this in a job")?;
    let report = Report::of(&folder, &state, job)?.with_context(|| {
        format!("job {job} has no GPU on this node; `gpufrac usage --by job` lists past jobs")
    })?;
    if args.json { print_json(&report) } else { print(&report.lines()) }
}

impl Report {
    pub fn of(folder: &Folder, state: &State, job: u32) -> Result<Option<Self>> {
        let allocation = state.allocation(job).filter(|it| !it.parts.is_empty());
        let Some((allocation, node)) = allocation.zip(state.node.as_ref()) else { return Ok(None) };
        let seconds = now_ms().saturating_sub(allocation.since_ms).max(1) as f64 / 1e3;
        let gpu = |part| GpuUse::of(folder, node, allocation, part, seconds);
        let gpus = allocation.parts.iter().map(gpu).collect::<Result<_>>()?;
        let node = printable(&node.slurm.node());
        Ok(Some(Self { version: VERSION, job_id: job, node, seconds, gpus }))
    }

    /// A job that ended before it got to its GPU has an error to show, which a report would bury.
    pub fn is_worth_adding(&self) -> bool {
        const BRIEF_SECONDS: f64 = 10.0;
        self.seconds > BRIEF_SECONDS || self.gpus.iter().any(GpuUse::is_used)
    }

    pub fn lines(&self) -> Vec<String> {
        let whole_seconds = Duration::from_secs_f64(self.seconds.round().max(1.0));
        let (job, time) = (self.job_id, humantime::format_duration(whole_seconds));
        let mut lines = vec![format!("gpufrac: what job {job} used on {}, in {time}", self.node)];
        lines.extend(self.gpus.iter().flat_map(GpuUse::lines));
        let advice = match self.gpus.iter().filter(|gpu| gpu.is_used()).collect::<Vec<_>>()[..] {
            [] => "No program that loaded gpufrac used a GPU, so there is no advice.".into(),
            [only] => only.advice(),
            ref used if used.len() < self.gpus.len() => {
                format!("A run like this one needs only {} of these GPUs.", used.len())
            }
            _ => return lines,
        };
        lines.extend(wrap(&advice, "  ", "  "));
        lines
    }
}

impl GpuUse {
    fn of(
        folder: &Folder,
        node: &Node,
        job: &Allocation,
        part: &Part,
        seconds: f64,
    ) -> Result<Self> {
        let (uuid, gpu) = (part.uuid().context("a GPU has no UUID")?, node.gpu(&part.gpu));
        let card = gpu.and_then(|gpu| gpu.memory_bytes).map(Bytes);
        let grants = folder.grants()?.unwrap_or_default();
        let table = folder.snapshot(uuid, card, &grants, None)?;
        let totals = table.accounts.get(&TenantKey::granted(&job.tenant())).copied();
        let totals = totals.unwrap_or_default();
        let had = part.fraction().map_or(table.card, |part| Bytes(part.of(table.usable.0)));
        let refusal = totals.last_refusal.map(|it| Refusal {
            wanted_bytes: it.used.saturating_add(it.requested).0,
            limit: match it.cause.source() {
                Some(Source::File | Source::Environment) => Limit::Setting,
                None if part.shards.is_some() => Limit::Card,
                _ => Limit::Allocation,
            },
        });
        let gpu_seconds = totals.gpu_time_ns as f64 / 1e9;
        let share = (gpu_seconds / seconds).min(1.0);

        // A run that something else cut short says nothing of what to ask Slurm for.
        let is_telling = refusal.map_or(totals.peak.0 > 0, |it| it.limit == Limit::Allocation);
        let refused = refusal.map(|it| Bytes(it.wanted_bytes));
        let need = is_telling.then(|| Need::new(had, totals.peak, refused, share));
        let sharded = node.devices.iter().filter(|device| device.shards > 0).filter_map(|device| {
            let memory = Bytes(node.gpu(device.gpu.as_ref().ok()?)?.memory_bytes?);
            Some((memory.saturating_sub(grants.reserve), device.shards))
        });
        let sharded: Vec<_> = sharded.collect();
        let profile = || {
            let model = Model::named(gpu?.model.as_deref()?).ok()?;
            let device = gpu?.profile.as_deref().and_then(|name| model.slice(name.parse().ok()?));
            need.as_ref()?.profile(model, device.map_or(Share::WHOLE, |slice| slice.compute))
        };
        Ok(Self {
            uuid: part.gpu.clone(),
            index: gpu.map(|gpu| gpu.index),
            name: gpu.map(|gpu| gpu.name.clone()),
            shards: part.shards,
            shards_on_gpu: part.of,
            memory_bytes: had.0,
            peak_bytes: totals.peak.0,
            gpu_seconds,
            share,
            refusal,
            recommended_shards: need.as_ref().and_then(|need| need.shards(&sharded)),
            recommended_profile: profile(),
            most_shards: sharded.iter().map(|(_, shards)| *shards).max().unwrap_or_default(),
        })
    }

    fn is_used(&self) -> bool {
        self.peak_bytes > 0 || self.refusal.is_some()
    }

    fn lines(&self) -> [String; 3] {
        let gpu = match self.index.zip(self.name.as_ref()) {
            Some((index, name)) => format!("GPU {index}, {name}"),
            None => self.uuid.clone(),
        };
        let of = self.shards_on_gpu;
        let (had, share) = match self.shards {
            Some(shards) => (format!("{shards} of {of} shards"), f64::from(shards) / f64::from(of)),
            None => ("all".into(), 1.0),
        };
        let (peak, memory) = (Bytes(self.peak_bytes), Bytes(self.memory_bytes));
        let part = percent(peak.0 as f64 / memory.0.max(1) as f64);
        [
            format!("  {had} of {gpu}"),
            format!("    peak memory  {peak} of {memory} ({part})"),
            format!("    GPU time     {}, with {} guaranteed", percent(self.share), percent(share)),
        ]
    }

    /// What to ask for so that its memory fits, and so that it keeps its speed too.
    fn requests(&self) -> Option<(String, Option<String>)> {
        let shards = |count: &u32| match *count < self.most_shards || self.shards == Some(*count) {
            true => format!("--gres=shard:{count}"),
            false => "a whole GPU".into(),
        };
        // All of a MIG device is asked for by its profile.
        let is_mig = self.uuid.starts_with("MIG-");
        let is_part = |it: &&Sizes<u32>| !is_mig || it.keeps_speed < Some(self.most_shards);
        let shards = (self.recommended_shards.as_ref().filter(is_part))
            .map(|it| (shards(&it.fits), it.keeps_speed.as_ref().map(shards)));
        let profile = |name: &String| format!("the MIG profile {name}");
        let profile = (self.recommended_profile.as_ref())
            .map(|it| (profile(&it.fits), it.keeps_speed.as_ref().map(profile)));
        shards.or(profile)
    }

    fn advice(&self) -> String {
        if let Some(Refusal { wanted_bytes, limit }) = self.refusal {
            let why = match (limit, self.requests()) {
                (Limit::Allocation, Some((fits, _))) => {
                    format!("If it failed for that, ask for at least {fits}.")
                }
                (Limit::Allocation, None) => "If it failed for that, it needs a larger GPU.".into(),
                (Limit::Card, _) => {
                    "Other programs had filled the GPU; tell your administrator.".into()
                }
                (Limit::Setting, _) => {
                    format!("The limit was set inside the job or in {FILE}, not by Slurm.")
                }
            };
            return format!("It was refused memory when it wanted {}. {why}", Bytes(wanted_bytes));
        }
        match self.requests() {
            Some((fits, Some(fast))) if fits != fast => format!(
                "For a run like this one, ask for {fast}. Its memory would fit in {fits}, but it may \
                 run slower there."
            ),
            Some((fits, _)) => format!("For a run like this one, ask for {fits}."),
            None => "This node has no smaller part of a GPU that would do.".into(),
        }
    }
}
