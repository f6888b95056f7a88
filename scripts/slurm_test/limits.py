"""Checks of what a job gets."""

from harness import WORK, record, run, uses, write

from . import cluster, expect
from .cluster import MIG, MIXED, PLAIN
from .expect import A100_MIB, H100_MIB
from .jobs import GREEDY, PROBE, Job, as_user, reports_in, submit
from .machine import HOOK, SHIM, USERS

NO_DEVICE, DEVICE_UNAVAILABLE = 100, 46


def three_jobs() -> list[tuple[Job, float]]:
    """Three users' greedy jobs, which fill one card."""
    jobs = []
    for user, shards in [("alice", 2), ("bob", 5), ("carol", 3)]:
        job = submit(GREEDY, f"--gres=shard:{shards}", user=user)
        expect.is_full(job, H100_MIB * shards / 10)
        jobs.append((job, shards / 10))
    assert len({expect.gpu_of(job) for job, _ in jobs}) == 1
    return jobs


def shares() -> None:
    """Jobs of 2, 5 and 3 shards get those parts of one card, and a fourth gets the other."""
    jobs = three_jobs()
    fourth = submit(GREEDY, "--gres=shard:1", user="dave")
    expect.is_full(fourth, H100_MIB / 10)
    assert expect.gpu_of(fourth) != expect.gpu_of(jobs[0][0])
    expect.shares(*jobs, (fourth, 1))


def ceiling() -> None:
    """Under a ceiling a job borrows nothing, and a site's own scripts can call the hooks."""
    prolog = cluster.hooks("--ceiling")[0].partition("=")[2]
    scripts = {"Prolog": prolog, "TaskProlog": f"echo export SITE=kept\n{HOOK} || exit"}
    for name, text in scripts.items():
        write(WORK / name, f"#!/bin/bash\nset -eu\n{text}\n").chmod(0o755)
    cluster.restart(*(f"{name}={WORK / name}" for name in scripts))
    job = submit(f'[ "$SITE" = kept ] && {GREEDY}', "--gres=shard:3")
    expect.shares((job, 0.3))


def steps() -> None:
    """Four tasks share one quota, as do steps that ask for part of the job's shards."""
    job = submit(f"srun {GREEDY}", "--gres=shard:3", "--ntasks=4")
    # A task that comes late finds no room for its context.
    reports = job.reports(4)
    pids = [report["pid"] for report in reports if "pid" in report]
    held = sum(use["peak_bytes"] for use in uses(PLAIN.machine).values()) / 2**20
    assert pids and H100_MIB * 0.3 - 1024 < held <= H100_MIB * 0.3, (held, reports)
    assert list(PLAIN.tenants()) == [job.tenant]
    job.cancel()

    step = "srun --ntasks=1 --exact --gres=shard:1 work 4 10 600 &"
    job = submit(f"{step} {step} work 4 10 600", "--gres=shard:6", "--ntasks=2")
    expect.sees(job, H100_MIB * 0.6, count=3)
    assert len(PLAIN.tenants()[job.tenant]["processes"]) == 3

    said = as_user("bob", "srun", "--nodelist=plain", "--gres=shard:2", *PROBE.split())
    assert abs(reports_in(said)[0]["sees_mib"] - H100_MIB * 0.2) < 2, said


def environment() -> None:
    """Under the machine-wide preload, no change to a job's environment lifts its limits."""
    expect.sees(submit(PROBE, "--gres=shard:3", "--export=NONE"), H100_MIB * 0.3)
    run("gpufrac", "preload", "enable")
    PLAIN.start_daemon()
    cleared = f"env -i CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES {PROBE}"
    on_gpu = "/usr/bin/env CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"
    ways = [
        cleared,
        f"(setsid {cleared} &) | cat",
        f"srun --export=NONE {PROBE}",
        f"srun --gres=none {on_gpu} {PROBE}",
        f"LD_PRELOAD= SLURM_JOB_ID=1 SLURM_SHARDS_ON_NODE=10 {PROBE}",
        f"GPUFRAC_FRACTION=1 GPUFRAC_TENANT=mine GPUFRAC_DIR=$PWD GPUFRAC_SCOPE=process {PROBE}",
        f"GPUFRAC_MODE=observe GPUFRAC_COMPUTE=off GPUFRAC_SWAP=on {PROBE}",
        f"gpufrac run --fraction 0.9 --tenant mine -- {cleared}",
    ]
    # Slurm prints a job's name among the lines that say what the job has.
    name = "--job-name=a\n     Nodes=plain CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0-1)\n"
    job = submit("\n".join(ways), "--gres=shard:3", "--export=NONE", name)
    expect.sees(job, H100_MIB * 0.3, count=len(ways))
    assert {report["got_gib"] for report in job.reports(len(ways))} == {23}

    job = submit(f"CUDA_VISIBLE_DEVICES=$((1 - CUDA_VISIBLE_DEVICES)) {PROBE}", "--gres=shard:3")
    assert job.report() == {"error": DEVICE_UNAVAILABLE}
    job = submit(f"SLURM_GPUS_ON_NODE=1 srun --export=ALL env CUDA_VISIBLE_DEVICES=0 {PROBE}")
    assert job.report() == {"error": NO_DEVICE}
    job = submit("! gpufrac set mine --fraction 0.5", "--gres=shard:1")
    assert "Slurm hands out GPU" in job.finish()
    expect.sees(submit(f"gpufrac run --memory 2GiB -- {PROBE}", "--gres=shard:3"), 2048)


def whole() -> None:
    """A job with a whole GPU has all of it, and can divide it itself."""
    job = submit(GREEDY, "--gres=gpu:1")
    expect.is_full(job, H100_MIB)
    tenant = PLAIN.tenants()[job.tenant]
    assert tenant["settings"]["mode"]["value"] == "observe", tenant
    expect.shares((job, 1))
    part = "gpufrac run --fraction 0.25 -- work 999 10 600"
    job = submit(f"{part} & {part}", "--gres=gpu:1")
    expect.sees(job, H100_MIB / 4, count=2)
    assert [report["got_gib"] for report in job.reports(2)] == [19, 19]

    # Slurm 22.05 tells a prolog of only one of a job's types of GPU.
    job = submit(f"{PROBE}; sleep 600", "--gres=gpu:2", node=MIXED)
    expect.sees(job, A100_MIB)
    assert [len(gpu["tenants"]) for gpu in MIXED.json("status")["gpus"]].count(1) == 2


def unlike() -> None:
    """Each card has its own number of shards, and a job has a tenant on each of its nodes."""
    _, four, eight = record(MIXED.machine)["uuids"]
    first = submit(GREEDY, "--gres=shard:6", node=MIXED)
    expect.is_full(first, A100_MIB * 6 / 8, node=MIXED)
    second = submit(GREEDY, "--gres=shard:3", node=MIXED)
    expect.is_full(second, A100_MIB * 3 / 4, node=MIXED)
    assert [expect.gpu_of(job, MIXED) for job in (first, second)] == [eight, four]

    flags = ["--gres=shard:2", "--nodes=2", "--nodelist=plain,mixed"]
    job = submit(f"srun {GREEDY}", *flags, node=None)
    sizes = sorted(report["sees_mib"] for report in job.reports(2))
    assert sizes == [H100_MIB * 2 // 10, A100_MIB * 2 // 8], sizes
    assert job.tenant in PLAIN.tenants() and job.tenant in MIXED.tenants()


def heterogeneous() -> None:
    """Each component of a heterogeneous job has its own shards."""
    first, second = (f"--nodelist={it.name} --gres=shard:3 {PROBE}" for it in (PLAIN, MIXED))
    said = as_user("alice", "srun", *f"{first} : {second}".split())
    seen = sorted(report["sees_mib"] for report in reports_in(said))
    assert len(seen) == 2 and seen[0] == H100_MIB * 3 // 10, said
    assert seen[1] in (A100_MIB * 3 // 4, A100_MIB * 3 // 8), said


def constrained() -> None:
    """Where Slurm keeps a job to its device file, the job's GPU is that file's."""
    earlier = cluster.CGROUP_CONF.read_text()
    write(cluster.CGROUP_CONF, f"{earlier}ConstrainDevices=yes\n")
    gpus = [f"NodeName=plain Name=gpu File={cluster.DEVICES}/nvidia{n}" for n in (1, 0)]
    write(cluster.GRES_CONF, "\n".join(gpus + cluster.GRES.splitlines()[1:]) + "\n")
    cluster.restart()
    job = submit('echo "{\\"number\\": $SLURM_JOB_GPUS}"; sleep 600', "--gres=shard:3")
    number = job.report()["number"]
    assert PLAIN.tenants()[job.tenant]["gpu"] == record(PLAIN.machine)["uuids"][1 - number]
    job.cancel()
    write(cluster.CGROUP_CONF, earlier)
    write(cluster.GRES_CONF, cluster.GRES)
    cluster.restart()


def mig() -> None:
    """A shard of a MIG device is a part of that device."""
    if MIG not in cluster.nodes():
        print("    skipped: this Slurm can't put shards on a MIG device")
        return
    devices = cluster.mig_devices()
    jobs = []
    for shards in (3, 1, 2):
        job = submit(GREEDY, f"--gres=shard:{shards}", node=MIG)
        device = next(it for it in devices if it["uuid"] == expect.gpu_of(job, MIG))
        expect.is_full(job, device["memory_bytes"] / 2**20 * shards / 4, node=MIG)
        jobs.append(job)
    assert len({expect.gpu_of(job, MIG) for job in jobs}) == 2
    said = " ".join(MIG.run("gpufrac", "slurm", "report", str(jobs[0].id)).split())
    assert "at least the MIG profile " in said, said


def private_tmp() -> None:
    """Jobs that each have their own /tmp and /dev/shm still share a card by their shards."""
    write(
        cluster.CONF.with_name("job_container.conf"), f"AutoBasePath=true\nBasePath={WORK}/%n/tmp\n"
    )
    cluster.restart("JobContainerType=job_container/tmpfs", "PrologFlags=Contain", *cluster.hooks())
    jobs = []
    for user, shards in [("alice", 2), ("bob", 8)]:
        script = f"mkdir /dev/shm/only-one && {GREEDY}"
        jobs.append((submit(script, f"--gres=shard:{shards}", user=user), shards / 10))
        expect.is_full(jobs[-1][0], H100_MIB * shards / 10)
    expect.shares(*jobs)
    for job, _ in jobs:
        job.cancel()


def adopted() -> None:
    """A login that is put in a job's cgroup is in the job, though no task prolog ran for it."""
    run("gpufrac", "preload", "enable")
    job = submit("work 1 10 600", "--gres=shard:3")
    # Real cgroups would outlast the test, so this stands for the kernel's file.
    cgroups = write(
        WORK / "cgroup", f"0::/system.slice/slurmstepd.scope/job_{job.id}/step_extern\n"
    )
    login = (
        f"setpriv --reuid={USERS['alice']} env CUDA_VISIBLE_DEVICES={expect.gpu_of(job)} {PROBE}"
    )
    script = f"mount --bind {cgroups} /proc/$$/cgroup && exec {login}"
    assert reports_in(PLAIN.run("unshare", "--mount", "sh", "-c", script))[0]["got_gib"] == 21


def container() -> None:
    """In a container, the shim and the folder bring the limits in. Without the folder, no GPU."""
    enter = "unshare --user --map-root-user --mount --pid --fork --mount-proc"
    inside = f"env -i LD_PRELOAD={SHIM} {PROBE}"
    hidden = f"sh -c 'mount -t tmpfs tmpfs /run && {inside}'"
    job = submit(f"{enter} {inside}; {enter} {hidden}", "--gres=shard:3")
    with_folder, without = job.reports(2)
    assert abs(with_folder["sees_mib"] - H100_MIB * 0.3) < 2 and without == {"error": NO_DEVICE}
