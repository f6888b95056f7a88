//! The variables of HAMi and KAI, as lines of `NAME=value`.

use crate::check::{self, GPU};
use crate::settings::variable;
use gpufrac_policy::{Share, Source};
use gpufrac_settings::{Foreign, Layer};

pub fn run(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let lookup = |name: &str| variable(&text, name);
    let mut layer = Layer::default();
    let filled = Foreign::from_variables(lookup).map(|foreign| foreign.fill(&mut layer));
    if filled.is_none_or(|filled| filled.map_err(check::error).is_err()) {
        return;
    }
    let limits = layer.limits_on(GPU, Source::Environment).expect("HAMi leaves no GPU out");
    check::amounts(&limits);

    // Only the documented ways of saying so lift a limit.
    let given = |name: &str| {
        let value = |name: &str| Some(lookup(name)?.trim().to_ascii_lowercase());
        [&format!("{name}_0"), name].into_iter().filter_map(value).find(|value| !value.is_empty())
    };
    if let Some(memory) =
        given("CUDA_DEVICE_MEMORY_LIMIT").filter(|_| limits.memory_bytes.is_none())
    {
        let unit = memory.trim_start_matches('0');
        assert!(unit != memory && ["", "k", "m", "g"].contains(&unit), "{memory:?} is unlimited");
    }
    let Some(percent) = given("CUDA_DEVICE_SM_LIMIT") else { return };
    let policy = lookup("GPU_CORE_UTILIZATION_POLICY").unwrap_or_default().to_ascii_lowercase();
    let is_lifted = ["", "100"].contains(&percent.trim_start_matches(['+', '0']));
    if !is_lifted && policy.trim() != "disable" {
        assert!(limits.share().is_some(), "{percent:?} is no share");
        let has_ceiling = limits.limit().is_some_and(|limit| limit < Share::WHOLE);
        assert_eq!(has_ceiling, !["", "default"].contains(&policy.trim()), "{policy:?}");
    }
}
