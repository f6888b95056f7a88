//! A shared server with real Unix users, who exist only in a private mount namespace.

mod operating;

use super::*;
use gpufrac_sim::Spec;
use gpufrac_tests::{PrivateRoot, product_dir};

const STUDENTS: std::ops::Range<u32> = 2000..2012;
const LATECOMER: u32 = 2012;
const ADMIN: u32 = 3000;
const GUEST: u32 = 3001;
const ROOT: u32 = 0;
const BIN: &str = "/var/lib/bin";
const CONFIG: &str = "admin_group = 'staff'\nmetrics.listen = 'off'\n\
    [groups.students]\nmemory = '8GiB'\nmax_memory = '20GiB'\n[groups.'*']\nmax_memory = 0";

/// Four GPUs of 24 GiB, which twelve students fill exactly.
struct Lab {
    root: PrivateRoot,
    rig: Rig,
}

impl Lab {
    fn open() -> Self {
        Self::on(&Spec { gpus: 4, memory_bytes: 24 * GIB, ..Spec::default() })
    }

    fn on(spec: &Spec) -> Self {
        let rig = Rig::new(spec);
        let root = PrivateRoot::new(&rig).unwrap();
        let lab = Self { root, rig };
        let user =
            |uid| format!("u{uid}:x:{uid}:{}::/:/bin/sh\n", if uid < 2006 { 500 } else { uid });
        let users: String = STUDENTS.chain([LATECOMER, ADMIN, GUEST]).map(user).collect();
        lab.write("/etc/passwd", &format!("root:x:0:0::/:/bin/sh\n{users}"));
        lab.enrol(2006..STUDENTS.end);
        lab.write("/etc/gpufrac/daemon.toml", CONFIG);
        // Other users may not be able to reach the build, or the rig.
        let script = r#"mkdir "$1/var/lib/bin" "$1/run/gpufrac" &&
            cp "$0/gpufrac" "$0"/*.so "$1/var/lib/bin" && cp "$2" "$1/var/lib/bin/tenant" &&
            chmod -R a+rX "$1/.." && chmod 1777 "$1/run/gpufrac" && chmod -R a+w "$1/../driver""#;
        let mut prepare = Command::new("sh");
        prepare.args(["-c", script]).arg(product_dir()).arg(lab.root.outside("/"));
        Process::run(prepare.arg(program(&lab.rig))).succeeded();
        lab.rig.machine.install(&lab.root.outside(BIN)).unwrap();
        lab
    }

    fn write(&self, path: &str, text: &str) {
        fs::write(self.root.outside(path), text).unwrap();
    }

    /// Besides the first six, whose primary group it is.
    fn enrol(&self, uids: std::ops::Range<u32>) {
        let logins: Vec<_> = uids.map(|uid| format!("u{uid}")).collect();
        self.write(
            "/etc/group",
            &format!("students:x:500:{}\nstaff:x:501:u{ADMIN}\n", logins.join(",")),
        );
    }

    /// A shell line, run by that user with no setting of ours.
    fn shell(&self, uid: u32, line: &str) -> Command {
        let script = format!(
            r#"for folder in run dev/shm var/lib etc; do mount -n --bind "$0/$folder" "/$folder" || exit; done
            cd / && PATH={BIN}:$PATH exec setpriv --reuid {uid} --regid {uid} --clear-groups sh -c "$1""#
        );
        let mut command = self.rig.bare("unshare");
        command.env_remove("GPUFRAC_DIR").args(["--mount", "sh", "-c", &script]);
        command.arg(self.root.outside("/")).arg(line);
        command
    }

    fn run(&self, uid: u32, line: &str) -> Finished {
        Process::run(&mut self.shell(uid, line))
    }

    /// The daemon's whole answer to that user's `PUT` of a grant.
    fn put(&self, uid: u32, name: &str, body: &str) -> String {
        let socket = self.root.outside("/run/gpufrac/control.sock");
        let connect = move || {
            // SAFETY: it takes integers. Unlike libc's wrapper, it changes only this thread's user.
            assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, uid, uid, uid) }, 0);
            UnixStream::connect(socket).unwrap()
        };
        let (mut stream, length) = (std::thread::spawn(connect).join().unwrap(), body.len());
        write!(stream, "PUT /v1/grants/{name} HTTP/1.1\r\ncontent-length: {length}\r\n\r\n{body}")
            .unwrap();
        std::io::read_to_string(stream).unwrap()
    }

    fn daemon(&self) -> Process {
        serving(&mut self.shell(ROOT, "exec gpufrac daemon"))
    }

    /// Picks a GPU, and fills their quota there.
    fn arrive(&self, uid: u32) -> Job {
        let line = "export CUDA_VISIBLE_DEVICES=$(gpufrac pick); exec tenant";
        let mut job = Job::start(&mut self.shell(uid, line));
        assert_eq!(job.total_bytes, 8 * GIB);
        assert_eq!([job.process.ask("7000"), job.process.ask("1000")], [GRANTED, OUT_OF_MEMORY]);
        let (record, pid) = (self.rig.machine.record(), job.process.pid());
        let peak: u64 = (0..4).map(|gpu| record.process(pid, gpu).peak_bytes).sum();
        assert!((7000 << 20..=8 * GIB).contains(&peak), "{peak}");
        job
    }
}

#[test]
#[ignore = "needs root, to be several users"]
fn advise_measures_a_job_above_a_students_quota_and_within_their_allowance() {
    let lab = Lab::open();
    let _daemon = lab.daemon();
    let run = |command: &str| lab.run(2000, &format!("echo 12288 | {command}"));
    let refused = run("gpufrac advise tenant").succeeded().stdout;
    assert!(refused.contains("user:u2000") && !refused.contains("gpufrac run"), "{refused}");
    let sized = run(refused.lines().last().unwrap()).succeeded().stdout;
    let mut closer = sized.lines().filter_map(|line| line.strip_prefix("Or, closer:"));
    let closer = run(&closer.next().unwrap().replace("...", "tenant")).succeeded().stdout;
    assert_eq!(closer.lines().last(), Some(GRANTED));
    assert_refused(&run("gpufrac advise --memory 21GiB tenant"), 125, "allows you 20 GiB");
}

#[test]
#[ignore = "needs root, to be several users"]
fn twelve_users_share_four_gpus_and_a_large_job_waits_its_turn() {
    let lab = Lab::open();
    let daemon = lab.daemon();
    lab.run(ROOT, "gpufrac preload enable").succeeded();
    assert_eq!(Job::start(&mut lab.shell(ROOT, "exec tenant")).total_bytes, 24 * GIB);
    let mut present: Vec<_> = STUDENTS.map(|uid| (uid, lab.arrive(uid))).collect();
    for gpu in 0..4 {
        assert_eq!(present.iter().filter(|(_, job)| job.is_on(&lab.rig, gpu)).count(), 3);
    }
    lab.enrol(2006..LATECOMER + 1);
    let told = || Some(lab.run(LATECOMER, "gpufrac pick")).filter(|it| !it.status.success());
    assert_refused(&eventually("a full house", told), 1, "no room for you: GPU 0 has 0 B");

    let mut large = Process::start(
        &mut lab.shell(2000, "exec gpufrac run --wait --tenant large --memory 20GiB tenant"),
    );
    hear(&large, "number 1 in the queue");
    for uid in STUDENTS.skip(1) {
        for line in ["remove large", "set large --memory 1G", "set user:u2000 --memory 1G"] {
            assert_refused(
                &lab.run(uid, &format!("gpufrac {line}")),
                1,
                "only root or group staff",
            );
        }
    }
    drop(daemon);
    let _daemon = lab.daemon();
    let on_gpu_2: Vec<_> = present.extract_if(.., |(_, job)| job.is_on(&lab.rig, 2)).collect();
    for (_, job) in on_gpu_2 {
        assert_eq!(lab.rig.machine.record().process(large.pid(), 2).contexts, 0);
        drop(job);
    }
    assert!(large.line().starts_with(&(20 * GIB).to_string()));
    assert_eq!([large.ask("19000"), large.ask("2000")], [GRANTED, OUT_OF_MEMORY]);
    assert!(lab.rig.machine.record().process(large.pid(), 2).bytes > 19_000 << 20);

    // Everyone leaves and comes back, and what they held has been free meanwhile.
    drop((present, large));
    lab.run(ROOT, "gpufrac run --gpus 4 --fraction 1 true").succeeded();
    let _back: Vec<_> = STUDENTS.skip(1).chain([LATECOMER]).map(|uid| lab.arrive(uid)).collect();
}

#[test]
#[ignore = "needs root, to be several users"]
fn pick_prefers_a_gpu_only_if_it_has_room_and_the_user_is_on_no_other() {
    let lab = Lab::open();
    let _daemon = lab.daemon();
    let pick = |flags| lab.run(2000, &format!("gpufrac pick {flags}")).succeeded().stdout;
    lab.run(ROOT, "gpufrac set full --gpu 3 --memory 20G").succeeded();
    let flags = ["--prefer 2", "--prefer 3", "--prefer 9", "--prefer ''", "--need-tenant"];
    assert_eq!(flags.map(pick), ["2\n", "0\n", "0\n", "0\n", "0\n"]);
    let _job = Job::start(&mut lab.shell(2000, "exec gpufrac run --gpu 1 tenant"));
    assert_eq!(pick("--prefer 2"), "1\n");
    assert_refused(&lab.run(GUEST, "gpufrac pick --need-tenant"), 1, "no tenant of your own");
}

#[test]
#[ignore = "needs root, to be several users"]
fn users_manage_their_own_grants_within_their_allowance() {
    let lab = Lab::open();
    let _daemon = lab.daemon();
    lab.run(2000, "gpufrac set mine --memory 12G").succeeded();
    let refusals = [
        (2000, "set more --memory 12G", "would total 24 GiB, and group students allows you 20 GiB"),
        (2000, "set more --memory 6G --gpus 2", "would total 24 GiB"),
        (2000, "set mine --compute 0.9", "allows you 83.3% of a GPU's time"),
        (2000, "set more --compute 0.1", "without a memory quota"),
        (2000, "set mine --priority high", "may not have high priority"),
        (2000, "set mine --mode observe", "may not lift its limits"),
        (2000, "set mine --compute off", "may not turn compute off"),
        (2000, "set mine --owner u2001", "can only be for user 2000"),
        (2000, "set user:u2000 --memory 9G", "only root or group staff"),
        (2001, "remove mine", "only root or group staff"),
        (GUEST, "set guest --memory 1G", "allows you 0 B"),
    ];
    for (uid, words, wanted) in refusals {
        assert_refused(&lab.run(uid, &format!("gpufrac {words}")), 1, wanted);
    }
    let total = |uid, flags| {
        Job::start(&mut lab.shell(uid, &format!("exec gpufrac run {flags} tenant"))).total_bytes
    };
    assert_eq!([total(2000, "--tenant mine"), total(2001, "--tenant mine")], [12 * GIB, 8 * GIB]);
    lab.run(ADMIN, "gpufrac set mine --memory 22G && gpufrac set user:u2001 --memory 9G")
        .succeeded();
    assert_eq!([total(2000, "--tenant mine"), total(2001, "")], [22 * GIB, 9 * GIB]);
    lab.run(2000, "gpufrac set mine --memory 21G && gpufrac remove mine").succeeded();
    assert!(lab.root.outside("/var/lib/gpufrac/grants.json").exists());
}

#[test]
#[ignore = "needs root, to be several users"]
fn a_user_cannot_undo_an_administrators_cut() {
    let lab = Lab::open();
    let mut daemon = lab.daemon();
    let amounts = "--gpu 0,1 --memory 8G --compute 0.3";
    let mut job = Job::start(
        &mut lab.shell(2000, &format!("exec gpufrac run --tenant job {amounts} tenant")),
    );
    lab.run(2001, &format!("gpufrac set lasting {amounts}")).succeeded();
    let cut = "--gpu 0 --memory 2G --compute 0.1 --compute-limit 0.2 --priority low";
    lab.run(ADMIN, &format!("gpufrac set job {cut} && gpufrac set lasting {cut}")).succeeded();
    for _ in 0..2 {
        for (uid, name) in [(2000, "job"), (2001, "lasting")] {
            for (words, wanted) in [
                ("set NAME --memory 8G", "raise its memory"),
                ("set NAME --memory 10%", "raise its memory"),
                ("set NAME --compute 0.11", "raise its share"),
                ("set NAME --compute-limit 1", "raise its compute limit"),
                ("set NAME --priority normal", "raise its priority"),
                ("set NAME --gpus 2", "give it another GPU"),
                ("remove NAME", "only root or group staff can remove it"),
            ] {
                let line = format!("gpufrac {}", words.replace("NAME", name));
                assert_refused(&lab.run(uid, &line), 1, wanted);
            }
            // A PUT drops what it leaves out, which here is the limit.
            let body = r#"{"memory": "2G", "compute": 0.1, "priority": "low"}"#;
            let put = lab.put(uid, name, body);
            assert!(put.contains(" 403 ") && put.contains("raise its compute limit"), "{put}");
            let again = format!("exec gpufrac run --tenant {name} --memory 8G tenant");
            assert_eq!(Job::start(&mut lab.shell(uid, &again)).total_bytes, 2 * GIB);
            let down_and_up =
                format!("gpufrac set {name} --memory 1G && gpufrac set {name} --memory 2G");
            lab.run(uid, &down_and_up).succeeded();
        }
        assert_eq!(job.process.ask("2048"), OUT_OF_MEMORY);
        drop(daemon);
        daemon = lab.daemon();
    }
    lab.run(ADMIN, "gpufrac set job --memory 4G && gpufrac remove lasting").succeeded();
    lab.run(2000, "gpufrac set job --memory 3G && gpufrac set job --memory 4G").succeeded();
    assert_eq!(job.process.ask("2048"), GRANTED);
    lab.run(2001, &format!("gpufrac set lasting {amounts}")).succeeded();
}

#[test]
#[ignore = "needs root, to be several users"]
fn a_groups_swap_is_its_members_default_and_lifts_no_bound() {
    let lab = Lab::open();
    let config = CONFIG.replace("'8GiB'", "'16GiB'\nswap = true");
    lab.write("/etc/gpufrac/daemon.toml", &config.replace("= 0", "= '1G'\nswap = true"));
    let _daemon = lab.daemon();
    let picks = [2000, 2001].map(|uid| lab.run(uid, "gpufrac pick").succeeded().stdout);
    assert_ne!(picks[0], picks[1]);
    let on_gpu_0 = |uid| Job::start(&mut lab.shell(uid, "exec gpufrac run --gpu 0 tenant"));
    let students = [2000, 2001].map(on_gpu_0);
    assert!(students.iter().all(|job| job.total_bytes == 16 * GIB));
    let fixed = lab.run(ADMIN, "gpufrac set fixed --gpu 0 --memory 8G");
    assert_refused(&fixed, 1, "beside the 16 GiB that swappable tenant user:u200");

    let is_swappable = |uid, words: &str| {
        lab.run(uid, &format!("gpufrac set {words}")).succeeded().stdout.contains("swappable")
    };
    assert!(is_swappable(GUEST, "guest --memory 1G") && is_swappable(2000, "mine --memory 12G"));
    assert_refused(&lab.run(2000, "gpufrac set more --memory 12G"), 1, "would total 24 GiB");
    assert!(!is_swappable(2000, "mine --swap=off") && is_swappable(ADMIN, "mine --swap"));
    assert_refused(&lab.run(2000, "gpufrac set mine --swap=off"), 1, "from swappable to fixed");
}

#[test]
#[ignore = "needs root, to be several users"]
fn users_own_grants_hold_across_sibling_compute_instances() {
    let lab = Lab::on(&"H100".parse().unwrap());
    lab.run(ROOT, "gpufrac mig enable && gpufrac mig create 1c.2g.20gb 1c.2g.20gb").succeeded();
    let _daemon = lab.daemon();
    let devices = lab.rig.machine.record().instances;
    let on = |uid, nth: usize| {
        lab.shell(uid, &format!("exec gpufrac run --gpu {} tenant", devices[nth].uuid))
    };
    let mut students = [Job::start(&mut on(2000, 0)), Job::start(&mut on(2001, 0))];
    let third = Process::run(&mut on(2002, 1));
    assert!(third.stderr.contains("its grant is 8 GiB, and other grants leave 3.6"), "{third:?}");
    let mut stranger = Job::start(&mut on(ROOT, 1));
    assert_eq!(
        [stranger.process.ask("3000"), stranger.process.ask("500")],
        [GRANTED, OUT_OF_MEMORY]
    );
    students.iter_mut().for_each(|job| assert_eq!(job.process.ask("7600"), GRANTED));
}

#[test]
#[ignore = "needs root, to be several users"]
fn what_a_user_left_under_the_daemons_names_is_moved_away() {
    let lab = Lab::open();
    lab.write("/etc/precious", "precious");
    let plant = "cd /run/gpufrac && mkdir -p grants/inner daemon.lock recent.json && \
                 ln -s /etc/precious control.sock && ln -s /etc/precious state-path";
    lab.run(GUEST, plant).succeeded();
    let _daemon = lab.daemon();
    assert_eq!(Job::start(&mut lab.shell(2000, "exec gpufrac run tenant")).total_bytes, 8 * GIB);
    assert!(lab.root.outside("/run/gpufrac/recent.json").is_file());
    assert_eq!(fs::read_to_string(lab.root.outside("/etc/precious")).unwrap(), "precious");
    for path in ["/run/gpufrac/grants", "/run/gpufrac/control.sock", "/var/lib/gpufrac/grants.json"]
    {
        assert!(!lab.run(GUEST, &format!("rm -f {path} && echo >{path}")).status.success());
    }
}

#[test]
#[ignore = "needs root, to be several users"]
fn one_user_cannot_use_up_all_the_grants() {
    let lab = Lab::open();
    let _daemon = lab.daemon();
    lab.run(2000, "for n in $(seq 256); do gpufrac set t$n --memory 1m || exit; done").succeeded();
    let refused = lab.run(2000, "gpufrac set more --memory 1m");
    assert_refused(&refused, 1, "a user may have 256 grants and jobs at most");
    lab.run(2000, "gpufrac set t1 --memory 2m").succeeded();
    lab.run(2001, "gpufrac set more --memory 1m").succeeded();
}
