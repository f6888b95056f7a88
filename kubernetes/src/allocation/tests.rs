use super::*;
use serde_json::{Value, json};

fn result(request: &str, device: &str, consumed: Value) -> Value {
    json!({
        "request": request, "driver": DRIVER, "pool": pool_name("here", device), "device": device,
        "consumedCapacity": consumed,
    })
}

fn config(source: &str, requests: &[&str], parameters: Value) -> Value {
    let opaque = json!({ "driver": DRIVER, "parameters": parameters });
    json!({ "source": source, "requests": requests, "opaque": opaque })
}

fn claim(results: &[Value], configs: &[Value]) -> ResourceClaim {
    let allocation = json!({ "devices": { "results": results, "config": configs } });
    serde_json::from_value(json!({ "spec": {}, "status": { "allocation": allocation } })).unwrap()
}

/// The settings on one line, or the refusal.
fn outcome(results: &[Value], configs: &[Value]) -> String {
    match Allocation::on("here", &claim(results, configs)).unwrap().settings() {
        Ok(settings) => {
            Vec::from_iter(settings.iter().map(|it| format!("{}:{}", it.0, it.1))).join(" ")
        }
        Err(error) => format!("{error:#}"),
    }
}

fn small(request: &str) -> Value {
    result(request, "gpu-a", json!({ "memory": "1Mi", "compute": "0" }))
}

#[test]
fn results_add_up_on_each_gpu() {
    let half = |device| result("r", device, json!({ "memory": "1Gi", "compute": "250m" }));
    assert_eq!(
        outcome(&[half("gpu-a"), half("mig-b"), half("gpu-a")], &[]),
        "GPUFRAC_MEMORY:GPU-a=2147483648,MIG-b=1073741824 GPUFRAC_COMPUTE:GPU-a=0.5,MIG-b=0.25"
    );
}

#[test]
fn no_compute_is_no_share() {
    assert_eq!(outcome(&[small("r")], &[]), "GPUFRAC_MEMORY:GPU-a=1048576");
    let other = result("s", "gpu-b", json!({ "memory": "1Mi", "compute": "1" }));
    assert_eq!(
        outcome(&[small("r"), other], &[]),
        "ask for compute on every GPU of the claim, or on none"
    );
}

#[test]
fn an_allocation_without_amounts_never_means_unlimited() {
    assert!(outcome(&[result("r", "gpu-a", Value::Null)], &[]).contains(GATE));
    let nothing = result("r", "gpu-a", json!({ "compute": "0" }));
    assert!(outcome(&[nothing], &[]).ends_with("so ask for compute"));
}

#[test]
fn an_administrators_view_has_no_limits() {
    let mut view = result("r", "gpu-a", Value::Null);
    view["adminAccess"] = true.into();
    assert_eq!(outcome(&[view], &[]), "");
}

#[test]
fn other_drivers_and_nodes_are_not_ours() {
    let mut foreign = small("r");
    foreign["driver"] = "nic.example.com".into();
    assert!(Allocation::on("here", &claim(&[foreign], &[])).is_none());
    assert!(Allocation::on("there", &claim(&[small("r")], &[])).is_none());
}

#[test]
fn a_claim_overrides_its_class_key_by_key() {
    let configs = [
        config("FromClass", &["r"], json!({ "computeLimit": "40%", "priority": "low" })),
        config("FromClaim", &[], json!({ "computeLimit": 0.5 })),
        config("FromClaim", &["another"], json!({ "priority": "high" })),
    ];
    assert!(
        outcome(&[small("r/first")], &configs)
            .ends_with("GPUFRAC_COMPUTE_LIMIT:0.5 GPUFRAC_PRIORITY:low")
    );
    assert!(outcome(&[small("r"), small("another")], &configs).contains("the same parameters"));
}

#[test]
fn a_swappable_claims_quota_need_not_be_what_it_consumes() {
    let swap = config("FromClass", &[], json!({ "swap": true }));
    let configs = [swap, config("FromClaim", &[], json!({ "quota": "16Gi" }))];
    for (configs, bytes) in [(&configs[..], 16u64 << 30), (&configs[..1], 1 << 20)] {
        let wanted = format!("GPUFRAC_MEMORY:GPU-a={bytes} GPUFRAC_SWAP:on");
        assert_eq!(outcome(&[small("r")], configs), wanted);
    }
    let mig = result("r", "mig-b", json!({ "memory": "1Mi" }));
    assert!(outcome(&[mig], &configs).starts_with("nothing on a MIG device"));
}

#[test]
fn bad_parameters_are_named() {
    for (parameters, reason) in [
        (json!({ "computeLimit": 50 }), "computeLimit is 50: expected a fraction"),
        (json!({ "computeLimit": null }), "computeLimit is null: expected a fraction"),
        (json!({ "priority": "a\nb" }), r#"priority is "a\nb": expected high"#),
        (json!({ "memory": "4Gi" }), r#"unknown key "memory"; there are computeLimit"#),
        (json!({ "swap": "yes" }), r#"swap is "yes": expected true or false"#),
        (json!({ "quota": "4Gi" }), "quota needs swap: true"),
        (json!([]), "expected a map"),
    ] {
        let found = outcome(&[small("r")], &[config("FromClaim", &[], parameters)]);
        assert!(found.starts_with(&format!("bad parameters in the claim: {reason}")), "{found}");
    }
}
