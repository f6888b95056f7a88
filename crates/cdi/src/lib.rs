//! Container Device Interface specs, which put a stock image under gpufrac.
//!
//! A device mounts the shim, an `/etc/ld.so.preload` that names it, the table and a settings file.
//! None of that is in the environment, so a process can't shed it. All of it is read-only, but for
//! the live files of the device's own GPUs.

#[cfg(test)]
mod tests;

use anyhow::{Context, Result, ensure};
use gpufrac_policy::GpuUuid;
use gpufrac_settings::{FILE, Layer};
use gpufrac_table::Folder;
use serde_json::{Value, json};
use std::collections::HashSet;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// The latest that podman 4.3 and containerd 1.7 both accept.
const VERSION: &str = "0.5.0";
/// Where the image layer has it too, so that a container with both loads one copy.
const SHIM_INSIDE: &str = "/usr/lib/libgpufrac.so";
const PRELOAD_FILE: &str = "ld.so.preload";

pub struct Spec {
    /// `VENDOR/CLASS`. A runtime asks for a device as `KIND=NAME`.
    pub kind: String,
    /// The host's `libgpufrac.so`.
    pub shim: PathBuf,
    /// The host's table.
    pub table: Folder,
    pub devices: Vec<Device>,
}

pub struct Device {
    /// One that [`is_device_name`] accepts.
    pub name: String,
    /// Those whose live files the container may write.
    pub gpus: Vec<GpuUuid>,
    /// For the container's settings file, such as `("GPUFRAC_TENANT", "chat")`.
    pub settings: Vec<(&'static str, String)>,
    /// For its environment, which it can change.
    pub variables: Vec<(&'static str, String)>,
}

pub const NAME_RULE: &str =
    "a CDI name has letters, digits and any of `_-.:`, and starts and ends with a letter or digit";

pub fn is_device_name(name: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_alphanumeric();
    name.starts_with(is_plain)
        && name.ends_with(is_plain)
        && name.chars().all(|character| is_plain(character) || "_-.:".contains(character))
}

impl Spec {
    /// Where runtimes look for specs that don't outlast a reboot.
    pub const DEFAULT_DIR: &str = "/var/run/cdi";

    /// Replaces `DIR/STEM.json`, and the files that it mounts, in `DIR/STEM.d`. Returns its path.
    /// Makes the live files that it mounts, if no job has yet.
    ///
    /// Runtimes refuse a spec with no devices, so that removes both and returns `None`.
    pub fn write(&self, dir: &Path, stem: &str) -> Result<Option<PathBuf>> {
        let dir = std::path::absolute(dir)?;
        let (path, files_dir) = (dir.join(format!("{stem}.json")), dir.join(format!("{stem}.d")));
        let mut files = vec![(files_dir.join(PRELOAD_FILE), format!("{SHIM_INSIDE}\n"))];
        for device in &self.devices {
            files.push((device.settings_path(&files_dir), device.settings_text()?));
        }
        // The spec goes last, so that it never names a file that isn't there yet.
        files.push((path.clone(), format!("{:#}\n", self.json(&files_dir)?)));
        if self.devices.is_empty() {
            files.clear();
        }
        publish(&path, &files_dir, &files).with_context(|| format!("cannot write in {dir:?}"))?;
        Ok(Some(path).filter(|_| !files.is_empty()))
    }

    fn json(&self, files_dir: &Path) -> Result<Value> {
        let device = |device: &Device| {
            let variables = device.variables.iter().map(|(name, value)| format!("{name}={value}"));
            let mut mounts = vec![mount(&device.settings_path(files_dir), FILE, "ro")?];
            for &gpu in &device.gpus {
                let export = self.table.export(gpu)?;
                let name = export.file_name().unwrap_or_default().display();
                mounts.push(mount(&export, &format!("{}/{name}", Folder::SYSTEM), "rw")?);
            }
            let edits = json!({ "env": variables.collect::<Vec<_>>(), "mounts": mounts });
            Ok(json!({ "name": device.name, "containerEdits": edits }))
        };
        // Ollama would use Vulkan, which isn't metered. A spec's value replaces the container's own,
        // so whoever writes the spec can leave the choice to containers by setting another.
        let bars_vulkan =
            std::env::var_os("OLLAMA_VULKAN").is_none_or(|it| it.is_empty() || it == "0");
        Ok(json!({
            "cdiVersion": VERSION,
            "kind": self.kind,
            "devices": self.devices.iter().map(device).collect::<Result<Vec<_>>>()?,
            "containerEdits": {
                "env": Vec::from_iter(bars_vulkan.then_some("OLLAMA_VULKAN=0")),
                "mounts": [
                    mount(&self.shim, SHIM_INSIDE, "ro")?,
                    mount(&files_dir.join(PRELOAD_FILE), "/etc/ld.so.preload", "ro")?,
                    mount(self.table.path(), Folder::SYSTEM, "ro")?,
                ],
            },
        }))
    }
}

impl Device {
    fn settings_path(&self, files_dir: &Path) -> PathBuf {
        files_dir.join(format!("{}.env", self.name))
    }

    fn settings_text(&self) -> Result<String> {
        ensure!(is_device_name(&self.name), "{:?} can't name a device: {NAME_RULE}", self.name);
        let mut text = format!("GPUFRAC_DIR={}\n", Folder::SYSTEM);
        for (name, value) in &self.settings {
            ensure!(!value.contains(['"', '\n', '\r']), "{FILE} can't hold {name}={value:?}");
            text += &format!("{name}=\"{value}\"\n");
        }
        Layer::from_file(&text).map_err(|bad| anyhow::anyhow!("device {}: {bad}", self.name))?;
        Ok(text)
    }
}

fn mount(outside: &Path, inside: &str, access: &str) -> Result<Value> {
    let outside =
        outside.to_str().with_context(|| format!("{outside:?} is not UTF-8, as CDI asks"))?;
    let options = ["bind", access, "nosuid", "nodev"];
    Ok(json!({ "hostPath": outside, "containerPath": inside, "options": options }))
}

/// Writes `files` in order, each whole, then removes what an earlier spec had and this one lacks.
fn publish(spec: &Path, files_dir: &Path, files: &[(PathBuf, String)]) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o755).create(files_dir)?;
    for (path, text) in files {
        // Staged beside it: containerd 1.7 notices a rename only within the folder that it watches.
        gpufrac_table::replace_file(path, text.as_bytes())?;
    }
    let mut found = Vec::from_iter(spec.exists().then(|| spec.to_owned()));
    for entry in fs::read_dir(files_dir)? {
        found.push(entry?.path());
    }
    let kept: HashSet<_> = files.iter().map(|(path, _)| path).collect();
    found.iter().filter(|path| !kept.contains(path)).try_for_each(fs::remove_file)?;
    if files.is_empty() { fs::remove_dir(files_dir) } else { Ok(()) }
}
