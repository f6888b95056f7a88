"""Starts the cluster, installs the chart, and runs the checks until one fails."""

import shutil
import sys
import time
from pathlib import Path

from harness import choose, run

from . import cluster, driver, gpus, images, pods, sandbox
from .checks import CHECKS, gate


def set_up() -> None:
    cluster.start_runtime()
    cluster.start_control_plane()
    gpus.create(2)
    images.load_sandbox()
    images.load_tenant(gpus.LIBRARY_DIR / "libcuda.so.1")
    cluster.start_kubelet()
    driver.install()
    pods.add_example_templates()


def describe_failure() -> None:
    for log in sorted(Path("/var/log/pods").glob("*/*/*.log")):
        print(f"--- {log}", *log.read_text().splitlines()[-8:], sep="\n")
    for kind in ("pods", "events"):
        ours = "--field-selector=metadata.namespace!=crowd"
        table = run("kubectl", "get", kind, "-A", ours, "--sort-by=.metadata.creationTimestamp")
        print(f"--- {kind}", *table.splitlines()[-30:], sep="\n")
    print(f"--- The servers' logs are in {cluster.LOGS}")


def main(names: list[str]) -> None:
    checks = choose(CHECKS, names)
    sandbox.enter(cluster.NODE)
    shutil.rmtree(cluster.LOGS, ignore_errors=True)
    cluster.LOGS.mkdir(parents=True)
    start = time.monotonic()
    try:
        set_up()
        for check in checks:
            print(f"[{time.monotonic() - start:3.0f} s] {check.__name__}: {check.__doc__}")
            check()
            if check is not gate:
                pods.delete_all()
    except Exception:
        describe_failure()
        raise
    # The kernel ends every other process of the namespace when this one ends.
    print(f"[{time.monotonic() - start:3.0f} s] all passed, on simulated GPUs")


main(sys.argv[1:])
