//! Layouts as Kubernetes keeps them, and mistakes in any layout.

use crate::Host;
use serde_json::json;

fn layout(config: &str, devices: &str) -> String {
    format!(
        "version: v1\nmig-configs:\n  {config}:\n    - devices: all\n      mig-enabled: true\n      \
         mig-devices:\n        {devices}\n"
    )
}

/// Its first key's text starts on line 7.
fn configmap(name: &str, keys: &[(&str, &str)]) -> String {
    let mut text = format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n");
    for (key, value) in keys {
        text += &format!("  {key}: |\n");
        text.extend(value.lines().map(|line| format!("    {line}\n")));
    }
    text
}

#[test]
fn a_layout_is_found_in_a_configmap_however_that_is_printed() {
    let ours = layout("halves", "2g.12gb: 2");
    let plain = configmap("layouts", &[("config.yaml", &ours)]);
    let object = json!({
        "apiVersion": "v1", "data": {"config.yaml": ours}, "kind": "ConfigMap",
        "metadata": {"name": "layouts", "annotations": {"last-applied-configuration": plain}},
    });
    let listed = String::from_iter(plain.lines().map(|line| format!("  {line}\n")));
    let notes = ("notes.txt", "Edit mig-configs: with care: [\n");
    let files = [
        plain.clone(),
        format!("\u{feff}{}", plain.replace('\n', "\r\n")),
        serde_json::to_string_pretty(&object).unwrap(),
        json!({"kind": "List", "items": [object]}).to_string(),
        format!("apiVersion: v1\nitems:\n-\n{listed}kind: List\n"),
        format!("kind: ConfigMap\ndata:\n  config.yaml: {ours:?}\n"),
        configmap("layouts", &[notes, ("config.yaml", &format!("---\n{ours}"))]),
        format!("---\nkind: Namespace\n---\n{plain}---\nkind: Secret\ndata: {{a: Yg==}}\n---\n"),
        format!("{plain}---\n{ours}"),
    ];
    let host = Host::new("A30");
    for file in files {
        host.write("layout", &file);
        host.ok("mig apply -f layout");
        assert_eq!(host.layout(0), "2g.12gb 2g.12gb", "{file}");
        host.ok("mig assert -f layout -c halves");
        host.ok("mig disable");
    }
    let _daemon = host.daemon(&format!("mig.layout = {:?}", host.write("layout", &plain)));
    assert_eq!(host.layout(0), "2g.12gb 2g.12gb");
}

#[test]
fn configs_from_several_keys_are_chosen_by_name_and_never_guessed() {
    let host = Host::new("A30");
    let keys =
        [("a.yaml", &*layout("small", "1g.6gb: 1")), ("b.yaml", &layout("ours", "2g.12gb: 1"))];
    let other = configmap("two", &[("a.yaml", &layout("ours", "4g.24gb: 1"))]);
    host.write("layout", &format!("{}---\n{other}", configmap("one", &keys)));
    host.refused("mig apply -f layout", "choose one of ours, small");
    host.refused("mig apply -f layout -c ours", "choose one of one/b.yaml/ours, two/a.yaml/ours");
    for (name, wanted) in [("small", "1g.6gb"), ("two/a.yaml/ours", "4g.24gb")] {
        host.ok(&format!("mig apply -f layout -c {name}"));
        assert_eq!(host.layout(0), wanted);
    }
    for (file, wanted) in [
        (configmap("one", &[("a", "x"), ("b", "y")]), "key a of ConfigMap \"one\", key b of"),
        (
            configmap("one", &keys).replacen("mig-configs", "mig_configs", 1),
            "line 8: unknown field",
        ),
        ("kind: Deployment\n".into(), "no ConfigMap"),
        (other.replace(": |", ":"), "line 6: a ConfigMap holds text, so put | after `a.yaml:`"),
    ] {
        host.write("layout", &file);
        host.refused("mig apply -f layout", wanted);
    }
}

#[test]
fn a_mistake_is_told_in_yamls_words_with_its_line_in_the_file() {
    let host = Host::new("A30");
    let good = layout("ours", "1g.6gb: 2\n        2g.12gb: 1");
    let mistakes = [
        ("version: v1", "version: 1", 1, "expected `v1`"),
        ("mig-configs", "mig_configs", 2, "unknown field `mig_configs`"),
        ("- devices", "  devices", 4, "a list of entries"),
        ("devices: all", "devices: {{ gpus }}", 4, "a plain key"),
        ("mig-enabled: true", "mig-enabled: 'true'", 5, "true or false"),
        ("mig-enabled: true", "mig-enabled: false", 5, "needs mig-enabled: true"),
        ("mig-enabled: true", "mig-enabled: true\n      device-filter: A30", 6, "a PCI id"),
        (
            "mig-enabled: true",
            "mig-enabled: true\n      devices: [0]",
            6,
            "duplicate key `devices`",
        ),
        ("1g.6gb: 2\n        2g.12gb: 1", "- 1g.6gb", 7, "a mapping such as"),
        ("2g.12gb: 1", "2g.12: 1", 8, "a MIG profile such as"),
        ("2g.12gb: 1", "1g.6gb: 1", 8, "duplicate key `1g.6gb`"),
        ("2g.12gb: 1", "2g.12gb: one", 8, "a whole number"),
        ("2g.12gb: 1", "2g.12gb: 1.5", 8, "a whole number"),
        ("2g.12gb: 1", "2g.12gb: 99999999999999999999", 8, "a whole number"),
        ("2g.12gb: 1", "2g.12gb:", 8, "a whole number"),
        ("2g.12gb: 1", "2g.12gb: 1: 2", 8, "not valid YAML"),
        ("2g.12gb: 1", "2g.12gb: \u{1b}1", 8, "control characters"),
    ];
    for (right, wrong, line, wanted) in mistakes {
        let text = good.replace(right, wrong);
        let quoted = json!({"kind": "ConfigMap", "data": {"config.yaml": text}});
        for (file, place) in [
            (format!("# Ours.\n{text}"), format!("line {}: ", line + 1)),
            (format!("{good}---\n{text}"), format!("line {}: ", line + 9)),
            (configmap("a", &[("config.yaml", &text)]), format!("line {}: ", line + 6)),
            (quoted.to_string(), format!("line {line} of its value: ")),
        ] {
            host.write("layout", &file);
            let said = host.refused("mig assert -a -f layout", wanted);
            assert!(said.contains(&place), "{place} is not in {said}");
            for word in ["struct", "variant", "u32", "invalid type", "sequence", "unit"] {
                assert!(!said.contains(word), "{said}");
            }
        }
    }
}
