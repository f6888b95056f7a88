//! `include/gpufrac.h`.

use super::*;

#[test]
fn the_example_runs_with_the_shim_and_without() {
    let lab = Lab::new();
    let example = lab.rig.compile("../../include/examples/limits", &["-std=c99", "-pedantic"]);
    let output = |mut command: Command| Process::run(&mut command).succeeded().stdout;
    let _sibling = lab.open("FRACTION=0.25 TENANT=web");
    assert_eq!(
        output(lab.rig.tenant(&example, "FRACTION=0.25 TENANT=web")),
        "web: 500 of 2500 MiB used, 25% of the GPU's time\n"
    );
    for unmanaged in [lab.rig.bare(&example), lab.rig.tenant(&example, "")] {
        assert_eq!(output(unmanaged), "no limits: the whole GPU is ours\n");
    }
}

#[test]
fn usage_agrees_with_the_card() {
    let lab = Lab::new();
    let [mut first, mut second] = [(); 2].map(|()| lab.open("MEMORY=4000M TENANT=a"));
    expect(&mut first, &[("alloc 1000", "0"), ("alloc 3000", "2")]);
    expect(&mut second, &[("alloc 200", "0")]);
    let (own, other) = (lab.held_mib(&second, 0), lab.held_mib(&first, 0));
    let wanted =
        format!("status=0 card=10000 quota=4000 used={} process={own} refusals=1", own + other);
    expect_info(&mut second, &wanted);
}

#[test]
fn a_swapped_out_process_is_answered_and_stays_out() {
    let lab = Lab::new();
    let mut process = lab.open("MEMORY=4000M TENANT=a SWAP=on");
    let swap = |way| {
        Process::run(lab.rig.bare(gpufrac_tests::gpufrac()).args([way, "a"])).succeeded();
    };
    expect_info(&mut lab.open("MEMORY=1000M"), "swappable=0");
    expect_info(&mut process, "swappable=1 is_out=0 out=0 outs=0 ins=0 timed=0");
    let held = lab.held_mib(&process, 0);
    swap("swap-out");
    let wanted = format!("status=0 used={held} is_out=1 out={held} outs=1 ins=0 timed=1");
    expect_info(&mut process, &wanted);
    assert_eq!(lab.held_mib(&process, 0), 0);
    swap("swap-in");
    expect_info(&mut process, "is_out=0 out=0 outs=1 ins=1");
}

#[test]
fn asking_takes_no_share_from_others() {
    let lab = Lab::new();
    let (mut worker, mut asker) = (lab.open("TENANT=a"), init(&mut lab.command("TENANT=b")));
    expect_info(&mut asker, "share=0.5 used=0");
    expect_info(&mut worker, "share=1");
}

#[test]
fn each_failure_has_its_status() {
    let lab = Lab::new();
    let mut process = Process::start(&mut lab.command("MEMORY=0=1G"));
    expect_info(&mut process, "status=2 quota=0");
    expect(&mut process, &[("init", "0")]);
    for device in ["1", "2", "-1"] {
        assert!(process.ask(&format!("query {device}")).starts_with("status=2 "), "{device}");
    }
    expect_info(&mut Process::start(&mut lab.command("MEMORY=lots")), "status=3");
}

#[test]
fn the_struct_may_be_older_or_newer_than_the_shim() {
    let lab = Lab::new();
    let steps = [
        ("query-sized 24", "0 known=24 written=24 ours=264"),
        ("query-sized 224", "0 known=224 written=224 ours=264"),
        ("query-sized 400", "0 known=264 written=400 ours=264"),
        ("query-sized 4", "4 known=-1 written=0 ours=264"),
    ];
    expect(&mut lab.open("FRACTION=0.5"), &steps);
}
