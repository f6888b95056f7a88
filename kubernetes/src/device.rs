//! A GPU or a MIG instance, as the scheduler is to see it.

use crate::names::{QUOTA_LABEL, UID_LABEL};
use gpufrac_api::{GpuView, GrantView, Kind};
use gpufrac_policy::mig::ProfileName;
use gpufrac_policy::placement::Amount;
use gpufrac_policy::{Bytes, Share, swap};
use serde_json::{Value, json};

pub const MEMORY: &str = "memory";
pub const COMPUTE: &str = "compute";

/// Always offered beside swappable grants, so that more such claims can ask for their 1 MiB.
const KEPT_FOR_SWAPPABLE: Bytes = Bytes::mib(64);

/// What claims may have of one device.
pub struct Offer {
    pub gpu: GpuView,
    amount: Amount,
}

/// A device's name is its UUID in lower case, which outlasts reboots and renumbering.
pub fn uuid_of(device: &str) -> String {
    let (prefix, rest) = device.split_once('-').unwrap_or_default();
    format!("{}-{rest}", prefix.to_uppercase())
}

/// Such as `3g.40gb`, if it is a MIG device.
fn profile_of(gpu: &GpuView) -> Option<&str> {
    gpu.name.rsplit_once("MIG ")?.1.split(' ').next()
}

/// The compute instances of one GPU instance each report all of its memory. The scheduler takes
/// devices to be apart, so each offers only its slices' part.
fn own_memory(gpu: &GpuView, usable: Bytes) -> Bytes {
    let name = profile_of(gpu).and_then(|name| name.parse::<ProfileName>().ok());
    name.map_or(usable, |name| Bytes(usable.0 * u64::from(name.width) / u64::from(name.slices)))
}

impl Offer {
    /// All of `gpu`, less the grants that Kubernetes doesn't know of, and less room for the largest
    /// swappable quota that it doesn't count.
    pub fn new(gpu: GpuView, grants: &[GrantView]) -> Self {
        let is_foreign =
            |it: &&GrantView| it.kind != Kind::User && !it.labels.contains_key(UID_LABEL);
        let foreign = grants.iter().filter(is_foreign).flat_map(|grant| &grant.gpus);
        let usable = Bytes(gpu.usable_bytes.unwrap_or_default());
        let share = |part: Option<f64>| part.and_then(|it| it.to_string().parse::<Share>().ok());
        let taken = foreign.filter(|grant| grant.uuid == gpu.uuid).map(|grant| {
            let part = share(grant.memory_part).map(|part| part.of(usable.0));
            let memory =
                Bytes(grant.memory_bytes.or(part).filter(|_| !grant.swap).unwrap_or_default());
            Amount { memory, compute: share(grant.compute).unwrap_or_default() }
        });
        let mut amount = taken.fold(Amount::whole(own_memory(&gpu, usable)), Amount::less);
        let uncounted =
            grants.iter().filter(|it| is_foreign(it) || it.labels.contains_key(QUOTA_LABEL));
        let swappable =
            uncounted.flat_map(|it| &it.gpus).filter(|it| it.swap && it.uuid == gpu.uuid);
        if let Some(largest) = swappable.filter_map(|grant| grant.memory_bytes).max() {
            let beside = amount.memory.saturating_sub(Bytes(largest)).saturating_sub(swap::MARGIN);
            amount.memory = beside.max(KEPT_FOR_SWAPPABLE).min(amount.memory);
        }
        Self { amount, gpu }
    }

    pub fn name(&self) -> String {
        self.gpu.uuid.to_lowercase()
    }

    /// `None` if other grants leave too little memory for the API server to accept it.
    pub fn device(&self, default_memory: Bytes) -> Option<Value> {
        let GpuView { uuid, name, index, usable_bytes, .. } = &self.gpu;
        let attributes = json!({
            "uuid": { "string": uuid },
            // An attribute holds 64 characters at most.
            "model": { "string": format!("{name:.64}") },
            "index": { "int": index },
            "type": { "string": if uuid.starts_with("MIG-") { "mig" } else { "gpu" } },
            // Always there, since a selector that names a missing attribute stops the scheduling.
            "profile": { "string": profile_of(&self.gpu).unwrap_or_default() },
        });
        // Without a default, a claim takes all of a capacity that it doesn't mention. Without a
        // minimum, it could take less than nothing.
        let mut capacity = json!({ COMPUTE: {
            "value": format!("{}n", self.amount.compute.billionths()),
            "requestPolicy": { "default": "0", "validRange": { "min": "0" } },
        }});
        if usable_bytes.is_some() {
            let mib = Some(self.amount.memory.0 >> 20).filter(|mib| *mib > 1)?;
            capacity[MEMORY] = json!({
                "value": format!("{mib}Mi"),
                "requestPolicy": {
                    "default": format!("{}Mi", (default_memory.0 >> 20).clamp(1, mib)),
                    "validRange": { "min": "1Mi", "step": "1Mi" },
                },
            });
        }
        Some(json!({
            "name": self.name(),
            "allowMultipleAllocations": true,
            "attributes": attributes,
            "capacity": capacity,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: &str = "MIG-01020304-0506-0708-090a-0b0c0d0e0f10";

    fn device(usable_mib: Option<u64>, grants: &[GrantView]) -> Option<Value> {
        named("NVIDIA A30 MIG 1g.6gb", usable_mib, grants)
    }

    fn named(name: &str, usable_mib: Option<u64>, grants: &[GrantView]) -> Option<Value> {
        let gpu = json!({
            "uuid": UUID, "index": 1, "name": name, "free_compute": 1.0,
            "usable_bytes": usable_mib.map(|mib| (mib << 20) + 5), "is_awaited": false,
        });
        Offer::new(serde_json::from_value(gpu).unwrap(), grants).device(Bytes::mib(4096))
    }

    fn grant(labels: Value, mib: u64, compute: f64) -> GrantView {
        let gpu = json!({
            "uuid": UUID, "memory_bytes": mib << 20, "compute": compute, "is_metered": true,
            "priority": "normal", "mode": "enforce",
        });
        let grant = json!({ "name": "a", "kind": "set", "labels": labels, "gpus": [gpu] });
        serde_json::from_value(grant).unwrap()
    }

    #[test]
    fn a_mig_instance_is_named_by_its_uuid_and_shows_its_profile() {
        let device = device(Some(6000), &[]).unwrap();
        assert_eq!(uuid_of(device["name"].as_str().unwrap()), UUID);
        assert_eq!(device["attributes"]["type"]["string"], "mig");
        assert_eq!(device["attributes"]["profile"]["string"], "1g.6gb");
    }

    #[test]
    fn only_grants_from_outside_the_cluster_lessen_the_capacity() {
        let grants = [grant(json!({}), 3000, 0.3), grant(json!({ UID_LABEL: "x" }), 1000, 0.5)];
        let capacity = &device(Some(6000), &grants).unwrap()["capacity"];
        assert_eq!(capacity[MEMORY]["value"], "3000Mi");
        assert_eq!(capacity[MEMORY]["requestPolicy"]["default"], "3000Mi");
        assert_eq!(capacity[COMPUTE]["value"], "700000000n");
        assert_eq!(device(Some(3000), &grants), None);
    }

    #[test]
    fn fixed_claims_are_kept_out_of_the_largest_swappable_quota() {
        let offered = |grants: &[(&Value, u64)]| {
            let mut grants = Vec::from_iter(grants.iter().map(|it| grant(it.0.clone(), it.1, 0.1)));
            grants.iter_mut().for_each(|grant| grant.gpus[0].swap = true);
            device(Some(6256), &grants).unwrap()["capacity"][MEMORY]["value"].clone()
        };
        let (foreign, counted) = (json!({}), json!({ UID_LABEL: "x" }));
        let uncounted = json!({ UID_LABEL: "x", QUOTA_LABEL: "1" });
        assert_eq!(offered(&[(&foreign, 3000), (&uncounted, 4000)]), "2000Mi");
        assert_eq!(offered(&[(&foreign, 3000), (&counted, 4000)]), "3000Mi");
        assert_eq!(offered(&[(&uncounted, 6000)]), "64Mi");
    }

    #[test]
    fn compute_instances_divide_their_memory() {
        for (name, memory) in [("1c.4g.24gb", "6000Mi"), ("2c.4g.24gb", "12000Mi")] {
            let device = named(&format!("NVIDIA A30 MIG {name}"), Some(24_000), &[]).unwrap();
            assert_eq!(device["capacity"][MEMORY]["value"], memory);
        }
    }

    #[test]
    fn a_gpu_of_unknown_size_offers_only_compute() {
        let capacity = &device(None, &[]).unwrap()["capacity"];
        assert_eq!(Vec::from_iter(capacity.as_object().unwrap().keys()), [COMPUTE]);
    }
}
