//! The files in deploy/, tried on the programs that they are for.

use super::*;
use gpufrac_tests::repository;
use serde_json::Value;
use std::fs::{self, File};
use std::net::TcpListener;

fn shipped(name: &str) -> String {
    fs::read_to_string(repository().join("deploy").join(name)).unwrap()
}

/// A daemon, a granted tenant that is busy, and a swappable one with an awkward name.
fn scene(rig: &Rig) -> (Daemon, [Load; 2]) {
    let daemon =
        Daemon::start(rig, "tenants.chat = { gpu = 0, fraction = 0.2, compute_limit = 0.5 }");
    let mut chat = load(rig, "TENANT=chat");
    chat.go().unwrap();
    (daemon, [chat, load(rig, &format!("TENANT={ODD_NAME} FRACTION=0.1 SWAP=on"))])
}

struct Prometheus {
    process: Process,
    address: String,
}

impl Prometheus {
    /// With the shipped config, but scraping `daemon`, and often.
    fn start(rig: &Rig, daemon: &Daemon) -> Self {
        let config = shipped("prometheus.yml");
        assert!(config.contains("127.0.0.1:9747"));
        let path = rig.dir().join("prometheus.yml");
        fs::write(&path, config.replace("127.0.0.1:9747", &daemon.address).replace("15s", "1s"))
            .unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let process = Process::start(Command::new("prometheus").args([
            format!("--config.file={}", path.display()),
            format!("--storage.tsdb.path={}", rig.dir().join("tsdb").display()),
            format!("--web.listen-address={address}"),
        ]));
        eventually("Prometheus", || process.stderr().contains("Server is ready").then_some(()));
        Self { process, address }
    }

    /// The series that a dashboard's query gives, with "All" chosen everywhere.
    fn query(&self, query: &str) -> Vec<Value> {
        let query = (["$instance", "$gpu", "$tenant"].iter())
            .fold(query.replace("$__rate_interval", "8s"), |text, name| text.replace(name, ".*"));
        let request = minreq::get(format!("http://{}/api/v1/query", self.address));
        let reply = request.with_param("query", &query).send().unwrap();
        let reply: Value = serde_json::from_slice(reply.as_bytes()).unwrap();
        let series = reply["data"]["result"].as_array();
        series.unwrap_or_else(|| panic!("{query}: {reply}\n{}", self.process.stderr())).clone()
    }
}

#[test]
#[ignore = "needs promtool"]
fn promtool_finds_no_fault() {
    let rig = Rig::default();
    let (daemon, _loads) = scene(&rig);
    let path = rig.dir().join("scrape");
    fs::write(&path, daemon.scrape().0).unwrap();
    let mut promtool = Command::new("promtool");
    let checked = promtool.args(["check", "metrics"]).stdin(File::open(path).unwrap()).output();
    let checked = checked.unwrap();
    assert!(checked.status.success() && checked.stderr.is_empty(), "{checked:?}");
}

#[test]
#[ignore = "needs prometheus"]
fn prometheus_scrapes_them_and_every_query_of_the_dashboard_has_data() {
    let rig = Rig::default();
    let (daemon, _loads) = scene(&rig);
    let prometheus = Prometheus::start(&rig, &daemon);
    eventually("a share near the limit", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        let rate = "rate(gpufrac_tenant_gpu_seconds_total{tenant='chat'}[$__rate_interval])";
        prometheus.query(&format!("0.25 < {rate} < 0.6")).pop()
    });
    let odd = prometheus.query("gpufrac_tenant_entitled_ratio == 0.1");
    assert_eq!(odd[0]["metric"]["tenant"], ODD_NAME);

    let dashboard: Value = serde_json::from_str(&shipped("grafana-dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    assert!(!panels.is_empty());
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let series = prometheus.query(target["expr"].as_str().unwrap());
        assert!(!series.is_empty(), "{target}");
        for label in target["legendFormat"].as_str().unwrap().split("{{").skip(1) {
            let label = label.split_once("}}").unwrap().0;
            assert!(series[0]["metric"][label].is_string(), "no {label} in {target}");
        }
    }
    let variables = dashboard["templating"]["list"].as_array().unwrap();
    for variable in variables.iter().filter(|variable| variable["type"] == "query") {
        let arguments = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
        let (selector, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
        assert!(prometheus.query(selector)[0]["metric"][label].is_string(), "{variable}");
    }
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_accepts_the_unit_and_it_keeps_the_folder() {
    let (unit, dir) = (shipped("gpufrac.service"), tempfile::tempdir().unwrap());
    for line in ["RuntimeDirectory=gpufrac", "RuntimeDirectoryPreserve=yes"] {
        assert!(unit.lines().any(|found| found == line), "{line}");
    }
    let path = dir.path().join("gpufrac.service");
    fs::write(&path, unit.replace("/usr/bin/gpufrac", gpufrac().to_str().unwrap())).unwrap();
    let verified = Process::run(Command::new("systemd-analyze").arg("verify").arg(path));
    // An unknown key is only a warning.
    assert!(!verified.succeeded().stderr.contains("gpufrac.service"));
}
