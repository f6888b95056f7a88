//! Plain and managed memory, and the line that a refusal prints.

use crate::{GIB, MIB, OUT_OF_MEMORY};
use gpufrac_sim::Fault;
use gpufrac_tests::shell::{Lab, assert_close};

#[test]
fn a_free_from_another_gpu_credits_the_one_that_allocated() {
    let lab = Lab::with_gpus(2);
    let mut shell = lab.start("MEMORY=2GiB");
    let first = shell.open(0);
    let free = shell.free();
    let piece = shell.hold("plain", GIB);
    shell.open(1);
    shell.give(&piece);
    assert_eq!(shell.free(), free);
    shell.ok(&format!("cuCtxSetCurrent {first}"));
    assert_eq!(shell.free(), free);
    shell.assert_exact();
}

#[test]
fn bad_calls_get_the_drivers_own_answer_and_change_nothing() {
    let lab = Lab::default();
    let answers = [lab.bare(), lab.tenant("MEMORY=2GiB")].map(|mut shell| {
        let (freed, kept) = (shell.hold("plain", 64 * MIB), shell.hold("plain", 64 * MIB));
        shell.give(&freed);
        let before = (shell.free(), shell.true_use());
        let answers = [
            "cuMemFree_v2 0",
            "cuMemFree_v2 0x12345600",
            &format!("cuMemFree_v2 {}", freed.handle),
            &format!("cuMemFree_v2 {}", kept.handle + 512),
            &format!("cuMemFreeAsync {} 0", freed.handle),
            "cuMemAlloc_v2 [0] 0",
            "cuMemAlloc_v2 0 4096",
            "cuMemAlloc_v2 [0] 0xffffffffffffffff",
            "cuMemAllocManaged [0] 4096 99",
            "cuMemAllocPitch_v2 [0] [0] 100 100 3",
            "cuMemAllocAsync [0] 0xffffffffffffffff 0",
            "cuMemAlloc [0] 4096",
            "cuMemFree 4096",
            "cuArrayCreate_v2 [0] 0",
            "cuArrayDestroy 0",
            "cuMemCreate [0] 2097152 0 0",
            "cuMemRelease 12345",
            "cuMemUnmap 0xffffffffffe00000 0x400000",
            "cuMemPoolDestroy 0",
            "cuModuleLoadData [0] 'nonsense",
            "cuCtxCreate_v2 [0] 0 9",
            "cuDevicePrimaryCtxRetain 0 0",
            "apart cuMemAlloc_v2 [0] 4096",
            "apart cuMemGetInfo_v2 [0] [0]",
            "cuMemGetInfo_v2 0 [0]",
            "cuMemGetInfo_v2 [0] 0",
            "cuMemGetInfo_v2 0 0",
            "cuDeviceTotalMem_v2 0 0",
            "cuDeviceTotalMem_v2 [0] 9",
        ]
        .map(|command| shell.status(command));
        assert_eq!((shell.free(), shell.true_use()), before);
        answers
    });
    assert_eq!(answers[0], answers[1]);
}

#[test]
fn a_failed_allocation_costs_nothing_and_a_failed_free_returns_nothing() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    for bytes in [1000, GIB] {
        let free = shell.free();
        lab.rig.machine.inject(Fault::calls("cuMemAlloc", 999, 1));
        assert_eq!((shell.refusal("plain", bytes), shell.free()), (999, free));
        let piece = shell.hold("plain", bytes);
        lab.rig.machine.inject(Fault::calls("cuMemFree", 999, 1));
        assert_eq!(shell.status(&format!("cuMemFree_v2 {}", piece.handle)), 999);
        shell.assert_exact();
        shell.give(&piece);
        assert_eq!(shell.free(), free);
    }
}

#[test]
fn the_32_bit_exports_are_held_to_the_quota() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=1GiB");
    assert_eq!(shell.status(&format!("cuMemAlloc [0] {GIB}")), OUT_OF_MEMORY);
    assert_eq!(shell.status("cuMemAllocPitch [0] [0] 32768 32768 4"), OUT_OF_MEMORY);
    // 16384 by 16384 floats.
    let shape = format!("[{},{}]", 16384_u64 | 16384 << 32, 0x20_u64 | 1 << 32);
    assert_eq!(shell.status(&format!("cuArrayCreate [0] {shape}")), OUT_OF_MEMORY);
    assert_eq!(shell.ok("cuMemGetInfo [0] [0]"), [shell.free(), GIB]);
    assert_eq!(shell.get("cuDeviceTotalMem [0] 0"), GIB);
}

#[test]
fn a_small_block_that_needs_a_new_page_is_refused_though_its_bytes_would_fit() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=1GiB");
    let quarters = [(); 4].map(|()| shell.hold("plain", MIB / 2));
    let rest = shell.free() / (2 * MIB) * (2 * MIB);
    shell.hold("plain", rest);
    shell.give(&quarters[0]);
    shell.give(&quarters[2]);
    let true_use = shell.true_use();
    assert_eq!(shell.refusal("plain", MIB), OUT_OF_MEMORY);
    shell.hold("plain", MIB / 2);
    assert_eq!(shell.true_use(), true_use);
    shell.assert_exact();
}

#[test]
fn managed_memory_is_charged_before_it_is_touched() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let (free, true_use) = (shell.free(), shell.true_use());
    shell.ok(&format!("cuMemAllocManaged [0] {GIB} 1"));
    assert_eq!((shell.free(), shell.true_use()), (free - GIB, true_use));
    // A sample of NVML, which doesn't list it, must not take it off the implicit memory.
    shell.hold("module", 100 * MIB);
    assert_eq!(shell.free(), free - GIB - (shell.true_use() - true_use));
}

#[test]
fn threads_that_reuse_each_others_addresses_leave_the_charge_exact() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=8GiB");
    let free = shell.free();
    for (path, rounds) in [("plain", 20_000), ("vmm", 3000), ("vmm-released", 1000), ("array", 500)]
    {
        shell.ok(&format!("churn {path} 4 {rounds}"));
        // A sample taken among the threads may have counted too much, until a refusal looks again.
        assert_eq!(shell.refusal("plain", 8 * GIB), OUT_OF_MEMORY);
        assert_eq!(shell.free(), free, "{path}");
    }
}

#[test]
fn the_first_refusal_explains_itself_and_ten_thousand_print_no_more() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=1GiB TENANT=trainer");
    assert_eq!(shell.process.stderr(), "");
    assert_eq!(shell.status(&format!("repeat 10000 take plain {}", 600 * MIB)), OUT_OF_MEMORY);
    let uuid = &lab.rig.machine.record().gpus[0].uuid;
    let expected = format!(
        "gpufrac: tenant trainer was refused 600 MiB on {uuid}: it uses 527 MiB of its quota of \
         1 GiB, set by the environment\n"
    );
    assert_eq!(shell.process.stderr(), expected);

    let mut shell = lab.tenant("MEMORY=1GiB LOG=debug");
    shell.ask(&format!("repeat 10000 take plain {GIB}"));
    assert!((2..50).contains(&shell.process.stderr().lines().count()));
}

#[test]
fn observe_mode_reports_what_it_would_refuse_and_refuses_nothing() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=1GiB MODE=observe");
    for path in ["plain", "array", "pool-default", "vmm", "graph", "module", "context", "stack"] {
        shell.hold(path, GIB);
    }
    assert!(shell.true_use() > 8 * GIB);
    let card = lab.rig.machine.spec().memory_bytes;
    assert_eq!(shell.free_and_total(), (card - shell.true_use(), card));
    let stderr = shell.process.stderr();
    assert!(
        stderr.contains("would have been refused 1 GiB") && stderr.lines().count() == 1,
        "{stderr}"
    );
}

#[test]
fn pages_that_small_arrays_keep_stay_charged_when_their_blocks_go() {
    let lab = Lab::default();
    let [mut shell, mut sibling] = [(); 2].map(|()| lab.tenant("MEMORY=2GiB TENANT=a"));
    let blocks = [(); 40].map(|()| {
        let pair = [MIB, MIB - 65_536].map(|bytes| shell.hold("plain", bytes));
        shell.hold("array", 1000);
        pair
    });
    blocks.iter().flatten().for_each(|block| shell.give(block));
    assert!(shell.true_use() > crate::CONTEXT + 70 * MIB);
    let true_use = shell.true_use() + sibling.true_use();
    assert!(sibling.charged() >= true_use, "a sibling could take their room");
    assert_close(shell.charged() - crate::CONTEXT, shell.true_use());
}

#[test]
fn rows_that_would_fit_but_for_their_padding_never_reach_the_card() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=1GiB");
    let rows = shell.free() / 300;
    assert_eq!(shell.status(&format!("cuMemAllocPitch_v2 [0] [0] 100 {rows} 4")), OUT_OF_MEMORY);
    assert!(lab.rig.machine.record().process(shell.pid, 0).peak_bytes <= crate::CONTEXT);
}

#[test]
fn over_its_quota_a_tenant_gets_nothing_even_in_a_page_that_it_has() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB TENANT=a");
    shell.hold("plain", GIB);
    let paths = ["plain", "array"];
    for path in paths {
        shell.hold(path, 1000);
    }
    let mut smaller = lab.start("MEMORY=1GiB TENANT=a");
    smaller.ok("cuInit 0");
    assert_eq!(smaller.status("cuDevicePrimaryCtxRetain [0] 0"), OUT_OF_MEMORY);
    assert_eq!(shell.free_and_total(), (0, GIB));
    for path in paths {
        assert_eq!(shell.refusal(path, 1000), OUT_OF_MEMORY, "{path}");
    }
}
