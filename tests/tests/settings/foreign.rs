//! The variables of HAMi and KAI Scheduler.

use super::*;
use gpufrac_tests::{PrivateRoot, shim};
use std::fs;

impl Lab {
    /// `variables` are whole `NAME=value` words.
    fn with_variables(&self, variables: &str) -> Command {
        let mut command = self.command("");
        command.envs(variables.split(' ').map(|word| word.split_once('=').unwrap()));
        command
    }
}

#[test]
fn each_variable_means_what_it_does_there_and_ours_win() {
    let lab = Lab::new();
    let cases = [
        ("CUDA_DEVICE_MEMORY_LIMIT=2g", "quota=2048 share=1 limit=1 priority=0"),
        ("CUDA_DEVICE_MEMORY_LIMIT=2147483648", "quota=2048"),
        ("CUDA_DEVICE_MEMORY_LIMIT=0m CUDA_DEVICE_SM_LIMIT=100", "quota=10000 share=1"),
        ("CUDA_DEVICE_MEMORY_LIMIT=1g CUDA_DEVICE_MEMORY_LIMIT_0=3000m", "quota=3000"),
        ("CUDA_DEVICE_MEMORY_LIMIT=1g CUDA_DEVICE_MEMORY_LIMIT_0=0", "quota=10000"),
        ("CUDA_DEVICE_SM_LIMIT=30 CUDA_TASK_PRIORITY=0", "share=0.3 limit=1 priority=1"),
        ("CUDA_DEVICE_SM_LIMIT=30 CUDA_DEVICE_SM_LIMIT_0=40", "share=0.4"),
        ("CUDA_DEVICE_SM_LIMIT=30 GPU_CORE_UTILIZATION_POLICY=FORCE", "share=0.3 limit=0.3"),
        ("CUDA_DEVICE_SM_LIMIT=30 GPU_CORE_UTILIZATION_POLICY=disable", "share=0 limit=1"),
        ("GPU_PORTION=0.25", "quota=2500 share=0.25 limit=1"),
        ("GPU_PORTION=0.25 CUDA_DEVICE_MEMORY_LIMIT=1g", "quota=1024 share=0.25"),
        ("GPU_PORTION=0.25 GPUFRAC_MODE=observe GPUFRAC_TENANT=a", "observing=1 tenant=a"),
        (
            "CUDA_DEVICE_MEMORY_LIMIT=bad GPU_PORTION=0.1 GPUFRAC_FRACTION=0.5",
            "quota=5000 share=0.5",
        ),
        (
            "CUDA_DEVICE_MEMORY_LIMIT=1g CUDA_DEVICE_SM_LIMIT=30 GPUFRAC_MEMORY=2G",
            "quota=2048 share=0.3",
        ),
    ];
    for (variables, wanted) in cases {
        let mut process = open(&mut lab.with_variables(variables));
        expect_info(&mut process, wanted);
        assert_eq!(process.finish().stderr, "", "{variables}");
    }
}

#[test]
fn indexed_amounts_go_by_the_containers_nvidia_smi() {
    let lab = Lab::new();
    let limits = "CUDA_DEVICE_MEMORY_LIMIT_0=1000m CUDA_DEVICE_MEMORY_LIMIT_1=2000m";
    let mut process = init(lab.with_variables(limits).env("CUDA_VISIBLE_DEVICES", "1,0"));
    expect(&mut process, &[("total 0", "0 2000"), ("total 1", "0 1000"), ("nvml 0", "0 1000")]);
}

#[test]
fn a_bad_value_never_means_unlimited() {
    let lab = Lab::new();
    for bad in [
        "CUDA_DEVICE_MEMORY_LIMIT=4096",
        "CUDA_DEVICE_MEMORY_LIMIT=1",
        "CUDA_DEVICE_MEMORY_LIMIT_1=lots",
        "CUDA_DEVICE_SM_LIMIT=101",
        "CUDA_DEVICE_SM_LIMIT=0.3",
        "GPU_PORTION=0",
    ] {
        assert_cannot_start(&mut lab.with_variables(bad), &[bad, "expected"]);
    }
}

#[test]
fn processes_are_one_tenant_for_each_cache_file_or_batch_job_or_set_of_amounts() {
    let lab = Lab::new();
    let cache =
        |name: &str| format!("CUDA_DEVICE_MEMORY_SHARED_CACHE={}/{name}", lab.rig.dir().display());
    let start = |more: &str| {
        open(&mut lab.with_variables(&format!("CUDA_DEVICE_MEMORY_LIMIT=2000m {more}")))
    };
    let [a, b] = ["a.cache", "b.cache"].map(cache);
    for (first, other) in [
        (&*a, &*b),
        ("SLURM_JOB_ID=101", "SLURM_JOB_ID=102"),
        ("PBS_JOBID=7.head", "PBS_JOBID=8.head"),
        ("CUDA_DEVICE_SM_LIMIT=50", "CUDA_DEVICE_SM_LIMIT=12 CUDA_DEVICE_MEMORY_LIMIT=1400m"),
    ] {
        let mut processes = [first, other].map(start);
        processes.iter_mut().for_each(|process| expect(process, &[("alloc 800", "0")]));
        expect(&mut start(first), &[("total 0", "0 2000"), ("alloc 202", "2"), ("alloc 200", "0")]);
    }
}

#[test]
fn two_users_with_the_same_plain_variables_are_two_tenants() {
    let lab = Lab::new();
    let Some(_) = PrivateRoot::new(&lab.rig) else { return };
    let mut users = [1001, 1002].map(|uid| {
        let mut command = lab.rig.tenant("unshare", "");
        command.arg(format!("--map-user={uid}")).arg(&lab.probe);
        open(command.env("CUDA_DEVICE_MEMORY_LIMIT", "2000m"))
    });
    users.iter_mut().for_each(|user| expect(user, &[("alloc 1500", "0"), ("alloc 2", "2")]));
}

#[test]
fn containers_that_mount_one_cache_file_are_one_tenant_wherever_they_mount_it() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    fs::write(root.outside("/etc/host.cache"), "").unwrap();
    let mut containers = ["/run/a", "/run/b"].map(|path| {
        let mount = format!(
            "mount -nt tmpfs none /run && touch {path} && mount -nB /etc/host.cache {path}"
        );
        let variables =
            format!("CUDA_DEVICE_MEMORY_LIMIT=2000m CUDA_DEVICE_MEMORY_SHARED_CACHE={path}");
        open(&mut root.enter_after(&mount, &lab.with_variables(&variables)))
    });
    expect(&mut containers[0], &[("alloc 800", "0")]);
    expect(&mut containers[1], &[("alloc 202", "2"), ("alloc 200", "0")]);
}

#[test]
fn pods_meet_in_hamis_folder_with_the_shim_under_hamis_name() {
    let lab = Lab::new();
    let Some(root) = PrivateRoot::new(&lab.rig) else { return };
    // A /tmp of the test's own, with links to what the real one holds.
    let (own_tmp, lock_dir) = (root.outside("/run/tmp"), root.outside("/run/tmp/vgpulock"));
    fs::create_dir_all(&lock_dir).and(fs::create_dir(root.outside("/run/real"))).unwrap();
    let needed = lab.rig.dir().strip_prefix("/tmp").ok().and_then(|rest| rest.iter().next());
    let product = shim();
    let built = product.strip_prefix("/tmp").ok().and_then(|rest| rest.iter().next());
    for name in std::collections::BTreeSet::from_iter(needed.into_iter().chain(built)) {
        std::os::unix::fs::symlink(Path::new("/run/real").join(name), own_tmp.join(name)).unwrap();
    }
    fs::copy(shim(), root.outside("/run/libvgpu.so")).unwrap();
    fs::write(root.outside("/etc/ld.so.preload"), "/run/libvgpu.so\n").unwrap();
    let mounts = "mount -n --rbind /tmp /run/real && mount -n --bind /run/tmp /tmp";
    let mut pods = [60, 90].map(|percent| {
        let variables = format!("CUDA_DEVICE_MEMORY_LIMIT_0=2000m CUDA_DEVICE_SM_LIMIT={percent}");
        let mut command = lab.with_variables(&variables);
        open(
            &mut root
                .enter_after(mounts, command.env_remove("LD_PRELOAD").env_remove("GPUFRAC_DIR")),
        )
    });
    for (pod, share) in pods.iter_mut().zip(["share=0.4", "share=0.6"]) {
        expect(pod, &[("alloc 1502", "2"), ("alloc 1500", "0")]);
        expect_info(pod, share);
        assert_eq!(lab.held_mib(pod, 0), 2000);
    }
    assert_eq!(Folder::locate(Some(&lock_dir)).gpus().unwrap().len(), 1);
}

#[test]
#[ignore = "needs root, to be several users"]
fn a_host_that_hides_other_users_processes_is_not_taken_for_a_container() {
    let lab = Lab::new();
    fs::copy(shim(), lab.rig.dir().join("shim.so")).unwrap();
    let script = r#"chmod a+rx . shim.so && mount -nt proc -o hidepid=2 none /proc && mount -nt tmpfs none /dev/shm &&
        setpriv --reuid 4321 --regid 4321 --clear-groups \
            env LD_PRELOAD=$PWD/shim.so CUDA_DEVICE_MEMORY_LIMIT=1g printenv GPUFRAC_TREE && ls /dev/shm"#;
    let mut host = lab.rig.bare("unshare");
    host.args(["--mount", "--pid", "--fork", "sh", "-c", script]).current_dir(lab.rig.dir());
    let printed = Process::run(&mut host).succeeded().stdout;
    assert!(printed.ends_with("\n") && printed.lines().count() == 1, "{printed}");
}
