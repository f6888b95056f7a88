//! Virtual memory management, and memory shared between processes.

use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};
use gpufrac_tests::shell::Lab;

const HALF: u64 = 512 * MIB;

#[test]
fn memory_is_charged_once_until_its_last_mapping_goes() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let base = shell.get(&format!("cuMemAddressReserve [0] {} 0 0 0", 1024 * GIB));
    assert_eq!(shell.charged(), CONTEXT);
    let handle = shell.hold("vmm", HALF).handle;
    for address in [base, base + GIB] {
        shell.ok(&format!("cuMemMap {address} {HALF} 0 {handle} 0"));
    }
    for command in [format!("cuMemRelease {handle}"), format!("cuMemUnmap {base} {HALF}")] {
        shell.ok(&command);
        assert_eq!(shell.charged(), CONTEXT + HALF, "{command}");
    }
    shell.ok(&format!("cuMemUnmap {} {HALF}", base + GIB));
    assert_eq!(shell.charged(), CONTEXT);
    shell.assert_exact();
}

#[test]
fn one_unmap_can_span_mappings_and_a_retained_handle_outlives_it() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let base = shell.get(&format!("cuMemAddressReserve [0] {GIB} 0 0 0"));
    for address in [base, base + HALF] {
        let handle = shell.hold("vmm", HALF).handle;
        shell.ok(&format!("cuMemMap {address} {HALF} 0 {handle} 0"));
        shell.ok(&format!("cuMemRelease {handle}"));
    }
    let retained = shell.get(&format!("cuMemRetainAllocationHandle [0] {}", base + HALF + 100));
    shell.ok(&format!("cuMemUnmap {base} {GIB}"));
    assert_eq!(shell.charged(), CONTEXT + HALF);
    shell.assert_exact();
    shell.ok(&format!("cuMemRelease {retained}"));
    assert_eq!(shell.charged(), CONTEXT);
}

#[test]
fn the_properties_say_who_pays_even_in_a_thread_with_no_context() {
    let lab = Lab::with_gpus(2);
    let mut shell = lab.tenant("MEMORY=1GiB");
    shell.ok(&format!("cuMemCreate [0] {} [1,3] 0", 2 * GIB));
    let on_gpu_1 = |bytes| format!("apart cuMemCreate [0] {bytes} [1,{}] 0", 1_u64 | 1 << 32);
    shell.ok(&on_gpu_1(GIB));
    assert_eq!(shell.status(&on_gpu_1(2 * MIB)), OUT_OF_MEMORY);
    assert_eq!((shell.charged(), shell.true_use_on(1)), (CONTEXT, GIB));
}

#[test]
fn an_exported_descriptor_keeps_the_charge_until_it_is_closed() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    let handle = shell.get(&format!("cuMemCreate [0] {GIB} [{},1] 0", 1_u64 | 1 << 32));
    let descriptor = shell.get(&format!("cuMemExportToShareableHandle [0] {handle} 1 0"));
    shell.ok(&format!("cuMemRelease {handle}"));
    assert_eq!(shell.refusal("plain", GIB), OUT_OF_MEMORY);
    shell.assert_exact();
    shell.ok(&format!("close {descriptor}"));
    shell.hold("plain", GIB);
    shell.assert_exact();
}

#[test]
fn memory_mapped_into_an_array_is_charged_until_the_array_goes() {
    let lab = Lab::default();
    let mut shell = lab.tenant("MEMORY=2GiB");
    // 8192 by 8192 floats with deferred mapping, and a tile pool to back them.
    let array =
        shell.get(&format!("cuArray3DCreate_v2 [0] [8192,8192,0,{},128]", 0x20_u64 | 1 << 32));
    assert_eq!(shell.charged(), CONTEXT);
    let handle = shell.get(&format!("cuMemCreate [0] {} [1,1,0,{}] 0", 256 * MIB, 1 << 16));
    shell.ok(&format!("cuMemMapArrayAsync [0,{array},0,0,0,0,0,1,{handle},0,1] 1 0"));
    shell.ok(&format!("cuMemRelease {handle}"));
    shell.ok("cuCtxSynchronize");
    assert_eq!(shell.charged(), CONTEXT + 256 * MIB);
    shell.ok(&format!("cuArrayDestroy {array}"));
    assert_eq!(shell.charged(), CONTEXT);
    shell.assert_exact();
}

#[test]
fn ipc_memory_is_charged_to_its_owner_alone() {
    let lab = Lab::default();
    let (mut owner, mut importer) = (lab.tenant("MEMORY=2GiB"), lab.tenant("MEMORY=1GiB"));
    let address = owner.hold("plain", GIB).handle;
    let handle = owner.ok(&format!("cuIpcGetMemHandle [0,0,0,0,0,0,0,0] {address}"));
    let handle: Vec<_> = handle.iter().map(u64::to_string).collect();
    importer.ok(&format!("open_ipc {}", handle.join(" ")));
    // Loading a module makes the shim sample NVML.
    importer.hold("module", 4 * MIB);
    assert!(importer.charged() < CONTEXT + 16 * MIB);
    assert_eq!(owner.charged(), CONTEXT + GIB);
}
