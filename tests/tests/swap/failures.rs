//! Processes that die or stop at each step, unmanaged processes, and a driver that fails.

use super::*;
use gpufrac_sim::Fault;

const STEPS: [Residence; 3] =
    [Residence::SwappingOut, Residence::SwappedOut, Residence::SwappingIn];

/// Leaves a tenant of 16 GiB at `step` of a round trip.
fn caught_at(lab: &Lab, step: Residence) -> Model<'_> {
    let mut chat = Model::load(lab, "chat", 16);
    request(lab, &chat.shell, SwapRequest::Out);
    if step == Residence::SwappingIn {
        wait_until(lab, &chat.shell, Residence::SwappedOut);
        chat.send_request();
    }
    wait_until(lab, &chat.shell, step);
    chat
}

#[test]
fn a_tenant_that_is_killed_at_any_step_leaves_nothing_behind() {
    for step in STEPS {
        let lab = Lab::new(&card(10));
        let chat = caught_at(&lab, step);
        let pid = chat.shell.pid;
        drop(chat);
        Model::load(&lab, "next", 22).answer();
        let record = lab.rig.machine.record();
        assert_eq!((record.process(pid, 0).bytes, record.checkpoint(pid).host_bytes), (0, 0));
    }
}

#[test]
fn a_tenant_that_is_stopped_at_any_step_hangs_nobody_and_loses_nothing() {
    std::thread::scope(|scope| {
        for step in [Residence::Resident].into_iter().chain(STEPS) {
            scope.spawn(move || {
                let lab = Lab::new(&card(10));
                let mut chat = match step {
                    Residence::Resident => Model::load(&lab, "chat", 16),
                    step => caught_at(&lab, step),
                };
                lab.rig.machine.frozen(|| chat.shell.process.stop());
                let step = in_table(&lab, &chat.shell).swap.residence;
                let mut image = lab.tenant("SWAP=on");
                let refusal = image.refusal("plain", 12 * GIB);
                assert_eq!(refusal == 0, step == Residence::SwappedOut, "{step:?}");
                assert!(refusal == 0 || image.process.stderr().contains("is stopped"));
                chat.shell.process.signal(libc::SIGCONT);
                if step != Residence::SwappingIn {
                    chat.send_request();
                }
                chat.expect_answer();
                assert_unharmed(&lab, &chat.shell);
            });
        }
    });
}

#[test]
fn it_stays_out_while_an_unmanaged_process_has_the_room_and_says_so() {
    let lab = lab();
    let mut chat = caught_at(&lab, Residence::SwappedOut);
    let mut game = lab.bare();
    let textures = game.hold("plain", 10 * GIB);
    chat.send_request();
    wait_for_line(&chat.shell, "goes on waiting: processes outside gpufrac hold 10.5");
    game.give(&textures);
    chat.expect_answer();
    assert_unharmed(&lab, &chat.shell);
}

#[test]
fn room_that_an_unmanaged_process_has_taken_is_made_up_by_a_swap() {
    let lab = lab();
    let mut image = lab.tenant("SWAP=on");
    let mut chat = Model::load(&lab, "chat", 10);
    let mut game = lab.bare();
    game.hold("plain", 8 * GIB);
    image.hold("plain", 10 * GIB);
    assert_eq!(image.process.stderr(), "");
    chat.answer();
    assert!(is_out(&lab, &image));
}

#[test]
fn a_restore_that_an_unmanaged_process_spoils_ends_in_an_error_and_not_a_hang() {
    let lab = Lab::new(&card(3));
    let mut game = lab.bare();
    let mut chat = caught_at(&lab, Residence::SwappingIn);
    std::thread::sleep(std::time::Duration::from_millis(300));
    game.hold("plain", 10 * GIB);
    assert_eq!(chat.shell.process.line(), "46 0");
    wait_for_line(&chat.shell, "has lost its memory");
    assert!(chat.shell.process.finish().status.success());
}

#[test]
fn a_step_that_fails_and_changes_nothing_loses_nothing() {
    for step in ["Lock", "Checkpoint", "Restore", "Unlock"] {
        let lab = lab();
        let mut chat = Model::load(&lab, "chat", 16);
        lab.rig.machine.inject(Fault::calls(&format!("cuCheckpointProcess{step}"), 304, 1));
        let is_refused = matches!(step, "Lock" | "Checkpoint");
        assert_eq!(swap_out(&lab, &chat.shell), is_refused.then_some(Obstacle::DriverError));
        chat.answer();
        assert_eq!(swap_out(&lab, &chat.shell), None);
        chat.answer();
    }
}

fn close_socket_to_companion(model: &mut Model) {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", model.shell.pid)).unwrap().flatten();
    let is_socket = |it: &std::fs::DirEntry| {
        it.path().read_link().is_ok_and(|target| target.to_string_lossy().starts_with("socket:"))
    };
    let sockets: Vec<_> = descriptors.filter(is_socket).collect();
    assert_eq!(sockets.len(), 1);
    model.shell.ok(&format!("close {}", sockets[0].file_name().display()));
}

#[test]
fn a_lost_companion_or_table_is_replaced() {
    let lab = lab();
    let mut chat = caught_at(&lab, Residence::SwappedOut);
    let mut image = Model::load(&lab, "image", 12);
    close_socket_to_companion(&mut chat);
    std::fs::remove_dir_all(lab.rig.table_dir()).unwrap();
    chat.answer();
    image.answer();
    [&chat.shell, &image.shell].into_iter().for_each(|shell| assert_unharmed(&lab, shell));
}

#[test]
fn no_nvml_call_that_fails_once_as_a_process_starts_keeps_it_resident() {
    for passed in 0..20 {
        let lab = lab();
        lab.rig.machine.inject(Fault::NvmlCall { passed, code: 999 });
        let mut chat = Model::load(&lab, "chat", 1);
        lab.rig.machine.clear_faults();
        assert_eq!(swap_out(&lab, &chat.shell), None, "call {passed} failed");
        chat.answer();
    }
}

#[test]
fn no_nvml_call_that_fails_once_as_a_companion_is_replaced_keeps_its_process_out() {
    let lab = lab();
    let mut chat = Model::load(&lab, "chat", 1);
    for passed in 0..10 {
        assert_eq!(swap_out(&lab, &chat.shell), None);
        close_socket_to_companion(&mut chat);
        lab.rig.machine.inject(Fault::NvmlCall { passed, code: 999 });
        chat.answer();
        lab.rig.machine.clear_faults();
    }
    assert_unharmed(&lab, &chat.shell);
}
