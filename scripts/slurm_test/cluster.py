"""The controller and the nodes. Each node has its own mounts, GPUs and gpufrac folder."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from harness import TARGET, WORK, Json, run, simulator, until, write

from .machine import ADDRESS, DRIVER, HOOK, HOST, SLURM

LOGS = SLURM / "logs"
CONF = Path("/etc/slurm/slurm.conf")
CGROUP_CONF = CONF.with_name("cgroup.conf")
DEVICES = WORK / "dev"
Server = subprocess.Popen[bytes]

SETTINGS = f"""\
ClusterName=test
SlurmctldHost={HOST}({ADDRESS})
SlurmUser=root
StateSaveLocation={WORK}/state
SlurmdSpoolDir={WORK}/%n/spool
SlurmdPidFile={WORK}/%n/pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
AuthInfo=cred_expire=5
MessageTimeout=3
ReturnToService=2
GresTypes=gpu,shard
PartitionName=all Nodes=ALL Default=YES
"""


def serve(log: str, *command: str | Path) -> Server:
    with (LOGS / f"{log}.log").open("ab") as file:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)


def stop(server: Server | None) -> None:
    if server:
        server.kill()
        server.wait()


@dataclass
class Node:
    name: str
    port: int
    model: str
    gres: str = ""
    enter: list[str] = field(default_factory=list)
    slurmd: Server | None = None
    daemon: Server | None = None

    @property
    def machine(self) -> Path:
        return WORK / self.name / "gpus"

    def create(self) -> None:
        self.machine.mkdir(parents=True)
        simulator(self.machine, "create", self.model)
        (self.machine / "machine").chmod(0o666)
        for built, name in [("cuda", "libcuda.so.1"), ("nvml", "libnvidia-ml.so.1")]:
            shutil.copy(TARGET / f"release/libgpufrac_sim_{built}.so", self.machine / name)
        holder = serve(self.name, "unshare", "--mount", "sleep", "infinity")
        until("the node's mounts", lambda: "sleep" in Path(f"/proc/{holder.pid}/comm").read_text())
        self.enter = ["nsenter", f"--target={holder.pid}", "--mount"]
        self.run("mount", "--bind", self.machine, DRIVER)
        self.run("ldconfig", "-X", "-i")
        for folder, mode in [("/run/gpufrac", "1777"), ("/var/lib/gpufrac", "755")]:
            self.run("mount", "--mkdir", "-t", "tmpfs", "-o", f"mode={mode}", "tmpfs", folder)

    def run(self, *command: str | Path) -> str:
        return run(*self.enter, *command)

    def json(self, *words: str) -> Json:
        return dict(json.loads(self.run("gpufrac", *words, "--json")))

    def tenants(self) -> dict[str, Json]:
        gpus = self.json("status")["gpus"]
        return {it["name"]: it | {"gpu": gpu["uuid"]} for gpu in gpus for it in gpu["tenants"]}

    def start_slurmd(self) -> None:
        self.slurmd = serve(self.name, *self.enter, "slurmd", "-D", "-N", self.name)

    def start_daemon(self) -> None:
        stop(self.daemon)
        self.daemon = serve(f"{self.name}-gpufrac", *self.enter, "gpufrac", "daemon")
        until("the daemon", lambda: self.run("gpufrac", "queue"), pause=0.05)


# Two cards of 10 shards.
PLAIN = Node("plain", 6818, "2xH100", "gpu:2,shard:20")
# Cards of 4 shards and of none, and then a card whose two MIG devices have 5 and 2.
MIXED = Node("mixed", 6819, "3xA100-80")
NODES = [PLAIN, MIXED]
controller: Server | None = None


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", run("slurmd", "-V"))))


def has_mig() -> bool:
    """Whether this Slurm can put shards on a MIG device."""
    return version() >= (23, 2)


def describe_gpus() -> str:
    """Sets up the nodes' device files and MIG devices, and returns gres.conf."""
    DEVICES.mkdir()
    for name in [f"nvidia{n}" for n in range(3)] + [f"nvidia-cap{n}" for n in range(4)]:
        run("cp", "-a", "/dev/null", DEVICES / name)
    gpu, shard = "NodeName=mixed Name=gpu Flags=nvidia_gpu_env", "NodeName=mixed Name=shard"
    lines = [
        f"NodeName=plain Name=gpu File={DEVICES}/nvidia[0-1] Flags=nvidia_gpu_env",
        "NodeName=plain Name=shard Count=20",
        f"{gpu} Type=shared File={DEVICES}/nvidia0",
        f"{gpu} Type=whole File={DEVICES}/nvidia1",
        f"{shard} Count=4 File={DEVICES}/nvidia0",
    ]
    MIXED.gres = "gpu:shared:1,gpu:whole:1,shard:4"
    return "\n".join(lines) + "\n"


def configure(*more: str) -> None:
    nodes = [
        f"NodeName={it.name} NodeHostname={HOST} NodeAddr={ADDRESS} Port={it.port} CPUs=16"
        f" Gres={it.gres}"
        for it in NODES
    ]
    write(CONF, "\n".join([*nodes, SETTINGS, *more, ""]))


def start_controller() -> None:
    global controller
    controller = serve("slurmctld", "slurmctld", "-D")


def restart(*more: str) -> None:
    """Starts Slurm with these lines in slurm.conf. The default is the hooks."""
    for server in [controller, *(node.slurmd for node in NODES)]:
        stop(server)
    configure(*(more or hooks()))
    start_controller()
    until("the controller", lambda: "is UP" in run("scontrol", "ping"), pause=0.05)
    for node in NODES:
        node.start_slurmd()
    await_idle()


def hooks(hook: Path = HOOK) -> list[str]:
    return [f"{key}={hook}" for key in ("Prolog", "TaskProlog", "Epilog", "TaskEpilog")]


def await_idle() -> None:
    until("idle nodes", lambda: run("sinfo", "-hN", "-o%T").split() == ["idle"] * len(NODES), 0.1)


def start() -> None:
    for folder in ("/etc/munge", "/run/munge", "/var/lib/munge", "/var/log/munge", WORK / "state"):
        os.makedirs(folder, exist_ok=True)
    run("mungekey", "--force")
    serve("munged", "munged", "--foreground", "--force")
    until("munge", lambda: run("munge", "-n"), pause=0.05)
    for node in NODES:
        node.create()
    write(CONF.with_name("gres.conf"), describe_gpus())
    # Cgroups would outlast the namespaces.
    plugin = "disabled" if version() >= (24, 5) else "cgroup/v1"
    write(CGROUP_CONF, f"CgroupPlugin={plugin}\n")
    restart()
