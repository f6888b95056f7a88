//! A job's efficiency report, from its account in the table. The JSON form is public.

use super::advice::{Need, Sizes};
use super::{folder, job_id};
use crate::text::{percent, print, print_json};
use anyhow::{Context, Result, ensure};
use gpufrac_policy::mig::Model;
use gpufrac_policy::{Bytes, Share, Source, TenantKey, printable};
use gpufrac_slurm::{Allocation, Node, Part, State, host_name};
use gpufrac_table::{Folder, RefusalCause, now_ms};
use gpufrac_text::wrap;
use serde::Serialize;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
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
struct Report {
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
    /// What it would have held, had its last refused request been met.
    refused_bytes: Option<u64>,
    /// `None` if this node has no shards on such a GPU, or if they wouldn't be enough.
    recommended_shards: Option<Sizes<u32>>,
    recommended_profile: Option<Sizes<String>>,
    /// How many shards that recommendation is out of.
    #[serde(skip)]
    of: u32,
}

pub fn run(args: &Args) -> Result<()> {
    let job = args.job.or(job_id().ok()).context("give a job's id, or run this in a job")?;
    let report = Report::of(job)?.with_context(|| {
        format!("job {job} has no GPU on this node; `gpufrac usage --by job` lists past jobs")
    })?;
    if args.json { print_json(&report) } else { print(&report.lines()) }
}

/// At the end of the batch script, as the job's user. Slurm throws away what a task epilog prints.
pub fn append_to_output() -> Result<()> {
    let job = job_id()?;
    let Some(report) = Report::of(job)? else { return Ok(()) };
    let slurm = State::read(&folder()?)?.node.context("the prolog has not run")?.slurm;
    let described = slurm.ask("scontrol", &["--all", "show", "job", &job.to_string()])?;
    // An array's or a heterogeneous job's own id shows its other jobs too.
    let own = described.split_once(&format!("JobId={job} ")).map_or("", |(_, rest)| rest);
    let path = own.lines().find_map(|line| line.trim_start().strip_prefix("StdErr="));
    // The controller leaves the node's name for the node to fill in.
    let path = path.context("Slurm names no output file")?.replace("%N", &host_name());
    let mut file = File::options().append(true).custom_flags(libc::O_NONBLOCK).open(&path)?;
    ensure!(file.metadata()?.is_file(), "{path:?} is not a plain file");
    Ok(file.write_all(format!("\n{}\n", report.lines().join("\n")).as_bytes())?)
}

impl Report {
    fn of(job: u32) -> Result<Option<Self>> {
        let folder = folder()?;
        let state = State::read(&folder)?;
        let allocation = state.allocation(job).filter(|it| !it.parts.is_empty());
        let Some((allocation, node)) = allocation.zip(state.node.as_ref()) else { return Ok(None) };
        let seconds = now_ms().saturating_sub(allocation.since_ms).max(1) as f64 / 1e3;
        let gpu = |part| GpuUse::of(&folder, node, allocation, part, seconds);
        let gpus = allocation.parts.iter().map(gpu).collect::<Result<_>>()?;
        let node = printable(&node.slurm.node());
        Ok(Some(Self { version: VERSION, job_id: job, node, seconds, gpus }))
    }

    fn lines(&self) -> Vec<String> {
        let whole_seconds = Duration::from_secs_f64(self.seconds.round().max(1.0));
        let (job, time) = (self.job_id, humantime::format_duration(whole_seconds));
        let mut lines = vec![format!("gpufrac: what job {job} used on {}, in {time}", self.node)];
        lines.extend(self.gpus.iter().flat_map(GpuUse::lines));
        let is_used = |gpu: &&GpuUse| gpu.peak_bytes > 0 || gpu.refused_bytes.is_some();
        let advice = match self.gpus.iter().filter(is_used).collect::<Vec<_>>()[..] {
            [] => "No program that loaded gpufrac used a GPU, so there is no advice.".into(),
            [only] => only.advice(),
            ref used if used.len() < self.gpus.len() => {
                format!("Next time, ask for {} GPUs on this node.", used.len())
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
        let table = folder.snapshot(uuid, card, &folder.grants()?.unwrap_or_default(), None)?;
        let totals = table.accounts.get(&TenantKey::granted(&job.tenant())).copied();
        let totals = totals.unwrap_or_default();
        let had = part.fraction().map_or(table.card, |part| Bytes(part.of(table.usable.0)));
        // A limit that the job set for itself says nothing of what to ask Slurm for.
        let causes = [RefusalCause::Quota(Source::Grant), RefusalCause::Card];
        let refused = totals.last_refusal.filter(|it| causes.contains(&it.cause));
        let refused = refused.map(|it| it.used.saturating_add(it.requested));
        let gpu_seconds = totals.gpu_time_ns as f64 / 1e9;
        let share = (gpu_seconds / seconds).min(1.0);

        let need = Need::new(table.usable, had, totals.peak, refused, share);
        let need = Some(need).filter(|_| totals.peak.0 > 0 || refused.is_some());
        let is_alike = |id: &String| node.gpu(id).zip(gpu).is_some_and(|(a, b)| a.name == b.name);
        let alike = node.devices.iter().filter(|it| it.gpu.as_ref().is_ok_and(is_alike));
        let of = [part.of].into_iter().chain(alike.map(|it| it.shards)).find(|of| *of > 0);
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
            refused_bytes: refused.map(|bytes| bytes.0),
            recommended_shards: need.as_ref().zip(of).and_then(|(need, of)| need.shards(of)),
            recommended_profile: profile(),
            of: of.unwrap_or_default(),
        })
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

    fn advice(&self) -> String {
        let shards = |count: &u32| match *count < self.of {
            true => format!("--gres=shard:{count}"),
            false => "--gres=gpu:1".into(),
        };
        // All of a MIG device is asked for by its profile.
        let is_mig = self.uuid.starts_with("MIG-");
        let is_part = |it: &&Sizes<u32>| !is_mig || it.keeps_speed < Some(self.of);
        let shards = (self.recommended_shards.as_ref().filter(is_part))
            .map(|it| (shards(&it.fits), it.keeps_speed.as_ref().map(shards)));
        let profile = |name: &String| format!("the MIG profile {name}");
        let profile = (self.recommended_profile.as_ref())
            .map(|it| (profile(&it.fits), it.keeps_speed.as_ref().map(profile)));
        match (shards.or(profile), self.refused_bytes.map(Bytes)) {
            (Some((fits, _)), Some(wanted)) => format!(
                "It was refused memory when it wanted {wanted}. If it failed for that, ask for at \
                 least {fits} next time."
            ),
            (None, Some(wanted)) => format!(
                "It was refused memory when it wanted {wanted}. If it failed for that, it needs a \
                 larger GPU."
            ),
            (Some((fits, Some(fast))), None) if fits != fast => format!(
                "Next time, ask for {fast}. Its memory would fit in {fits}, but it may run slower \
                 there."
            ),
            (Some((fits, _)), None) => format!("Next time, ask for {fits}."),
            (None, None) => "This node has no smaller part of such a GPU to ask for.".into(),
        }
    }
}
