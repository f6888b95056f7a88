//! `list`, `profiles`, `enable`, `disable`, `create` and `destroy`.

use crate::Host;
use gpufrac_sim::{Model, Spec};
use gpufrac_tests::{Process, Rig};
use serde_json::json;

#[test]
fn four_2g_are_refused_on_an_a100_with_a_picture_of_the_three_that_fit() {
    let host = Host::new("A100-40");
    host.ok("mig enable");
    let said = host.refused("mig create 2g.10gb 2g.10gb 2g.10gb 2g.10gb", "room for 3 x 2g.10gb");
    assert!(
        said.contains("2g.10gb       . . . . # # . .\n  2g.10gb       no room for 1"),
        "{said}"
    );
    assert_eq!(host.layout(0), "");
}

#[test]
fn a_set_fits_in_any_order_together_or_one_by_one() {
    let host = Host::new("A100-40");
    host.ok("mig enable");
    for (at_14, at_9) in (0..16).map(|n| (n / 4, n % 4)).filter(|(a, b)| a != b) {
        let mut ids = ["19"; 4];
        (ids[at_14], ids[at_9]) = ("14", "9");
        for commands in [vec![ids.join(",")], ids.map(String::from).into()] {
            commands.iter().for_each(|ids| drop(host.ok(&format!("mig create {ids}"))));
            assert_eq!(host.layout(0), "1g.5gb 1g.5gb 2g.10gb 3g.20gb", "{ids:?}");
            host.ok("mig destroy --all");
        }
    }
}

#[test]
fn idle_instances_move_only_when_that_is_allowed() {
    let host = Host::with_instances("A100-40", "1g.5gb");
    host.refused("mig create 4g.20gb", "--rearrange");
    let job = host.job("");
    host.refused("mig create 4g.20gb --rearrange", &format!("process {} ", job.process.pid()));
    drop(job);
    host.ok("mig create 4g.20gb --rearrange");
    assert_eq!(host.layout(0), "1g.5gb 4g.20gb");
}

#[test]
fn gpu_instances_and_compute_instances_come_and_go_separately() {
    let host = Host::with_instances("H100", "--empty 7g.80gb");
    assert_eq!(host.layout(0), "7g.80gb[]");
    host.ok("mig create 2c.7g.80gb,3c.7g.80gb,2c.7g.80gb");
    assert_eq!(host.layout(0), "7g.80gb[2, 2, 3]");
    host.ok(&format!("mig destroy {} 2c.7g.80gb", host.uuids("3c.7g.80gb")[0]));
    assert_eq!(host.layout(0), "7g.80gb[2]");
    host.refused("mig destroy 0:6", "there is no MIG device 0:6");
    host.refused("mig destroy 2c.7g.80gb 2c.7g.80gb", "too few");
    host.ok("mig destroy 2c.7g.80gb --keep-gpu-instance");
    assert_eq!(host.layout(0), "7g.80gb[]");
    host.ok("mig destroy --gpu-instance 1");
    assert_eq!(host.layout(0), "");
}

#[test]
fn destroying_by_profile_takes_an_idle_device() {
    let host = Host::with_instances("A30", "1g.6gb 1g.6gb");
    let busy = host.uuids("1g.6gb").pop().unwrap();
    let job = host.job(&format!("--gpu {busy}"));
    let listed = host.json("mig list");
    assert_eq!(listed["gpus"][0]["devices"][1]["pids"], json!([job.process.pid()]));
    host.ok("mig destroy 1g.6gb");
    assert_eq!(host.uuids("1g.6gb"), [busy]);
    host.refused("mig disable", &format!("process {} (cli_tenant) uses 1g.6gb", job.process.pid()));
}

#[test]
fn the_mode_changes_only_on_the_chosen_idle_gpus() {
    let host = Host::new("2xA30");
    let job = host.job("--gpu 0 --fraction 0.5");
    host.refused("mig enable", &format!("process {} (cli_tenant) uses GPU 0", job.process.pid()));
    host.refused("mig create 1g.6gb --gpu 1", "MIG is off on GPU 1");
    host.refused("mig enable --gpu 2", "there is no GPU 2");
    host.ok("mig enable --gpu 1");
    host.ok("mig create 4g.24gb");
    assert_eq!([host.layout(0), host.layout(1)], ["off", "4g.24gb"]);
    host.ok("mig disable");
    assert_eq!([host.layout(0), host.layout(1)], ["off", "off"]);
}

#[test]
fn a_monitor_that_never_lets_go_is_named() {
    let host = Host::new("A30");
    let mut monitor = Process::start(&mut host.rig.bare(host.rig.compile("probe", &["-lcuda"])));
    assert_eq!(monitor.ask("nvml 0"), "0 24576");
    let said = host.refused("mig enable", "In use");
    assert!(said.contains("has NVML loaded"), "{said}");
    assert_eq!(host.layout(0), "off");
}

#[test]
fn a_mode_that_needs_a_reset_stays_pending_on_every_gpu() {
    let host = Host { rig: Rig::new(&Spec { mig_needs_reset: true, .."2xA30".parse().unwrap() }) };
    host.write_layout("layout", "4g.24gb: 1");
    host.refused("mig apply -f layout", "GPU 0,1 is pending; reboot");
    assert_eq!([host.layout(0), host.layout(1)], ["off pending"; 2]);
    assert!(host.ok("mig list").contains("MIG off, on after a reset"));
    host.ok("mig apply -f layout --mode-only --skip-reset");
    host.ok("mig disable --gpu 1");
    assert_eq!(host.layout(1), "off");
    host.rig.machine.reboot();
    host.ok("mig create 4g.24gb");
    assert_eq!([host.layout(0), host.layout(1)], ["4g.24gb", "off"]);
}

/// The product's table and the simulator's are written apart, and names come from sizes.
#[test]
fn every_models_profiles_are_the_same_from_the_driver_and_offline() {
    for Model { name, profiles, .. } in Model::ALL.iter().filter(|it| !it.profiles.is_empty()) {
        let host = Host::new(name);
        let asked = host.json("mig profiles")["gpus"][0]["profiles"].clone();
        assert_eq!(
            asked,
            host.json(&format!("mig profiles --model {name}"))["gpus"][0]["profiles"]
        );
        assert_eq!(asked.as_array().unwrap().len(), profiles.len());
        host.ok("mig enable");
        for profile in *profiles {
            host.ok(&format!("mig create {}", profile.name));
            assert_eq!(host.layout(0), profile.name);
            host.ok("mig destroy --all");
        }
    }
}

#[test]
fn an_ordinary_user_can_look_but_not_change() {
    let host = Host::new("2xA100-80");
    host.ok("mig enable --gpu 0");
    host.ok("mig create 3g.40gb 1c.2g.20gb");
    host.rig.machine.deny_privileges(true);
    let listed = host.json("mig list");
    assert_eq!(listed["gpus"][0]["devices"][1]["profile"], "3g.40gb");
    assert_eq!(listed["gpus"][1]["mig_enabled"], false);
    assert_eq!(host.ok("mig profiles").matches("7g.80gb").count(), 2);
    host.write("now", &host.ok("mig export"));
    for words in ["assert", "plan", "apply"] {
        host.ok(&format!("mig {words} -f now"));
    }
    for words in ["mig create 1g.10gb", "mig destroy --all", "mig enable", "power --limit 50%"] {
        host.refused(words, "run it as root");
    }
    assert_eq!(host.layout(1), "off");
}

#[test]
fn a_card_without_mig_says_so() {
    let host = Host::new("RTX4090");
    assert!(host.ok("mig list").contains("has no MIG"));
    assert_eq!(host.json("mig profiles")["gpus"][0]["profiles"], json!([]));
    host.write("now", &host.ok("mig export"));
    host.ok("mig assert -f now");
    host.ok("mig apply -f now");
    host.refused("mig enable", "gives a MIG-sized slice");
    host.write_layout("layout", "");
    host.refused("mig apply -f layout", "with no MIG");
}

#[test]
fn simulate_takes_a_model_and_a_count() {
    let host = Host::new("A30");
    let list = |flag: &str| {
        let mut command = host.command(&format!("mig list {flag}"));
        Process::run(command.env("GPUFRAC_SIM_DIR", host.rig.dir().join("own")))
    };
    assert_eq!(list("--simulate=3xb200").succeeded().stdout.matches("B200").count(), 3);
    assert_eq!(list("--simulate").succeeded().stdout.lines().count(), 3);
    assert!(list("--simulate=H200").stderr.contains("is 3xB200"));
    assert!(list("--simulate=137xH200").stderr.contains("up to 136"));
}
