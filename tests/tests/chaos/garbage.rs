//! Random bytes in the live files, under the running tenants and the daemon.

use crate::node::Node;
use crate::worker::Order;
use gpufrac_tests::Process;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

/// Each process repairs its part once a second, and a second pass follows from the others' repairs.
const REPAIR_TIME: Duration = Duration::from_secs(3);

impl Node {
    /// Returns once the table has had time to come right.
    pub fn scribble(&mut self, rounds: u32) {
        let entries = self.rig.table_dir().read_dir().unwrap().map(|entry| entry.unwrap().path());
        let live = entries.filter(|path| path.extension().is_some_and(|it| it == "live"));
        let files: Vec<_> = live.map(|it| File::options().write(true).open(it).unwrap()).collect();
        assert_eq!(files.len(), self.rig.machine.spec().gpus);
        let length = usize::try_from(files[0].metadata().unwrap().len()).unwrap();
        // Made once, since a test build is slow at it. Each round cuts it at another place.
        let mut noise = vec![0; 2 * length];
        self.random.fill(&mut noise);
        let (zeroes, ones) = (vec![0; length], vec![u8::MAX; length]);
        self.judges_quotas = false;
        // While the table is garbage, neighbours look unmanaged.
        self.workers().for_each(|worker| worker.may_say.push("outside gpufrac"));
        self.order_all(Order::Roam);
        for round in 0..rounds {
            for file in &files {
                let bytes = match self.random.u8(..8) {
                    0 => &zeroes,
                    1 => &ones,
                    _ => &noise[self.random.usize(..length)..][..length],
                };
                // With its version intact, readers go on to what is behind it.
                let start = if round < rounds / 2 { 24 } else { 0 };
                file.write_all_at(&bytes[start..], start as u64).unwrap();
            }
            if round % (rounds / 10) == 0 {
                let status = Process::run(&mut self.command("status --interval-ms 0"));
                assert!(matches!(status.status.code(), Some(0 | 1)), "{status:?}");
            }
            std::thread::sleep(Duration::from_millis(30));
            self.watch();
        }
        // Until then each process thinks that it is alone, and may queue seconds of work.
        std::thread::sleep(REPAIR_TIME);
        self.order_all(Order::Saturate);
        self.watch_until_obeyed();
        self.judges_quotas = true;
        let said = self.daemon.as_ref().unwrap().stderr();
        assert!(!said.contains("panicked"), "{said}");
    }
}
