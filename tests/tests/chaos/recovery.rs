//! What must be true once the faults have ended.

use crate::node::Node;
use crate::tenant::MIB;
use crate::worker::{Order, State};
use gpufrac_tests::Process;
use std::time::Duration;

/// A share is off by up to a turn of 10 ms, which is a third of a point in this long.
const WINDOW: Duration = Duration::from_secs(3);
/// Quotas aren't whole pages, and neither are contexts.
const UNUSABLE_BYTES: u64 = 4 * MIB;

/// How long a virtual machine's cores have waited for their host, which no scheduler can make up for.
fn stolen_ms() -> u64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    10 * stat.split_whitespace().nth(8).unwrap().parse::<u64>().unwrap()
}

impl Node {
    /// Replaces the dead, and tells every process to saturate its GPU.
    pub fn restore_workers(&mut self) {
        self.watch_until("the dead to be replaced", |node| {
            node.workers().all(|worker| worker.state == State::Running)
        });
        self.order_all(Order::Saturate);
    }

    /// How many points the worst tenant is off its share, from a second after the faults on.
    pub fn points_off(&mut self) -> f64 {
        self.restore_workers();
        std::thread::sleep(Duration::from_secs(1));
        let (before, stolen_before) = (self.watch(), stolen_ms());
        std::thread::sleep(WINDOW);
        let after = self.watch();
        println!("the host kept the cores for {} ms of {WINDOW:?}", stolen_ms() - stolen_before);
        let points_off = self.tenants.iter().map(|tenant| {
            let busy_ns = after.gpus[tenant.gpu].busy_ns - before.gpus[tenant.gpu].busy_ns;
            let received = (tenant.busy_ns(&after) - tenant.busy_ns(&before)) as f64;
            let neighbours = self.tenants.iter().filter(|other| other.gpu == tenant.gpu);
            let due = tenant.grant.share / neighbours.map(|other| other.grant.share).sum::<f64>();
            100.0 * (received / busy_ns as f64 - due).abs()
        });
        points_off.fold(0.0, f64::max)
    }

    /// Every tenant can still take its whole quota, so no charge has outlived its memory.
    pub fn check_quotas_are_whole(&mut self) {
        self.watch_until_obeyed();
        self.order_all(Order::Fill);
        self.watch_until_obeyed();
        let record = self.watch();
        for tenant in &self.tenants {
            let lost = tenant.grant.quota_bytes.saturating_sub(tenant.bytes(&record));
            let said: String = tenant.workers.iter().map(|it| it.process.stderr()).collect();
            assert!(
                lost <= UNUSABLE_BYTES,
                "{} has lost {lost} B of its quota: {said}",
                tenant.name
            );
        }
    }

    /// Everyone exits, and leaves nothing on the cards, in the table or in its folder.
    pub fn check_all_leave(&mut self) {
        self.order_all(Order::Exit);
        self.watch_until("every process to exit", |node| node.workers().count() == 0);
        let record = self.watch();
        record.gpus.iter().for_each(|gpu| assert_eq!(gpu.used_bytes, 0, "{}", gpu.uuid));

        let status = Process::run(&mut self.command("status --json --interval-ms 0")).succeeded();
        let status: serde_json::Value = status.stdout.parse().unwrap();
        let gpus = status["gpus"].as_array().unwrap();
        let tenants: Vec<_> =
            gpus.iter().flat_map(|it| it["tenants"].as_array().unwrap()).collect();
        let grants = self.tenants.iter().filter(|it| it.role.is_granted);
        assert_eq!(tenants.len(), grants.count(), "{status}");
        for tenant in tenants {
            assert_eq!(tenant["processes"], serde_json::json!([]), "{tenant}");
        }
        for folder in [self.rig.table_dir(), self.rig.dir().join("state")] {
            for entry in folder.read_dir().unwrap() {
                let name = entry.unwrap().file_name();
                assert!(
                    !name.to_string_lossy().starts_with('.'),
                    "{name:?} was left in {folder:?}"
                );
            }
        }
    }
}
