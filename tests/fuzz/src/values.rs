//! Every single value of a variable, a flag or the config. Each line is tried as each of them.

use crate::check::{round_trip, value};
use gpufrac_daemon::Listen;
use gpufrac_host::InstanceSelector;
use gpufrac_host::nvml::Watts;
use gpufrac_host::power::Limit;
use gpufrac_policy::mig::{Profile, ProfileName};
use gpufrac_policy::*;
use gpufrac_settings::TenantSetting;

pub fn run(input: &[u8]) {
    String::from_utf8_lossy(input).split('\n').for_each(check);
}

fn check(text: &str) {
    if let Some(share) = round_trip::<Share>(text) {
        assert!(share > Share::NONE && share <= Share::WHOLE);
        // Floating point is a second opinion on the plain form.
        if let Ok(number) = text.trim().parse::<f64>() {
            assert!((number - share.as_f64()).abs() < 2e-9);
        }
    }
    assert_ne!(round_trip(text), Some(Memory::Bytes(Bytes(0))));
    let is_off = round_trip(text) == Some(Compute::Off);
    assert_eq!(is_off, text.trim().eq_ignore_ascii_case("off"));
    round_trip::<GpuUuid>(text);
    round_trip::<GpuSelector>(text);
    round_trip::<PerGpu<Share>>(text);
    round_trip::<PerGpu<Compute>>(text);
    if let Some(list) = round_trip::<PerGpu<Memory>>(text) {
        assert!((1..=MAX_GPUS + 1).contains(&list.selectors().count()));
    }
    round_trip::<Priority>(text);
    round_trip::<Mode>(text);
    round_trip::<LogLevel>(text);
    round_trip::<ProfileName>(text);
    if let Some(slice) = round_trip::<Profile>(text).map(|profile| profile.on(None)) {
        assert!(slice.memory > Bytes(0) && slice.compute > Share::NONE);
    }
    value::<Watts>(text);
    value::<Limit>(text);
    value::<InstanceSelector>(text);
    value::<Listen>(text);
    value::<TenantSetting>(text);

    // The table and the stored grants keep a name as text, and read it again.
    let name = TenantName::lossy(text);
    assert!(name.as_str().len() <= TenantName::MAX_BYTES);
    assert_eq!(round_trip(name.as_str()), Some(name));
}
