"""The speeds of jobs that run at the same time, all over one window."""

import bisect
import time
from collections.abc import Sequence

from .child import Child, ChildError
from .session import Case

# Jobs run for this part of a window before it opens, and again after it closes.
MARGIN = 0.2
# A job that takes longer than this to finish its last step is stuck.
STEP_TIMEOUT_S = 30


def start_hog(case: Case, env: dict[str, str] | None = None) -> Child:
    """A process that will always have 1 ms kernels waiting. It is paused until it is measured."""
    hog = case.start(case.gpufrac, "load", env=env)
    hog.reply()
    return hog


def steps_per_s(case: Case, jobs: Sequence[Child]) -> list[float]:
    opens, closes = _start(case, jobs)
    return [_steps_per_s(job, opens, closes) for job in jobs]


def beside_hog(case: Case, jobs: Sequence[Child], hog: Child) -> tuple[list[float], float]:
    """The jobs' steps a second, and the hog's part of the GPU's time by its kernels' own count."""
    hog.ask("go")
    opens, closes = _start(case, jobs)
    (began, before_s), (ended, after_s) = _work_at(hog, opens), _work_at(hog, closes)
    speeds = [_steps_per_s(job, opens, closes) for job in jobs]
    hog.ask("pause")
    return speeds, (after_s - before_s) / (ended - began)


def _start(case: Case, jobs: Sequence[Child]) -> tuple[float, float]:
    """Gives the window's ends on the monotonic clock, which all processes share."""
    window_s = case.session.window_s
    opens = time.monotonic() + MARGIN * window_s
    for job in jobs:
        job.send(["run_until", opens + window_s + MARGIN * window_s])
    return opens, opens + window_s


def _work_at(hog: Child, moment: float) -> tuple[float, float]:
    time.sleep(max(0.0, min(moment, hog.deadline) - time.monotonic()))
    if moment > hog.deadline:
        raise ChildError("ran out of time")
    work_s = hog.ask("progress")["work_ns"] / 1e9
    return time.monotonic(), work_s


def _steps_per_s(job: Child, opens: float, closes: float) -> float:
    with job.within(closes + MARGIN * (closes - opens) + STEP_TIMEOUT_S - time.monotonic()):
        boundaries = job.reply()
    return (_steps_by(boundaries, closes) - _steps_by(boundaries, opens)) / (closes - opens)


def _steps_by(boundaries: Sequence[float], moment: float) -> float:
    """A step that is under way counts in part, since a window may hold only a few."""
    after = bisect.bisect(boundaries, moment)
    if after == 0:
        return 0.0
    began, ended = boundaries[after - 1], boundaries[after]
    return after - 1 + (moment - began) / (ended - began)
