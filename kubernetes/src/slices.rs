//! Keeping the node's ResourceSlices true.
//!
//! Each device has a slice of its own, because the scheduler of 1.34 never shares out the second
//! device of a slice. It has a pool of its own too, so that one write changes a whole pool.

use crate::args::Args;
use crate::device::Offer;
use crate::log::say;
use crate::names::{DRIVER, GATE, pool_name};
use anyhow::{Context, Result, ensure};
use gpufrac_policy::Bytes;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use std::collections::BTreeMap;

pub struct Slices {
    api: Api<ResourceSlice>,
    nodes: Api<Node>,
    node: String,
    default_memory: Bytes,
    /// By slice: its device as we sent it, and the version that came back. The API server respells
    /// quantities, so its copy can't be compared with ours.
    written: BTreeMap<String, (Value, Option<String>)>,
}

impl Slices {
    pub fn new(client: Client, args: &Args) -> Self {
        Self {
            api: Api::all(client.clone()),
            nodes: Api::all(client),
            node: args.node.clone(),
            default_memory: args.default_memory,
            written: BTreeMap::new(),
        }
    }

    /// Withdraws what is no longer offered, and writes what is new, changed or lost: a kubelet
    /// deletes its node's slices when it starts.
    pub async fn publish(&mut self, offers: &[Offer]) -> Result<()> {
        let ours = format!("spec.nodeName={},spec.driver={DRIVER}", self.node);
        let listed = self.api.list_metadata(&ListParams::default().fields(&ours)).await.context(
            "cannot list ResourceSlices, whose API resource.k8s.io/v1 came with Kubernetes 1.34",
        )?;
        let mut found: BTreeMap<_, _> =
            listed.iter().map(|slice| (slice.name_any(), slice.resource_version())).collect();
        let mut stale = Vec::new();
        for offer in offers {
            let Some(device) = offer.device(self.default_memory) else { continue };
            let name = format!("{}-gpufrac-{}", self.node, offer.name());
            let version = found.remove(&name).flatten();
            if self.written.get(&name).is_none_or(|old| (&old.0, &old.1) != (&device, &version)) {
                stale.push((name, offer, device));
            }
        }
        for name in found.keys() {
            let deleted = self.api.delete(name, &DeleteParams::default()).await;
            deleted.with_context(|| format!("cannot withdraw {name}"))?;
            self.written.remove(name);
            say(format_args!("withdrew {name}"));
        }
        for (name, offer, device) in stale {
            let version = self.write(&name, offer, &device).await;
            let version = version.with_context(|| format!("cannot publish {}", offer.gpu.uuid))?;
            self.written.insert(name, (device, version));
            say(format_args!("published {} ({})", offer.gpu.uuid, offer.gpu.name));
        }
        Ok(())
    }

    /// Returns the slice's version.
    async fn write(&self, name: &str, offer: &Offer, device: &Value) -> Result<Option<String>> {
        let node = &self.node;
        let uid = self.nodes.get_metadata(node).await.context("cannot read the node")?.uid();
        let owner = json!({ "apiVersion": "v1", "kind": "Node", "name": node, "uid": uid });
        let pool = pool_name(node, &offer.name());
        let slice = Patch::Apply(json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": { "name": name, "ownerReferences": [owner] },
            "spec": {
                "driver": DRIVER,
                "nodeName": node,
                "pool": { "name": pool, "generation": 1, "resourceSliceCount": 1 },
                "devices": [device],
            },
        }));
        let apply = PatchParams::apply(DRIVER).force();
        // The fields go without a word, and the scheduler would hand out the device whole.
        let trial = self.api.patch(name, &apply.clone().dry_run(), &slice).await?;
        ensure!(
            trial.spec.devices.iter().flatten().all(|it| it.allow_multiple_allocations.is_some()),
            "the cluster drops the capacity fields; turn on the feature gate {GATE} in \
             kube-apiserver and kube-scheduler"
        );
        Ok(self.api.patch(name, &apply, &slice).await?.resource_version())
    }
}
