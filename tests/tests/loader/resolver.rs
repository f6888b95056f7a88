//! `cuGetProcAddress`.

use super::*;
use gpufrac_tests::assert_same_answers;

#[test]
fn every_name_version_and_flag_gets_the_drivers_answer_or_its_hook() {
    let rig = Rig::default();
    let sweep = rig.compile("loader/sweep", &[]);
    assert_same_answers(&mut rig.bare(&sweep), &mut rig.tenant(&sweep, QUOTA));
}

#[test]
fn a_profilers_wrapper_is_still_called_and_the_call_is_counted_once() {
    let rig = Rig::default();
    let program = rig.compile("loader/reach", &[]);
    overlay(&rig, "libcuda.so.1", "odd_driver", &[]);
    let finished =
        assert_quota_holds(&rig, rig.tenant(program, QUOTA).args(["resolver", "libcuda.so.1"]));
    assert_eq!(finished.stdout, format!("wrapper {HELD}"));
    assert!(!finished.stderr.contains("unknown"), "{finished:?}");
}

#[test]
fn a_version_newer_than_the_shim_is_left_alone_with_one_warning() {
    let rig = Rig::default();
    let program = rig.compile("loader/reach", &[]);
    overlay(&rig, "libcuda.so.1", "odd_driver", &[]);
    let [limited, inert] = [QUOTA, ""].map(|settings| {
        let mut command = rig.tenant(&program, settings);
        Process::run(command.env("NEWER_DRIVER", "1").args(["resolver", "libcuda.so.1"]))
            .succeeded()
    });
    assert_eq!(limited.stdout, "2048 801 801\n");
    assert_eq!(limited.stderr.lines().count(), 1, "{limited:?}");
    assert!(limited.stderr.contains("cuMemAlloc for CUDA version 12000 is unknown"), "{limited:?}");
    assert_eq!(inert.stderr, "");
}

#[test]
fn a_library_that_is_not_loaded_is_not_searched_for_again_and_again() {
    let rig = Rig::default();
    let [preload, _] = on_both_sides(&library(&rig, "count_opens", &[]));
    let failures = |command: &mut Command| {
        Process::run(command.env("LD_PRELOAD", &preload))
            .succeeded()
            .stderr
            .matches("failed lib")
            .count()
    };
    let mut reach = rig.tenant(rig.compile("loader/reach", &[]), QUOTA);
    assert!(failures(reach.args(["resolver", "libcuda.so.1"])) <= 1);
    let mut lookups = rig.tenant(rig.compile("loader/lookups", &[]), QUOTA);
    assert_eq!(failures(lookups.arg("libc.so.6").args(["cuMemAlloc_v2"; 50])), 1);
}
