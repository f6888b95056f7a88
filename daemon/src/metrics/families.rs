//! A snapshot as metrics. A reading that is missing has no series.

use super::labels::{self, LabelSet};
use anyhow::Result;
use gpufrac_host::snapshot::{GpuStatus, ProcessSwap, QueuedJob, Snapshot, TenantStatus};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use std::fmt;

/// A name, its help text and its reading.
type Family<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const GPU_GAUGES: &[Family<GpuStatus>] = &[
    ("gpu_memory_bytes", "The GPU's memory, as CUDA reports it.", |gpu| float(gpu.memory_bytes)),
    ("gpu_memory_reserved_bytes", "Memory that is given to nobody.", |gpu| {
        float(gpu.reserve_bytes)
    }),
    ("gpu_grantable_memory_bytes", "The largest quota that could be granted now.", |gpu| {
        float(gpu.grantable_bytes)
    }),
    ("gpu_grantable_ratio", "The largest share that could be granted now.", |it| {
        it.grantable_share
    }),
    ("gpu_unmanaged_memory_bytes", "Memory held by processes outside gpufrac.", |gpu| {
        float(gpu.unmanaged_bytes())
    }),
    ("gpu_unmanaged_processes", "Processes on the GPU that are outside gpufrac.", |gpu| {
        Some(gpu.unmanaged.as_ref().filter(|_| !gpu.unmanaged_is_uncertain)?.len() as f64)
    }),
    ("gpu_table_readable", "0 if the GPU's tenants are missing from these metrics.", |gpu| {
        Some(gpu.error.is_none().into())
    }),
];

const CARD_GAUGES: &[Family<GpuStatus>] = &[
    ("gpu_power_watts", "What the card draws.", |gpu| gpu.power_watts),
    ("gpu_power_limit_watts", "The most that the card may draw.", |gpu| gpu.power_limit_watts),
];

/// The encoder adds `_total`.
const TENANT_COUNTERS: &[Family<TenantStatus>] = &[
    ("tenant_gpu_seconds", "GPU time received. Its rate is the share received.", |tenant| {
        Some(tenant.gpu_seconds)
    }),
    ("tenant_throttled_seconds", "Time for which launches have waited.", |tenant| {
        Some(tenant.throttled_seconds)
    }),
    ("tenant_refusals", "Allocations refused for lack of quota.", |tenant| float(tenant.refusals)),
    ("tenant_swap_outs", "Times that a process was swapped out.", |t| float(t.swap?.swap_outs)),
    ("tenant_swap_ins", "Times that a process was swapped in.", |t| float(t.swap?.swap_ins)),
    ("tenant_swap_seconds", "Time that swaps took, both ways.", |t| Some(t.swap?.swap_seconds)),
];

const TENANT_GAUGES: &[Family<TenantStatus>] = &[
    ("tenant_entitled_ratio", "The part of the GPU's time due while work is waiting.", |tenant| {
        tenant.promised_share
    }),
    ("tenant_limit_ratio", "The ceiling on the part of the GPU's time.", |tenant| {
        tenant.settings.compute_limit.value
    }),
    ("tenant_memory_used_bytes", "Memory held, contexts included.", |t| float(t.used_bytes)),
    ("tenant_memory_quota_bytes", "Memory allowed.", |tenant| float(tenant.quota_bytes)),
    ("tenant_processes", "Processes on the GPU.", |tenant| Some(tenant.processes.len() as f64)),
    ("tenant_idle_seconds", "Time since it last had GPU work.", |tenant| tenant.idle_seconds),
    ("tenant_swappable", "1 if its memory may be swapped out.", |tenant| {
        tenant.swap.map(|_| tenant.settings.swap.value.into())
    }),
    ("tenant_memory_swapped_out_bytes", "The part of its memory that is on the host.", |tenant| {
        float(tenant.swap?.swapped_out_bytes)
    }),
    ("tenant_waiting_processes", "Processes that wait for room on the card.", |tenant| {
        count_processes(tenant, |swap| swap.is_waiting)
    }),
    ("tenant_unswappable_processes", "Processes that an obstacle keeps resident.", |tenant| {
        count_processes(tenant, |swap| swap.obstacle.is_some())
    }),
];

const QUEUE_GAUGE: Family<Snapshot> =
    ("queue_jobs", "Jobs that wait in the queue.", |it| Some(it.queue.as_ref()?.len() as f64));

const JOB_GAUGES: &[Family<QueuedJob>] = &[
    ("queue_position", "A waiting job's place, from 1.", |job| Some(job.position as f64)),
    ("queue_waited_seconds", "For how long a job has waited.", |job| Some(job.waited_seconds)),
];

fn count_processes(tenant: &TenantStatus, counts: fn(&ProcessSwap) -> bool) -> Option<f64> {
    tenant
        .swap
        .map(|_| tenant.processes.iter().filter_map(|it| it.swap).filter(counts).count() as f64)
}

fn float(reading: impl Into<Option<u64>>) -> Option<f64> {
    reading.into().map(|value| value as f64)
}

/// In Prometheus's text format.
pub fn encode(snapshot: Snapshot) -> Result<String> {
    let mut registry = Registry::with_prefix("gpufrac");
    registry.register_collector(Box::new(Scrape(snapshot)));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

#[derive(Debug)]
struct Scrape(Snapshot);

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        const INFO: Family<GpuStatus> = ("gpu_info", "The GPU's model, as a label.", |_| Some(1.0));
        let gpus: Vec<_> = self.0.gpus.iter().map(|gpu| (labels::of_gpu(gpu), gpu)).collect();
        let mut named = gpus.clone();
        for (labels, gpu) in &mut named {
            labels.push(("model".into(), gpu.name.clone().unwrap_or_default()));
        }
        // Once for all the MIG devices of a card, so that sums are right.
        let mut cards: Vec<_> = self.0.gpus.iter().map(|gpu| (labels::of_card(gpu), gpu)).collect();
        cards.dedup_by_key(|(_, gpu)| gpu.index);
        let tenants = |of: fn(&GpuStatus) -> &[TenantStatus]| {
            let on = move |gpu| of(gpu).iter().map(move |t| (labels::of_tenant(gpu, t), t));
            self.0.gpus.iter().flat_map(on)
        };
        let mut tenants_so_far: Vec<_> = tenants(|gpu| &gpu.tenants).collect();
        write(&mut encoder, MetricType::Gauge, &[INFO], &named)?;
        write(&mut encoder, MetricType::Gauge, GPU_GAUGES, &gpus)?;
        write(&mut encoder, MetricType::Gauge, CARD_GAUGES, &cards)?;
        write(&mut encoder, MetricType::Gauge, TENANT_GAUGES, &tenants_so_far)?;
        write(&mut encoder, MetricType::Gauge, &[QUEUE_GAUGE], &[(LabelSet::new(), &self.0)])?;
        let jobs = self.0.queue.iter().flatten().map(|job| (labels::of_job(job), job));
        write(&mut encoder, MetricType::Gauge, JOB_GAUGES, &Vec::from_iter(jobs))?;
        // A job often ends on a refusal, which the next scrape has to see.
        tenants_so_far.extend(tenants(|gpu| &gpu.departed));
        write(&mut encoder, MetricType::Counter, TENANT_COUNTERS, &tenants_so_far)
    }
}

fn write<T>(
    encoder: &mut DescriptorEncoder,
    kind: MetricType,
    families: &[Family<T>],
    subjects: &[(LabelSet, &T)],
) -> fmt::Result {
    for (name, help, read) in families {
        let mut family = encoder.encode_descriptor(name, help, None, kind)?;
        for (labels, subject) in subjects {
            let Some(value) = read(subject) else { continue };
            let series = family.encode_family(labels)?;
            match kind {
                MetricType::Counter => ConstCounter::new(value).encode(series)?,
                _ => ConstGauge::new(value).encode(series)?,
            }
        }
    }
    Ok(())
}
