//! `gpufrac mig enable`, `disable`, `create` and `destroy`.

use super::{Force, Target, reconfigure};
use anyhow::{Context, Result, anyhow, bail, ensure};
use gpufrac_host::mig::{Change, MigGpu};
use gpufrac_policy::mig::{Counts, Layout, Place, ProfileName, count};
use gpufrac_policy::{Expected, GpuUuid};
use std::str::FromStr;

#[derive(clap::Args)]
pub struct ModeArgs {
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct CreateArgs {
    /// Profiles, by name or id: 3g.20gb, 2c.3g.20gb or 19,19,14,9
    #[arg(required = true, value_name = "PROFILE", value_delimiter = ',')]
    profiles: Vec<Wanted>,
    /// Create GPU instances only, with no compute instance in them
    #[arg(long)]
    empty: bool,
    /// If need be, move idle instances out of the way, which gives them new UUIDs
    #[arg(long, conflicts_with = "empty")]
    rearrange: bool,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub struct DestroyArgs {
    /// MIG devices: a UUID, GPU:NUMBER as `list` shows it, or a profile for one idle device of it
    #[arg(value_name = "DEVICE", value_delimiter = ',', group = "what")]
    devices: Vec<DeviceName>,
    /// GPU instances by id, with their compute instances
    #[arg(long, value_name = "ID", value_delimiter = ',', group = "what")]
    gpu_instance: Vec<u32>,
    /// Every instance
    #[arg(long, group = "what", conflicts_with_all = ["devices", "gpu_instance"])]
    all: bool,
    /// Keep a GPU instance when its last compute instance goes
    #[arg(long, conflicts_with = "gpu_instance")]
    keep_gpu_instance: bool,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy)]
enum Wanted {
    Name(ProfileName),
    Id(u32),
}

#[derive(Clone, Copy)]
enum DeviceName {
    Uuid(GpuUuid),
    Numbered(u32, u32),
    OneOf(ProfileName),
}

pub fn set_mode(ModeArgs { force, target }: &ModeArgs, is_enabled: bool) -> Result<()> {
    reconfigure(&target.host, force, |gpus| {
        target.capable(gpus)?.into_iter().map(|gpu| gpu.with_mode(is_enabled)).collect()
    })
}

pub fn create(args: &CreateArgs) -> Result<()> {
    reconfigure(&args.target.host, &args.force, |gpus| {
        in_mig_mode(&args.target, gpus)?.into_iter().map(|gpu| args.plan(gpu)).collect()
    })
}

pub fn destroy(args: &DestroyArgs) -> Result<()> {
    reconfigure(&args.target.host, &args.force, |gpus| {
        let chosen = in_mig_mode(&args.target, gpus)?;
        if let Some(missing) = args.devices.iter().find_map(|it| it.missing_from(&chosen)) {
            bail!("there is no MIG device {missing}; `gpufrac mig list` shows them");
        }
        chosen.into_iter().map(|gpu| args.plan(gpu)).collect()
    })
}

/// The chosen GPUs, or without a choice all that are in MIG mode.
fn in_mig_mode<'a>(target: &Target, gpus: &'a [MigGpu]) -> Result<Vec<&'a MigGpu>> {
    let mut chosen = target.capable(gpus)?;
    if target.gpu.is_empty() && gpus.iter().any(MigGpu::is_enabled) {
        chosen.retain(|gpu| gpu.is_enabled());
    }
    for gpu @ MigGpu { index, .. } in &chosen {
        ensure!(
            gpu.changeable()?.is_enabled,
            "MIG is off on GPU {index}; `gpufrac mig enable --gpu {index}` turns it on"
        );
    }
    Ok(chosen)
}

impl CreateArgs {
    fn plan(&self, gpu: &MigGpu) -> Result<Change> {
        let names = self.profiles.iter().map(|wanted| self.name(*wanted, gpu));
        let wanted = count(names.collect::<Result<Vec<_>>>()?);
        gpu.with_more(&wanted).or_else(|refusal| match rearranged(gpu, &wanted) {
            Ok(change) if self.rearrange => Ok(change),
            Ok(_) if !self.empty => Err(anyhow!(
                "{refusal}\nThey fit if other instances move, which --rearrange allows."
            )),
            _ => Err(refusal),
        })
    }

    fn name(&self, wanted: Wanted, gpu: &MigGpu) -> Result<ProfileName> {
        let name = match wanted {
            Wanted::Name(name) => name,
            Wanted::Id(id) => {
                let profile = gpu.profiles.iter().find(|profile| profile.id == id);
                let index = gpu.index;
                profile.with_context(|| format!("GPU {index} has no profile with id {id}; `gpufrac mig profiles` lists them"))?.name
            }
        };
        ensure!(
            name.is_whole() || !self.empty,
            "{name} is a compute instance, and --empty makes none"
        );
        Ok(if self.empty { name.with_width(0) } else { name })
    }
}

/// With everything that it has, empty GPU instances included, and `more`.
fn rearranged(gpu: &MigGpu, more: &Counts) -> Result<Change> {
    let empty = gpu.changeable()?.instances.iter().filter(|instance| instance.parts.is_empty());
    let mut all = count(empty.map(|instance| instance.profile.name.with_width(0)));
    for (name, count) in gpu.counts().iter().chain(more) {
        *all.entry(*name).or_default() += count;
    }
    gpu.with_exactly(&all)
}

impl DestroyArgs {
    fn plan(&self, gpu: &MigGpu) -> Result<Change> {
        let current = gpu.changeable()?;
        let mut layout = current.clone();
        // Profiles last, so that they don't take a device that is also named exactly.
        let (profiles, exact): (Vec<&DeviceName>, Vec<_>) =
            self.devices.iter().partition(|named| matches!(named, DeviceName::OneOf(_)));
        for named in exact.into_iter().chain(profiles) {
            match (named.find(gpu, &layout), named) {
                (Some(place), _) => layout.remove(place),
                (None, DeviceName::OneOf(name)) => {
                    bail!("GPU {} has too few {name} to destroy", gpu.index)
                }
                (None, _) => {}
            }
        }
        current.places().filter(|_| self.all).for_each(|place| layout.remove(place));
        if !self.keep_gpu_instance {
            // One that was empty before wasn't asked for.
            layout
                .instances
                .retain(|it| !it.parts.is_empty() || !self.all && current.instances.contains(it));
        }
        for id in &self.gpu_instance {
            let found = gpu.instance_starts.iter().find(|(own, _)| own == id);
            let (_, start) =
                found.with_context(|| format!("GPU {} has no GPU instance {id}", gpu.index))?;
            layout.instances.retain(|instance| instance.start != *start);
        }
        Ok(gpu.change_to(layout))
    }
}

impl DeviceName {
    /// Among the devices that `layout` still has. If there is a choice, an idle one with no grant.
    fn find(self, gpu: &MigGpu, layout: &Layout) -> Option<Place> {
        let named = gpu.devices.iter().filter(|device| match self {
            Self::Uuid(uuid) => device.id.parse() == Ok(uuid),
            Self::Numbered(index, number) => (gpu.index, device.number) == (index, number),
            Self::OneOf(name) => device.name == Some(name),
        });
        let placed = named.filter_map(|device| {
            let is_ungranted = gpu.tenants_of(&device.id).next().is_none();
            Some(((device.pids.is_empty(), is_ungranted), gpu.place_of(device)?))
        });
        placed.filter(|(_, place)| layout.has(*place)).max().map(|(_, place)| place)
    }

    /// Its name, if it names one device and none of `gpus` has that.
    fn missing_from(self, gpus: &[&MigGpu]) -> Option<String> {
        let is_there =
            |gpu: &&MigGpu| gpu.layout.as_ref().and_then(|it| self.find(gpu, it)).is_some();
        match self {
            _ if gpus.iter().any(is_there) => None,
            Self::Uuid(uuid) => Some(uuid.to_string().replacen("GPU", "MIG", 1)),
            Self::Numbered(index, number) => Some(format!("{index}:{number}")),
            Self::OneOf(name) => Some(name.to_string()),
        }
    }
}

impl FromStr for Wanted {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        text.trim().parse().map(Self::Id).or_else(|_| text.parse().map(Self::Name))
    }
}

impl FromStr for DeviceName {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let numbered = || {
            let (index, number) = text.trim().split_once(':')?;
            Some(Self::Numbered(index.parse().ok()?, number.parse().ok()?))
        };
        (text.parse().ok().map(Self::Uuid).or(text.parse().ok().map(Self::OneOf)).or_else(numbered))
            .ok_or(Expected(
                "a MIG device's UUID, its number such as 0:1, or a profile such as 1g.10gb",
            ))
    }
}
