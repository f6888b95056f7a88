//! Stream-ordered allocation.

use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::Fault;
use gpufrac_tests::eventually;
use gpufrac_tests::shell::{Lab, Shell};

/// Makes the default pool keep what is freed, as frameworks do, and returns it.
fn hoard(shell: &mut Shell) -> u64 {
    let pool = shell.get("cuDeviceGetDefaultMemPool [0] 0");
    shell.ok(&format!("cuMemPoolSetAttribute {pool} 4 [{}]", u64::MAX));
    pool
}

#[test]
fn usage_follows_the_pool_and_returns_to_its_start_after_a_trim() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=4GiB");
    let pool = hoard(&mut shell);
    shell.ok("churn pool-default 2 50000");
    shell.ok("cuCtxSynchronize");
    assert!(shell.true_use() > CONTEXT + 32 * MIB);
    shell.assert_exact();
    shell.ok(&format!("cuMemPoolTrimTo {pool} 0"));
    assert_eq!(shell.charged(), CONTEXT);
    shell.assert_exact();
}

#[test]
fn a_full_quota_still_serves_requests_from_the_pools_spare() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    hoard(&mut shell);
    let piece = shell.hold("pool-default", 1504 * MIB);
    shell.give(&piece);
    assert!(shell.free() < 32 * MIB);
    shell.hold("pool-default", GIB);
    shell.hold("pool-default", 480 * MIB);
    assert_eq!(shell.refusal("pool-default", 1), OUT_OF_MEMORY);
    assert!(shell.true_use() <= 2 * GIB);
}

#[test]
fn a_first_step_of_growth_that_would_pass_the_quota_is_never_taken() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=550MiB");
    for path in ["pool-default", "graph"] {
        assert_eq!(shell.refusal(path, 1), OUT_OF_MEMORY, "{path}");
    }
    assert!(lab.rig.machine.record().process(shell.pid, 0).peak_bytes <= CONTEXT);
}

#[test]
fn idle_pool_memory_makes_way_for_other_requests() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    hoard(&mut shell);
    let piece = shell.hold("pool-default", GIB);
    shell.give(&piece);
    assert_eq!(shell.refusal("plain", 2 * GIB), OUT_OF_MEMORY);
    assert_eq!(shell.charged(), CONTEXT + GIB);
    shell.hold("plain", GIB);
    assert!(shell.true_use() <= 2 * GIB);
    shell.assert_exact();
}

#[test]
fn spare_that_is_in_pieces_is_no_way_past_the_quota() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let pieces: Vec<_> = std::iter::from_fn(|| shell.take("pool-default", 16 * MIB).ok()).collect();
    pieces.iter().step_by(2).for_each(|piece| shell.give(piece));
    for _ in 0..3 {
        assert_eq!(shell.refusal("pool-default", 512 * MIB), OUT_OF_MEMORY);
        assert!(shell.true_use() <= 2 * GIB);
    }
    shell.hold("pool-default", 16 * MIB);
    shell.assert_exact();
}

#[test]
fn a_sibling_gets_what_a_pool_gave_back_at_a_synchronise() {
    let lab = Lab::default();
    let [mut sibling, mut shell] = [(); 2].map(|()| lab.tenant("MEMORY=3GiB TENANT=a"));
    let piece = shell.hold("pool-default", 1504 * MIB);
    assert_eq!(sibling.refusal("plain", GIB), OUT_OF_MEMORY);
    shell.give(&piece);
    eventually("the pool's memory", || sibling.take("plain", GIB).ok());
}

#[test]
fn either_free_takes_either_kind_of_block() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=4GiB");
    let (plain, pooled) = (shell.hold("plain", GIB), shell.hold("pool-destroyed", GIB));
    shell.ok("cuCtxSynchronize");
    shell.ok(&format!("cuMemFree_v2 {}", pooled.handle));
    shell.ok(&format!("cuMemFreeAsync {} 0", plain.handle));
    shell.ok("cuCtxSynchronize");
    assert_eq!(shell.charged(), CONTEXT);
    shell.assert_exact();
}

#[test]
fn a_pool_is_charged_where_it_lives() {
    let lab = Lab::with_gpus(2);
    let mut shell = lab.tenant("MEMORY=1GiB");
    let on_host = shell.get("cuMemPoolCreate [0] [1,3]");
    let on_gpu_1 = shell.get(&format!("cuMemPoolCreate [0] [1,{}]", 1_u64 | 1 << 32));
    let allocate = |bytes, pool| format!("cuMemAllocFromPoolAsync [0] {bytes} {pool} 0");
    shell.ok(&allocate(2 * GIB, on_host));
    shell.ok(&allocate(GIB, on_gpu_1));
    assert_eq!(shell.status(&allocate(1, on_gpu_1)), OUT_OF_MEMORY);
    assert_eq!((shell.charged(), shell.true_use_on(1)), (CONTEXT, GIB));
}

#[test]
fn a_stream_on_another_gpu_draws_on_that_gpus_quota_with_an_old_driver_too() {
    const NOT_FOUND: u32 = 500;
    for is_old in [false, true] {
        let lab = Lab::with_gpus(2);
        if is_old {
            lab.rig.machine.inject(Fault::calls("cuStreamGetDevice", NOT_FOUND, u64::MAX));
        }
        let mut shell = lab.tenant("MEMORY=2GiB");
        let stream_on_0 = shell.get("cuStreamCreate [0] 1");
        shell.open(1);
        let allocate = format!("cuMemAllocAsync [0] {GIB} {stream_on_0}");
        shell.ok(&allocate);
        assert_eq!(shell.status(&allocate), OUT_OF_MEMORY);
        assert_eq!(shell.charged(), CONTEXT);
    }
}
