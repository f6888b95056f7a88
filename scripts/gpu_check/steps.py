"""What several sections do with `gpufrac` and with its load generator."""

import time

from .child import Child, ChildError
from .session import Case


def command(case: Case, *words: str) -> tuple[int, str]:
    """Runs gpufrac to its end in the case's table, and puts its output in the report."""
    child = case.start(case.gpufrac, *words, env=case.table)
    lines: list[str] = []
    try:
        lines.extend(child.lines())
        return child.wait(), "\n".join(lines)
    finally:
        case.detail(f"output of gpufrac {' '.join(words)}", "\n".join(lines))


def output(case: Case, *words: str) -> str:
    """The same, for a command that has to succeed."""
    status, text = command(case, *words)
    if status != 0:
        raise ChildError(f"gpufrac {' '.join(words)} ended with status {status}")
    return text


def is_granted(load: Child, size_bytes: int) -> bool:
    return not load.ask({"fill": {"block_bytes": size_bytes, "max_blocks": 1}})["refused"]


def is_quiet(tenant: Child) -> tuple[bool, str]:
    lines = [line for line in tenant.stderr().splitlines() if line.startswith("gpufrac")]
    return not lines, lines[0] if lines else "nothing from the shim on stderr"


def share(load: Child) -> float:
    """The part of the GPU's time that it gets, by its kernels' own count."""
    load.ask("go")
    time.sleep(0.2)
    before_ns, began = load.ask("progress")["work_ns"], time.monotonic()
    time.sleep(1)
    return float(load.ask("progress")["work_ns"] - before_ns) / 1e9 / (time.monotonic() - began)
