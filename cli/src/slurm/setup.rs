//! `gpufrac slurm setup`: the lines for slurm.conf, with comments that say what they do here.

use crate::text::{print, quoted};
use crate::{libraries, preload};
use anyhow::{Context, Result, ensure};
use gpufrac_policy::{Bytes, printable};
use gpufrac_slurm::{Node, Slurm};
use gpufrac_text::wrap;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub const HOOK: &str = "slurm-hook";
const CEILING_HOOK: &str = "slurm-hook-ceiling";
const SCRIPTS: [(&str, &str); 2] = [
    (HOOK, include_str!("../../../deploy/slurm/slurm-hook")),
    (CEILING_HOOK, include_str!("../../../deploy/slurm/slurm-hook-ceiling")),
];

#[derive(clap::Args)]
pub struct Args {
    /// Hold each job to its share of the time, even on an idle GPU
    #[arg(long)]
    ceiling: bool,
    /// First write the hooks to this folder. The packages have done that already
    #[arg(long, value_name = "FOLDER")]
    install: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let program = libraries::this_program()?;
    let dir = match &args.install {
        Some(dir) => install(&std::path::absolute(dir)?, &program)?,
        None => program.parent().unwrap_or(&program).with_file_name("lib").join("gpufrac"),
    };
    ensure!(
        dir.join(HOOK).is_file(),
        "there is no {:?}, which the packages install; add --install /usr/local/lib/gpufrac",
        dir.join(HOOK)
    );
    let hook = |name: &str| dir.join(name).display().to_string();
    let (prolog, hook) = (hook(if args.ceiling { CEILING_HOOK } else { HOOK }), hook(HOOK));
    let mut lines = vec![
        "# Add these lines to slurm.conf. The first two enforce shards.".into(),
        format!("Prolog={prolog}"),
        format!("TaskProlog={hook}"),
        "# Optional: ends a job's grant as soon as the job ends.".into(),
        format!("Epilog={hook}"),
        "# Optional: adds an efficiency report to each batch job's output.".into(),
        format!("TaskEpilog={hook}"),
        "# If you have such a script already, call the hook from it instead.".into(),
        "#".into(),
    ];
    let node = Slurm::find().and_then(Node::read).map(|node| describe(&node));
    let mut notes = node.unwrap_or_else(|error| vec![format!("This is no Slurm node: {error:#}")]);
    if !preload::state()?.enabled {
        notes.push("A job can drop LD_PRELOAD until you run `gpufrac preload enable`.".into());
    }
    lines.extend(notes.iter().flat_map(|note| wrap(&printable(note), "# ", "#   ")));
    print(&lines)
}

/// Returns `dir`.
fn install(dir: &Path, program: &Path) -> Result<PathBuf> {
    let is_plain = |text: &&str| quoted(text) == **text;
    let plain = dir.to_str().filter(is_plain);
    let plain =
        plain.with_context(|| format!("slurm.conf can't name {dir:?}; use a plainer path"))?;
    let program = quoted(program.to_str().context("this program's path is not UTF-8")?);
    // Every user's tasks run the hook.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let write = |(name, text): (&str, &str)| -> Result<()> {
        fs::create_dir_all(dir)?;
        let text = text.replace("/usr/lib/gpufrac", plain).replace("/usr/bin/gpufrac", &program);
        // By rename, since jobs may be starting.
        let mut staged = tempfile::NamedTempFile::new_in(dir)?;
        staged.write_all(text.as_bytes())?;
        staged.as_file().set_permissions(Permissions::from_mode(0o755))?;
        Ok(staged.persist(dir.join(name)).map(drop)?)
    };
    SCRIPTS.into_iter().try_for_each(write).with_context(|| format!("cannot write in {dir:?}"))?;
    Ok(dir.into())
}

/// A sentence for each of Slurm's GPUs.
fn describe(node: &Node) -> Vec<String> {
    let grants = super::folder().ok().and_then(|folder| folder.grants().ok()?);
    let (reserve, mut lines) = (grants.unwrap_or_default().reserve, Vec::new());
    for device in &node.devices {
        let gpu = device.gpu.as_ref().map(|id| node.gpu(id));
        let Ok(Some(gpu)) = gpu else {
            lines.push(format!("{}: {}", device.files, gpu.err().cloned().unwrap_or_default()));
            continue;
        };
        let shard = gpu.memory_bytes.map(|bytes| bytes.saturating_sub(reserve.0));
        let shard = shard.and_then(|bytes| bytes.checked_div(device.shards.into()));
        let shards = match (device.shards, shard) {
            (0, _) => "no shards".into(),
            (count, Some(bytes)) => format!("{count} shards of {}", Bytes(bytes)),
            (count, None) => format!("{count} shards"),
        };
        lines.push(format!("GPU {}, {}: {shards}", gpu.index, gpu.name));
    }
    if !node.has_shards() {
        let count = node.devices.len().max(1) * 10;
        lines.push(format!(
            "{} has no shards. For 10 on each GPU, add shard to GresTypes and shard:{count} to the \
             node's Gres.",
            node.slurm.node()
        ));
    }
    lines
}
