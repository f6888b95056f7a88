"""The chart as installed, and what it shows on the node and in the cluster."""

import json
import subprocess
import urllib.request
from pathlib import Path

from harness import REPOSITORY, TARGET, Json, run, until

from . import api, gpus, images
from .cluster import NODE

NAME = "gpu.gpufrac.io"
NAMESPACE = "gpufrac"
VALUES = {
    "image": {"tag": "test"},
    "hostNetwork": True,
    "nodeSelector": {"kubernetes.io/hostname": NODE},
    "tolerations": [{"operator": "Exists"}],
    "nvidia": {"libraryDir": str(gpus.LIBRARY_DIR)},
    "driver": {"periodSeconds": 1},
    "daemon": {"env": [{"name": "GPUFRAC_SIM_DIR", "value": str(gpus.MACHINE)}]},
}


def install() -> None:
    images.load_driver("localhost/gpufrac-kubernetes:test")
    chart, where = REPOSITORY / "deploy/helm/gpufrac", f"--namespace={NAMESPACE}"
    values = json.dumps(VALUES)
    run("helm", "install", "gpufrac", chart, where, "--create-namespace", "-f", "-", stdin=values)
    await_ready()


def pod() -> Json:
    pods = api.items(f"{api.CORE}/namespaces/{NAMESPACE}/pods")
    assert len(pods) == 1, pods
    return pods[0]


def containers() -> dict[str, Json]:
    return {status["name"]: status for status in pod()["status"].get("containerStatuses", [])}


def await_ready() -> None:
    until("the chart's pod", lambda: [c["ready"] for c in containers().values()] == [True, True])


def kill(*names: str) -> None:
    """Kills these containers at once, and returns when the kubelet has restarted them."""
    before = containers()
    for name in names:
        task = before[name]["containerID"].removeprefix("containerd://")
        run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=KILL", task)

    def have_restarted() -> bool:
        return all(containers()[n]["restartCount"] > before[n]["restartCount"] for n in names)

    until(f"{names} to restart", have_restarted)
    await_ready()


def probe() -> str:
    """What the readiness probe prints. A kubelet stops making events of that after 25."""
    command = (TARGET / "debug/gpufrac-kubernetes", f"--node={NODE}", "--ready")
    return subprocess.run(command, capture_output=True, text=True, check=False).stderr


def log() -> str:
    return "".join(p.read_text() for p in Path("/var/log/pods").glob(f"{NAMESPACE}_*/driver/*.log"))


def slices() -> list[Json]:
    return api.items(f"{api.SLICES}?fieldSelector=spec.nodeName={NODE}")


def devices() -> dict[str, Json]:
    """By UUID."""
    found = [device for each in slices() for device in each["spec"]["devices"]]
    return {device["attributes"]["uuid"]["string"]: device for device in found}


def metrics() -> list[str]:
    with urllib.request.urlopen(f"http://{api.ADDRESS}:9747/metrics", timeout=30) as response:
        return str(response.read().decode()).splitlines()


def daemon(path: str) -> list[Json]:
    """Asks the control API."""
    url = f"http://localhost/v1/{path}"
    return list(json.loads(run("curl", "-sSf", "--unix-socket", "/run/gpufrac/control.sock", url)))


def grants() -> dict[str, Json]:
    """By pod."""
    return {grant["labels"].get("pod"): grant for grant in daemon("grants")}


def cdi_files() -> list[Path]:
    return list(gpus.CDI_DIR.glob(f"{NAME}-*"))
