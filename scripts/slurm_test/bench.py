"""How much the hooks add to a job."""

import statistics
import time
from pathlib import Path

from harness import WORK, run, write

from . import cluster
from .jobs import submit
from .machine import HOOK

JOBS = 20
# Times each run of the hook, from inside the process that Slurm starts.
TIMER = """\
#!/bin/bash
began=$EPOCHREALTIME
{hook}
status=$?
echo "$SLURM_JOB_ID $SLURM_SCRIPT_CONTEXT $began $EPOCHREALTIME" >>{log}
exit $status
"""


def measure(log: Path, flag: str) -> str:
    log.write_text("")
    for _ in range(JOBS):
        submit("work 1 100 0", flag).finish()
    # The last epilog may still be running.
    time.sleep(1)
    by_hook: dict[str, list[float]] = {}
    by_job: dict[str, float] = {}
    for job, hook, began, ended in map(str.split, log.read_text().splitlines()):
        ms = (float(ended) - float(began)) * 1000
        by_hook.setdefault(hook, []).append(ms)
        by_job[job] = by_job.get(job, 0) + ms
    parts = ", ".join(f"{hook} {statistics.median(ms):.0f}" for hook, ms in by_hook.items())
    first, *rest = by_job.values()
    totals = f"median {statistics.median(rest):.0f} ms, worst {max(rest):.0f}, first {first:.0f}"
    return f"{totals} ({parts})"


def bench() -> None:
    """The time that a batch job spends in the four hooks."""
    log = write(WORK / "times", "")
    log.chmod(0o666)
    timer = write(WORK / "timer", TIMER.format(hook=HOOK, log=log))
    timer.chmod(0o755)
    cluster.restart(*(line.replace(str(HOOK), str(timer)) for line in cluster.hooks()))
    for preload in ("disable", "enable"):
        run("gpufrac", "preload", preload)
        for flag in ("--gres=shard:3", "--gres=gpu:1", "--gres=none"):
            print(f"    preload {preload}, {flag}: {measure(log, flag)}")
