//! The advice, for people.

use super::advice::{Advice, GpuUse, Size};
use crate::text::percent;
use gpufrac_policy::Bytes;
use gpufrac_text::wrap;

const PREALLOCATES: &str = "It seems to preallocate: it took most of the memory that it saw at \
    once, and kept it. So the peak may be far more than it needs, and it will likely fit itself to \
    a smaller quota. To find its need, measure again with XLA_PYTHON_CLIENT_PREALLOCATE=false \
    (JAX), TF_FORCE_GPU_ALLOW_GROWTH=true (TensorFlow) or a lower --gpu-memory-utilization (vLLM).";

pub fn lines(advice: &Advice) -> Vec<String> {
    let simulated = if advice.is_simulated { " on a SIMULATED GPU" } else { "" };
    let heading = format!("The job ran for {:.1} s{simulated} ({}).", advice.seconds, advice.ended);
    let mut lines = vec![String::new(), heading];
    lines.extend(advice.gpus.iter().flat_map(gpu));
    lines.extend(advice.recommended.iter().flat_map(|size| recommendation(advice, size)));

    let verdict = if advice.is_cut_short {
        "No size is recommended: the run was cut short, so the job may need more than it used."
    } else if advice.preallocates {
        PREALLOCATES
    } else if advice.should_share {
        "This job should share its GPU: it uses under half of the memory and of the time."
    } else {
        "It uses half or more of the memory or of the time, so a second job like it would not fit \
         beside it at full speed."
    };
    let next = advice.next.as_ref();
    let rest = advice.caveats.iter().chain(next.map(|next| &next.text));
    for paragraph in [verdict].into_iter().chain(rest.map(String::as_str)) {
        lines.push(String::new());
        lines.extend(wrap(paragraph, "", ""));
    }
    // Never wrapped, so that it can be pasted.
    if let Some(command) = next.and_then(|next| next.command.as_ref()) {
        let words: Vec<_> = command.iter().map(|word| crate::text::quoted(word)).collect();
        lines.push(format!("  {}", words.join(" ")));
    }
    lines
}

/// A value for `--memory`. It is never more than `bytes`, which may be all that the card has.
pub fn memory_flag(bytes: Bytes) -> String {
    match bytes.0 >> 20 {
        mib if mib % 256 == 0 && mib >= 1024 => format!("{}GiB", mib as f64 / 1024.0),
        mib => format!("{mib}MiB"),
    }
}

fn recommendation(advice: &Advice, size: &Size) -> [String; 4] {
    let gpus = match advice.gpus.len() {
        1 => String::new(),
        count => format!(" --gpus {count}"),
    };
    let memory = memory_flag(Bytes(size.memory_bytes));
    let profile = match (&advice.profile, &advice.profile_at_full_speed) {
        (Some(fits), Some(fast)) if fits != fast => format!("{fits} fits; {fast} keeps its speed"),
        (Some(fits), _) => fits.clone(),
        (None, _) => "none is large enough".into(),
    };
    [
        String::new(),
        format!("Recommended:  gpufrac run{gpus} --fraction {} -- ...", size.fraction),
        format!(
            "Or, closer:   gpufrac run{gpus} --memory {memory} --compute {} -- ...",
            size.compute
        ),
        format!("MIG profile:  {profile}"),
    ]
}

fn gpu(gpu: &GpuUse) -> Vec<String> {
    let title = match gpu.index.zip(gpu.name.as_ref()) {
        Some((index, name)) => format!("GPU {index}: {name}"),
        None => gpu.uuid.clone(),
    };
    let (peak, card) = (Bytes(gpu.peak_bytes), Bytes(gpu.memory_bytes));
    let part = percent(peak.0 as f64 / card.0 as f64);
    let busiest = gpu.busiest_share.map(|share| format!(", {} at its busiest", percent(share)));
    let mut lines = vec![
        String::new(),
        title,
        format!("  peak memory  {peak} of {card} ({part})"),
        format!(
            "  GPU time     {:.2} s of {:.2} s ({}{})",
            gpu.gpu_seconds,
            gpu.seconds,
            percent(gpu.share),
            busiest.unwrap_or_default()
        ),
    ];
    let size = gpu.last_refusal.as_ref().and_then(|last| last.requested_bytes).map(Bytes);
    lines.extend(match (gpu.refusals, size) {
        (0, _) => None,
        (1, Some(size)) => Some(format!("  refused      1 request, for {size}")),
        (1, None) => Some("  refused      1 request".into()),
        (count, Some(size)) => {
            Some(format!("  refused      {count} requests, the last for {size}"))
        }
        (count, None) => Some(format!("  refused      {count} requests")),
    });
    lines
}
