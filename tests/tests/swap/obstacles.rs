//! What keeps a process resident. Its neighbours then get the ordinary out-of-memory error.

use super::*;

#[track_caller]
fn assert_stays(lab: &Lab, chat: &mut Model, obstacle: Obstacle) {
    let mut image = lab.tenant("SWAP=on TENANT=image");
    assert_eq!(image.refusal("plain", 12 * GIB), OUT_OF_MEMORY);
    let stderr = image.process.stderr();
    assert!(stderr.contains(&format!("stays resident because {obstacle}")), "{stderr}");
    assert_eq!(in_table(lab, &chat.shell).swap.obstacle, Some(obstacle));
    chat.answer();
    assert_eq!(record(lab, &chat.shell).checkpoints, 0);
    assert_unharmed(lab, &chat.shell);
}

#[test]
fn memory_that_the_driver_cannot_checkpoint_keeps_it_resident() {
    let uses: [(fn(&mut Model), _); 2] = [
        (|it| _ = it.shell.hold("managed", MIB), Obstacle::ManagedMemory),
        (
            |it| _ = it.shell.ok(&format!("cuIpcGetMemHandle [0] {}", it.address)),
            Obstacle::SharedMemory,
        ),
    ];
    for (make_use, obstacle) in uses {
        let lab = lab();
        let mut chat = Model::load(&lab, "chat", 16);
        make_use(&mut chat);
        assert_stays(&lab, &mut chat, obstacle);
    }
}

#[test]
fn a_process_on_two_gpus_stays_resident() {
    let lab = Lab::new(&Spec { gpus: 2, ..card(1000) });
    let mut chat = Model::load(&lab, "chat", 16);
    chat.shell.ok("cuDevicePrimaryCtxRetain [0] 1");
    assert_stays(&lab, &mut chat, Obstacle::SeveralGpus);
}

#[test]
fn so_does_a_rank_whose_job_has_another_on_another_gpu() {
    let lab = Lab::new(&Spec { gpus: 2, ..card(1000) });
    let mut first = Model::load(&lab, "job", 16);
    let mut second = lab.start("SWAP=on TENANT=job");
    second.open(1);
    assert_stays(&lab, &mut first, Obstacle::SeveralGpus);
    drop(second);
    assert_eq!(swap_out(&lab, &first.shell), None);
}

#[test]
fn a_host_without_the_memory_gets_no_swap() {
    let lab = Lab::new(&Spec { host_memory_bytes: 16 * GIB, ..card(1000) });
    assert_stays(&lab, &mut Model::load(&lab, "chat", 16), Obstacle::HostMemory);
}

#[test]
fn two_that_leave_together_do_not_take_more_than_the_host_has() {
    let lab = Lab::new(&Spec { host_memory_bytes: 16 * GIB, ..card(100) });
    let mut models = [(); 2].map(|()| Model::with(&lab, "SWAP=on", 10));
    assert_eq!(lab.tenant("SWAP=on").refusal("plain", 20 * GIB), OUT_OF_MEMORY);
    models.iter_mut().for_each(Model::answer);
}

#[test]
fn an_old_or_broken_driver_gets_one_line_and_is_never_trusted_with_a_program() {
    let old = Spec { driver_version: 12040, ..card(1000) };
    let broken = Spec { checkpoint_broken: true, ..card(1000) };
    for (spec, obstacle) in [(old, Obstacle::OldDriver), (broken, Obstacle::TrialFailed)] {
        let lab = Lab::new(&spec);
        let mut chat = Model::load(&lab, "chat", 16);
        assert_stays(&lab, &mut chat, obstacle);
        let stderr = chat.shell.process.stderr();
        assert!(stderr.lines().count() == 1 && stderr.contains(&obstacle.to_string()), "{stderr}");
        // It isn't promised memory that no swap can make room for.
        assert!(lab.tenant("SWAP=on").free() < 8 * GIB);
    }
}

#[test]
fn a_process_whose_work_has_faulted_stays_to_hear_of_it() {
    let lab = lab();
    let mut shell = lab.tenant("SWAP=on");
    let module = shell.get("cuModuleLoadData [0] [1179403647,0,0,0,0,0,0,0]");
    let fault = shell.get(&format!("cuModuleGetFunction [0] {module} 'sim_fault"));
    shell.ok(&format!("launch {fault} 0"));
    assert_eq!(swap_out(&lab, &shell), Some(Obstacle::DriverError));
    assert_eq!(shell.status("cuStreamQuery 0"), 700);
}
