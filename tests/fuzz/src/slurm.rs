//! What `scontrol` prints of a job, whose user writes its name and its comment.

use gpufrac_slurm::parts_in;

pub fn run(input: &[u8]) {
    let users = String::from_utf8_lossy(input);
    let real = "     Nodes=g[1-2] CPU_IDs=0 Mem=0 GRES=shard:3(IDX:1)";
    let text = format!("JobId=1 JobName={users}\n{real}\n   Comment={users}\n");
    let parts = parts_in(&text, "g2", &[1], &[10, 10]).expect("the job lost its GPU");
    let [(1, Some((count, of)))] = Vec::from_iter(parts)[..] else { panic!("it gained a GPU") };
    assert!(count > 0 && u64::from(count) * 10 <= u64::from(of) * 3, "it has {count} of {of}");
}
