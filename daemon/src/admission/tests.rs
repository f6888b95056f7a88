use super::*;
use gpufrac_policy::{Bytes, GpuUuid};

fn admitted(memory: Option<Bytes>, config: &str) -> Result<Vec<String>, String> {
    let cards = [0, 1].map(|index: u8| {
        let uuid = GpuUuid([index; 16]);
        Card {
            index: index.into(),
            mig_number: None,
            gpu_instance: None,
            uuid,
            id: uuid.to_string(),
            name: String::new(),
            memory,
        }
    });
    let grants = admit(&Config::parse(config).unwrap(), &cards).map_err(|e| e.to_string())?;
    Ok(grants.entries.iter().map(|grant| format!("{}@{}", grant.name, grant.gpu.0[0])).collect())
}

fn on_10_gib(config: &str) -> Result<Vec<String>, String> {
    admitted(Some(Bytes(10 << 30)), config)
}

#[test]
fn tenants_land_on_the_gpus_that_they_name() {
    let config = format!(
        "[tenants]\nall.fraction = 0.1\nlist.fraction.1 = 0.9\nid = {{ gpu = '{}', fraction = 0.9 }}",
        GpuUuid([0; 16])
    );
    assert_eq!(on_10_gib(&config).unwrap(), ["all@0", "id@0", "all@1", "list@1"]);
}

#[test]
fn fractions_that_total_one_fit_whatever_the_reserve() {
    let thirds = "[tenants]\na.fraction = '1/3'\nb.fraction = '1/3'\nc.fraction = '1/3'";
    assert_eq!(on_10_gib(&format!("reserve = '777m'\n{thirds}")).unwrap().len(), 6);
}

#[test]
fn too_much_time_is_refused_with_who_asks_for_it() {
    assert_eq!(
        on_10_gib("[tenants]\na.compute = 0.6\nb.compute.1 = 0.5").unwrap_err(),
        "the grants on GPU 1 add up to 110% of its time: a 60% (line 2), b 50% (line 3)"
    );
    let lowered = "[tenants]\na.compute = 0.6\nb = { compute = 0.5, compute_limit = 0.4 }";
    assert!(on_10_gib(lowered).is_ok());
}

#[test]
fn too_much_memory_is_refused_with_who_asks_for_it() {
    let tenants = "[tenants]\na.memory = '5G'\nb.fraction = 0.5";
    assert!(on_10_gib(tenants).is_ok());
    assert_eq!(
        on_10_gib(&format!("reserve = '2G'\n{tenants}")).unwrap_err(),
        "the grants on GPU 0 add up to 9 GiB of memory, 1 GiB more than the 8 GiB it has \
         after the reserve: a 5 GiB (line 3), b 4 GiB (line 4)"
    );
}

#[test]
fn grants_that_could_never_be_used_are_refused() {
    let cases = [
        ("reserve = '10G'", "leaves nothing of GPU 0's 10 GiB"),
        ("tenants.a.fraction.2 = 1", "line 1: tenant a names GPU 2, but this machine has 0 ("),
        ("tenants.a = { gpu = 0, fraction.1 = 1 }", "names GPU 0 in one key and leaves it out"),
        ("tenants.a.memory = '10G'\ntenants.b.compute = 1", "line 2: tenant b has no memory"),
    ];
    for (config, wanted) in cases {
        let error = on_10_gib(config).unwrap_err();
        assert!(error.contains(wanted), "{error}");
    }
}

#[test]
fn a_card_of_unknown_size_takes_parts_only() {
    assert!(admitted(None, "tenants.a.fraction = 1").is_ok());
    assert!(admitted(None, "tenants.a.memory = '1G'").unwrap_err().contains("as a part"));
    let over = admitted(None, "tenants.a.memory = 0.7\ntenants.b.memory = 0.7");
    assert!(over.unwrap_err().contains("140% of its memory"));
}

#[test]
fn more_grants_than_the_shims_file_holds_are_refused() {
    let tenants = |count| {
        let lines = (0..count).map(|number| format!("t{number}.memory = '1m'\n"));
        on_10_gib(&format!("[tenants]\n{}", String::from_iter(lines)))
    };
    assert_eq!(tenants(MAX_GRANTS / 2).unwrap().len(), MAX_GRANTS);
    assert!(tenants(MAX_GRANTS / 2 + 1).unwrap_err().contains("16384 grants at most"));
}

#[test]
fn swappable_tenants_each_have_to_fit_beside_the_fixed_ones() {
    let config = |memory: &str| {
        let swappable = format!("{{ memory = '{memory}', swap = true }}");
        format!("[tenants]\nfixed.memory = '4G'\na = {swappable}\nb = {swappable}")
    };
    assert_eq!(on_10_gib(&config("5888m")).unwrap().len(), 6);
    assert_eq!(on_10_gib(&config("100%")).unwrap().len(), 6);
    assert_eq!(
        on_10_gib(&config("5889m")).unwrap_err(),
        "line 3: swappable tenant a has to fit GPU 0 alone, and may have 5.75 GiB there beside \
         fixed 4 GiB (line 2)"
    );
    assert!(on_10_gib(&config("100%").replace("4G", "9984m")).unwrap_err().contains("have 0 B"));
    assert!(admitted(None, &config("60%").replace("4G", "1%")).unwrap_err().contains("121%"));
}
