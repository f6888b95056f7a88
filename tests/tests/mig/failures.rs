//! Changes are made whole or not at all.

use crate::Host;
use gpufrac_driver::nvml::{
    NVML_ERROR_FUNCTION_NOT_FOUND, NVML_ERROR_INSUFFICIENT_RESOURCES, NVML_ERROR_UNKNOWN,
};
use gpufrac_sim::Fault;
use gpufrac_tests::Process;

/// The change has every kind of step, and turns MIG on for one GPU and off for another.
#[test]
fn a_failure_at_any_nvml_call_leaves_the_old_layout_or_the_new() {
    let host = Host::new("3xA30");
    host.ok("mig enable --gpu 0,1");
    host.ok("mig create --gpu 0 2g.12gb 1g.6gb");
    host.ok("mig create --gpu 1 1c.4g.24gb");
    host.write("old", &host.ok("mig export"));
    host.write(
        "new",
        "version: v1\nmig-configs:\n\
         - {devices: [0], mig-enabled: true, mig-devices: {1c.2g.12gb: 2, 1g.6gb+me: 1}}\n\
         - {devices: [1], mig-enabled: false}\n\
         - {devices: [2], mig-enabled: true, mig-devices: {4g.24gb: 1}}",
    );
    let state = || [0, 1, 2].map(|gpu| host.layout(gpu)).join("; ");
    let (machine, old) = (&host.rig.machine, state());
    let mut restored = 0;
    for passed in 0.. {
        machine.inject(Fault::NvmlCall { passed, code: NVML_ERROR_UNKNOWN });
        let finished = host.run("mig apply -f new");
        let is_past_the_end = machine.has_faults();
        machine.clear_faults();
        if finished.status.success() {
            assert_eq!(state(), "1g.6gb+me 2g.12gb[1, 1]; off; 4g.24gb", "call {passed}");
            host.ok("mig apply -f old");
        }
        assert_eq!(state(), old, "call {passed}: {finished:?}");
        restored += u32::from(finished.stderr.contains("the former layout is in place"));
        if is_past_the_end {
            finished.succeeded();
            break;
        }
    }
    assert!(restored > 50, "only {restored} failures struck during the change");
}

#[test]
fn a_failure_while_setting_power_leaves_the_old_limits_or_the_new() {
    let host = Host::new("3xH100");
    let machine = &host.rig.machine;
    let state = || format!("{:?}", [0, 1, 2].map(|gpu| machine.power_limit_mw(gpu)));
    let old = state();
    machine.inject(Fault::calls("nvmlDeviceSetPowerManagementLimit", NVML_ERROR_UNKNOWN, 1));
    host.refused("power --budget 900W", "no limit has changed");
    for passed in 0.. {
        machine.inject(Fault::NvmlCall { passed, code: NVML_ERROR_UNKNOWN });
        host.run("power --budget 900W");
        if machine.has_faults() {
            break;
        }
        assert!([&old, "[300000, 300000, 300000]"].contains(&state().as_str()), "call {passed}");
        (0..3).for_each(|gpu| machine.set_power_limit_mw(gpu, 700_000).unwrap());
    }
    assert_ne!(state(), old);
}

#[test]
fn a_layout_that_cannot_be_restored_is_reported_as_such() {
    let host = Host::with_instances("A30", "4g.24gb");
    host.write_layout("layout", "2g.12gb: 2");
    let create = "nvmlDeviceCreateGpuInstanceWithPlacement";
    host.rig.machine.inject(Fault::calls(create, NVML_ERROR_INSUFFICIENT_RESOURCES, 100));
    let finished = host.run("mig apply -f layout");
    assert!(finished.stderr.contains("could not be restored"), "{finished:?}");
    assert_eq!(finished.status.code(), Some(1));
}

#[test]
fn a_function_that_the_driver_lacks_is_named_and_status_does_without() {
    let host = Host::with_instances("A30", "4g.24gb");
    let function = "nvmlDeviceGetComputeRunningProcesses_v3";
    host.rig.machine.inject(Fault::calls(function, NVML_ERROR_FUNCTION_NOT_FOUND, 100));
    host.refused("mig destroy --all", &format!("too old to have {function}"));
    let gpu = &host.json("status")["gpus"][0];
    assert!(gpu["memory_bytes"].is_u64() && gpu["unmanaged"].is_null(), "{gpu}");
}

#[test]
fn changes_made_at_once_all_take_effect() {
    let host = Host::new("A100-40");
    host.ok("mig enable");
    let creators = [(); 7].map(|()| Process::start(&mut host.command("mig create 1g.5gb")));
    creators.into_iter().for_each(|creator| drop(creator.finish().succeeded()));
    assert_eq!(host.layout(0), ["1g.5gb"; 7].join(" "));
}

#[test]
fn a_bad_flag_exits_with_1_like_any_other_failure() {
    Host::new("H100").refused("mig apply --no-such-flag", "--no-such-flag");
}
