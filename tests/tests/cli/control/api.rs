use super::*;

#[test]
fn a_program_makes_and_drops_labelled_grants_idempotently() {
    let rig = rig();
    let _daemon = start_daemon(&rig, "reserve = '8G'");
    let (path, name) = ("/v1/grants/team%2Fweb%20%22%C3%BC%22", "team/web \"ü\"");
    let body = r#"{"gpu": [1], "memory": "32GiB", "compute": 0.2, "labels": {"pod": "web-0"}}"#;
    let grant = json!({
        "name": name, "kind": "set", "owner_uid": null, "labels": { "pod": "web-0" },
        "creator_uid": std::os::unix::fs::MetadataExt::uid(&fs::metadata(rig.dir()).unwrap()),
        "queue_position": null, "waiting_because": null,
        "gpus": [{
            "uuid": rig.machine.record().gpus[1].uuid, "index": 1, "memory_bytes": 32 * GIB,
            "memory_part": null, "compute": 0.2, "is_metered": true, "compute_limit": null,
            "priority": "normal", "mode": "enforce", "swap": false,
        }],
    });
    for _ in 0..2 {
        assert_eq!(http(&rig, &format!("PUT {path}"), body), (200, grant.clone()));
    }
    assert_eq!(http(&rig, "GET /v1/grants", "").1, json!([grant]));
    assert_eq!(status(&rig)["gpus"][1]["tenants"][0]["name"], name);
    let gpus = http(&rig, "GET /v1/gpus", "").1;
    assert_eq!([&gpus[0]["free_bytes"], &gpus[1]["free_bytes"]], [32 * GIB, 0]);
    assert_eq!(gpus[1]["free_compute"], 0.8);
    assert_eq!(ok(&rig, "pick").trim(), gpus[0]["index"].to_string());

    let amended = http(&rig, &format!("PATCH {path}"), r#"{"compute": "30%"}"#).1;
    assert_eq!(
        (&amended["labels"], &amended["gpus"][0]["memory_bytes"]),
        (&grant["labels"], &json!(32 * GIB))
    );
    let replaced = http(&rig, &format!("PUT {path}"), r#"{"memory": "1G"}"#).1;
    assert_eq!((&replaced["labels"], &replaced["gpus"][0]["compute"]), (&json!({}), &Value::Null));
    assert_eq!(http(&rig, &format!("DELETE {path}"), ""), (200, replaced));
    assert_eq!(http(&rig, &format!("DELETE {path}"), ""), (200, Value::Null));
    assert_eq!(http(&rig, &format!("GET {path}"), "").0, 404);
}

#[test]
fn a_bad_request_is_told_what_is_wrong_and_changes_nothing() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    let cases = [
        ("a", r#"{"fracton": 0.2}"#, "unknown field `fracton`"),
        ("a", r#"{"\u001b[2J": 0.2}"#, "unknown field `?[2J`"),
        ("a", r#"{"fraction": 20}"#, "fraction: expected a fraction above 0"),
        ("a", r#"{"memory": true}"#, "memory: expected a size"),
        ("a", r#"{"fraction": 0.2"#, "EOF"),
        ("a", "", "has no amount"),
        ("a", r#"{"fraction": 0.2, "profile": "1g.5gb"}"#, "not both"),
        ("a", r#"{"fraction": 0.2, "gpu": [2]}"#, "there is no GPU 2"),
        ("a", r#"{"fraction": 0.2, "gpu": [1, 1]}"#, "named twice"),
        ("a", r#"{"fraction": 0.2, "count": 0}"#, "none of the GPUs"),
        ("a", r#"{"fraction": 0.2, "count": 3}"#, "this machine has 2"),
        ("a", r#"{"memory": "41G"}"#, "could never fit"),
        ("a", r#"{"fraction": 0.2, "labels": {"pod": "\u001b"}}"#, "no control characters"),
        ("%1B%5B2J", r#"{"fraction": 0.2}"#, "no control characters"),
        ("user:root", r#"{"fraction": 0.2}"#, "is no user who can have"),
    ];
    for (name, body, wanted) in cases {
        let (status, answer) = http(&rig, &format!("PUT /v1/grants/{name}"), body);
        assert_eq!((status, &answer["code"]), (400, &json!("invalid")), "{body}: {answer}");
        assert!(answer["error"].as_str().unwrap().contains(wanted), "{body}: {answer}");
    }
    assert!(granted(&rig).is_empty());
}

#[test]
fn a_huge_request_is_refused_unread_and_a_silent_one_holds_nobody_up() {
    let rig = rig();
    let _daemon = start_daemon(&rig, NO_TENANTS);
    let _silent = UnixStream::connect(rig.table_dir().join("control.sock")).unwrap();
    let start = "PUT /v1/grants/a HTTP/1.1\r\n";
    let chunk = format!("10001\r\n{}\r\n", " ".repeat(0x10001));
    let cases = [
        (format!("{start}content-length: 1000000000\r\n\r\n"), 413),
        (format!("{start}transfer-encoding: chunked\r\n\r\n{chunk}"), 413),
        (format!("{start}padding: {}", "x".repeat(20_000)), 431),
    ];
    for (request, status) in cases {
        assert_eq!(exchange(&rig, &request).0, status);
    }
    ok(&rig, "set a --memory 1G");
}
