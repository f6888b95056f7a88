use super::*;
use gpufrac_driver::cuda::ENTRY_POINTS;

#[test]
fn every_listed_name_is_one_of_the_drivers() {
    for name in LIGHT.split(' ') {
        assert!(ENTRY_POINTS.iter().any(|entry| entry.name == name), "{name}");
    }
}

#[test]
fn every_way_to_share_memory_pins_the_process() {
    let words = ["Ipc", "Shareable", "Managed", "ImportExternal", "ExportPointer"];
    for entry in ENTRY_POINTS.iter().filter(|it| words.iter().any(|word| it.name.contains(word))) {
        assert!(matches!(Kind::of(entry.export), Kind::Pinning(_)), "{}", entry.export);
    }
}
