//! However a program reaches the driver, the quota holds.

use super::*;

const DRIVER: &str = "libcuda.so.1";

#[test]
fn by_linking() {
    let rig = Rig::default();
    let program = linked_program(&rig);
    assert!(Process::run(&mut rig.bare(&program)).succeeded().stdout.ends_with(" 0 0\n"));
    assert_quota_holds(&rig, &mut rig.tenant(&program, QUOTA));
    assert_quota_holds(&rig, rig.tenant(&program, QUOTA).env("LD_BIND_NOW", "1"));
}

#[test]
fn by_soname_or_by_path_through_dlsym_or_either_resolver() {
    let rig = Rig::default();
    let (program, path) = (rig.compile("loader/reach", &[]), rig.driver_dir().join(DRIVER));
    for way in ["handle", "default", "resolver", "first-resolver"] {
        for name in [DRIVER, "libcuda.so"] {
            assert_quota_holds(&rig, rig.tenant(&program, QUOTA).args([way, name]));
        }
        let mut by_path = rig.tenant(&program, QUOTA);
        assert_quota_holds(&rig, by_path.env_remove("LD_LIBRARY_PATH").arg(way).arg(&path));
    }
}

#[test]
fn without_the_usual_soname() {
    let rig = Rig::default();
    let odd = renamed(&rig, DRIVER, "libodd.so");
    let program = rig.compile("loader/reach", &[]);
    for way in ["handle", "default", "resolver"] {
        assert_quota_holds(&rig, rig.tenant(&program, QUOTA).arg(way).arg(&odd));
    }
    assert_quota_holds(&rig, &mut rig.tenant(linked_to(&rig, "reach", &odd, &["-DLINKED"]), QUOTA));
}

#[test]
fn in_a_namespace_made_by_dlmopen() {
    let rig = Rig::default();
    let program = rig.compile("loader/reach", &[]);
    assert_quota_holds(&rig, rig.tenant(program, QUOTA).args(["namespace", DRIVER]));
}

#[test]
fn after_a_stub_that_looks_like_the_driver() {
    let rig = Rig::default();
    let (program, stub) = (rig.compile("loader/reach", &[]), library(&rig, "stub", &[]));
    assert_quota_holds(&rig, rig.tenant(program, QUOTA).args(["resolver", DRIVER]).arg(stub));
}

#[test]
fn through_rtld_next_from_a_library_loaded_after_the_shim() {
    let rig = Rig::default();
    let asker = library(&rig, "next_symbol", &["-Wl,--no-as-needed", "-lcuda"]);
    let program = rig.compile("loader/reach", &[]);
    assert_quota_holds(&rig, rig.tenant(program, QUOTA).arg("next").arg(asker));
}

#[test]
fn beside_a_tracer_which_sees_each_call_if_it_comes_first() {
    let rig = Rig::default();
    let (program, tracer) = (linked_program(&rig), library(&rig, "tracer", &["-DNAME=\"traced\""]));
    let [first, _] = on_both_sides(&tracer).map(|preload| {
        assert_quota_holds(&rig, rig.tenant(&program, QUOTA).env("LD_PRELOAD", preload)).stdout
    });
    assert_eq!(first, format!("traced traced {HELD}"));
}

#[test]
fn after_dlsym_from_a_constructor_and_from_malloc() {
    let rig = Rig::default();
    let program = rig.compile("loader/reach", &[]);
    for preload in on_both_sides(&library(&rig, "early", &[])) {
        let mut command = rig.tenant(&program, QUOTA);
        assert_quota_holds(&rig, command.env("LD_PRELOAD", preload).args(["resolver", DRIVER]));
    }
}

#[test]
fn starting_with_either_library_when_nvml_opens_the_driver() {
    let rig = Rig::default();
    let probe = rig.compile("probe", &["-lcuda"]);
    overlay(&rig, "libnvidia-ml.so.1", "nvml_opens_cuda", &[]);
    let (nvml, cuda) =
        ([("nvml 0", "0 2048")], [("init", "0"), ("open 0", "0"), ("alloc 2048", "2")]);
    for steps in [[&nvml[..], &cuda].concat(), [&cuda[..], &nvml].concat()] {
        // An index makes the shim itself start NVML.
        let mut process = Process::start(&mut rig.tenant(&probe, "MEMORY=0=2GiB"));
        for (request, answer) in steps {
            assert_eq!(process.ask(request), answer, "{request}");
        }
        process.finish().succeeded();
    }
}

#[test]
fn a_second_copy_of_the_driver_is_reported() {
    let rig = Rig::default();
    let copy = rig.dir().join(DRIVER);
    fs::copy(rig.driver_dir().join(DRIVER), &copy).unwrap();
    let program = rig.compile("loader/lookups", &["-Wl,--no-as-needed", "-lcuda"]);
    let finished = Process::run(rig.tenant(program, QUOTA).arg(copy).args(["cuInit", "cuInit"]));
    assert_eq!(finished.stderr.lines().count(), 1, "{finished:?}");
    assert!(finished.stderr.contains("second copy of the driver"), "{finished:?}");
}

#[test]
fn under_mps_the_quota_holds_and_one_line_says_that_shares_do_not() {
    let rig = Rig::default();
    let (program, probe) = (linked_program(&rig), rig.compile("probe", &["-lcuda"]));
    overlay(&rig, DRIVER, "odd_driver", &["-DMPS"]);
    let settings = format!("{QUOTA} COMPUTE_LIMIT=0.1 LOG=warn");
    let stderr = assert_quota_holds(&rig, &mut rig.tenant(program, &settings)).stderr;
    assert_eq!(stderr.matches("MPS").count(), 1, "{stderr}");

    let mut process = Process::start(&mut rig.tenant(probe, &settings));
    assert_eq!([process.ask("init"), process.ask("open 0")], ["0", "0"]);
    assert!(process.ask("query 0").contains(" share=0 limit=1 "));
    let folder = gpufrac_table::Folder::locate(Some(&rig.table_dir()));
    let seen = folder.snapshot(folder.gpus().unwrap()[0], None, &Default::default(), None).unwrap();
    assert!(!seen.tenants[0].tenant.limits.is_metered(), "neighbours would wait for its turns");
}
