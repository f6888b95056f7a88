//! `CUDA_VISIBLE_DEVICES`, as `run`, `pick` and `cdi` read and write it.

use super::*;
use gpufrac_sim::{CUDA_LIBRARY, NVML_LIBRARY};
use gpufrac_tests::product_dir;
use std::fs;

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const BY_BUS: (&str, &str) = ("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
/// It makes GPU 1 the best fit for a job, and GPU 0 the roomiest.
const SECOND_IS_FULLER: &str = "tenants.other = { gpu = 1, memory = '20G' }";

/// The list and the order that a job gets, from a caller who has `given`.
#[track_caller]
fn shown(rig: &Rig, flags: &str, given: &[(&str, &str)]) -> String {
    let mut command = cli(rig, &format!("run {flags} -- sh -c"));
    command.arg("echo ${CUDA_VISIBLE_DEVICES-unset} $CUDA_DEVICE_ORDER").envs(given.to_vec());
    Process::run(&mut command).succeeded().stdout.trim().into()
}

#[track_caller]
fn pick(rig: &Rig, given: &[(&str, &str)]) -> String {
    Process::run(cli(rig, "pick").envs(given.to_vec())).succeeded().stdout.trim().into()
}

/// The variables of the first device.
fn device(rig: &Rig, flags: &str) -> Value {
    Process::run(cli(rig, &format!("cdi {flags} --dir")).arg(rig.dir().join("cdi"))).succeeded();
    let spec = fs::read(rig.dir().join("cdi/gpufrac.json")).unwrap();
    serde_json::from_slice::<Value>(&spec).unwrap()["devices"][0]["containerEdits"]["env"].take()
}

fn uuid(rig: &Rig, gpu: usize) -> String {
    rig.machine.record().gpus[gpu].uuid.clone()
}

/// Two cards, of which CUDA puts the second first.
fn unlike_cards() -> Rig {
    let rig = rig();
    for (name, built) in [("libcuda.so.1", CUDA_LIBRARY), ("libnvidia-ml.so.1", NVML_LIBRARY)] {
        // Linked to a stub, so that it asks for the simulator by a name other than its own.
        let stub = rig.compile("nothing", &["-shared", "-fPIC", &format!("-Wl,-soname,{built}")]);
        let flags = format!("-Wl,-soname,{name},--no-as-needed,{}", stub.display());
        let wrapper = rig.compile("cli/unlike_cards", &["-shared", "-fPIC", &flags]);
        fs::rename(wrapper, rig.driver_dir().join(name)).unwrap();
        std::os::unix::fs::symlink(product_dir().join(built), rig.driver_dir().join(built))
            .unwrap();
    }
    rig
}

#[test]
fn gpus_are_written_as_numbers_with_their_order() {
    let rig = rig();
    assert_eq!(shown(&rig, "--gpu 1 --memory 1G", &[]), "1 PCI_BUS_ID");
    assert_eq!(shown(&rig, "--memory 1=1G", &[]), "1 PCI_BUS_ID");
    let _daemon = start_daemon(&rig, SECOND_IS_FULLER);
    assert_eq!(shown(&rig, "--memory 1G", &[]), "1 PCI_BUS_ID");
    assert_eq!(shown(&rig, "--tenant other", &[]), "1 PCI_BUS_ID");
    assert_eq!(shown(&rig, "--gpus 2 --memory 1G", &[]), "0,1 PCI_BUS_ID");
    assert_eq!(shown(&rig, "--gpu 1,0 --memory 1G", &[(VISIBLE, "0,1")]), "1,0 PCI_BUS_ID");
    assert_eq!(pick(&rig, &[]), "0");
    assert_eq!(json(&mut cli(&rig, "pick --json"))["uuid"], uuid(&rig, 0));
}

#[test]
fn the_variable_is_left_alone_when_nothing_is_narrowed() {
    let rig = rig();
    let _daemon = start_daemon(&rig, "tenants.both = { gpu = [0, 1], memory = '1G' }");
    assert_eq!(shown(&rig, "--tenant both", &[]), "unset");
    assert_eq!(shown(&rig, "--gpus 2 --memory 1G", &[(VISIBLE, "1,0")]), "1,0");
    for given in ["1", "1,-1,0", &uuid(&rig, 1)] {
        assert_eq!(shown(&rig, "--memory 1G", &[(VISIBLE, given)]), given);
    }
    let single = Rig::default();
    let _daemon = start_daemon(&single, "[tenants]");
    assert_eq!(shown(&single, "--memory 1G", &[]), "unset");
}

#[test]
fn a_job_gets_no_gpu_that_cuda_would_hide_from_it() {
    let rig = rig();
    let _daemon = start_daemon(&rig, SECOND_IS_FULLER);
    let (second, tenant) = (uuid(&rig, 1), program(&rig));
    let (ambiguous, twice) = (&second[.."GPU-51".len()], format!("1,{second}"));
    for given in ["", "-1", "NoDevFiles", "-1,1", "7,1", ",1", "1,0,1", ambiguous, &twice] {
        assert!(!Process::run(rig.bare(&tenant).env(VISIBLE, given)).status.success(), "{given}");
        let refused = Process::run(cli(&rig, "run --memory 1G true").env(VISIBLE, given));
        assert_refused(&refused, 125, "CUDA_VISIBLE_DEVICES leaves it 0");
    }
    for (given, gpu) in [("0,-1,1", 0), ("0,,1", 0), ("0,7,1", 0), ("0, 1", 1)] {
        let job = Job::start(cli(&rig, "run --memory 1G").arg(&tenant).env(VISIBLE, given));
        assert!(job.is_on(&rig, gpu), "{given}");
    }
    let joined = Process::run(cli(&rig, "run --tenant other true").env(VISIBLE, "0,-1,1"));
    assert_refused(&joined, 125, "may use no GPU in CUDA_VISIBLE_DEVICES");
}

#[test]
fn on_unlike_cards_numbers_are_read_in_the_callers_order() {
    let rig = unlike_cards();
    let _daemon = start_daemon(&rig, SECOND_IS_FULLER);
    let tenant = program(&rig);
    let start = |words: &str, given: &[(&str, &str)]| {
        Job::start(cli(&rig, words).arg(&tenant).envs(given.to_vec()))
    };
    assert!(start("run --memory 1G", &[(VISIBLE, "1")]).is_on(&rig, 0));
    assert!(start("run --memory 1G", &[(VISIBLE, "1"), BY_BUS]).is_on(&rig, 1));
    assert!(start("run --tenant other", &[(VISIBLE, "0")]).is_on(&rig, 1));
    assert!(start("run --memory 1G --gpu 0", &[(BY_BUS.0, "FASTEST_FIRST")]).is_on(&rig, 0));
    assert_eq!(shown(&rig, "--tenant other", &[]), "1 PCI_BUS_ID");

    assert_eq!((pick(&rig, &[]), pick(&rig, &[BY_BUS])), (uuid(&rig, 0), "0".into()));
    assert!(Job::start(rig.bare(&tenant).env(VISIBLE, pick(&rig, &[]))).is_on(&rig, 0));
}

#[test]
fn only_a_mig_instance_is_written_as_a_uuid() {
    let rig = Rig::new(&Spec { gpus: 2, ..Spec::default() });
    let layout = "{version: v1, mig-configs: [{devices: [0], mig-enabled: true, \
                  mig-devices: {3g.40gb: 2}}, {devices: [1], mig-enabled: false}]}";
    fs::write(rig.dir().join("mig.yaml"), layout).unwrap();
    Process::run(cli(&rig, "mig apply -f").arg(rig.dir().join("mig.yaml"))).succeeded();
    let instance = rig.machine.record().instances[1].uuid.clone();
    let _daemon = start_daemon(&rig, "[tenants]");
    assert_eq!(shown(&rig, &format!("--memory 1G --gpu {instance}"), &[]), instance);
    assert_eq!(shown(&rig, "--memory 1G --gpu 1", &[]), "1 PCI_BUS_ID");
    assert!(Job::run(&rig, "--memory 1G --gpu 1").is_on(&rig, 1));
    assert!(shown(&rig, "--memory 1G", &[(VISIBLE, "0")]).starts_with("MIG-"));
    assert_eq!(shown(&rig, "--memory 1G", &[(VISIBLE, &instance[..12])]), instance[..12]);
}

#[test]
fn a_cdi_device_numbers_its_gpu_unless_it_is_the_only_one() {
    let rig = rig();
    let _daemon = start_daemon(&rig, SECOND_IS_FULLER);
    let numbered = ["CUDA_VISIBLE_DEVICES=1", "CUDA_DEVICE_ORDER=PCI_BUS_ID"];
    assert_eq!(device(&rig, ""), Value::from(&numbered[..]));
    assert_eq!(device(&rig, "--uuids"), Value::from([format!("{VISIBLE}={}", uuid(&rig, 1))]));
    let single = Rig::default();
    let _daemon = start_daemon(&single, "tenants.a.memory = '1G'");
    assert_eq!(device(&single, ""), Value::Array(Vec::new()));
}

#[test]
fn ollama_is_kept_on_cuda_unless_the_user_says_otherwise() {
    let rig = rig();
    let _daemon = start_daemon(&rig, SECOND_IS_FULLER);
    for (given, wanted) in [(None, "0"), (Some(""), "0"), (Some("0"), "0"), (Some("1"), "1")] {
        let run = |mut command: Command| {
            command.env_remove("OLLAMA_VULKAN").envs(given.map(|it| ("OLLAMA_VULKAN", it)));
            Process::run(command.current_dir(rig.dir())).stdout
        };
        for words in ["run --memory 1G printenv OLLAMA_VULKAN", "advise printenv OLLAMA_VULKAN"] {
            assert_eq!(run(cli(&rig, words)).trim(), wanted, "{words}");
        }
        run(cli(&rig, "cdi --dir cdi"));
        let spec = fs::read_to_string(rig.dir().join("cdi/gpufrac.json")).unwrap();
        assert_eq!(spec.contains("OLLAMA_VULKAN=0"), wanted == "0", "{spec}");
    }
}
