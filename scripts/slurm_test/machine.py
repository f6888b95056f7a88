"""A private copy of this machine, with Slurm, gpufrac and some users on it."""

import os
import shutil
from pathlib import Path

from harness import REPOSITORY, TARGET, WORK, enter_namespaces, run, write

SLURM = TARGET / "slurm" / os.environ["DEBIAN_RELEASE"]
HOST, ADDRESS = "head", "10.0.0.1"
USERS = {"alice": 2001, "bob": 2002, "carol": 2003, "dave": 2004}
HOMES = WORK / "home"
HOOK = Path("/usr/lib/gpufrac/slurm-hook")
SHIM = Path("/usr/lib/libgpufrac.so")
# Each node mounts its own simulated machine here, and the loader finds the driver in it.
DRIVER = Path("/var/lib/nvidia")


def overlay(folder: str, *above: Path) -> None:
    upper, work = (WORK / "overlay" / folder[1:] / name for name in ("upper", "work"))
    upper.mkdir(parents=True)
    work.mkdir()
    options = f"lowerdir={':'.join([*map(str, above), folder])},upperdir={upper},workdir={work}"
    run("mount", "-t", "overlay", "-o", options, "overlay", folder)


def enter() -> None:
    enter_namespaces(HOST)
    # Slurm doesn't start on a machine whose only address is 127.0.0.1.
    run("ip", "address", "add", ADDRESS, "dev", "lo")
    Path("/dev/shm").chmod(0o1777)
    run("mount", "-t", "tmpfs", "tmpfs", "/sys/fs/cgroup")
    overlay("/usr", SLURM / "root/usr")
    overlay("/etc")
    shutil.rmtree("/etc/gpufrac", ignore_errors=True)
    write(Path("/etc/hosts"), f"127.0.0.1 localhost\n{ADDRESS} {HOST}\n")
    for program in Path("/usr/sbin").glob("slurm*-wlm"):
        program.with_name(program.name.removesuffix("-wlm")).symlink_to(program)
    with open("/etc/passwd", "a") as passwd, open("/etc/group", "a") as group:
        for name, uid in USERS.items():
            print(f"{name}:x:{uid}:{uid}::{HOMES / name}:/bin/bash", file=passwd)
            print(f"{name}:x:{uid}:", file=group)
            (HOMES / name).mkdir(parents=True)
            os.chown(HOMES / name, uid, uid)
    DRIVER.mkdir()
    write(Path("/etc/ld.so.conf.d/nvidia.conf"), f"{DRIVER}\n")
    install()


def install() -> None:
    """Puts gpufrac where the .deb does."""
    run("install", TARGET / "release/gpufrac", "/usr/bin/gpufrac")
    run("install", "-m", "644", TARGET / "release" / SHIM.name, SHIM)
    run("install", "-D", "-t", HOOK.parent, *(REPOSITORY / "deploy/slurm").iterdir())
    run("cc", REPOSITORY / "examples/greedy.c", "-ldl", "-o", "/usr/local/bin/greedy")
    sources = [f"{REPOSITORY}/scripts/slurm_test/work.c", f"-I{REPOSITORY}/tests/programs"]
    run("cc", *sources, TARGET / "release/libgpufrac_sim_cuda.so", "-o", "/usr/local/bin/work")
