"""Keeps what a kubelet and a container runtime do to a machine inside our namespaces."""

from pathlib import Path

from harness import WORK, enter_namespaces, run

# The kubelet sets these for the whole machine unless it finds them set.
SYSCTLS = {"vm/overcommit_memory": 1, "kernel/panic": 10, "kernel/panic_on_oops": 1}


def enter(host_name: str) -> None:
    enter_namespaces(host_name)
    run("mount", "--bind", "-o", "ro", "/proc/sys", "/proc/sys")
    for name, value in SYSCTLS.items():
        stand_in = WORK / name.replace("/", ".")
        stand_in.write_text(f"{value}\n")
        run("mount", "--bind", stand_in, f"/proc/sys/{name}")
    # Cgroups would outlast the namespaces, so none can be made.
    for mount in Path("/proc/self/mounts").read_text().splitlines():
        _, folder, kind = mount.split()[:3]
        if kind in ("cgroup", "cgroup2"):
            run("mount", "-o", "remount,bind,ro", folder)
    run("mount", "--make-rshared", "/")
