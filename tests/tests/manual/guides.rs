//! The pages that need no root. `tests/release/guides.rs` and the cluster scripts run the rest.

use super::*;
use gpufrac_tests::product_dir;
use std::os::unix::fs::symlink;
use std::process::Command;

/// Runs `page` in a stand-in for a built checkout.
fn follow(page: &str) -> String {
    // A longer path would wrap the lines that show it.
    let clone = tempfile::tempdir_in("/tmp").unwrap();
    fs::create_dir(clone.path().join("target")).unwrap();
    symlink(product_dir(), clone.path().join("target/release")).unwrap();
    symlink(repository().join("examples"), clone.path().join("examples")).unwrap();
    runner::follow(page, |_| {
        let mut bash = Command::new("bash");
        bash.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(&clone);
        bash.env("TMPDIR", clone.path());
        bash
    })
}

#[test]
fn the_readme_runs_as_shown() {
    follow("README.md");
}

#[test]
fn the_guide_to_sharing_one_card_runs_as_shown() {
    let printed = follow("docs/guides/home.md");
    // The last job has a limit of 0.3. A busy machine can only give it less, and no limit gives 99.
    let (_, last) = printed.rsplit_once("I got ").unwrap();
    assert!(last.split_once('%').unwrap().0.parse::<u32>().unwrap() <= 35, "{printed}");
}

#[test]
fn the_guide_to_swapping_runs_as_shown() {
    follow("docs/guides/swap.md");
}

#[test]
fn the_guide_to_a_sweep_runs_as_shown() {
    follow("docs/guides/sweep.md");
}

#[test]
fn the_guide_to_mig_runs_as_shown() {
    follow("docs/guides/mig.md");
}
