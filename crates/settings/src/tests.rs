use super::*;
use gpufrac_policy::{Bytes, Declaration, GpuUuid, Grants, Mode, Priority, Sourced};

const GPU: Gpu = Gpu { uuid: GpuUuid([1; 16]), index: Some(0) };
const CARD: Bytes = Bytes(10 << 30);

/// Both sources are written as `NAME=value` words, without the `GPUFRAC_` prefix.
fn settings(file: &str, environment: &str) -> Settings {
    let layer = |words: &str| {
        let lines: Vec<_> =
            words.split_whitespace().map(|word| format!("GPUFRAC_{word}")).collect();
        Layer::from_file(&lines.join("\n")).unwrap()
    };
    Settings { file: layer(file), environment: layer(environment), ..Settings::default() }
}

fn limits(file: &str, environment: &str) -> Limits {
    settings(file, environment).limits_on(GPU).unwrap()
}

#[test]
fn a_fraction_sets_memory_and_compute_and_amounts_override_it() {
    let fraction = limits("", "FRACTION=0.2");
    assert_eq!(fraction.quota(CARD).unwrap().value, Bytes(2 << 30));
    assert_eq!(fraction.share(), "0.2".parse().ok());
    let amounts = limits("", "FRACTION=0.2 MEMORY=4G COMPUTE=0.7");
    assert_eq!(amounts.quota(CARD).unwrap().value, Bytes(4 << 30));
    assert_eq!(amounts.share(), "0.7".parse().ok());
}

#[test]
fn a_limit_lowers_a_larger_share() {
    assert_eq!(limits("", "COMPUTE=0.7 COMPUTE_LIMIT=0.3").share(), "0.3".parse().ok());
}

#[test]
fn the_environment_can_only_reduce_what_the_file_sets() {
    let raised = limits("FRACTION=0.2", "MEMORY=9G COMPUTE=off PRIORITY=high MODE=observe");
    assert_eq!(raised.quota(CARD), Some(Sourced::new(Bytes(2 << 30), Source::File)));
    assert_eq!((raised.share(), raised.is_metered()), ("0.2".parse().ok(), true));
    assert_eq!((raised.priority(), raised.mode()), (Priority::Normal, Mode::Enforce));
    let reduced = limits("FRACTION=0.2 PRIORITY=high", "MEMORY=1G PRIORITY=low");
    assert_eq!(reduced.quota(CARD), Some(Sourced::new(Bytes(1 << 30), Source::Environment)));
    assert_eq!(reduced.priority(), Priority::Low);
    assert_eq!(limits("PRIORITY=high", "FRACTION=0.2").priority(), Priority::High);
}

#[test]
fn the_file_chooses_folder_tenant_and_mode() {
    let both = settings("DIR=/a TENANT=Auto MODE=observe", "DIR=/b TENANT=b MODE=enforce");
    assert_eq!((both.dir(), both.tenant()), (Some(Path::new("/a")), Some(&TenantSetting::Auto)));
    assert_eq!(both.limits_on(GPU).unwrap().mode(), Mode::Observe);
}

#[test]
fn any_list_can_leave_a_gpu_out() {
    let listed = settings("", "FRACTION=0.5 MEMORY=1=4G");
    assert_eq!(listed.limits_on(GPU), Err(LeftOut(Source::Environment)));
    assert!(listed.uses_indices());
}

#[test]
fn a_folder_a_log_level_and_empty_values_leave_the_shim_inert() {
    assert!(!settings("DIR=/a", "LOG=debug FRACTION= PROFILE=").is_active());
    assert!(settings("", "TENANT=a").is_active());
}

#[test]
fn a_bad_value_is_named_on_one_line_with_the_accepted_forms() {
    let lookup = |name: &str| (name == "GPUFRAC_FRACTION").then(|| "2\n0".to_owned());
    assert_eq!(
        Layer::from_variables(lookup).unwrap_err().to_string(),
        "GPUFRAC_FRACTION=2\\n0 is not valid: \
         expected a fraction above 0 and at most 1, such as 0.2, 20% or 4/20"
    );
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let saved = "\u{feff}# team\r\n\r\nexport GPUFRAC_MEMORY = \"4 GiB\" # half\r\n\
                 gpufrac_tenant=a#1\t# note\rGPUFRAC_MODE='Observe'";
    let clean = settings("MEMORY=4G TENANT=a#1 MODE=observe", "").file;
    assert_eq!(Layer::from_file(saved), Ok(clean));
}

#[test]
fn a_misspelt_name_in_the_file_is_an_error_with_its_line() {
    let error = Layer::from_file("\r\nGPUFRAC_MEMROY=4G").unwrap_err().to_string();
    assert!(error.starts_with("/etc/gpufrac/env line 2: GPUFRAC_MEMROY=4G"), "{error}");
}

#[test]
fn a_slip_in_one_of_hamis_variables_lifts_no_limit() {
    let fill = |name: &str, value: &str| {
        let set = [(name, value), ("CUDA_DEVICE_SM_LIMIT", "30")];
        let lookup = |name: &str| set.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        let filled = Foreign::from_variables(lookup).unwrap().fill(&mut Layer::default());
        filled.map_err(|bad| bad.to_string())
    };
    assert_eq!(
        fill("GPU_CORE_UTILIZATION_POLICY", "forse").unwrap_err(),
        "GPU_CORE_UTILIZATION_POLICY=forse is not valid: expected default, force or disable"
    );
    assert_eq!(fill("GPU_CORE_UTILIZATION_POLICY", "Default"), Ok(()));
    for (value, is_read) in
        [("0", true), ("00m", true), ("-0", false), ("0mg", false), ("m", false)]
    {
        assert_eq!(fill("CUDA_DEVICE_MEMORY_LIMIT", value).is_ok(), is_read, "{value}");
    }
}

/// What the last of a line of processes has, each with its own words.
fn descendant(file: &str, processes: &[&str]) -> Settings {
    let variables = |words: &str| -> Variables {
        let pairs = words.split_whitespace().filter_map(|word| word.split_once('='));
        pairs.map(|(name, value)| (format!("GPUFRAC_{name}"), value)).collect()
    };
    let mut tree = Tree::default();
    for (pid, words) in (1..).zip(processes) {
        tree.descend(variables(words), pid, || 7);
    }
    let own = variables(processes.last().unwrap());
    Settings::new(settings(file, "").file, tree, |name| own.get(name).map(Into::into)).unwrap()
}

fn declared(file: &str, processes: &[&str]) -> Declaration {
    let process = Declaration::new(TenantKey(1), TenantName::lossy("a"), 1000, 1);
    descendant(file, processes).declare(process, (GPU, None), &Grants::default()).unwrap()
}

#[test]
fn swap_is_set_where_a_tenant_begins() {
    for (file, processes, is_swappable, subtenants) in [
        ("", &["SWAP=on"][..], true, 0),
        ("", &["MEMORY=8G SWAP=on", ""], true, 0),
        ("", &["MEMORY=8G SWAP=on", "MEMORY=2G SWAP=off"], true, 1),
        ("", &["MEMORY=8G", "MEMORY=8G SWAP=on"], false, 0),
        ("", &["MEMORY=8G", "MEMORY=2G SWAP=on"], false, 1),
        ("", &["TENANT=a", "TENANT=a MEMORY=2G SWAP=on"], false, 0),
        ("", &["MEMORY=8G", "TENANT=b SWAP=on"], true, 0),
        ("", &["TENANT=auto", "TENANT=auto MEMORY=2G SWAP=on"], true, 0),
        ("MEMORY=8G", &["SWAP=on"], true, 0),
        ("MEMORY=8G TENANT=all", &["SWAP=on"], true, 0),
        ("MEMORY=8G SWAP=off", &["SWAP=on"], false, 0),
        ("SWAP=on", &["MEMORY=2G SWAP=off"], true, 0),
    ] {
        let process = declared(file, processes);
        let found = (process.limits.is_swappable(), process.subtenants.len());
        assert_eq!(found, (is_swappable, subtenants), "{file} {processes:?}");
        assert!(process.subtenants.iter().all(|subtenant| subtenant.limits.swap.is_none()));
        assert!(!is_swappable || descendant(file, processes).may_swap());
    }
}

#[test]
fn only_turning_swap_on_wakes_the_shim() {
    assert!(descendant("", &["SWAP=on"]).is_active());
    let inert = settings("SWAP=off", "SWAP=off SYSROOT=/a");
    assert_eq!((inert.is_active(), inert.may_swap()), (false, false));
    assert_eq!((inert.sysroot(), settings("", "").sysroot()), (Path::new("/a"), Path::new("/")));
}

#[test]
fn a_fallback_keeps_swap() {
    let mut layer = Layer::default();
    layer.set(FALLBACK, &settings("", "MEMORY=2G SWAP=on").environment.to_fallback()).unwrap();
    assert!(Settings { file: layer, ..Settings::default() }.may_swap());
}
