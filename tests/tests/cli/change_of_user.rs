//! A job that starts as root, from a closed home, and goes on as another user.

use super::*;
use gpufrac_tests::product_dir;
use std::fs;

const DROP: &str = "setpriv --reuid 4321 --regid 4321 --clear-groups";
const HELD: &str = "4294967296 ";

/// Its commands have folders of their own in place of the machine's, and `$0` is its top.
struct Machine(Rig);

impl Machine {
    fn new() -> Self {
        let rig = rig();
        let script = r#"cd "$0" && mkdir -p home bin run dev/shm var/cache var/lib &&
            cp "$1/gpufrac" "$1/libgpufrac.so" home && cp "$1"/*sim*.so bin && cp "$2" bin/tenant &&
            chmod -R a+rX . && chmod -R a+w driver && chmod 1777 dev/shm && chmod 700 home"#;
        let mut prepare = Command::new("sh");
        prepare.args(["-c", script]).args([rig.dir(), product_dir(), &program(&rig)]);
        Process::run(&mut prepare).succeeded();
        rig.machine.install(&rig.dir().join("bin")).unwrap();
        Self(rig)
    }

    fn shell(&self, line: &str) -> Command {
        let script = format!(
            r#"for it in run dev/shm var/cache var/lib; do mount -n --bind "$0/$it" "/$it" || exit; done
            cd / && PATH=$0/home:$0/bin:$PATH && {line}"#
        );
        let mut command = self.0.bare("unshare");
        command.env_remove("GPUFRAC_DIR").args(["--mount", "sh", "-c", &script]).arg(self.0.dir());
        command
    }

    fn run(&self, line: &str) -> Finished {
        Process::run(&mut self.shell(line))
    }

    fn copies(&self) -> usize {
        fs::read_dir(self.0.dir().join("var/cache/gpufrac")).map_or(0, Iterator::count)
    }
}

#[track_caller]
fn assert_held_in_silence(finished: Finished) {
    assert!(finished.stdout.starts_with(HELD) && finished.stderr.is_empty(), "{finished:?}");
}

#[test]
#[ignore = "needs root, to be several users"]
fn it_is_held_by_a_copy_of_the_library_that_later_runs_use_again() {
    let machine = Machine::new();
    let job = format!("gpufrac run --memory 4GiB {DROP} tenant");
    assert_held_in_silence(machine.run(&job));
    let look = "gpufrac run --memory 4GiB sh -c 'stat -c \"%u %a %i %n\" $LD_PRELOAD'";
    let first = machine.run(look).succeeded().stdout;
    assert!(first.starts_with("0 755 ") && first.contains("/var/cache/gpufrac/"), "{first}");
    assert_eq!((machine.run(look).stdout, machine.copies()), (first, 1));

    let no_cache = "mount -n -t tmpfs -o noexec none /var/cache";
    assert_held_in_silence(machine.run(&format!("{no_cache} && {job}")));
    let no_place = "mount -n -t tmpfs -o noexec none /dev/shm && cp -a $0/home /run && \
                    mount -n -t tmpfs -o noexec none /tmp";
    let warned = machine
        .run(&format!("{no_cache} && {no_place} && /run/home/gpufrac run --memory 4GiB true"));
    assert!(warned.stderr.contains("will run unlimited if it changes user"), "{warned:?}");
}

#[test]
#[ignore = "needs root, to be several users"]
fn an_ordinary_user_in_a_closed_home_gets_no_copy_and_no_warning() {
    let machine = Machine::new();
    let line = "gpufrac run --memory 4GiB sh -c 'tenant; echo $LD_PRELOAD'";
    let finished = machine.run(&format!("chown -R 4321 $0/home && {DROP} {line}"));
    assert!(finished.stdout.ends_with("/home/libgpufrac.so\n"), "{finished:?}");
    assert_held_in_silence(finished);
}

#[test]
#[ignore = "needs root, to be several users"]
fn the_amounts_of_its_grant_hold_whether_or_not_it_can_open_the_daemons_folder() {
    for is_shared in [true, false] {
        let machine = Machine::new();
        if is_shared {
            machine.run("install -d -m 1777 /run/gpufrac").succeeded();
        }
        let config = "metrics.listen = 'off'\ntenants.chat.memory = '4GiB'";
        fs::write(machine.0.dir().join("daemon.toml"), config).unwrap();
        let _daemon = serving(&mut machine.shell("exec gpufrac daemon --config $0/daemon.toml"));
        for flags in ["--tenant chat", "--memory 4GiB"] {
            assert_held_in_silence(machine.run(&format!("gpufrac run {flags} {DROP} tenant")));
        }
    }
}

#[test]
#[ignore = "needs root, to be several users"]
fn it_stays_in_its_grant_which_that_user_cannot_join_from_outside() {
    let machine = Machine::new();
    machine.run("install -d -m 1777 /run/gpufrac").succeeded();
    fs::write(machine.0.dir().join("daemon.toml"), "metrics.listen = 'off'").unwrap();
    let _daemon = serving(&mut machine.shell("exec gpufrac daemon --config $0/daemon.toml"));
    // Grown to more than grants leave, which only the grant itself can give it.
    let grow = "gpufrac set job --memory 30GiB >/dev/null 2>&1";
    let line = format!("gpufrac run --tenant job --memory 4GiB sh -c '{grow} && {DROP} tenant'");
    let mut job = Process::start(&mut machine.shell(&format!("exec {line}")));
    assert!(job.line().starts_with(&format!("{} ", 30 * GIB)));

    let preload = "cp $0/home/libgpufrac.so $0/bin && export LD_PRELOAD=$0/bin/libgpufrac.so";
    let stranger = machine.run(&format!("{preload} && GPUFRAC_TENANT=job {DROP} tenant"));
    assert!(stranger.stderr.contains("tenant job has no grant"), "{stranger:?}");
}
