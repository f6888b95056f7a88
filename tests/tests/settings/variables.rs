use super::*;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

#[test]
fn each_form_of_a_quota_sets_the_size_of_the_gpu() {
    let lab = Lab::new();
    let fractions = ["0.2", "20%", " 4/20 "].map(|value| ("FRACTION", value, 2000));
    let sizes = ["4GiB", "4Gi", "4G", "4096m", "4294967296"].map(|value| ("MEMORY", value, 4096));
    let others = [("MEMORY", "1.5 gb", 1536), ("MEMORY", "25%", 2500), ("MEMORY", "1T", 10_000)];
    for (name, value, mib) in fractions.into_iter().chain(sizes).chain(others) {
        let mut process = init(lab.command("").env(format!("GPUFRAC_{name}"), value));
        expect(&mut process, &[("total 0", &format!("0 {mib}"))]);
        assert_eq!(process.finish().succeeded().stderr, "");
    }
}

#[test]
fn a_program_that_has_our_name_is_limited_like_any_other() {
    let lab = Lab::new();
    let namesake = lab.rig.dir().join("gpufrac");
    std::fs::rename(&lab.probe, &namesake).unwrap();
    let mut process = open(&mut lab.rig.tenant(namesake, "MEMORY=2000M"));
    expect(&mut process, &[("total 0", "0 2000"), ("alloc 2000", "2")]);
}

#[test]
fn a_fraction_is_memory_and_share_and_amounts_override_it() {
    let lab = Lab::new();
    for (settings, info) in [
        ("FRACTION=0.2", "quota=2000 share=0.2 limit=1 priority=0 observing=0"),
        ("FRACTION=0.2 MEMORY=3000M COMPUTE=70%", "quota=3000 share=0.7"),
        ("FRACTION=0.2 COMPUTE=OFF", "quota=2000 share=0"),
        ("FRACTION=0.2 MEMORY= PROFILE=", "quota=2000"),
        ("COMPUTE=0.7 COMPUTE_LIMIT=0.3", "quota=10000 share=0.3 limit=0.3"),
        ("PRIORITY=High", "share=1 priority=1"),
        ("PRIORITY=low MODE=observe", "priority=-1 observing=1"),
    ] {
        expect_info(&mut lab.open(settings), info);
    }
}

#[test]
fn a_bad_value_fails_cuinit_with_one_line() {
    let lab = Lab::new();
    for (setting, accepted) in [
        ("FRACTION=1.5", "such as 0.2, 20% or 4/20"),
        ("FRACTION=0", "above 0"),
        ("MEMORY=4096", "such as 4GiB"),
        ("MEMORY=0=4G,0=2G", "names no GPU twice"),
        ("MEMORY=first=4G", "nvidia-smi index"),
        ("COMPUTE=half", "or off"),
        ("COMPUTE_LIMIT=off", "a fraction"),
        ("PRIORITY=urgent", "high, normal or low"),
        ("PROFILE=9z", "expected"),
        ("MODE=strict", "enforce or observe"),
        ("LOG=loud", "warn, info or debug"),
    ] {
        assert_cannot_start(&mut lab.command(setting), &[&format!("GPUFRAC_{setting}"), accepted]);
    }
    assert_cannot_start(&mut lab.command("TENANT=a\x1b[2J"), &["GPUFRAC_TENANT=a\\u{1b}[2J"]);
    let garbled = OsStr::from_bytes(b"caf\xe9");
    assert_cannot_start(
        lab.command("").env("GPUFRAC_TENANT", garbled),
        &["GPUFRAC_TENANT", "UTF-8"],
    );
    assert!(
        lab.rig.machine.record().processes.iter().all(|process| process.gpus[0].peak_bytes == 0)
    );
}

#[test]
fn a_tool_that_uses_only_nvml_gets_the_line_and_no_crash() {
    let lab = Lab::new();
    let mut process = Process::start(&mut lab.command("MEMORY=lots"));
    process.ask("nvml 0");
    process.ask("nvml 1");
    assert_one_line(&process.finish().succeeded().stderr, &["GPUFRAC_MEMORY=lots"]);
}

#[test]
fn settings_count_until_the_first_call_and_not_after() {
    let lab = Lab::new();
    let mut process = Process::start(&mut lab.command(""));
    expect(&mut process, &[("setenv GPUFRAC_MEMORY 1000M", "0"), ("init", "0")]);
    expect(&mut process, &[("setenv GPUFRAC_MEMORY 9000M", "0"), ("init", "0"), ("open 0", "0")]);
    expect(&mut process, &[("alloc 502", "2"), ("alloc 500", "0")]);
    assert_eq!(lab.held_mib(&process, 0), 1000);
}

#[test]
fn lists_follow_the_physical_gpu() {
    let lab = Lab::new();
    let uuid = &lab.rig.machine.record().gpus[1].uuid;
    for list in ["0=1000M,1=2000M", "*=1000M,1=20%", &format!("{uuid}=2000M,*=1000M")] {
        let mut command = lab.command(&format!("MEMORY={list}"));
        expect(&mut init(&mut command), &[("total 0", "0 1000"), ("total 1", "0 2000")]);
        let mut swapped = open(command.env("CUDA_VISIBLE_DEVICES", "1,0"));
        expect(&mut swapped, &[("total 1", "0 1000"), ("alloc 1500", "0"), ("alloc 2", "2")]);
        assert_eq!(lab.held_mib(&swapped, 1), 2000);
    }
}

#[test]
fn a_gpu_that_a_list_leaves_out_cannot_be_used() {
    let lab = Lab::new();
    let mut process = init(&mut lab.command("FRACTION=1=0.5"));
    expect(
        &mut process,
        &[("open 0", "46"), ("open 0", "46"), ("open 1", "0"), ("total 1", "0 5000")],
    );
    assert_eq!(lab.held_mib(&process, 0), 0);
    assert_one_line(&process.stderr(), &["may not use", &lab.rig.machine.record().gpus[0].uuid]);
}

#[test]
fn a_name_shares_one_quota_and_without_one_each_process_has_its_own() {
    let lab = Lab::new();
    for (first, second, status) in [("a", "a", "2"), ("a", "A", "0"), ("", "", "0")] {
        let [mut first, mut second] =
            [first, second].map(|name| lab.open(&format!("MEMORY=2000M TENANT={name}")));
        expect(&mut first, &[("alloc 800", "0")]);
        expect(&mut second, &[("alloc 800", status)]);
    }
}

#[test]
fn observing_refuses_nothing_and_counts_what_it_would_have() {
    let lab = Lab::new();
    let mut process = lab.open("MEMORY=1000M MODE=observe");
    expect(&mut process, &[("alloc 3000", "0")]);
    assert_eq!(lab.held_mib(&process, 0), 3500);
    expect_info(&mut process, "used=3500 refusals=1 observing=1");
}

#[test]
fn the_log_level_chooses_what_is_said() {
    let lab = Lab::new();
    let said = |level: &str| {
        let mut process = lab.open(&format!("MEMORY=1000M TENANT=a LOG={level}"));
        let healthy = process.stderr();
        expect(&mut process, &[("alloc 3000", "2")]);
        (healthy, process.stderr())
    };
    assert_eq!(said("off"), (String::new(), String::new()));
    let (healthy, refused) = said("");
    assert_eq!(healthy, "");
    assert_one_line(&refused, &["tenant a", "1000 MiB", "the environment"]);
    assert!(said("INFO").0.contains("tenant a has 1000 MiB"));
}
