//! `gpufrac cdi`: a device for each tenant that the daemon has granted.

use crate::run::gpus;
use crate::run::numbering::Numbering;
use crate::text::{print, print_json, say};
use crate::{host, libraries};
use anyhow::{Context, Result};
use gpufrac_cdi::{Device, NAME_RULE, Spec, is_device_name};
use gpufrac_policy::{Grant, TenantName};
use gpufrac_settings::{FALLBACK, Layer};
use serde_json::json;
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

const KIND: &str = "gpufrac.io/tenant";

#[derive(clap::Args)]
pub struct Args {
    /// The folder in which the container runtime looks for specs
    #[arg(long, default_value = Spec::DEFAULT_DIR)]
    dir: PathBuf,
    /// Name GPUs by UUID, for containers that aren't given all of the machine's GPUs
    #[arg(long)]
    uuids: bool,
    /// Print the spec's path, its devices and the tenants left out, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    host: host::Choice,
}

pub fn run(args: &Args) -> Result<()> {
    let host = args.host.open_for_caller()?;
    let numbering = Numbering::of(&host);
    let (table, hint) = (host.folder.path().to_owned(), host.daemon_hint());
    let grants = host.folder.grants()?.with_context(|| {
        format!("no daemon has published grants in {table:?}; start `gpufrac daemon` first{hint}")
    })?;
    let mut tenants = BTreeMap::<_, Vec<_>>::new();
    for grant in &grants.entries {
        tenants.entry(&grant.name).or_default().push(grant);
    }
    let (mut devices, mut left_out) = (Vec::new(), BTreeMap::new());
    for (name, grants) in tenants {
        match device(name, &grants, args.uuids, &numbering) {
            Ok(device) => devices.push(device),
            Err(why) => drop(left_out.insert(name.as_str(), why)),
        }
    }
    let names: Vec<_> = devices.iter().map(|device| format!("{KIND}={}", device.name)).collect();
    let spec = Spec {
        kind: KIND.into(),
        shim: libraries::working_shim()?,
        table: host.folder.clone(),
        devices,
    };
    let path = (spec.write(&args.dir, "gpufrac"))
        .context("no spec was written (the usual folder needs root, and --dir names another)")?;

    if table.metadata()?.mode() & 0o007 != 0o007 {
        say(format_args!(
            "{table:?} is closed to some users, and CUDA won't start for them in a container; \
             `install -d -m 1777 /run/gpufrac` makes one for all"
        ));
    }
    if args.json {
        return print_json(&json!({ "spec": path, "devices": names, "left_out": left_out }));
    }
    left_out.iter().for_each(|(name, why)| say(format_args!("{name} gets no device: {why}")));
    match path {
        Some(path) => say(format_args!("wrote {path:?}; give one of these to --device")),
        None => say("there is no device, so no spec; grant a tenant first"),
    }
    print(&names)
}

/// Its amounts hold only while the grant doesn't, so that a resized grant reaches running containers.
fn device(
    name: &TenantName,
    grants: &[&Grant],
    by_uuid: bool,
    numbering: &Numbering,
) -> Result<Device, &'static str> {
    if grants.iter().any(|grant| grant.owner_uid.is_some()) {
        return Err("its grant has an owner, so it wouldn't hold a container's other users");
    }
    if !is_device_name(name.as_str()) {
        return Err(NAME_RULE);
    }
    let variables = match grants {
        [only] => gpus::container_variables(only.gpu, by_uuid, numbering),
        // CUDA drops the rest of a list at the first GPU that the container lacks.
        _ => Vec::new(),
    };
    let fallback = Layer::of_grants(grants.iter().copied()).to_fallback();
    let settings = vec![("GPUFRAC_TENANT", name.to_string()), (FALLBACK, fallback)];
    Ok(Device {
        name: name.to_string(),
        gpus: grants.iter().map(|grant| grant.gpu).collect(),
        settings,
        variables,
    })
}
