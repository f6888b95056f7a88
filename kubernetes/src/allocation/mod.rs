//! From what the scheduler gave a claim to the limits of its tenant.

#[cfg(test)]
mod tests;

use crate::device::{COMPUTE, MEMORY, uuid_of};
use crate::names::{DRIVER, GATE, pool_name};
use crate::parameters::Parameters;
use crate::quantity;
use anyhow::{Context, Result, ensure};
use gpufrac_policy::{Bytes, Memory, Share};
use k8s_openapi::api::resource::v1::{
    DeviceAllocationResult, DeviceRequestAllocationResult, ResourceClaim,
};
use std::collections::BTreeMap;

/// Variables of the settings file, with their values.
pub type Settings = Vec<(&'static str, String)>;

/// A claim's part of one node.
pub struct Allocation<'a> {
    pub results: Vec<&'a DeviceRequestAllocationResult>,
    whole: &'a DeviceAllocationResult,
}

/// Whether the result uses up capacity. An administrator's view of a device doesn't.
pub fn is_metered(result: &DeviceRequestAllocationResult) -> bool {
    result.admin_access != Some(true)
}

impl<'a> Allocation<'a> {
    /// `None` if the claim has none of this node's devices.
    pub fn on(node: &str, claim: &'a ResourceClaim) -> Option<Self> {
        let whole = claim.status.as_ref()?.allocation.as_ref()?.devices.as_ref()?;
        let results: Vec<_> = (whole.results.iter().flatten())
            .filter(|it| it.driver == DRIVER && it.pool == pool_name(node, &it.device))
            .collect();
        (!results.is_empty()).then_some(Self { results, whole })
    }

    pub fn parameters(&self) -> Result<Parameters> {
        let (configs, mut parameters) = (self.whole.config.as_deref().unwrap_or_default(), None);
        for result in self.results.iter().filter(|result| is_metered(result)) {
            let own = Parameters::of_request(configs, &result.request)?;
            ensure!(
                *parameters.get_or_insert(own) == own,
                "a claim is one tenant, so give all its requests the same parameters"
            );
        }
        Ok(parameters.unwrap_or_default())
    }

    /// The claim is one tenant, so results on one GPU add up. Empty if it has no limits.
    pub fn settings(&self) -> Result<Settings> {
        let mut amounts = BTreeMap::<String, (Bytes, Share)>::new();
        for result in self.results.iter().filter(|result| is_metered(result)) {
            let consumed = result.consumed_capacity.as_ref().with_context(|| {
                format!(
                    "the allocation has no amounts; turn on the feature gate {GATE} in \
                     kube-apiserver and kube-scheduler, and make the claim again"
                )
            })?;
            let (memory, compute) = amounts.entry(uuid_of(&result.device)).or_default();
            let more = consumed.get(MEMORY).map(quantity::bytes).transpose()?;
            *memory = memory.saturating_add(more.unwrap_or_default());
            let more = consumed.get(COMPUTE).map(quantity::share).transpose()?.unwrap_or_default();
            *compute = Share::from_billionths(compute.billionths() + more.billionths());
        }
        let Parameters { compute_limit, priority, swap, quota } = self.parameters()?;
        ensure!(
            swap != Some(true) || !amounts.keys().any(|uuid| uuid.starts_with("MIG-")),
            "nothing on a MIG device can be swapped, so select a device whose type is gpu"
        );
        let list = |capacity, amount: &dyn Fn(Bytes, Share) -> Option<String>| {
            let entry = |(uuid, it): (_, &(_, _))| Some(format!("{uuid}={}", amount(it.0, it.1)?));
            let entries: Vec<_> = amounts.iter().filter_map(entry).collect();
            // A list shuts its tenant out of the GPUs that it doesn't name.
            ensure!(
                entries.is_empty() || entries.len() == amounts.len(),
                "ask for {capacity} on every GPU of the claim, or on none"
            );
            Ok((!entries.is_empty()).then(|| entries.join(",")))
        };
        let memory = list(MEMORY, &|it, _| {
            (it.0 > 0).then(|| quota.unwrap_or(Memory::Bytes(it)).to_string())
        })?;
        let compute = list(COMPUTE, &|_, it| (it > Share::NONE).then(|| it.to_string()))?;
        ensure!(
            amounts.is_empty() || memory.is_some() || compute.is_some(),
            "this GPU offers no memory, since NVML can't report its size, so ask for {COMPUTE}"
        );
        let settings = [
            ("GPUFRAC_MEMORY", memory),
            ("GPUFRAC_COMPUTE", compute),
            ("GPUFRAC_COMPUTE_LIMIT", compute_limit.map(|limit| limit.to_string())),
            ("GPUFRAC_PRIORITY", priority.map(|priority| priority.to_string())),
            ("GPUFRAC_SWAP", swap.map(|is_on| if is_on { "on" } else { "off" }.into())),
        ];
        Ok(settings.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
    }
}
