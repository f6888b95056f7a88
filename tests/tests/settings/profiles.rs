//! Soft profiles.

use super::*;
use gpufrac_tests::{PrivateRoot, gpufrac};

#[test]
fn a_profile_is_a_quota_and_both_a_share_and_a_limit() {
    let lab = Lab::new();
    let cases = [
        ("PROFILE=1g.5gb", "quota=5120 share=0.142857 limit=0.142857"),
        ("PROFILE=a100-40:1G.5GB", "quota=4864 share=0.142857 limit=0.142857"),
        ("PROFILE=2c.3g.8gb", "quota=8192 share=0.285714 limit=0.285714"),
        ("PROFILE=7g.80gb", "quota=10000 share=1 limit=1"),
        ("PROFILE=1g.5gb MEMORY=1G COMPUTE=0.5", "quota=1024 share=0.5 limit=0.5"),
        ("PROFILE=1g.5gb COMPUTE_LIMIT=0.5", "share=0.142857 limit=0.5"),
        ("PROFILE=1g.5gb COMPUTE=off", "quota=5120 share=0 limit=1"),
    ];
    for (settings, wanted) in cases {
        expect_info(&mut lab.open(settings), wanted);
    }
    assert_cannot_start(&mut lab.command("PROFILE=1g.5gb FRACTION=0.2"), &["not both"]);
}

#[test]
fn a_profile_comes_from_a_flag_or_the_file_too() {
    let lab = Lab::new();
    let mut run = lab.rig.bare(gpufrac());
    run.env("GPUFRAC_FRACTION", "0.9").args(["run", "--profile", "A30:1g.6gb", "--"]);
    let mut process = open(run.arg(&lab.probe));
    expect(&mut process, &[("alloc 5454", "2"), ("alloc 5452", "0")]);
    assert_eq!(lab.held_mib(&process, 0), 5952);

    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    std::fs::write(root.outside("/etc/gpufrac/env"), "GPUFRAC_PROFILE=A30:1g.6gb").unwrap();
    let mut greedy = open(&mut root.enter(&lab.command("FRACTION=0.9")));
    expect_info(&mut greedy, "quota=5952 share=0.25 limit=0.25");
}

#[test]
fn a_bare_name_is_the_cards_own_profile_to_cuda_and_nvml_alike() {
    for (model, mib) in [("H100-80", 9984), ("A100-80", 9728), ("H200-141", 10_240)] {
        let lab = Lab::on(&Spec::of_model(model).unwrap());
        let total = format!("0 {mib}");
        expect(&mut Process::start(&mut lab.command("PROFILE=1g.10gb")), &[("nvml 0", &total)]);
        expect(&mut lab.open("PROFILE=1g.10gb"), &[("total 0", &total)]);
    }
}
