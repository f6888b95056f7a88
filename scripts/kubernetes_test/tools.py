"""Where things are, running commands, writing files, and waiting."""

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T")

REPOSITORY = Path(__file__).parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"))
LOGS = TARGET / "cluster/logs"
# On the private /run.
WORK = Path("/run/cluster")
# Everything takes seconds on a quiet machine.
PATIENCE_SECONDS = 240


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
