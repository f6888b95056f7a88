//! The driver's rules for MIG.

use gpufrac_sim::client::Client;
use gpufrac_sim::mig::{GpuInstance, Mode, Refused};
use gpufrac_sim::{Machine, Spec};
use std::sync::Arc;
use tempfile::TempDir;

fn machine(model: &str) -> (TempDir, Arc<Machine>) {
    let dir = TempDir::new().unwrap();
    let machine = Machine::create(dir.path(), &Spec::of_model(model).unwrap()).unwrap();
    (dir, Arc::new(machine))
}

fn create(machine: &Machine, id: u32, start: Option<u32>) -> Result<GpuInstance, Refused> {
    let profile = machine.spec().model.profiles.iter().find(|profile| profile.id == id);
    machine.create_gpu_instance(0, profile.unwrap(), start)
}

#[test]
fn the_drivers_own_placement_depends_on_order() {
    for (ids, last) in
        [([19, 19, 14, 9], Err(Refused::InsufficientResources)), ([9, 19, 14, 19], Ok(()))]
    {
        let (_dir, machine) = machine("A100-40");
        machine.set_mig_mode(0, true).unwrap();
        assert_eq!(
            ids.map(|id| create(&machine, id, None).map(drop)),
            [Ok(()), Ok(()), Ok(()), last]
        );
    }
}

#[test]
fn placements_are_checked() {
    let (_dir, machine) = machine("A100-40");
    assert_eq!(create(&machine, 9, None), Err(Refused::NotSupported));
    machine.set_mig_mode(0, true).unwrap();
    assert_eq!(create(&machine, 9, Some(2)), Err(Refused::InvalidArgument));
    create(&machine, 20, Some(1)).unwrap();
    assert_eq!(create(&machine, 9, Some(0)), Err(Refused::InsufficientResources));
    assert_eq!(create(&machine, 20, Some(2)), Err(Refused::InsufficientResources));
}

#[test]
fn a_mode_stays_pending_while_the_gpu_is_open_and_only_ampere_keeps_it() {
    for (model, is_kept) in [("A30", true), ("H100-80", false)] {
        let (_dir, machine) = machine(model);
        let hold = machine.attach(0).unwrap();
        assert_eq!(machine.set_mig_mode(0, true), Err(Refused::InUse));
        assert_eq!(machine.mig_mode(0), Mode { current: false, pending: true });
        drop(hold);
        machine.set_mig_mode(0, true).unwrap();
        create(&machine, 0, None).unwrap();
        machine.reboot();
        assert_eq!((machine.mig_mode(0).current, machine.gpu_instances(0).count()), (is_kept, 0));
    }
}

#[test]
fn compute_instances_share_memory_only_within_their_gpu_instance() {
    let (_dir, machine) = machine("A100-40");
    machine.set_mig_mode(0, true).unwrap();
    let [left, right] = [0, 4].map(|start| create(&machine, 9, Some(start)).unwrap());
    let [used, sibling, apart] = [(left, 2), (left, 1), (right, 3)]
        .map(|(parent, width)| machine.create_compute_instance(parent, width, None).unwrap());
    let client = Client::join(machine.clone()).unwrap();
    assert!(client.take(used.device(), left.memory_bytes(), true));
    assert_eq!(client.free_bytes(sibling.device()), 0);
    assert_eq!(client.free_bytes(apart.device()), 19_968 << 20);
    assert_eq!(machine.destroy_compute_instance(used), Err(Refused::InUse));
    assert_eq!(machine.destroy_gpu_instance(right), Err(Refused::InUse));
    drop(client);
    assert_eq!(machine.destroy_compute_instance(used), Ok(()));
}
