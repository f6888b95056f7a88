//! Tenants inside a MIG device.

use super::*;
use gpufrac_bench::load::{Load, Shape};
use gpufrac_tests::gpufrac;
use std::time::Duration;

/// An A100-80 with two `3g.40gb` devices.
fn lab() -> Lab {
    let spec = Spec::of_model("A100-80").unwrap();
    let lab = Lab::on(&Spec { context_bytes: 500 << 20, context_unlisted_bytes: 0, ..spec });
    let machine = &lab.rig.machine;
    let profile = spec.model.profiles.iter().find(|profile| profile.id == 9).unwrap();
    machine.set_mig_mode(0, true).unwrap();
    for start in [0, 4] {
        let instance = machine.create_gpu_instance(0, profile, Some(start)).unwrap();
        machine.create_compute_instance(instance, 3, None).unwrap();
    }
    lab
}

impl Lab {
    fn inside(&self, instance: usize, program: &Path, settings: &str) -> Command {
        let mut command = self.rig.tenant(program, settings);
        command.env("CUDA_VISIBLE_DEVICES", &self.rig.machine.record().instances[instance].uuid);
        command
    }
}

#[test]
fn amounts_are_of_the_device_and_lists_name_it_or_its_card() {
    let lab = lab();
    let second = lab.rig.machine.record().instances.remove(1);
    let cases = [
        ("FRACTION=0.25".to_owned(), 10_048),
        ("MEMORY=0=2000M".to_owned(), 2000),
        (format!("MEMORY=0=2000M,{}=3000M", second.uuid), 3000),
        ("PROFILE=1g.5gb".to_owned(), 5120),
    ];
    for (settings, quota_mib) in cases {
        let mut process = open(&mut lab.inside(1, &lab.probe, &settings));
        let rest = format!("alloc {}", quota_mib - 500);
        expect(&mut process, &[(&rest, "0"), ("alloc 2", "2")]);
        assert_eq!(lab.held_mib(&process, second.device), quota_mib, "{settings}");
    }
}

#[test]
fn two_tenants_split_a_device_and_its_sibling_is_another_gpu() {
    let lab = lab();
    let tenants = [(0, "FRACTION=0.25"), (0, "FRACTION=0.75"), (1, "FRACTION=0.1")];
    let mut loads = tenants.map(|(instance, settings)| {
        let mut command = lab.inside(instance, &gpufrac(), settings);
        let mut load = Load::spawn(&mut command, &Shape::saturating(5_000_000)).unwrap();
        load.ready().unwrap();
        load
    });
    loads.iter_mut().for_each(|load| load.go().unwrap());
    let [before, after] = [500, 3000].map(|millis| {
        std::thread::sleep(Duration::from_millis(millis));
        lab.rig.machine.record()
    });
    let [small, large, apart] = [0, 1, 2].map(|index| {
        let (pid, device) = (loads[index].pid(), after.instances[tenants[index].0].device);
        let busy_ns = after.process(pid, device).busy_ns - before.process(pid, device).busy_ns;
        busy_ns as f64 / (after.now_ns - before.now_ns) as f64
    });
    assert!((small / (small + large) - 0.25).abs() < 0.1, "{small} against {large}");
    assert!(apart > 0.5, "{apart}");
    assert_eq!(loads.each_ref().map(Load::stderr), ["", "", ""]);
}
