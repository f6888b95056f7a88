//! The GPU time that `status`, the metrics and `usage` report.

use crate::{MS, Stage};
use gpufrac_policy::Grants;
use gpufrac_table::Folder;
use gpufrac_tests::{Process, eventually};

#[test]
fn a_lone_tenants_deep_queue_is_reported_whole() {
    let stage = Stage::new();
    let job = stage.rig.compile("advise/job", &["-lcuda"]);
    // The pause lets its kernel be timed. Then it queues more kernels than a stream gets events.
    let steps = "work 50 sleep 200 work 1500 say 0 await 0".split(' ');
    let mut job = Process::start(stage.rig.tenant(job, "MEMORY=100%").args(steps));
    let pid = job.line().parse().unwrap();
    let busy_ns = stage.rig.machine.record().process(pid, 0).busy_ns;
    let folder = Folder::locate(Some(&stage.rig.table_dir()));
    let gpu = folder.gpus().unwrap()[0];
    let reported_ns = eventually("the queue's time", || {
        let snapshot = folder.snapshot(gpu, None, &Grants::default(), None).unwrap();
        Some(snapshot.tenants[0].gpu_time_ns).filter(|time_ns| time_ns + 200 * MS > busy_ns)
    });
    assert!(reported_ns < busy_ns + 500 * MS, "{reported_ns} reported of {busy_ns}");
}
