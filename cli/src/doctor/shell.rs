//! Whether the calling shell's own programs are limited. This process has inherited what they would.

use super::Finding;
use crate::libraries::SHIM;
use crate::text::percent;
use anyhow::Result;
use gpufrac_policy::{Gpu, GpuUuid, Limits, Mode, Scope, TenantName};
use gpufrac_settings::{Settings, declared_tenant};
use gpufrac_table::{Folder, current_uid};

const PRELOAD: &str =
    "start them with `gpufrac run`, or `export LD_PRELOAD=$(gpufrac library-path)`";
const CORRECT: &str = "correct or remove it; until then CUDA won't start under gpufrac";

fn is_preloaded() -> bool {
    // SAFETY: the name is a C string, and the answer is only compared.
    !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"gpufrac_query_sized".as_ptr()) }.is_null()
}

pub fn check(settings: &Result<Settings>, folder: &Folder, gpus: &[Gpu]) -> Finding {
    let settings = match settings {
        Ok(settings) => settings,
        Err(error) => return Finding::failed(format!("{error:#}"), CORRECT),
    };
    let is_listed =
        std::env::var_os("LD_PRELOAD").is_some_and(|list| list.to_string_lossy().contains(SHIM));
    let limits = limits(settings, folder, gpus);
    match (is_preloaded(), limits) {
        (false, _) if is_listed => Finding::failed(
            format!("LD_PRELOAD names {SHIM}, but it did not load, so programs here run unlimited"),
            PRELOAD,
        ),
        (false, Some(limits)) => Finding::warning(
            format!(
                "limits are set ({}), but the library isn't preloaded, so programs here run unlimited",
                describe(&limits)
            ),
            PRELOAD,
        ),
        (false, None) => Finding::ok("not limited: the library isn't preloaded here"),
        (true, None) if settings.has_grants => {
            Finding::ok("no limit is set, so programs here get what grants leave")
        }
        (true, None) => Finding::ok("not limited: the library is preloaded, but no limit is set"),
        (true, Some(limits)) if settings.job.is_some() => {
            let part = limits.memory_part.map_or("all".into(), |part| percent(part.value.as_f64()));
            Finding::ok(format!("limited, as part of a Slurm job: {part} of its GPU at most"))
        }
        (true, Some(limits)) if limits.mode() == Mode::Observe => Finding::warning(
            format!("only observed, so nothing is refused or delayed: {}", describe(&limits)),
            "set the mode to `enforce`",
        ),
        (true, Some(limits)) => {
            let whom = match tenant(settings, folder) {
                Some(name) => format!("as tenant {name}"),
                None if settings.scope() == Scope::Process => "each process apart".into(),
                None if settings.inherited_levels > 0 => "all together with this shell".into(),
                None => "each program with its children".into(),
            };
            Finding::ok(format!("limited, {whom}: {}", describe(&limits)))
        }
    }
}

/// The tenant that the shell's programs are in, if they share one.
fn tenant(settings: &Settings, folder: &Folder) -> Option<TenantName> {
    let asked = declared_tenant(settings).map(|(_, name)| name);
    let grants = folder.grants().ok().flatten().unwrap_or_default();
    grants.tenant_for(current_uid(), asked.as_ref()).cloned().or(asked)
}

/// Those on the first GPU that has any.
fn limits(settings: &Settings, folder: &Folder, gpus: &[Gpu]) -> Option<Limits> {
    let (name, grants) = (tenant(settings, folder), folder.grants().ok().flatten());
    let on = |gpu: &Gpu| {
        let grant = grants.iter().flat_map(|grants| &grants.entries).find(|grant| {
            let is_ours = grant.owner_uid.is_none_or(|owner| owner == current_uid());
            is_ours && grant.gpu == gpu.uuid && Some(&grant.name) == name.as_ref()
        });
        let fallback = settings.fallback().and_then(|(it, source)| it.limits_on(*gpu, source).ok());
        let granted = grant.map(|grant| grant.limits).or(fallback).unwrap_or_default();
        Some(granted.reduced_by(settings.limits_on(*gpu).ok()?)).filter(Limits::has_amount)
    };
    // For where NVML lists none.
    let first = Gpu { uuid: GpuUuid([0; 16]), index: Some(0) };
    gpus.iter().chain([&first]).find_map(on)
}

fn describe(limits: &Limits) -> String {
    let parts = [
        limits.memory_bytes.map(|set| format!("memory {} from {}", set.value, set.source)),
        (limits.memory_part)
            .map(|set| format!("memory {} from {}", percent(set.value.as_f64()), set.source)),
        limits.compute.map(|set| format!("compute {} from {}", set.value, set.source)),
        limits.compute_limit.map(|set| format!("limit {} from {}", set.value, set.source)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
