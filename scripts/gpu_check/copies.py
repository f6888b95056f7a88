"""Whether copies and memsets take GPU time from a neighbour. They are unmetered only if not."""

from . import speeds
from .child import Child
from .report import Verdict
from .session import GIB, MIB, Case, Session

KINDS = ("host-to-device", "device-to-host", "device-to-device", "memset")
# The driver may give a small copy to another engine than a large one.
SIZES_BYTES = {"256 MiB": 256 * MIB, "16 KiB": 16 << 10}
# What a neighbour that uses no GPU time leaves a tenant.
LOWEST_SPEED = 0.98


def check(session: Session) -> None:
    session.run("a hog with no shim", 230, _measure)


def _measure(case: Case) -> None:
    hog = speeds.start_hog(case)
    _, alone = speeds.beside_hog(case, [], hog)
    case.record(Verdict.MEASURED, f"{alone:.3f} of the GPU's time", "alone")
    for kind in KINDS:
        copier = case.start_job("copy_job", kind)
        for size, size_bytes in SIZES_BYTES.items():
            part = f"beside {kind} of {size}"
            with case.surviving(part):
                _judge(case, part, hog, alone, copier, size_bytes)
        copier.end()


def _judge(case: Case, part: str, hog: Child, alone: float, copier: Child, size_bytes: int) -> None:
    step_bytes = copier.ask(["prepare", size_bytes])
    (steps_per_s,), received = speeds.beside_hog(case, [copier], hog)
    speed = received / alone
    found = f"{speed:.3f} of its speed alone (≥ {LOWEST_SPEED})"
    found += f", while {steps_per_s * step_bytes / GIB:.2f} GiB/s were written"
    case.judge(speed >= LOWEST_SPEED, found, part)
