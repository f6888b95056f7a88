//! The names by which the cluster and the daemon know this driver's objects.

pub const DRIVER: &str = "gpu.gpufrac.io";
/// The label that makes a grant this driver's.
pub const UID_LABEL: &str = "claim_uid";
/// On the grant of a claim whose quota is a parameter, which the scheduler doesn't count.
pub const QUOTA_LABEL: &str = "claim_quota";
/// The feature gate that lets claims share a device.
pub const GATE: &str = "DRAConsumableCapacity";

pub fn pool_name(node: &str, device: &str) -> String {
    format!("{node}/{device}")
}
