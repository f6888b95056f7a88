"""A real one-node cluster: etcd, the control plane, containerd and a kubelet."""

import json
import os
import subprocess
import uuid

from harness import TARGET, WORK, Json, run, until, write

from . import api

LOGS = TARGET / "cluster/logs"
NODE = "gpu-node"
GATE = "DRAConsumableCapacity"
KUBECONFIG = WORK / ".kube/config"
SANDBOX_IMAGE = "localhost/sandbox:test"
CONTROLLERS = (
    "daemonset",
    "garbage-collector",
    "resourceclaim",
    "root-ca-certificate-publisher",
    "serviceaccount",
)

CONTAINERD_CONFIG = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{SANDBOX_IMAGE}"
enable_cdi = true
cdi_spec_dirs = ["/var/run/cdi"]
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni.conf_dir = "{WORK}/cni"
cni.bin_dir = "{WORK}/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "{WORK}/runc"
"""

KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": api.ADDRESS,
    # For `kubectl logs`. Nothing outside the cluster's own network namespace can reach it.
    "authentication": {"webhook": {"enabled": False}, "anonymous": {"enabled": True}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "failSwapOn": False,
    "featureGates": {"KubeletInUserNamespace": True, "KubeletCrashLoopBackOffMax": True},
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
    # How soon a pod that failed to start is tried again.
    "syncFrequency": "3s",
    "volumePluginDir": f"{WORK}/volume-plugins",
}

servers: dict[str, subprocess.Popen[bytes]] = {}


def start(program: str, *flags: str) -> None:
    """Starts it, in place of the one that is running."""
    stop(program)
    with (LOGS / f"{program}.log").open("ab") as log:
        servers[program] = subprocess.Popen(
            [program, *flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=WORK
        )


def stop(program: str) -> None:
    if server := servers.pop(program, None):
        server.kill()
        server.wait()


def execute(container: Json, *command: str) -> str:
    """As `kubectl exec` has the runtime do. Returns all that it prints, whether or not it fails."""
    task = container["containerID"].removeprefix("containerd://")
    words = ("ctr", "--namespace=k8s.io", "tasks", "exec", f"--exec-id={uuid.uuid4()}", task)
    done = subprocess.run([*words, *command], input="", capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def start_runtime() -> None:
    # Rootless, runc does without the cgroups that it can't make.
    write(WORK / "runc", '#!/bin/sh\nexec runc --rootless=true "$@"\n').chmod(0o755)
    # Pods are on the node's network, but a node with no network of its own is never ready.
    network = {"cniVersion": "0.3.1", "name": "none", "plugins": [{"type": "loopback"}]}
    write(WORK / "cni/none.conflist", json.dumps(network))
    start("containerd", f"--config={write(WORK / 'containerd.toml', CONTAINERD_CONFIG)}")


def start_api_server(*, has_gate: bool) -> None:
    start(
        "kube-apiserver",
        f"--advertise-address={api.ADDRESS}",
        f"--bind-address={api.ADDRESS}",
        "--secure-port=443",
        "--service-cluster-ip-range=127.0.0.0/24",
        "--endpoint-reconciler-type=none",
        f"--etcd-servers=http://{api.ADDRESS}:2379",
        f"--cert-dir={api.CERTIFICATE.parent}",
        f"--token-auth-file={WORK}/tokens",
        "--authorization-mode=RBAC",
        "--allow-privileged",
        "--enable-priority-and-fairness=false",
        "--service-account-issuer=test",
        f"--service-account-key-file={WORK}/accounts.key",
        f"--service-account-signing-key-file={WORK}/accounts.key",
        f"--feature-gates={GATE}={str(has_gate).lower()}",
    )
    until("the API server", lambda: api.call("GET", "/readyz"))


def start_control_plane() -> None:
    write(WORK / "tokens", f"{api.TOKEN},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", WORK / "accounts.key", "2048")
    server = {"server": f"https://{api.ADDRESS}", "certificate-authority": str(api.CERTIFICATE)}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": api.TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    write(KUBECONFIG, json.dumps(kubeconfig))
    os.environ["KUBECONFIG"] = str(KUBECONFIG)
    clients = f"http://{api.ADDRESS}:2379"
    start("etcd", f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}")
    start_api_server(has_gate=True)
    start(
        "kube-controller-manager",
        f"--kubeconfig={KUBECONFIG}",
        "--leader-elect=false",
        "--secure-port=0",
        "--kube-api-qps=1000",
        f"--root-ca-file={api.CERTIFICATE}",
        f"--controllers={','.join(f'{name}-controller' for name in CONTROLLERS)}",
    )
    scheduler = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(KUBECONFIG), "qps": 1000, "burst": 1000},
        "leaderElection": {"leaderElect": False},
    }
    config = write(WORK / "scheduler.json", json.dumps(scheduler))
    start(
        "kube-scheduler",
        f"--config={config}",
        "--secure-port=0",
        f"--feature-gates={GATE}=true",
        # It can pass over a pod that fits, and by default looks again only after 5 minutes.
        "--pod-max-in-unschedulable-pods-duration=10s",
    )


def start_kubelet() -> None:
    config = write(WORK / "kubelet.json", json.dumps(KUBELET_CONFIG))
    start("kubelet", f"--config={config}", f"--kubeconfig={KUBECONFIG}")
