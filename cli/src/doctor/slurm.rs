//! Checks of the Slurm set-up, on a machine that has a slurmd.

use super::Finding;
use crate::slurm::{folder, setup::HOOK};
use anyhow::Result;
use gpufrac_settings::FILE;
use gpufrac_slurm::{Node, Slurm, State};
use gpufrac_table::{DAEMON_GRANTS, Folder};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const SET_UP: &str = "add the lines that `gpufrac slurm setup` prints, and `scontrol reconfigure`; \
    every user must be able to run the TaskProlog";

/// Each with its name. Empty if the machine has no slurmd.
pub fn check() -> Vec<(&'static str, Finding)> {
    // The check of the shell reports a bad settings file.
    let Ok(folder) = folder() else { return Vec::new() };
    let only = |finding| vec![("slurm", finding)];
    let state = match State::read(&folder) {
        Ok(state) => state,
        Err(error) => {
            let advice = "drain the node, and remove that file once its jobs have ended";
            return only(Finding::failed(format!("{error:#}"), advice));
        }
    };
    let found = || Slurm::find().ok().filter(|slurm| slurm.program("slurmd").is_ok());
    let Some(slurm) = state.node.as_ref().map(|node| node.slurm.clone()).or_else(found) else {
        return Vec::new();
    };
    // A user may be kept from some of the GPUs, and is shown what the last prolog found.
    let known = state.node.clone().filter(|_| gpufrac_table::current_uid() != 0);
    match known.map_or_else(|| Node::read(slurm), Ok) {
        Ok(node) if node.has_shards() => {
            let hooks = check_hooks(&node, &folder).unwrap_or_else(|error| {
                Finding::warning(format!("{error:#}"), "try again once `scontrol ping` works")
            });
            vec![("slurm", hooks), ("shards", check_shards(&node, &state, &folder))]
        }
        Ok(_) => only(Finding::note("this node has no shards to enforce")),
        Err(error) if state.node.is_none() => {
            only(Finding::note(format!("this is no working node: {error:#}")))
        }
        Err(error) => only(Finding::explained(error)),
    }
}

/// The values of `key` in `scontrol show config`. One that may be repeated is such as `Prolog[0]`.
fn values<'a>(config: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let pairs = config.lines().filter_map(|line| line.split_once(" = "));
    pairs.filter(move |(name, _)| name.trim().split('[').next() == Some(key)).map(|it| it.1.trim())
}

/// The lines that call the hook, in those of `key`'s scripts that can be run.
fn calls(node: &Node, config: &str, key: &str) -> Vec<String> {
    // A task's hooks run as its user.
    let bit = if key.starts_with("Task") { 0o001 } else { 0o100 };
    let can_run = |script: &PathBuf| {
        let real = script.canonicalize().unwrap_or_default();
        let is_open = |path: &Path| path.metadata().is_ok_and(|found| found.mode() & bit != 0);
        real.ancestors().chain(script.ancestors()).all(is_open)
    };
    let patterns = values(config, key).map(|value| node.slurm.conf_file(value));
    let scripts = patterns.filter_map(|it| glob::glob(it.to_str()?).ok()).flatten().flatten();
    let text: Vec<_> = scripts.filter(can_run).flat_map(fs::read).flatten().collect();
    let is_call = |line: &&str| line.contains(HOOK) && !line.trim_start().starts_with('#');
    String::from_utf8_lossy(&text).lines().filter(is_call).map(String::from).collect()
}

fn check_hooks(node: &Node, folder: &Folder) -> Result<Finding> {
    let config = node.slurm.ask("scontrol", &["show", "config"])?;
    let keys = ["Prolog", "TaskProlog", "Epilog", "TaskEpilog"];
    let present: Vec<_> =
        keys.into_iter().filter(|it| !calls(node, &config, it).is_empty()).collect();
    let missing: Vec<_> = keys[..2].iter().copied().filter(|it| !present.contains(it)).collect();
    let is_private = ["/tmp", "/dev/shm"].iter().any(|dir| folder.path().starts_with(dir))
        && values(&config, "JobContainerType").any(|kind| kind.contains("tmpfs"));
    Ok(if !missing.is_empty() {
        let found = format!("no {} runs {HOOK}, so shards are not enforced", missing.join(" or "));
        Finding::failed(found, SET_UP)
    } else if is_private {
        Finding::failed(
            format!("job_container/tmpfs hides {:?} from jobs", folder.path()),
            format!("take GPUFRAC_DIR out of {FILE}"),
        )
    } else if !crate::preload::state()?.enabled {
        Finding::warning(
            "the hooks are in place, but a job that drops LD_PRELOAD runs unlimited",
            "as root, run `gpufrac preload enable`",
        )
    } else if crate::host::read_settings().is_ok_and(|settings| settings.file.has_limit()) {
        Finding::warning(
            format!("{FILE} sets amounts, and no job gets more, whatever it asks Slurm for"),
            "take them out, unless you mean that",
        )
    } else {
        let has_ceiling = calls(node, &config, "Prolog").iter().any(|it| it.contains("-ceiling"));
        let ceiling = if has_ceiling { "; shares are ceilings" } else { "" };
        Finding::ok(format!("{HOOK} runs as {}{ceiling}", present.join(", ")))
    })
}

fn check_shards(node: &Node, state: &State, folder: &Folder) -> Finding {
    let shared: Vec<_> = node.devices.iter().filter(|device| device.shards > 0).collect();
    if let Some(why) = shared.iter().find_map(|device| device.gpu.as_ref().err()) {
        return Finding::failed(why, "compare gres.conf with `nvidia-smi -L`");
    }
    let gpus: Vec<_> = shared.iter().filter_map(|it| it.gpu.as_ref().ok()?.parse().ok()).collect();
    let grants = folder.grants_in(DAEMON_GRANTS).ok().flatten().unwrap_or_default();
    if let Some(grant) = grants.entries.iter().find(|grant| gpus.contains(&grant.gpu)) {
        return Finding::warning(
            format!("tenant {} has a grant on a GPU that Slurm hands out too", grant.name),
            "remove it, or take that GPU out of gres.conf",
        );
    }
    if let Some(fault) = &state.fault {
        let advice = "correct that if it still holds; the next job with a GPU clears this";
        return Finding::warning(format!("the last job with a GPU was held back: {fault}"), advice);
    }
    let counts = Vec::from_iter(shared.iter().map(|device| device.shards.to_string()));
    Finding::ok(format!("NVML knows every GPU that has shards: {}", counts.join(" + ")))
}
