"""The controller and the nodes. Each node has its own mounts, GPUs and gpufrac folder."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from harness import TARGET, WORK, Json, run, simulator, until, write

from .machine import ADDRESS, DRIVER, HOST, SLURM

LOGS = SLURM / "logs"
CONF = Path("/etc/slurm/slurm.conf")
GRES_CONF, CGROUP_CONF = CONF.with_name("gres.conf"), CONF.with_name("cgroup.conf")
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
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1,sched_min_interval=0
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
    gres: str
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
# Cards of no shards, 4 and 8.
MIXED = Node("mixed", 6819, "3xA100-80", "gpu:whole:1,gpu:four:1,gpu:eight:1,shard:12")
# Two MIG devices of 4 shards.
MIG = Node("mig", 6820, "1xA100-80", "gpu:2,shard:8")
controller: Server | None = None

GRES = f"""\
NodeName=plain Name=gpu File={DEVICES}/nvidia[0-1]
NodeName=plain Name=shard Count=20
NodeName=mixed Name=gpu Type=whole File={DEVICES}/nvidia0
NodeName=mixed Name=gpu Type=four File={DEVICES}/nvidia1
NodeName=mixed Name=gpu Type=eight File={DEVICES}/nvidia2
NodeName=mixed Name=shard Count=4 File={DEVICES}/nvidia1
NodeName=mixed Name=shard Count=8 File={DEVICES}/nvidia2
NodeName=mig Name=gpu MultipleFiles={DEVICES}/nvidia0,{DEVICES}/nvidia-cap0,{DEVICES}/nvidia-cap1
NodeName=mig Name=gpu MultipleFiles={DEVICES}/nvidia0,{DEVICES}/nvidia-cap2,{DEVICES}/nvidia-cap3
NodeName=mig Name=shard Count=8
"""


@cache
def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", run("slurmd", "-V"))))


def nodes() -> list[Node]:
    """Slurm 22.05 can't put shards on a MIG device."""
    return [PLAIN, MIXED, MIG] if version() >= (23, 2) else [PLAIN, MIXED]


def split_card() -> None:
    """Makes the MIG devices, and the driver's list of their capabilities."""
    MIG.run("gpufrac", "mig", "enable")
    MIG.run("gpufrac", "mig", "create", "4g.40gb", "2g.20gb")
    lines = []
    for number, device in enumerate(mig_devices()):
        instance = f"gpu0/gi{device['gpu_instance']}"
        lines += [f"{instance}/access {2 * number}", f"{instance}/ci0/access {2 * number + 1}"]
    minors = write(WORK / "driver/nvidia-caps/mig-minors", "\n".join(lines) + "\n")
    MIG.run("mount", "--bind", minors.parents[1], "/proc/driver")


def mig_devices() -> list[Json]:
    return list(MIG.json("mig", "list")["gpus"][0]["devices"])


def configure(*more: str) -> None:
    lines = [
        f"NodeName={it.name} NodeHostname={HOST} NodeAddr={ADDRESS} Port={it.port} CPUs=16"
        f" Gres={it.gres}"
        for it in nodes()
    ]
    write(CONF, "\n".join([*lines, SETTINGS, *more, ""]))


def start_controller() -> None:
    global controller
    controller = serve("slurmctld", "slurmctld", "-D")
    until("the controller", lambda: "is UP" in run("scontrol", "ping"), pause=0.05)


def await_controllers_end() -> None:
    if controller:
        controller.wait()


def restart(*more: str) -> None:
    """Starts Slurm with these lines in slurm.conf. The default is the hooks."""
    if controller:
        # So that it saves which jobs have ended.
        controller.terminate()
    await_controllers_end()
    for node in nodes():
        stop(node.slurmd)
    configure(*(more or hooks()))
    start_controller()
    for node in nodes():
        node.start_slurmd()
    await_idle()


def hooks(*flags: str) -> list[str]:
    """What `gpufrac slurm setup` prints for slurm.conf, without its comments."""
    lines = run("gpufrac", "slurm", "setup", *flags).splitlines()
    return [line for line in lines if not line.startswith("#")]


def await_idle() -> None:
    until("idle nodes", lambda: run("sinfo", "-hN", "-o%T").split() == ["idle"] * len(nodes()), 0.1)


def start() -> None:
    for folder in ("/etc/munge", "/run/munge", "/var/lib/munge", "/var/log/munge", WORK / "state"):
        os.makedirs(folder, exist_ok=True)
    run("mungekey", "--force")
    serve("munged", "munged", "--foreground", "--force")
    until("munge", lambda: run("munge", "-n"), pause=0.05)
    for node in nodes():
        node.create()
    if MIG in nodes():
        split_card()
    DEVICES.mkdir()
    for name in [f"nvidia{n}" for n in range(3)] + [f"nvidia-cap{n}" for n in range(4)]:
        run("cp", "-a", "/dev/null", DEVICES / name)
    write(GRES_CONF, GRES)
    # Cgroups would outlast the namespaces.
    plugin = "disabled" if version() >= (24, 5) else "cgroup/v1"
    write(CGROUP_CONF, f"CgroupPlugin={plugin}\n")
    restart()
