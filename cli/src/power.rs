//! `gpufrac power`.

use crate::host;
use crate::text::{print, print_json};
use anyhow::{Result, ensure};
use gpufrac_host::choose;
use gpufrac_host::nvml::{Power, Watts};
use gpufrac_host::power::{self, Limit, PoweredGpu, Setting};
use gpufrac_policy::{GpuSelector, PerGpu};
use gpufrac_text::{Table, left, right};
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
        power::apply(&nvml, &setting.plan(&survey()?)?)?;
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
    let shown = |watts: Option<f64>| watts.map_or("-".into(), |watts| format!("{watts:.0} W"));
    let figures =
        |power: &Power| [power.draw, power.limit, power.default].map(|it| it.map(Watts::as_f64));
    let row = |PoweredGpu { index, name, power, .. }: &PoweredGpu| {
        let range = power.range.as_ref().map(|it| format!("{}-{}", it.start().as_f64(), it.end()));
        let [draw, limit, default] = figures(power).map(shown);
        vec![index.to_string(), draw, limit, default, range.unwrap_or("-".into()), name.clone()]
    };
    let total = |column: usize| shown(gpus.iter().map(|gpu| figures(&gpu.power)[column]).sum());
    let all = (gpus.len() > 1).then(|| vec!["all".into(), total(0), total(1), total(2)]);
    let columns = [
        left("GPU"),
        right("DRAW").at_least(7),
        right("LIMIT").at_least(6),
        right("DEFAULT"),
        left("RANGE").at_least(10),
        left("NAME"),
    ];
    Table::new(&columns, 2, gpus.iter().map(row).chain(all)).lines("")
}
