use super::*;

#[test]
fn each_signature_has_the_headers_handles_and_pointers() {
    let header = include_str!("../../../../crates/driver/src/nvml/functions.rs");
    let mut checked = 0;
    for declaration in header.split("pub type ").skip(1) {
        let Some(arguments) = of(declaration.split(' ').next().unwrap()) else { continue };
        let list = declaration.split(['(', ')']).nth(1).unwrap().split(',');
        let types: Vec<_> = list.filter_map(|it| Some(it.split_once(':')?.1.trim())).collect();
        assert_eq!(types.len(), arguments.len(), "{declaration}");
        for (argument, declared) in arguments.iter().zip(types) {
            let agrees = match argument {
                Handle => declared == "nvmlDevice_t",
                HandleOut => declared == "*mut nvmlDevice_t",
                Text => declared == "*const c_char",
                Value => !declared.starts_with('*') && declared != "nvmlDevice_t",
                _ => declared.starts_with("*mut") && declared != "*mut nvmlDevice_t",
            };
            assert!(agrees, "{declaration}");
        }
        checked += 1;
    }
    assert_eq!(checked, SIGNATURES.iter().flat_map(|(names, _)| names.split(' ')).count());
}
