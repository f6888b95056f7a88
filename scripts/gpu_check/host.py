"""How much of the host's memory a checkpoint can take."""

import contextlib
import re
from pathlib import Path

# By a cgroup's controllers: where it is mounted, and the files with its limit and its usage.
CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def free_bytes(root: Path) -> int:
    """The least that the host or any enclosing cgroup has left. `root` stands for `/`."""
    available = re.search(r"MemAvailable:\s*(\d+)", _read(root / "proc/meminfo"))
    rooms = [int(available[1]) * 1024 if available else 0]
    for controllers, path in re.findall(
        r"(?m)^\d+:(|memory):/(.*)", _read(root / "proc/self/cgroup")
    ):
        mount, limit, usage = CGROUPS[controllers]
        # In a container the path may be the host's, and only its root is there.
        for group in (root / mount / it for it in (Path(path), *Path(path).parents)):
            # The kernel drops page cache to make room.
            prefix = "total_" if controllers else ""
            cache = re.findall(
                rf"(?m)^{prefix}(?:in)?active_file (\d+)", _read(group / "memory.stat")
            )
            # A group with no limit has no such file, or "max" in it.
            with contextlib.suppress(ValueError):
                used_bytes = int(_read(group / usage)) - sum(map(int, cache))
                rooms.append(int(_read(group / limit)) - used_bytes)
    return min(rooms)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
