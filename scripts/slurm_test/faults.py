"""Checks of how a job's grant ends, and of what a fault does to jobs and nodes."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import WORK, run, until, uses, write

from . import cluster, expect
from .cluster import PLAIN
from .expect import H100_MIB
from .jobs import GREEDY, PROBE, Job, as_user, submit
from .limits import three_jobs
from .machine import HOOK, SHIM


def await_gone(job: Job) -> None:
    until(f"{job.tenant} to go", lambda: job.tenant not in PLAIN.tenants(), pause=0.05)


def cancel() -> None:
    """`scancel` frees the memory and the grant, and killing the daemon disturbs no job."""
    PLAIN.start_daemon()
    small, (large, _), medium = jobs = three_jobs()
    gpu = expect.gpu_of(large)
    cluster.stop(PLAIN.daemon)
    expect.shares(*jobs)

    large.cancel()
    await_gone(large)
    assert large.report()["pid"] not in uses(PLAIN.machine)
    # It has the room that was freed, though the daemon died knowing only of the old job.
    successor = submit(GREEDY, "--gres=shard:5", user="dave")
    expect.is_full(successor, H100_MIB / 2)
    assert expect.gpu_of(successor) == gpu
    PLAIN.start_daemon()
    expect.shares(small, medium, (successor, 0.5))
    successor.cancel()
    await_gone(successor)
    assert sorted(gpu["grantable_share"] for gpu in PLAIN.json("status")["gpus"]) == [0.5, 1]


def requeue() -> None:
    """A requeued job gives up its grant, and has a new one, with new totals, when it runs again."""
    script = '[ -n "$SLURM_RESTART_COUNT" ] || exec work 20 100 600; work 2 100 0'
    job = submit(script, "--gres=shard:3")
    job.report()
    run("scontrol", "requeuehold", str(job.id))
    await_gone(job)
    release(job)
    expect.sees(job, H100_MIB * 0.3, count=2)
    assert "peak memory  2.5" in job.finish().rpartition("gpufrac: what job")[2]


def release(job: Job) -> None:
    """Lets a requeued job start as soon as Slurm will."""
    until("the job to be requeued", lambda: job.field("State") == "PENDING", pause=0.05)
    run("scontrol", "release", str(job.id))


def missed_epilog() -> None:
    """With no epilog, a later job or the daemon ends a grant, unless it is between steps."""
    cluster.restart(*cluster.hooks()[:2])
    ended = [submit("true", "--gres=shard:10") for _ in range(2)]
    for job in ended:
        job.finish()
    job = submit(GREEDY, "--gres=shard:7")
    expect.is_full(job, H100_MIB * 0.7)
    assert list(PLAIN.tenants()) == [job.tenant]

    as_user("bob", "salloc", "--no-shell", "--nodelist=plain", "--gres=shard:2")
    waiting = run("squeue", "-h", "--user=bob", "--format=%A").strip()
    as_user("bob", "srun", f"--jobid={waiting}", "true")
    job.cancel()
    PLAIN.start_daemon()
    await_gone(job)
    assert list(PLAIN.tenants()) == [f"slurm:{waiting}"]


def restart() -> None:
    """A job keeps its grant while slurmd restarts, and loses it when the node does."""
    job = submit(GREEDY, "--gres=shard:3", "--no-requeue")
    job.report()
    cluster.stop(PLAIN.slurmd)
    PLAIN.start_slurmd()
    assert job.tenant in PLAIN.tenants()

    # The folder is left, as it would be if it were on a disk.
    cluster.stop(PLAIN.slurmd)
    line = [job.report()["pid"]]
    while not Path(f"/proc/{line[-1]}/comm").read_text().startswith("slurmstepd"):
        line.append(int(Path(f"/proc/{line[-1]}/stat").read_text().rpartition(")")[2].split()[1]))
    for pid in reversed(line):
        os.kill(pid, signal.SIGKILL)
    run("scontrol", "update", "node=plain", "state=down", "reason=restart")
    run("scontrol", "update", "node=plain", "state=resume")
    # Only now, since a node that registers while it is down resumes by itself.
    PLAIN.slurmd = cluster.serve(PLAIN.name, *PLAIN.enter, "slurmd", "-Dbc", "-N", PLAIN.name)
    PLAIN.start_daemon()
    await_gone(job)


@contextmanager
def replaced(path: Path, text: str) -> Iterator[None]:
    aside = path.with_name(f"{path.name}.aside")
    path.rename(aside)
    write(path, text).chmod(0o755)
    try:
        yield
    finally:
        aside.replace(path)


def held_back(job: Job) -> None:
    until("the job to be held back", lambda: job.field("RestartCnt") == "1", pause=0.05)
    run("scontrol", "hold", str(job.id))
    output = job.output.read_text()
    assert "{" not in output, output
    assert not run("sinfo", "-h", "--list-reasons"), "a node was drained"


def broken() -> None:
    """While gpufrac is broken, a job with shards waits in the queue, and other jobs run."""
    faults = [
        (SHIM, "not a library", "does not load"),
        (Path("/usr/bin/gpufrac"), "", "does not run"),
    ]
    jobs = []
    for path, text, reason in faults:
        with replaced(path, text):
            jobs.append(submit(PROBE, "--gres=shard:3"))
            held_back(jobs[-1])
            expect.sees(submit(PROBE, "--gres=gpu:1"), H100_MIB)
            submit("true").finish()
            step = f"! srun --nodelist=plain --gres=shard:1 {PROBE}"
            said = as_user("bob", "sh", "-c", step)
            assert reason in said and "{" not in said, said
    for job in jobs:
        release(job)
    for job in jobs:
        expect.sees(job, H100_MIB * 0.3)


def controller() -> None:
    """A prolog waits for a controller that restarts. If that takes long, the job is requeued."""
    script = f"/usr/bin/scontrol shutdown slurmctld; /usr/bin/sleep 2; {HOOK}"
    write(WORK / "prolog", f"#!/bin/sh\n{script}\n").chmod(0o755)
    cluster.restart(f"Prolog={WORK}/prolog", *cluster.hooks()[1:])
    job = submit(PROBE, "--gres=shard:3")
    cluster.await_controllers_end()
    time.sleep(3)
    cluster.start_controller()
    expect.sees(job, H100_MIB * 0.3)
    job.finish()

    # The controller knows of no shards until the node has registered again.
    job = until("the node", lambda: submit(PROBE, "--gres=shard:3"))
    cluster.await_controllers_end()
    until("the task prolog", job.output.exists)
    time.sleep(5)
    cluster.start_controller()
    held_back(job)
    assert "held back: `scontrol" in PLAIN.run("gpufrac", "doctor")
    write(WORK / "prolog", f"#!/bin/sh\n{HOOK}\n")
    release(job)
    expect.sees(job, H100_MIB * 0.3)
