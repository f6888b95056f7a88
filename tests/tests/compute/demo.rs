//! The whole of `gpufrac demo`. It uses little CPU for 22 s, so it runs beside every other test here.

use gpufrac_tests::{Process, Rig, gpufrac};

#[test]
fn it_shows_shares_a_quota_borrowing_and_swapping() {
    let rig = Rig::default();
    let tmp = tempfile::tempdir().unwrap();
    let mut demo = rig.bare(gpufrac());
    // What a shell may have exported must not reach the demo's tenants.
    demo.args(["demo", "--simulate"]).env("TMPDIR", tmp.path()).env("GPUFRAC_MEMORY", "1MiB");
    let output = Process::run(&mut demo).succeeded();
    let text = output.stdout;
    assert!(text.contains("SIMULATED") && text.contains("CUDA_ERROR_OUT_OF_MEMORY at"), "{text}");
    assert!(
        !text.contains('\x1b') && text.lines().all(|line| line.chars().count() <= 80),
        "{text}"
    );
    for wanted in ["chat swapped out", "answered with data intact: chat in", "then images in"] {
        assert!(text.contains(wanted), "{text}");
    }
    assert_eq!((tmp.path().read_dir().unwrap().count(), &*output.stderr), (0, ""));

    let results = text.lines().filter_map(|line| line.strip_prefix("   received: "));
    let percent = |word: &str| word.trim_end_matches(',').strip_suffix('%')?.parse::<f64>().ok();
    let results: Vec<Vec<_>> =
        results.map(|r| r.split(' ').filter_map(percent).collect()).collect();
    let [shared, _, lent, _, _] = &results[..] else { panic!("{text}") };
    // Exact figures are the benchmark's. The driver alone gives each tenant about a third.
    assert!(shared[1] > 1.5 * shared[0], "{text}");
    assert!(lent[1] < 1.0 && lent[0] + lent[2] > 1.2 * (shared[0] + shared[2]), "{text}");
}
