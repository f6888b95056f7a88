//! What tells one series from another.

use gpufrac_host::snapshot::{GpuStatus, QueuedJob, TenantStatus};

pub type LabelSet = Vec<(String, String)>;

/// Prometheus sets these itself, or gives them a meaning.
const RESERVED: [&str; 4] = ["job", "instance", "le", "quantile"];

pub fn of_card(gpu: &GpuStatus) -> LabelSet {
    vec![("gpu".into(), gpu.index.map(|index| index.to_string()).unwrap_or_default())]
}

pub fn of_gpu(gpu: &GpuStatus) -> LabelSet {
    [of_card(gpu), vec![("uuid".into(), gpu.uuid.clone())]].concat()
}

pub fn of_tenant(gpu: &GpuStatus, tenant: &TenantStatus) -> LabelSet {
    let mut labels = of_gpu(gpu);
    labels
        .extend([("tenant".into(), tenant.name.clone()), ("tenant_id".into(), tenant.id.clone())]);
    for (key, value) in &tenant.labels {
        // One bad or repeated name would make Prometheus drop the whole scrape.
        let mut name = key.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        while !name.starts_with(|c: char| c.is_ascii_alphabetic())
            || RESERVED.contains(&&*name)
            || labels.iter().any(|(taken, _)| *taken == name)
        {
            name.insert_str(0, "label_");
        }
        labels.push((name, value.clone()));
    }
    // A grant's own label of that name says better whom it is for, as when root makes it for a pod.
    if labels.iter().all(|(name, _)| name != "user") {
        labels.push(("user".into(), tenant.user.clone().unwrap_or_default()));
    }
    labels
}

pub fn of_job(job: &QueuedJob) -> LabelSet {
    vec![
        ("tenant".into(), job.name.clone()),
        ("user".into(), job.user.clone()),
        ("priority".into(), job.priority.0.to_string()),
        ("waiting_for".into(), job.waiting_for.to_string()),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grants_labels_get_valid_names_and_displace_nothing() {
        let keys = ["", "1st", "__name__", "a.b", "a/b", "job", "pod", "tenant"];
        let labels = keys.map(|key| (key.into(), String::new())).into();
        let labels = of_tenant(&GpuStatus::default(), &TenantStatus { labels, ..<_>::default() });
        let names: Vec<_> = labels.iter().map(|(name, _)| name.as_str()).collect();
        assert_eq!(
            names.join(" "),
            "gpu uuid tenant tenant_id label_ label_1st label___name__ a_b label_a_b label_job pod \
             label_tenant user"
        );
    }
}
