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

/// Each `refusal` is its cause and source, and the MiB that were asked for, used and allowed.
#[test]
fn the_last_refusal_is_the_processs_own_and_names_the_limit_that_it_met() {
    let lab = Lab::new();
    let refuse = |process: &mut Process, mib: u32, wanted: &str| {
        expect(process, &[(&format!("alloc {mib}"), "2")]);
        expect_info(process, wanted);
    };
    let [mut first, mut second] = [(); 2].map(|()| lab.open("MEMORY=4000M TENANT=a"));
    refuse(&mut first, 5000, "refusal=2,3,5000,1000,4000");
    refuse(&mut first, 3002, "refusal=2,3,3002,1000,4000");
    expect_info(&mut second, "refusals=2 refusal=1,0,0,0,0");

    // The card has lost 1,500 MiB to three contexts, so the driver refuses what the quota allows.
    let mut large = lab.open("MEMORY=9900M");
    refuse(&mut large, 9000, "refusals=1 refusal=5,0,9000,500,9000");
    refuse(&mut large, 8800, "refusals=2 refusal=5,0,8800,500,9000");
    drop((first, second, large));

    publish(&lab.rig.table_dir(), [lab.grant_of("b", None, "MEMORY=3000M")]);
    refuse(&mut lab.open(""), 7000, "refusal=4,0,7000,500,7000");
    let mut sibling = lab.open("TENANT=b");
    let mut shell = lab.rig.tenant("sh", "TENANT=b");
    let mut child = open(shell.args(["-c", "GPUFRAC_MEMORY=1500M $0"]).arg(&lab.probe));
    refuse(&mut child, 1200, "refusal=3,3,1200,500,1500");
    expect(&mut sibling, &[("alloc 1500", "0")]);
    refuse(&mut child, 800, "refusal=2,1,800,2500,3000");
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
        ("query-sized 24", "0 known=24 written=24 ours=296"),
        ("query-sized 224", "0 known=224 written=224 ours=296"),
        ("query-sized 264", "0 known=264 written=264 ours=296"),
        ("query-sized 400", "0 known=296 written=400 ours=296"),
        ("query-sized 4", "4 known=-1 written=0 ours=296"),
    ];
    expect(&mut lab.open("FRACTION=0.5"), &steps);
}
