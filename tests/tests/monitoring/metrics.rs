use super::*;
use gpufrac_sim::Spec;
use std::net::{TcpListener, TcpStream};

const GIB: f64 = (1u64 << 30) as f64;
const CHAT: &str = r#"tenant="chat""#;

fn totals(daemon: &Daemon) -> [f64; 3] {
    let scrape = daemon.scrape();
    ["gpu_seconds", "throttled_seconds", "refusals"]
        .map(|name| scrape.one(&format!("tenant_{name}_total"), CHAT))
}

#[test]
fn they_agree_with_the_gpus_own_record() {
    let rig = Rig::new(&Spec { gpus: 2, ..Spec::default() });
    let config = "tenants.chat = { gpu = 0, memory = '4G', compute = 0.2, compute_limit = 0.5 }";
    let daemon = Daemon::start(&rig, config);
    let mut chat = load(&rig, "TENANT=chat");
    let mut unmanaged = Load::spawn(&mut rig.bare(gpufrac()), &Shape::default()).unwrap();
    unmanaged.ready().unwrap();
    assert!(chat.fill(1 << 30, 10).unwrap().refused);
    chat.go().unwrap();
    let pid = chat.pid();
    let busy_s = || rig.machine.record().process(pid, 0).busy_ns as f64 / 1e9;
    eventually("a second of work", || (busy_s() > 1.0).then_some(()));
    chat.pause().unwrap();
    eventually("the bill", || ((totals(&daemon)[0] / busy_s() - 1.0).abs() < 0.2).then_some(()));

    let (scrape, record) = (daemon.scrape(), rig.machine.record());
    let held = record.process(pid, 0).bytes as f64;
    assert!((scrape.one("tenant_memory_used_bytes", CHAT) - held).abs() < GIB / 16.0);
    assert!(scrape.one("tenant_throttled_seconds_total", CHAT) > 0.0);
    let outside = record.process(unmanaged.pid(), 0).listed_bytes as f64;
    for (name, label, value) in [
        ("tenant_memory_quota_bytes", CHAT, 4.0 * GIB),
        ("tenant_entitled_ratio", CHAT, 0.2),
        ("tenant_limit_ratio", CHAT, 0.5),
        ("tenant_refusals_total", CHAT, 1.0),
        ("tenant_processes", &record.gpus[0].uuid, 1.0),
        ("gpu_unmanaged_memory_bytes", r#"gpu="0""#, outside),
        ("gpu_unmanaged_processes", r#"gpu="1""#, 0.0),
        ("gpu_power_limit_watts", r#"gpu="1""#, 700.0),
    ] {
        assert_eq!(scrape.one(name, label), value, "{name}");
    }
}

#[test]
fn counters_never_fall_when_processes_exit_or_the_table_is_deleted() {
    let rig = Rig::default();
    let daemon =
        Daemon::start(&rig, "tenants.chat = { gpu = 0, memory = '4G', compute_limit = 0.5 }");
    let mut last = totals(&daemon);
    for (round, refusals) in [1.0, 2.0, 3.0].into_iter().enumerate() {
        let mut chat = load(&rig, "TENANT=chat");
        chat.go().unwrap();
        eventually("work", || (totals(&daemon)[0] > last[0] + 0.1).then_some(()));
        // No scrape comes between the refusal and the death.
        assert!(chat.fill(8 << 30, 1).unwrap().refused);
        drop(chat);
        let now = totals(&daemon);
        assert!(now[0] > last[0] && now[1] >= last[1] && now[2] == refusals, "{last:?} {now:?}");
        if round == 0 {
            // It takes the idle tenant's account.
            let mut newcomer = load(&rig, "TENANT=newcomer MEMORY=1G");
            assert!(newcomer.fill(8 << 30, 1).unwrap().refused);
        } else {
            let uuid = &rig.machine.record().gpus[0].uuid;
            std::fs::remove_file(rig.table_dir().join(format!("{uuid}.live"))).unwrap();
        }
        assert_eq!(totals(&daemon), now);
        last = now;
    }
}

#[test]
fn a_dead_tenant_loses_its_gauges_and_keeps_its_last_refusal() {
    let rig = Rig::default();
    let daemon = Daemon::start(&rig, "");
    let mut chat = load(&rig, "TENANT=chat MEMORY=1G");
    assert_eq!(totals(&daemon), [0.0; 3]);
    assert!(chat.fill(8 << 30, 1).unwrap().refused);
    drop(chat);
    assert_eq!(totals(&daemon), [0.0, 0.0, 1.0]);
    assert!(daemon.scrape().all("tenant_memory_used_bytes", CHAT).is_empty());
}

#[test]
fn a_swappable_tenant_alone_has_swap_series_and_its_counts_outlive_it() {
    let rig = Rig::default();
    let daemon = Daemon::start(&rig, "");
    let (chat, _fixed) = (load(&rig, "TENANT=chat MEMORY=1G SWAP=on"), load(&rig, "MEMORY=1G"));
    let counts = |scrape: &Scrape| {
        ["outs", "ins"].map(|way| scrape.one(&format!("tenant_swap_{way}_total"), ""))
    };
    assert_eq!(counts(&daemon.scrape()), [0.0, 0.0]);
    Process::run(&mut cli(&rig, "swap-out chat")).succeeded();
    let scrape = daemon.scrape();
    for (name, value) in [
        ("tenant_swappable", 1.0),
        ("tenant_memory_swapped_out_bytes", scrape.one("tenant_memory_used_bytes", CHAT)),
        ("tenant_waiting_processes", 0.0),
        ("tenant_unswappable_processes", 0.0),
        ("gpu_unmanaged_processes", 0.0),
    ] {
        assert_eq!(scrape.one(name, ""), value, "{name}");
    }
    drop(chat);
    let scrape = daemon.scrape();
    assert!(counts(&scrape) == [1.0, 0.0] && scrape.one("tenant_swap_seconds_total", CHAT) > 0.1);
}

#[test]
fn a_missing_reading_has_no_series_and_a_damaged_table_is_flagged() {
    let rig = Rig::new(&Spec { gpus: 2, nvml_foreign_pids: true, ..Spec::default() });
    let daemon = Daemon::start(&rig, "");
    let _chat = load(&rig, "TENANT=chat MEMORY=1G COMPUTE=off");
    let uuid = &rig.machine.record().gpus[1].uuid;
    std::fs::create_dir(rig.table_dir().join(format!("{uuid}.live"))).unwrap();
    let scrape = daemon.scrape();
    assert_eq!(scrape.all("gpu_table_readable", ""), [1.0, 0.0]);
    assert_eq!(scrape.one("tenant_memory_quota_bytes", CHAT), GIB);
    for name in ["tenant_entitled_ratio", "tenant_limit_ratio", "gpu_unmanaged_processes"] {
        assert!(scrape.all(name, "").is_empty(), "{name}");
    }
}

#[test]
fn a_grants_labels_reach_its_series_and_status() {
    let rig = Rig::default();
    let daemon = Daemon::start(&rig, "");
    let set = "set chat --fraction 0.2 --label namespace=web --label pod=chat-0";
    Process::run(&mut cli(&rig, set)).succeeded();
    assert_eq!(
        daemon.scrape().one("tenant_entitled_ratio", r#"namespace="web",pod="chat-0""#),
        0.2
    );
    let status = || Process::run(&mut cli(&rig, "status")).succeeded().stdout;
    eventually("labels", || status().contains("labels: namespace=web, pod=chat-0").then_some(()));
}

#[test]
fn each_mig_device_is_a_gpu_and_their_card_has_one_power_reading() {
    let rig = Rig::new(&Spec::of_model("A100-40").unwrap());
    Process::run(&mut cli(&rig, "mig enable --gpu 0")).succeeded();
    Process::run(&mut cli(&rig, "mig create --gpu 0 3g.20gb 3g.20gb")).succeeded();
    let daemon = Daemon::start(&rig, "");
    let _chat = load(&rig, "TENANT=chat FRACTION=0.5");
    let scrape = daemon.scrape();
    let sizes = scrape.all("gpu_memory_bytes", r#"gpu="0",uuid="MIG-"#);
    assert_eq!(sizes.len(), 2, "{}", scrape.0);
    assert!((scrape.one("tenant_memory_quota_bytes", "MIG-") - sizes[0] / 2.0).abs() < GIB / 64.0);
    assert!(scrape.one("gpu_power_watts", "") > 0.0);
    let status = Process::run(&mut cli(&rig, "status")).succeeded().stdout;
    assert_eq!((status.matches("GPU 0 MIG-").count(), status.matches(" W").count()), (2, 2));
}

#[test]
fn a_silent_client_and_a_wrong_path_hold_nobody_up() {
    let rig = Rig::default();
    let daemon = Daemon::start(&rig, "");
    let _silent = TcpStream::connect(&daemon.address).unwrap();
    let wrong = daemon.get("/");
    assert!(wrong.status_code == 404 && wrong.as_str().unwrap().contains("/metrics"));
    assert_eq!(daemon.scrape().one("gpu_info", "H100"), 1.0);
    daemon.process.signal(libc::SIGTERM);
    daemon.process.finish().succeeded();
}

#[test]
fn an_address_that_is_bad_or_taken_stops_the_daemon_and_off_opens_no_port() {
    let rig = Rig::default();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    for (listen, why) in [("9747", "expected an IP address"), (&taken, "cannot serve metrics")] {
        let finished = Process::run(&mut daemon_command(&rig, listen, ""));
        assert!(!finished.status.success() && finished.stderr.contains(why), "{finished:?}");
    }
    let daemon = Process::start(&mut daemon_command(&rig, "off", ""));
    eventually("the daemon", || daemon.stderr().contains("serving").then_some(()));
    assert!(!daemon.stderr().contains("metrics at"));
}

#[test]
fn it_shows_the_queue_and_each_tenants_user_and_idle_time() {
    let rig = Rig::default();
    let daemon = Daemon::start(&rig, "tenants.open.compute = 0.25");
    let user = Process::run(Command::new("id").arg("-un")).stdout.trim().to_owned();
    let (_idle, user) = (load(&rig, "TENANT=idle MEMORY=2G"), format!("user=\"{user}\""));
    let is_empty = |scrape: &Scrape| {
        scrape.0.lines().any(|line| line.replace("{}", "") == "gpufrac_queue_jobs 0.0")
    };
    assert!(is_empty(&daemon.scrape()), "{}", daemon.scrape().0);
    let mut command = cli(&rig, "run --wait --fraction 0.7 --tenant");
    let mut running = Process::start(&mut cli(&rig, "run --tenant first --compute 0.5 cat"));
    running.ask("started");
    let _waiter = Process::start(command.args([ODD_NAME, "true"]));
    let scrape = eventually("a queue", || Some(daemon.scrape()).filter(|it| !is_empty(it)));
    let labels = format!("{user},priority=\"normal\",waiting_for=\"room\"");
    assert_eq!(scrape.one("queue_position", &labels), 1.0);
    assert!(scrape.one("queue_waited_seconds", &labels) < 600.0);
    assert_eq!(scrape.one("gpu_grantable_ratio", "gpu=\"0\""), 0.25);
    assert_eq!(scrape.all("tenant_processes", &user), [0.0, 1.0]);
    assert_eq!(scrape.one("tenant_processes", "user=\"\""), 0.0);
    assert!(scrape.one("tenant_idle_seconds", "tenant=\"idle\"") > 0.0);
}
