//! `gpufrac power`.

use crate::host;
use crate::text::{print, print_json};
use anyhow::{Result, ensure};
use gpufrac_host::choose;
use gpufrac_host::nvml::{Power, Watts};
use gpufrac_host::power::{self, Limit, PoweredGpu, Setting};
use gpufrac_policy::{GpuSelector, PerGpu};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// Set each card's limit: 300W, 70% of its default, default, or 0=300W,1=250W
    #[arg(long, value_name = "L")]
    limit: Option<PerGpu<Limit>>,
    /// Divide this total among the cards, in proportion to their defaults: 1120W
    #[arg(long, value_name = "W", conflicts_with = "limit")]
    budget: Option<Watts>,
    /// Only these GPUs: nvidia-smi indices or UUIDs
    #[arg(long, short = 'i', value_name = "G", value_delimiter = ',')]
    gpu: Vec<GpuSelector>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    let (_, nvml) = args.host.open_hardware()?;
    let survey = || -> Result<Vec<_>> {
        let gpus = power::survey(&nvml)?;
        Ok(choose(&gpus, &args.gpu, PoweredGpu::identify)?.into_iter().cloned().collect())
    };
    for named in args.limit.iter().flat_map(PerGpu::selectors).filter(|_| !args.gpu.is_empty()) {
        let is_chosen = choose(&survey()?, &[named], PoweredGpu::identify).is_ok();
        ensure!(is_chosen, "--limit names GPU {named}, which --gpu leaves out");
    }
    if let Some(setting) =
        args.limit.clone().map(Setting::Limits).or(args.budget.map(Setting::Budget))
    {
        power::carry_out(&nvml, &setting.plan(&survey()?)?)?;
    }
    let gpus = survey()?;
    if args.json {
        print_json(&json!({ "gpus": Vec::from_iter(gpus.iter().map(to_json)) }))
    } else {
        print(&table(&gpus))
    }
}

fn to_json(PoweredGpu { index, id, name, power }: &PoweredGpu) -> serde_json::Value {
    json!({
        "index": index,
        "uuid": id,
        "name": name,
        "draw_watts": power.draw.map(Watts::as_f64),
        "limit_watts": power.limit.map(Watts::as_f64),
        "default_watts": power.default.map(Watts::as_f64),
        "min_watts": power.range.as_ref().map(|range| range.start().as_f64()),
        "max_watts": power.range.as_ref().map(|range| range.end().as_f64()),
    })
}

fn table(gpus: &[PoweredGpu]) -> Vec<String> {
    let row = |gpu: &str, [draw, limit, default]: [String; 3], range: &str, name: &str| {
        format!("{gpu:5}{draw:>7}{limit:>8}{default:>9}  {range:12}{name}")
    };
    let shown = |watts: Option<f64>| watts.map_or("-".into(), |watts| format!("{watts:.0} W"));
    let figures =
        |power: &Power| [power.draw, power.limit, power.default].map(|it| it.map(Watts::as_f64));
    let mut lines =
        vec![row("GPU", ["DRAW", "LIMIT", "DEFAULT"].map(String::from), "RANGE", "NAME")];
    for PoweredGpu { index, name, power, .. } in gpus {
        let range = power.range.as_ref().map(|it| format!("{}-{}", it.start().as_f64(), it.end()));
        lines.push(row(
            &index.to_string(),
            figures(power).map(shown),
            range.as_deref().unwrap_or("-"),
            name,
        ));
    }
    if gpus.len() > 1 {
        let total = |column: usize| gpus.iter().map(|gpu| figures(&gpu.power)[column]).sum();
        lines.push(row("all", [0, 1, 2].map(total).map(shown), "", ""));
    }
    lines
}
