//! One tenant of the table, as it is reported.

use super::rates::Rates;
use super::{
    ProcessStatus, ProcessSwap, Setting, SettingSource, TenantSettings, TenantStatus, TenantSwap,
};
use gpufrac_policy::{Compute, Limits, Share, Source, Sourced};
use gpufrac_table::{GpuSnapshot, ProcessSnapshot, TenantSnapshot};

/// All but its totals, labels, user and idle time.
pub fn status(entry: &TenantSnapshot, gpu: &GpuSnapshot, rates: Option<Rates>) -> TenantStatus {
    let tenant = &entry.tenant;
    // Those without a share divide what is left only among those of them that are there.
    let has_claim = tenant.limits.share().is_some() || !entry.processes.is_empty();
    let promised_share =
        (tenant.limits.is_metered() && has_claim).then(|| tenant.entitled.as_f64());
    let metered = rates.zip(promised_share);
    TenantStatus {
        id: format!("{:016x}", tenant.key.0),
        name: tenant.name.to_string(),
        is_granted: tenant.grant.is_some(),
        is_under_mps: tenant.is_under_mps,
        promised_share,
        received_share: rates.filter(|_| tenant.limits.is_metered()).map(|rates| rates.received),
        borrowed_share: metered.map(|(rates, promised)| (rates.received - promised).max(0.0)),
        throttled_share: metered.map(|(rates, _)| rates.throttled),
        used_bytes: entry.used.0,
        quota_bytes: (gpu.card.0 > 0).then_some(tenant.quota.0),
        swap: TenantSwap::of(entry),
        settings: settings(&tenant.limits, gpu),
        processes: entry.processes.iter().map(|it| process(it, &tenant.limits)).collect(),
        ..TenantStatus::default()
    }
}

fn setting<T, V>(set: Option<Sourced<T>>, value: impl FnOnce(Option<T>) -> V) -> Setting<V> {
    let source = match set.as_ref().map(|set| set.source) {
        Some(Source::Grant) => SettingSource::Grant,
        Some(Source::File) => SettingSource::File,
        Some(Source::Environment) => SettingSource::Environment,
        None => SettingSource::Default,
    };
    Setting { value: value(set.map(|set| set.value)), source }
}

fn settings(limits: &Limits, gpu: &GpuSnapshot) -> TenantSettings {
    TenantSettings {
        // A part of a card of unknown size comes out as nothing.
        memory_bytes: setting(limits.quota(gpu.usable), |quota| Some(quota?.0).filter(|b| *b > 0)),
        compute: setting(limits.compute, |compute| match compute? {
            Compute::Share(share) => Some(share.as_f64()),
            Compute::Off => None,
        }),
        compute_limit: setting(limits.compute_limit, |limit| limit.map(Share::as_f64)),
        priority: setting(limits.priority, |priority| priority.unwrap_or_default().to_string()),
        mode: setting(limits.mode, |mode| mode.unwrap_or_default().to_string()),
        swap: setting(limits.swap, |_| limits.is_swappable()),
    }
}

fn process(process: &ProcessSnapshot, limits: &Limits) -> ProcessStatus {
    ProcessStatus {
        pid: process.pid,
        local_pid: process.shares_pid_namespace.then_some(process.pid),
        command: None,
        command_line: None,
        user: None,
        uid: process.owner_uid,
        used_bytes: process.held.0,
        swap: ProcessSwap::of(process, limits.is_swappable()),
    }
}
