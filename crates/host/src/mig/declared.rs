//! What one config of a layout file means for a machine's GPUs.

use super::entry::Entry;
use super::explain::list;
use super::{Change, MigGpu};
use anyhow::{Result, ensure};
use gpufrac_policy::mig::Counts;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayoutConfig(pub(super) Vec<Entry>);

/// A GPU that isn't as a config says.
#[derive(Serialize)]
pub struct Mismatch {
    pub gpu: u32,
    pub has: String,
    pub wanted: String,
}

/// A GPU's devices, or `None` with MIG off.
fn state(gpu: &MigGpu) -> Option<Counts> {
    gpu.is_enabled().then(|| gpu.counts())
}

impl LayoutConfig {
    /// The config that `gpus` are in.
    pub fn of(gpus: &[MigGpu]) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        gpus.iter().for_each(|gpu| groups.entry(state(gpu)).or_default().push(gpu.index));
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, indices)| indices[0]);
        let are_alike = groups.len() == 1;
        let entry =
            |(counts, indices)| Entry::new(if are_alike { Vec::new() } else { indices }, counts);
        Self(groups.into_iter().map(entry).collect())
    }

    /// The GPUs that it names by index.
    pub fn indices(&self) -> BTreeSet<u32> {
        self.0.iter().flat_map(|entry| &entry.indices).copied().collect()
    }

    /// The last entry that covers a GPU holds. One for `all` turns MIG on only where there is any.
    fn entries<'a>(&'a self, gpus: &'a [MigGpu]) -> Result<Vec<(&'a MigGpu, &'a Entry)>> {
        let entry_for = |gpu: &'a MigGpu| {
            let entry = self.0.iter().rfind(|entry| entry.covers(gpu.index, gpu.pci_id))?;
            let is_passed_over =
                gpu.mode.is_none() && entry.counts.is_some() && entry.indices.is_empty();
            (!is_passed_over).then_some((gpu, entry))
        };
        let entries: Vec<_> = gpus.iter().filter_map(entry_for).collect();
        let describe = |gpu: &MigGpu| {
            let lack = if gpu.mode.is_none() { ", with no MIG" } else { "" };
            format!("\n  GPU {} is {} (0x{:08X}){lack}", gpu.index, gpu.name, gpu.pci_id)
        };
        ensure!(
            !entries.is_empty(),
            "the config is for none of these GPUs; check its devices and device-filter{}",
            String::from_iter(gpus.iter().map(describe))
        );
        Ok(entries)
    }

    /// One change for each GPU that it covers, which may have no steps.
    pub fn plan(&self, gpus: &[MigGpu], is_mode_only: bool) -> Result<Vec<Change>> {
        let change = |(gpu, entry): (&MigGpu, &Entry)| match &entry.counts {
            Some(counts) if !is_mode_only => gpu.with_exactly(counts),
            counts => gpu.with_mode(counts.is_some()),
        };
        self.entries(gpus)?.into_iter().map(change).collect()
    }

    pub fn mismatches(&self, gpus: &[MigGpu], is_mode_only: bool) -> Result<Vec<Mismatch>> {
        let describe = |state: Option<Counts>| match state {
            None => "MIG off".into(),
            Some(_) if is_mode_only => "MIG on".into(),
            Some(counts) => format!("MIG on with {}", list(&counts)),
        };
        let mismatch = |(gpu, entry): (&MigGpu, &Entry)| {
            let (has, wanted) = (describe(state(gpu)), describe(entry.counts.clone()));
            (has != wanted).then_some(Mismatch { gpu: gpu.index, has, wanted })
        };
        Ok(self.entries(gpus)?.into_iter().filter_map(mismatch).collect())
    }
}
