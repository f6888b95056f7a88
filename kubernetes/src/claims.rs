//! A claim's life on this node.
//!
//! Its grant is made first and removed last, and carries the claim's name in labels. So the daemon's
//! list is all that a restarted driver needs.

use crate::allocation::{Allocation, is_metered};
use crate::device::uuid_of;
use crate::log::say;
use crate::messages::{Claim, Device};
use crate::names::{QUOTA_LABEL, UID_LABEL};
use crate::node::Node;
use anyhow::{Context, Result};
use gpufrac_api::{GrantView, Request, Text};
use gpufrac_policy::TenantName;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, Client};
use std::collections::BTreeMap;
use tokio::sync::Mutex;

type Labels = BTreeMap<String, String>;

pub struct Claims {
    client: Client,
    node: Node,
    /// Held from reading a claim to acting on it, so that a sweep never undoes a later preparation.
    lock: Mutex<()>,
}

impl Claim {
    /// The UID tells it from an earlier claim of the same name, and survives the cut.
    fn tenant(&self) -> TenantName {
        let name = format!("{}/{}", self.namespace, self.name);
        TenantName::lossy(&format!("{name:.119}@{:.8}", self.uid))
    }

    fn labels(&self, found: &ResourceClaim, allocation: &Allocation) -> Result<Labels> {
        let users = found.status.iter().flat_map(|status| status.reserved_for.iter().flatten());
        // Of the pods that share a claim, the one that has had it longest.
        let pod = users.filter(|user| user.resource == "pods").map(|pod| &pod.name).next();
        let own = [("namespace", &self.namespace), ("claim", &self.name), (UID_LABEL, &self.uid)];
        let labels = own.into_iter().chain(pod.map(|pod| ("pod", pod)));
        let quota = allocation.parameters()?.quota.map(|quota| quota.to_string());
        let labels = labels.chain(quota.iter().map(|quota| (QUOTA_LABEL, quota)));
        Ok(labels.map(|(key, value)| (key.into(), value.clone())).collect())
    }

    fn of_grant(grant: &GrantView) -> Option<Self> {
        let label = |key| grant.labels.get(key).cloned();
        let claim =
            Self { namespace: label("namespace")?, name: label("claim")?, uid: label(UID_LABEL)? };
        (claim.tenant().as_str() == grant.name).then_some(claim)
    }
}

impl Claims {
    pub fn new(client: Client, node: Node) -> Self {
        Self { client, node, lock: Mutex::default() }
    }

    /// `None` if it is gone, or another has its name.
    async fn fetch(&self, claim: &Claim) -> Result<Option<ResourceClaim>> {
        let api = Api::<ResourceClaim>::namespaced(self.client.clone(), &claim.namespace);
        let found = api.get_opt(&claim.name).await.context("cannot read the claim")?;
        Ok(found.filter(|found| found.metadata.uid.as_ref() == Some(&claim.uid)))
    }

    pub async fn prepare(&self, claim: &Claim) -> Result<Vec<Device>> {
        let _guard = self.lock.lock().await;
        let found = self.fetch(claim).await?.context("the claim is gone")?;
        let allocation = Allocation::on(&self.node.name, &found)
            .with_context(|| format!("the claim has no GPU of node {}", self.node.name))?;
        let mut settings = allocation.settings()?;
        let mut ours = None;
        if !settings.is_empty() {
            let amounts = Request::for_variables(&settings)?;
            let request = Request { labels: Some(claim.labels(&found, &allocation)?), ..amounts };
            let tenant = claim.tenant();
            // The container's settings file repeats the amounts, so that they still hold a pod
            // whose grant is gone, as after a forced deletion.
            settings.push(("GPUFRAC_TENANT", tenant.to_string()));
            settings.push(("GPUFRAC_MODE", "enforce".into()));
            let grant = self.node.daemon(move |daemon| daemon.put(&tenant, &request)).await?;
            let gpus = grant.gpus.iter().filter_map(|it| it.uuid.parse().ok()).collect();
            ours = Some(self.node.write_device(&claim.uid, gpus, settings)?);
            grant.to_string().lines().for_each(say);
        }
        let devices = allocation.results.iter().map(|result| {
            let gpu = format!("{}={}", self.node.gpu_kind, uuid_of(&result.device));
            let ours = ours.clone().filter(|_| is_metered(result));
            Device {
                // A pod names the request, and not the alternative that was chosen for it.
                request_names: result.request.split('/').take(1).map(Into::into).collect(),
                pool_name: result.pool.clone(),
                device_name: result.device.clone(),
                cdi_device_ids: [gpu].into_iter().chain(ours).collect(),
            }
        });
        Ok(devices.collect())
    }

    pub async fn unprepare(&self, claim: &Claim) -> Result<()> {
        let _guard = self.lock.lock().await;
        self.remove(claim, "its pods have ended").await
    }

    async fn remove(&self, claim: &Claim, reason: &str) -> Result<()> {
        self.node.remove_device(&claim.uid)?;
        let tenant = claim.tenant();
        if let Some(grant) = self.node.daemon(move |daemon| daemon.remove(&tenant)).await? {
            say(format_args!("dropped the grant of {}: {reason}", grant.name));
        }
        Ok(())
    }

    /// Drops the grants whose claims are gone. Any doubt keeps a grant until the next sweep.
    pub async fn sweep(&self) {
        // A daemon that doesn't answer is reported with the slices.
        for grant in self.node.daemon(|daemon| daemon.grants()).await.unwrap_or_default() {
            let Some(claim) = Claim::of_grant(&grant) else { continue };
            if let Err(error) = self.review(&claim, &grant).await {
                say(error.context(format!("the grant of {} stays as it is", grant.name)));
            }
        }
    }

    async fn review(&self, claim: &Claim, grant: &GrantView) -> Result<()> {
        let _guard = self.lock.lock().await;
        let found = self.fetch(claim).await?;
        let allocation = found.as_ref().and_then(|it| Allocation::on(&self.node.name, it));
        let Some((found, allocation)) = found.as_ref().zip(allocation) else {
            return self.remove(claim, "its claim is gone from this node").await;
        };
        // The kubelet prepares a shared claim once, and its pods come and go.
        let (tenant, current) = (claim.tenant(), claim.labels(found, &allocation)?);
        if current != grant.labels {
            // Named, or the daemon would move a grant whose GPU has failed.
            let gpu = grant.gpus.iter().filter_map(|it| it.uuid.parse().ok().map(Text)).collect();
            let request = Request { labels: Some(current), gpu, ..Request::default() };
            self.node.daemon(move |daemon| daemon.patch(&tenant, &request)).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_names_still_give_each_claim_its_own_tenant() {
        let (namespace, name) = ("n".repeat(63), "c".repeat(253));
        let tenant = Claim { namespace, name, uid: "0123abcd-ef01".into() }.tenant();
        assert!(tenant.as_str().ends_with("c@0123abcd"), "{tenant}");
    }
}
