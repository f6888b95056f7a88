//! What the driver keeps on its node: grants in the daemon, CDI specs, and the shim.

use crate::allocation::Settings;
use crate::args::Args;
use crate::device::Offer;
use crate::names::DRIVER;
use anyhow::{Context, Result};
use gpufrac_api::{Client, Folder};
use gpufrac_cdi::{Device, NAME_RULE, Spec, is_device_name};
use gpufrac_policy::GpuUuid;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub gpu_kind: String,
    table: Folder,
    cdi_dir: PathBuf,
    shim: PathBuf,
}

impl Node {
    pub fn set_up(args: &Args) -> Result<Self> {
        let table = Folder::locate(Some(Path::new(Folder::SYSTEM)));
        table.create()?;
        // The kubelet makes it for root alone, and pods run as anyone.
        fs::set_permissions(table.path(), Permissions::from_mode(0o1777))
            .with_context(|| format!("cannot open {:?} to every user", table.path()))?;
        let shim = args.plugin_dir().join("libgpufrac.so");
        install(&args.shim, &shim)
            .with_context(|| format!("cannot copy {:?} to {shim:?}", args.shim))?;
        let (name, gpu_kind) = (args.node.clone(), args.gpu_kind.clone());
        Ok(Self { name, gpu_kind, table, cdi_dir: args.cdi_dir.clone(), shim })
    }

    pub async fn daemon<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Client) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let client = Client::new(&self.table);
        tokio::task::spawn_blocking(move || call(&client)).await?
    }

    pub async fn offers(&self) -> Result<Vec<Offer>> {
        let (gpus, grants) = self.daemon(|daemon| Ok((daemon.gpus()?, daemon.grants()?))).await?;
        Ok(gpus.into_iter().map(|gpu| Offer::new(gpu, &grants)).collect())
    }

    /// Returns the name by which a runtime knows the device.
    pub fn write_device(
        &self,
        claim_uid: &str,
        gpus: Vec<GpuUuid>,
        settings: Settings,
    ) -> Result<String> {
        let device = Device { name: claim_uid.into(), gpus, settings, variables: Vec::new() };
        Ok(format!("{}={claim_uid}", self.write_spec(claim_uid, vec![device])?))
    }

    pub fn remove_device(&self, claim_uid: &str) -> Result<()> {
        self.write_spec(claim_uid, Vec::new()).map(drop)
    }

    /// Returns its kind.
    fn write_spec(&self, claim_uid: &str, devices: Vec<Device>) -> Result<String> {
        anyhow::ensure!(is_device_name(claim_uid), "{claim_uid:?} is no claim's UID: {NAME_RULE}");
        let (shim, table) = (self.shim.clone(), self.table.clone());
        let spec = Spec { kind: format!("{DRIVER}/claim"), shim, table, devices };
        spec.write(&self.cdi_dir, &format!("{DRIVER}-{claim_uid}"))?;
        Ok(spec.kind)
    }
}

/// By rename, so that running pods keep the library that they have mapped.
fn install(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to.with_file_name(""))?;
    let staged = to.with_extension("new");
    fs::copy(from, &staged)?;
    fs::set_permissions(&staged, Permissions::from_mode(0o755))?;
    File::open(&staged)?.sync_all()?;
    fs::rename(staged, to)
}
