//! Who is swapped out when the card is full, and who never is.

use super::*;
use gpufrac_policy::swap::MARGIN;
use std::time::Duration;

#[test]
fn tenants_that_fit_together_are_never_swapped() {
    let lab = lab();
    let mut models = [Model::load(&lab, "chat", 15), Model::load(&lab, "speech", 5)];
    for model in &mut models {
        model.answer();
        assert_eq!(record(&lab, &model.shell).checkpoints, 0);
        assert_eq!(model.shell.process.stderr(), "");
    }
}

#[test]
fn a_tenant_sees_its_whole_quota_and_gets_it_by_every_path() {
    for path in ["plain", "pitched", "array", "pool-default", "vmm", "graph", "module"] {
        let lab = lab();
        let mut chat = Model::load(&lab, "chat", 20);
        let mut image = lab.tenant("SWAP=on MEMORY=12GiB");
        assert_eq!(image.free_and_total().1, 12 * GIB);
        image.assert_exact();
        (0..11).for_each(|_| _ = image.hold(path, GIB));
        assert!(is_out(&lab, &chat.shell), "{path}");
        assert_eq!(image.refusal(path, GIB), OUT_OF_MEMORY, "{path}");
        chat.answer();
        assert!(is_out(&lab, &image), "{path}");
        assert_eq!(image.process.stderr().lines().count(), 1, "{path}");
        [&chat.shell, &image].into_iter().for_each(|shell| assert_unharmed(&lab, shell));
    }
}

#[test]
fn a_tenant_that_has_filled_the_card_makes_way_for_a_context_and_comes_back() {
    let lab = lab();
    let mut greedy = lab.tenant("SWAP=on");
    let (free, total) = greedy.free_and_total();
    assert_eq!(total, lab.rig.machine.spec().memory_bytes - MARGIN.0);
    greedy.hold("plain", free / (2 * MIB) * (2 * MIB) - 2 * MIB);
    let late = lab.tenant("SWAP=on");
    assert!(is_out(&lab, &greedy));
    greedy.ok("cuCtxSynchronize");
    assert!(is_out(&lab, &late));
}

#[test]
fn the_longest_idle_goes_first_and_low_priority_before_that() {
    for (priority, first_out) in [("normal", 0), ("low", 1)] {
        let lab = lab();
        let settings = ["SWAP=on".into(), format!("SWAP=on PRIORITY={priority}"), "SWAP=on".into()];
        let mut models = settings.map(|settings| Model::with(&lab, &settings, 6));
        for model in &mut models {
            model.answer();
            std::thread::sleep(Duration::from_millis(100));
        }
        let _late = Model::load(&lab, "late", 6);
        let out = models.each_ref().map(|model| is_out(&lab, &model.shell));
        assert_eq!(out, [0, 1, 2].map(|index| index == first_out));
    }
}

#[test]
fn two_that_each_wait_for_what_the_other_holds_both_get_it() {
    let lab = lab();
    let mut models = [(); 2].map(|()| Model::with(&lab, "SWAP=on", 11));
    for model in &mut models {
        model.shell.process.send(&format!("take plain {}", 8 * GIB));
    }
    for model in &mut models {
        assert!(model.shell.process.line().starts_with("0 "));
        model.answer();
        assert_unharmed(&lab, &model.shell);
    }
}

#[test]
fn a_fixed_tenants_quota_is_cleared_as_it_arrives_and_then_left_alone() {
    let lab = lab();
    let [mut chat, mut image] = ["chat", "image"].map(|name| Model::load(&lab, name, 10));
    let mut fixed = lab.tenant("TENANT=fixed MEMORY=8GiB");
    assert!(is_out(&lab, &chat.shell) && !is_out(&lab, &image.shell));
    fixed.assert_exact();
    chat.answer();
    assert!(is_out(&lab, &image.shell));
    fixed.hold("plain", 7 * GIB);
    assert_eq!([&fixed, &chat.shell].map(|shell| record(&lab, shell).checkpoints), [0, 1]);
    image.answer();

    let mut greedy = lab.tenant("SWAP=on");
    assert_eq!(greedy.refusal("plain", 15 * GIB), OUT_OF_MEMORY);
    assert!(greedy.process.stderr().contains("tenant fixed has 8 GiB set aside"));
}

#[test]
fn a_fixed_quota_that_does_not_fit_beside_a_tenant_strands_it_only_while_it_is_used() {
    let lab = lab();
    let mut chat = Model::load(&lab, "chat", 16);
    let mut fixed = lab.tenant("TENANT=fixed MEMORY=12GiB");
    fixed.hold("plain", GIB);
    assert_eq!(record(&lab, &chat.shell).checkpoints, 0);
    assert_eq!(swap_out(&lab, &chat.shell), None);
    chat.answer();

    let rest = fixed.hold("plain", 10 * GIB);
    chat.send_request();
    wait_for_line(&chat.shell, "goes on waiting: tenant fixed has 12 GiB set aside");
    fixed.give(&rest);
    chat.expect_answer();
    assert_unharmed(&lab, &chat.shell);
}

#[test]
fn neighbours_know_that_a_job_whose_grant_has_gone_is_still_swappable() {
    let lab = lab();
    let mut command = lab.rig.tenant(&lab.program, "TENANT=chat");
    let mut chat =
        lab.spawn(command.env("GPUFRAC_FALLBACK", "GPUFRAC_MEMORY=16GiB GPUFRAC_SWAP=on"));
    chat.open(0);
    chat.hold("plain", 15 * GIB);
    let mut image = Model::load(&lab, "image", 11);
    chat.ok("cuCtxSynchronize");
    image.answer();
}

#[test]
fn nobody_in_the_table_can_take_the_room_of_a_restore() {
    let lab = Lab::new(&card(5));
    let mut chat = Model::load(&lab, "chat", 16);
    let mut unlimited = lab.tenant("TENANT=unlimited");
    assert_eq!(swap_out(&lab, &chat.shell), None);
    chat.send_request();
    wait_until(&lab, &chat.shell, Residence::SwappingIn);
    assert_eq!(unlimited.refusal("plain", 12 * GIB), OUT_OF_MEMORY);
    chat.expect_answer();
}

#[test]
fn a_busy_tenant_keeps_the_card_for_its_turn_and_then_makes_way() {
    let lab = Lab::new(&card(100));
    let [mut chat, mut image] =
        [("chat", 16), ("image", 12)].map(|(it, gib)| Model::load(&lab, it, gib));
    chat.answer();
    // One launch, and then no call for longer than any turn.
    chat.shell.ok("spin 2000000000");
    image.answer();
    assert_eq!(lab.rig.machine.record().process(chat.shell.pid, 0).kernels, 1);
    chat.answer();
    [&chat.shell, &image.shell].into_iter().for_each(|shell| assert_unharmed(&lab, shell));
}
