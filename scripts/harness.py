"""What the cluster tests share: namespaces, commands, waiting, and the simulator's record."""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

Json = dict[str, Any]
Check = Callable[[], None]
T = TypeVar("T")

REPOSITORY = Path(__file__).parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"))
# On the private /run.
WORK = Path("/run/cluster")
# Everything takes seconds on a quiet machine.
PATIENCE_SECONDS = 240
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def enter_namespaces(host_name: str) -> None:
    """Sets up the namespaces of which this is the first process."""
    if os.getpid() != 1:
        sys.exit("this needs namespaces of its own: run it through its script in scripts/")
    # The first process of a PID namespace gets no signal that it hasn't asked for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    socket.sethostname(host_name)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    for folder in ("/run", "/var/lib", "/var/log", "/dev/shm"):
        run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
    WORK.mkdir()


def choose(checks: Sequence[Check], names: Sequence[str]) -> list[Check]:
    """The checks that are named, or all if none is."""
    known = [check.__name__ for check in checks]
    if unknown := set(names) - set(known):
        sys.exit(f"there is no check {min(unknown)!r}; there are {', '.join(known)}")
    return [check for check in checks if not names or check.__name__ in names]


def run(*command: str | Path, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"{' '.join(map(str, command))} failed: {done.stderr}")
    return done.stdout


def write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def until(what: str, probe: Callable[[], T | None], pause: float = 0.3) -> T:
    """Polls until the probe gives something true. A server that is down counts as not yet."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            if found := probe():
                return found
            last = repr(found)
        except (OSError, AssertionError) as error:
            last = repr(error)
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}; the last try gave {last}")
        time.sleep(pause)


def simulator(machine: Path, *words: str) -> str:
    return run("env", f"GPUFRAC_SIM_DIR={machine}", TARGET / "debug/examples/simulator", *words)


def record(machine: Path) -> Json:
    return dict(json.loads(simulator(machine, "record")))


def uses(machine: Path) -> dict[int, Json]:
    """What each living process has of its GPU, by PID."""
    return {use["pid"]: use for use in record(machine)["uses"]}


def busy_parts(machine: Path, seconds: float) -> dict[int, float]:
    """The part of the next seconds for which each process has its GPU."""
    before = record(machine)
    time.sleep(seconds)
    after = record(machine)
    earlier = {use["pid"]: use["busy_ns"] for use in before["uses"]}
    span = after["now_ns"] - before["now_ns"]
    return {u["pid"]: (u["busy_ns"] - earlier.get(u["pid"], 0)) / span for u in after["uses"]}
