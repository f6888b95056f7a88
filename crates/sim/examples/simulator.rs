//! The cluster tests' hands on the simulated machine that `GPUFRAC_SIM_DIR` names.

use anyhow::{Result, bail};
use gpufrac_sim::{DIR_VARIABLE, Machine, Spec};
use serde_json::{Value, json};

fn record(machine: &Machine) -> Value {
    let record = machine.record();
    let gpus = record.gpus.iter().map(|gpu| gpu.uuid.clone()).enumerate();
    let devices: Vec<_> =
        gpus.chain(record.instances.iter().map(|it| (it.device, it.uuid.clone()))).collect();
    let mut uses = Vec::new();
    for process in record.processes.iter().filter(|process| process.alive) {
        for (device, uuid) in &devices {
            let Some(usage) = process.gpus.get(*device).filter(|it| it.bytes > 0) else { continue };
            let (pid, busy_ns, peak_bytes) = (process.pid, usage.busy_ns, usage.peak_bytes);
            uses.push(
                json!({ "pid": pid, "uuid": uuid, "busy_ns": busy_ns, "peak_bytes": peak_bytes }),
            );
        }
    }
    let uuids: Vec<_> = devices.iter().map(|(_, uuid)| uuid).collect();
    json!({ "now_ns": record.now_ns, "uuids": uuids, "uses": uses })
}

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["create", gpus] => {
            let spec: Spec = gpus.parse().map_err(anyhow::Error::msg)?;
            Machine::create(std::env::var(DIR_VARIABLE)?.as_ref(), &spec)?;
        }
        ["record"] => println!("{}", record(&Machine::from_env()?)),
        ["lose", gpu] => Machine::from_env()?.set_lost(gpu.parse()?, true),
        ["find", gpu] => Machine::from_env()?.set_lost(gpu.parse()?, false),
        _ => bail!("usage: simulator create 2xH100 | record | lose GPU | find GPU"),
    }
    Ok(())
}
