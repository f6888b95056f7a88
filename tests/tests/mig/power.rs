//! `gpufrac power`.

use crate::Host;
use gpufrac_sim::Spec;
use gpufrac_tests::Rig;
use serde_json::{Value, json};

fn limits(host: &Host) -> Vec<u32> {
    let machine = &host.rig.machine;
    (0..machine.spec().gpus).map(|gpu| machine.power_limit_mw(gpu) / 1000).collect()
}

#[test]
fn limits_are_set_in_watts_or_percent_within_the_range() {
    let host = Host::new("2xH100");
    host.ok("power --limit 300W");
    assert_eq!(limits(&host), [300, 300]);
    host.ok("power --limit 70% --gpu 1");
    assert_eq!(limits(&host), [300, 490]);
    host.refused("power --limit 0=400,1=701", "GPU 1 takes a limit from 200 W to 700 W, not 701 W");
    host.refused("power --limit 2=400", "there is no GPU 2");
    host.refused("power --limit 0=400,1=400 --gpu 1", "names GPU 0, which --gpu leaves out");
    assert_eq!(limits(&host), [300, 490]);
    let shown = &host.json("power --limit 0=default")["gpus"][1];
    assert_eq!(limits(&host), [700, 490]);
    let figures =
        ["draw", "limit", "default", "min", "max"].map(|key| &shown[format!("{key}_watts")]);
    assert_eq!(json!(figures), json!([70.0, 490.0, 700.0, 200.0, 700.0]));
}

#[test]
fn a_budget_is_divided_among_the_cards() {
    let host = Host::with_instances("4xA100-80", "3g.40gb");
    assert!(host.ok("power --budget 1120W").lines().last().unwrap().contains(" 1120 W "));
    assert_eq!(limits(&host), [280; 4]);
    host.refused("power --budget 399W", "lowest limits add up to 400 W");
    host.ok("power --budget 0.3kW --gpu 2,3");
    assert_eq!(limits(&host), [280, 280, 150, 150]);
}

#[test]
fn a_card_without_power_management_shows_no_figures() {
    let host = Host { rig: Rig::new(&Spec { unmanaged: true, ..Spec::default() }) };
    assert_eq!(host.json("power")["gpus"][0]["limit_watts"], Value::Null);
    host.refused("power --budget 500W", "has no power limit to set");
}
