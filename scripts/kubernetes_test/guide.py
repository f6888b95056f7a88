"""Runs the commands of the manual's guide, and compares their output with what it shows."""

import json
import re
from pathlib import Path

from harness import REPOSITORY, WORK, run, until, write

from . import api, driver, images
from .cluster import NODE

PAGE = REPOSITORY / "docs/guides/kubernetes.md"
# This cluster has no pod network, and nothing takes the taints off its node.
POD_SPEC = "  hostNetwork: true\n  tolerations: [{operator: Exists}]\n"


def guide() -> None:
    """The manual's guide installs the chart and runs a pod, and prints what it shows."""
    run("helm", "uninstall", "gpufrac", f"--namespace={driver.NAMESPACE}", "--wait")
    until("the chart's pod to go", lambda: not run("kubectl", "get", "pods", "-A", "-o", "name"))
    api.call("DELETE", api.SLICES)
    # `kubectl logs` needs the node's address, and a kubelet with only loopback reports none.
    addresses = [{"type": "InternalIP", "address": api.ADDRESS}]
    api.call("PATCH", f"{api.CORE}/nodes/{NODE}/status", {"status": {"addresses": addresses}})

    folder, greedy = WORK / "guide", WORK / "greedy"
    values = driver.VALUES | {"nodeSelector": {"gpufrac": "on"}}
    write(folder / "my-values.yaml", json.dumps(values))
    (folder / "deploy").symlink_to(REPOSITORY / "deploy")
    run("cc", REPOSITORY / "examples/greedy.c", "-ldl", "-o", greedy)
    files = {"/greedy": greedy} | images.system_libraries(greedy, images.SHIM)
    images.load("example.com/greedy:1", [], files)

    for info, body in re.findall(r"(?ms)^```(.+?)\n(.*?)^```$", PAGE.read_text()):
        if " file=" in info:
            write(folder / info.partition(" file=")[2], body + POD_SPEC)
        elif info == "console":
            for step in re.split(r"(?m)^\$ ", body)[1:]:
                command, shown = re.split(r"(?<!\\)\n", step, maxsplit=1)
                check(folder, command, shown)
    driver.await_ready()


def check(folder: Path, command: str, shown: str) -> None:
    def prints_it() -> bool:
        printed = run("env", f"--chdir={folder}", "bash", "-c", command)
        assert printed == shown, f"{command} printed:\n{printed}"
        return True

    # A reader takes longer to type this than the cluster takes to catch up.
    if command.startswith("kubectl get"):
        until(command, prints_it)
    else:
        prints_it()
