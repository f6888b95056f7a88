//! Each way to install gives a working product with no checkout.

use super::*;
use gpufrac_bench::load::{Load, Shape};
use gpufrac_sim::{DIR_VARIABLE, Machine, Spec};
use gpufrac_tests::product_dir;

const NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

pub fn assert_demo_plays(sandbox: &Sandbox, gpufrac: &str) {
    let played = sandbox.run(&format!("{gpufrac} demo --simulate"));
    assert!(played.contains("SIMULATED") && played.contains("OUT_OF_MEMORY"), "{played}");
}

/// A program on a simulated GPU of its own, which `words` start with a quota of 4 GiB.
struct Job {
    load: Load,
    machine: Machine,
}

impl Job {
    fn start(sandbox: &Sandbox, words: &str) -> Self {
        let dir = tempfile::tempdir_in(sandbox.dir()).unwrap().keep();
        let machine = Machine::create(&dir, &Spec::default()).unwrap();
        let mut command =
            sandbox.shell(&format!(r#"chmod -R a+rwX "${DIR_VARIABLE}"; {words} "$@""#));
        let mut load = Load::spawn(command.env(DIR_VARIABLE, dir), &Shape::default()).unwrap();
        load.go().unwrap();
        Self { load, machine }
    }

    fn run(sandbox: &Sandbox, wrapper: &str, gpufrac: &str) -> Self {
        Self::start(
            sandbox,
            &format!("{wrapper} {gpufrac} run --simulate --memory 4GiB -- {gpufrac}"),
        )
    }

    #[track_caller]
    fn assert_limited(mut self) {
        assert!(self.load.fill(1 << 30, 10).unwrap().refused);
        let held = self.machine.record().processes[0].gpus[0].bytes;
        assert!((3 * GIB..=4 * GIB).contains(&held), "{held} bytes");
    }
}

fn assert_package_works(prefix: &str, install: &str, remove: &str) {
    let sandbox = Sandbox::new();
    sandbox.hide_checkout();
    let list = "find /usr /etc -xdev -name '*gpufrac*' | sort";
    let before = sandbox.run(list);
    sandbox.run(&format!("umask 077; {install}"));
    let library = format!("{prefix}/lib/libgpufrac.so");
    assert_eq!(sandbox.run("gpufrac library-path"), library);
    assert!(
        !sandbox.run("ldconfig -p").contains("gpufrac/"),
        "the simulator must not pass for a driver"
    );
    assert!(
        sandbox
            .run(&format!("cat {prefix}/lib/systemd/system/*gpufrac*"))
            .contains(&format!("={prefix}/bin/gpufrac"))
    );
    assert_demo_plays(&sandbox, &format!("{NOBODY} gpufrac"));

    // The hook runs this package's command, which records that it found no GPUs.
    let hook = format!("{prefix}/lib/gpufrac/slurm-hook-ceiling");
    assert!(sandbox.run("gpufrac slurm setup --ceiling").contains(&format!("\nProlog={hook}\n")));
    let job = "SLURM_JOB_ID=1 SLURM_JOB_GPUS=0 SLURM_CONF=/dev/null";
    sandbox.run(&format!("env -i {job} SLURM_SCRIPT_CONTEXT=prolog_slurmd {hook}"));
    sandbox.run("grep slurmd /run/gpufrac/slurm.json && rm /run/gpufrac/slurm*");

    let driver = format!(
        r#"ln -s {prefix}/lib/gpufrac/*cuda.so "${DIR_VARIABLE}/libcuda.so.1"; LD_LIBRARY_PATH=${DIR_VARIABLE}"#
    );
    Job::start(&sandbox, &format!("{driver} LD_PRELOAD=libgpufrac.so GPUFRAC_MEMORY=4GiB gpufrac"))
        .assert_limited();

    let job = Job::run(&sandbox, NOBODY, "gpufrac");
    sandbox.run("gpufrac preload enable");
    assert_eq!(sandbox.run("gpufrac library-path"), library);
    let inode = || sandbox.run(&format!("stat -c %i {library}"));
    let old = inode();
    sandbox.run(install);
    assert_ne!(inode(), old, "an upgrade must not write over the library");
    job.assert_limited();
    assert_eq!(sandbox.run("grep -c libgpufrac /etc/ld.so.preload"), "1");

    sandbox.run(remove);
    assert_eq!(sandbox.attempt("true").succeeded().stderr, "");
    assert_eq!(sandbox.attempt("grep -s gpufrac /etc/ld.so.preload").stdout, "");
    assert_eq!(sandbox.run(list), before);
}

#[test]
#[ignore = "needs root and scripts/package"]
fn the_deb_installs_upgrades_and_removes() {
    assert_package_works("/usr", "dpkg --install gpufrac.deb", "dpkg --remove gpufrac");
}

#[test]
#[ignore = "needs root and scripts/package"]
fn the_tarball_installs_upgrades_and_removes() {
    assert_package_works("/usr/local", "release/install", "release/install --remove");
}

#[test]
#[ignore = "needs root and scripts/package"]
fn the_tarball_works_without_root_unpacked_or_in_a_prefix() {
    let sandbox = Sandbox::new();
    sandbox.hide_checkout();
    Job::run(&sandbox, NOBODY, "release/bin/gpufrac").assert_limited();
    let refused = sandbox.attempt(&format!("{NOBODY} release/install"));
    assert!(refused.stderr.contains("use sudo, or another PREFIX"), "{refused:?}");
    sandbox.run(&format!("install -d -o 65534 home; {NOBODY} release/install $PWD/home/.local"));
    Job::run(&sandbox, NOBODY, "home/.local/bin/gpufrac").assert_limited();
    sandbox.run(&format!("{NOBODY} release/install --remove $PWD/home/.local"));
    assert_eq!(sandbox.run("find home -type f"), "");
}

/// From the files as they are now, committed or not. To save minutes, other people's crates come
/// from the build in `$2`, and ours are unoptimised. The variable is for the bundle's inner cargo.
const CARGO_INSTALL: &str = r#"
    mkdir source
    git -C "$1" ls-files -z --cached --others --exclude-standard |
        tar c -C "$1" --null --ignore-failed-read -T - | tar x -C source
    git -C source init --quiet && git -C source add --all
    git -C source -c user.name=test -c user.email=test@localhost commit --quiet --message test
    clones=${CARGO_HOME:-$HOME/.cargo}/git
    mkdir -p "$clones" && mount -t tmpfs clones "$clones"
    mkdir build && cp -a "$2" build/release
    for crate in "" -bench -daemon -driver -policy -sim -table; do
        echo "profile.release.package.gpufrac$crate.opt-level = 0"
    done >quick.toml
    CARGO_PROFILE_RELEASE_OPT_LEVEL=0 cargo install --quiet --locked --root cargo --target-dir build \
        --config profile.release.opt-level=3 --config quick.toml --git "file://$PWD/source" gpufrac
    umount "$clones" && rm -r source build
"#;

#[test]
#[ignore = "needs root and scripts/package"]
fn cargo_install_brings_the_libraries() {
    let sandbox = Sandbox::new();
    let mut install = sandbox.shell(CARGO_INSTALL);
    assert!(install.arg(repository()).arg(product_dir()).status().unwrap().success());
    sandbox.hide_checkout();
    let (gpufrac, dir) = ("cargo/bin/gpufrac", sandbox.dir().display());

    // Another user can't write beside the binary.
    sandbox.run(
        "install -d -o 65534 home noexec; mount -t tmpfs -o noexec,uid=65534,mode=755 none noexec",
    );
    let refused = sandbox.attempt(&format!("HOME={dir}/noexec {NOBODY} {gpufrac} library-path"));
    assert!(refused.stderr.contains("mounted noexec; set HOME"), "{refused:?}");
    Job::run(&sandbox, &format!("HOME={dir}/home {NOBODY}"), gpufrac).assert_limited();

    let library = sandbox.run(&format!("umask 077; {gpufrac} library-path"));
    assert!(library.starts_with(&format!("{dir}/cargo/lib/gpufrac/{VERSION}-")), "{library}");
    assert_eq!(sandbox.run(&format!("{NOBODY} {gpufrac} library-path")), library);
    assert_demo_plays(&sandbox, gpufrac);
}
