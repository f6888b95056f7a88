"""What the scheduler promises a real program, as verdicts on what was measured."""

from dataclasses import dataclass

from .frameworks import LOWEST_SPEED_ALONE, SPEED_TOLERANCE
from .report import Verdict
from .session import Case

# A share of s gives at least this, times s, of the speed alone.
SHARE_KEPT = 0.95
# A tenant that needs less than it is given keeps this much of its speed with no shim.
LIGHT_TENANT_SPEED = 0.97
LIMIT_REACHED_WITHIN = 0.01
# The GPU stays this busy, against the same jobs with no shim.
BUSY_KEPT = 0.95
UNTRACED = "GPU time is not known without a trace"


@dataclass(frozen=True)
class Outcome:
    """Speeds are relative to running alone with no shim."""

    name: str
    share: float
    speed: float
    speed_with_no_shim: float
    # The part of the GPU's time that its kernels take when it is alone, if that is known.
    demand: float | None


def judge_alone(case: Case, speed: float) -> None:
    found = f"{speed:.3f} of its speed with no shim (≥ {LOWEST_SPEED_ALONE})"
    case.judge(speed >= LOWEST_SPEED_ALONE, found, "alone with a share")


def judge_sharing(case: Case, outcomes: list[Outcome]) -> None:
    for it in outcomes:
        lowest = SHARE_KEPT * it.share
        if it.demand is not None and it.demand < it.share:
            lowest = max(lowest, LIGHT_TENANT_SPEED * it.speed_with_no_shim)
        found = f"{it.speed:.3f} of its speed alone (≥ {lowest:.3f})"
        found += f"; no shim: {it.speed_with_no_shim:.3f}"
        case.judge(it.speed >= lowest, found, f"{it.name} at {it.share}")
    busy = busy_with_no_shim = 0.0
    for it in outcomes:
        if it.demand is None:
            case.record(Verdict.UNPROVEN, UNTRACED, "GPU busy")
            return
        busy += it.speed * it.demand
        busy_with_no_shim += it.speed_with_no_shim * it.demand
    lowest = BUSY_KEPT * busy_with_no_shim
    found = f"{busy:.3f} (≥ {lowest:.3f}); no shim: {busy_with_no_shim:.3f}"
    case.judge(busy >= lowest, found, "GPU busy")


def judge_limit(case: Case, limit: float, speed: float, demand: float | None) -> None:
    is_light = demand is not None and demand < limit
    lowest = LIGHT_TENANT_SPEED if is_light else limit - LIMIT_REACHED_WITHIN
    found = f"{speed:.3f} of its speed with no shim (≥ {lowest:.3f})"
    case.judge(speed >= lowest, found, f"a {limit} limit is reached")
    part = f"a {limit} limit holds"
    if demand is None:
        case.record(Verdict.UNPROVEN, UNTRACED, part)
        return
    # Its kernels were timed on a busy card, and a card that rests runs them a little faster.
    used, highest = speed * demand, limit + SPEED_TOLERANCE
    found = f"{used:.3f} of the GPU's time (≤ {highest:.3f}); no shim: {demand:.3f}"
    case.judge(used <= highest, found, part)
