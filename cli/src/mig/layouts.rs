//! `gpufrac mig plan`, `apply`, `assert` and `export`, with nvidia-mig-parted's flags.

use super::{Force, indented, reconfigure, survey};
use crate::host;
use crate::text::{print, print_json, say};
use anyhow::{Context, Result, ensure};
use gpufrac_host::mig::{
    self, AwaitsReset, Change, LayoutConfig, LayoutFile, MigGpu, Mismatch, layout_diagram,
};
use gpufrac_policy::mig::Model;
use serde_json::json;
use std::io::Write;
use std::path::PathBuf;

/// The most GPUs that an offline plan makes up for the indices in a config.
const MAX_PLANNED: u32 = 64;

#[derive(clap::Args)]
struct Selection {
    /// The layout file, or - for standard input
    #[arg(short = 'f', long, value_name = "FILE")]
    config_file: PathBuf,
    /// Which of its configs, if it has several
    #[arg(short = 'c', long, value_name = "NAME")]
    selected_config: Option<String>,
    /// Only whether MIG is on or off
    #[arg(short, long)]
    mode_only: bool,
    #[command(flatten)]
    host: host::Choice,
}

#[derive(clap::Args)]
pub struct PlanArgs {
    #[command(flatten)]
    selection: Selection,
    /// Plan for new cards of this model, with no GPU: A100-40, H100, H200, …
    #[arg(long, value_parser = Model::named, conflicts_with = "simulate")]
    model: Option<&'static Model>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ApplyArgs {
    #[command(flatten)]
    selection: Selection,
    /// With --mode-only, count a mode that waits for a reset as applied
    #[arg(short, long)]
    skip_reset: bool,
    #[command(flatten)]
    force: Force,
}

#[derive(clap::Args)]
pub struct AssertArgs {
    #[command(flatten)]
    selection: Selection,
    /// Only check that the file is valid and has the config
    #[arg(short = 'a', long)]
    valid_config: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ExportArgs {
    #[arg(short, long, value_name = "FORMAT", value_parser = ["yaml", "json"], default_value = "yaml")]
    output_format: String,
    /// The same as -o json
    #[arg(long, conflicts_with = "output_format")]
    json: bool,
    /// The config's name in the file
    #[arg(short = 'l', long, value_name = "NAME", default_value = "current")]
    config_label: String,
    #[command(flatten)]
    host: host::Choice,
}

impl Selection {
    fn file(&self) -> Result<LayoutFile> {
        let read = || match self.config_file.as_os_str() == "-" {
            true => LayoutFile::read(std::io::stdin()),
            false => LayoutFile::read(std::fs::File::open(&self.config_file)?),
        };
        read().with_context(|| format!("{:?}", self.config_file))
    }

    fn config(&self) -> Result<LayoutConfig> {
        let config = self.file()?.select(self.selected_config.as_deref());
        config.with_context(|| format!("{:?} (-c names a config)", self.config_file))
    }

    fn plan(&self, config: &LayoutConfig, gpus: &[MigGpu]) -> Result<Vec<Change>> {
        let changes = config.plan(gpus, self.mode_only)?;
        let absent =
            config.indices().into_iter().filter(|it| gpus.iter().all(|gpu| gpu.index != *it));
        let absent: Vec<_> = absent.map(|index| index.to_string()).collect();
        if !absent.is_empty() {
            say(format_args!(
                "there is no GPU {}, so that part of the config is unused",
                absent.join(",")
            ));
        }
        Ok(changes)
    }
}

pub fn plan(args: &PlanArgs) -> Result<()> {
    let config = args.selection.config()?;
    let gpus = match args.model {
        Some(model) => {
            let last = config.indices().last().map_or(0, |last| *last.min(&(MAX_PLANNED - 1)));
            (0..=last).map(|index| MigGpu::of_model(index, model)).collect()
        }
        None => {
            let (host, nvml) = args.selection.host.open_hardware()?;
            let mut gpus = mig::survey(&nvml)?;
            gpufrac_store::all_granted(&host.folder)?.annotate(&mut gpus);
            gpus
        }
    };
    let changes = args.selection.plan(&config, &gpus)?;
    let steps = |change: &Change| Vec::from_iter(change.steps().iter().map(ToString::to_string));
    let obstacles = |change: &Change| [change.blockers(), change.stranded()].concat();
    if args.json {
        let gpu = |change: &Change| {
            json!({
                "index": change.gpu.index,
                "name": change.gpu.name,
                "mig_enabled": change.target.is_enabled,
                "steps": steps(change),
                "blocked_by": obstacles(change),
                "instances": change.gpu.layout.as_ref().map(|_| super::report::instances(&change.target)),
            })
        };
        return print_json(&json!({ "gpus": Vec::from_iter(changes.iter().map(gpu)) }));
    }
    for change @ Change { gpu, target } in &changes {
        let mut body = steps(change);
        let verdict = if body.is_empty() { "nothing to change" } else { "" };
        body.extend(obstacles(change).into_iter().map(|line| format!("blocked: {line}")));
        if !target.instances.is_empty() {
            body.extend(layout_diagram(&gpu.profiles, target));
        }
        let heading = format!("GPU {} ({}): {verdict}", gpu.index, gpu.name);
        print(&Vec::from_iter([heading].into_iter().chain(indented(body))))?;
    }
    Ok(())
}

pub fn apply(ApplyArgs { selection, skip_reset, force }: &ApplyArgs) -> Result<()> {
    let config = selection.config()?;
    match reconfigure(&selection.host, force, |gpus| selection.plan(&config, gpus)) {
        Err(error) if error.is::<AwaitsReset>() && *skip_reset && selection.mode_only => {
            say(error);
            Ok(())
        }
        outcome => outcome,
    }
}

pub fn assert(args @ AssertArgs { selection, .. }: &AssertArgs) -> Result<()> {
    let (mismatches, verdict) = match (args.valid_config, &selection.selected_config) {
        (true, None) => selection.file().map(|_| (Vec::new(), "the file is valid"))?,
        (true, Some(_)) => selection.config().map(|_| (Vec::new(), "the config is valid"))?,
        (false, _) => {
            let (config, gpus) = (selection.config()?, survey(&selection.host)?);
            (config.mismatches(&gpus, selection.mode_only)?, "the config is in force")
        }
    };
    if args.json {
        print_json(&json!({ "holds": mismatches.is_empty(), "mismatches": mismatches }))?;
    } else if mismatches.is_empty() {
        print(&[verdict.into()])?;
    }
    let line = |Mismatch { gpu, has, wanted }: &Mismatch| {
        format!("\n  GPU {gpu} has {has}\n    and should have {wanted}")
    };
    ensure!(
        mismatches.is_empty(),
        "the config is not in force{}",
        String::from_iter(mismatches.iter().map(line))
    );
    Ok(())
}

pub fn export(args: &ExportArgs) -> Result<()> {
    let gpus = survey(&args.host)?;
    ensure!(!gpus.is_empty(), "NVML lists no GPU");
    let file = LayoutConfig::of(&gpus)
        .to_file(&args.config_label, args.json || args.output_format == "json")?;
    Ok(std::io::stdout().write_all(file.as_bytes())?)
}
