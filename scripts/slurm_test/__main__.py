"""Starts the cluster, and runs the checks until one fails."""

import shutil
import subprocess
import sys
import time

from harness import choose, run

from . import cluster, jobs, machine
from .bench import bench
from .checks import CHECKS


def shell() -> None:
    """Root's shell on the node `plain`. Its users are alice, bob, carol and dave."""
    subprocess.run([*cluster.PLAIN.enter, "bash"], check=False)


def tidy() -> None:
    """Leaves the cluster with the hooks, and no job, daemon or machine-wide preload."""
    run("gpufrac", "preload", "disable")
    jobs.cancel_all()
    for node in cluster.nodes():
        cluster.stop(node.daemon)
    if cluster.CONF.read_text().splitlines()[-4:] != cluster.hooks():
        cluster.restart()


def main(names: list[str]) -> None:
    checks = choose([*CHECKS, shell, bench], names) if names else CHECKS
    machine.enter()
    shutil.rmtree(cluster.LOGS, ignore_errors=True)
    cluster.LOGS.mkdir(parents=True)
    start = time.monotonic()
    try:
        cluster.start()
        for check in checks:
            print(f"[{time.monotonic() - start:3.0f} s] {check.__name__}: {check.__doc__}")
            tidy()
            check()
    except Exception:
        for log in sorted(cluster.LOGS.iterdir()):
            print(f"--- {log}", *log.read_text().splitlines()[-6:], sep="\n")
        raise
    # The kernel ends every other process of the namespace when this one ends.
    slurm = run("slurmd", "-V").strip()
    print(f"[{time.monotonic() - start:3.0f} s] all passed, on {slurm} with simulated GPUs")


main(sys.argv[1:])
