"""PyTorch, JAX and CuPy under a quota and a share, beside the same runs with no shim."""

import importlib.util
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .child import Child, ChildError
from .report import Verdict
from .session import GIB, MIB, Case, Session
from .steps import is_quiet

QUOTA_BYTES = 8 * GIB
BLOCK_BYTES = 256 * MIB
LIMIT = 0.3
SHARES = (0.2, 0.5, 0.3)
# Two processes differ by a few percent even with no shim.
LOWEST_SPEED_ALONE = 0.95
# A card that rests runs at higher clocks, so speed only roughly follows GPU time.
SPEED_TOLERANCE = 0.03
# Autotuning may choose kernels that add up in another order.
RESULT_TOLERANCE = 1e-4
# Their speed is set by the GPU. The others leave it idle part of the time, so a limit costs less.
GPU_BOUND = ("matmul", "graph")


@dataclass(frozen=True)
class Variant:
    name: str
    env: Mapping[str, str] = field(default_factory=dict)
    # Speed is measured on every workload, alone and under a limit.
    is_timed: bool = False


@dataclass(frozen=True)
class Framework:
    package: str
    job: str
    variants: tuple[Variant, ...]
    # The workloads of three processes that share the GPU.
    trio: tuple[str, ...] = ()


DEFAULTS = Variant("defaults", is_timed=True)
PYTORCH = Framework(
    "torch",
    "torch_job",
    (
        DEFAULTS,
        Variant("expandable segments", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        Variant("cudaMallocAsync", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    ),
    trio=("matmul", "graph", "matmul"),
)
# By default JAX runs out of its own pool, and the driver is never asked for too much.
JAX = Framework(
    "jax", "jax_job", (DEFAULTS, Variant("no pool", {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}))
)
CUPY = Framework("cupy", "cupy_job", (DEFAULTS,))
# The CUDA runtime can't run on the simulator. This takes the same steps through the driver API.
CTYPES = Framework("ctypes", "ctypes_job", (DEFAULTS,), trio=("matmul",) * 3)


@dataclass
class Baseline:
    results: dict[str, float]
    steps_per_s: dict[str, float]


def check(framework: Framework, session: Session) -> None:
    if framework is not CTYPES and session.simulated:
        session.record(framework.package, Verdict.UNPROVEN, "needs a real GPU")
        return
    if importlib.util.find_spec(framework.package) is None:
        session.record(framework.package, Verdict.UNPROVEN, "not installed")
        return
    speeds_alone: dict[str, float] = {}
    for variant in framework.variants:
        timeout_s = 120 if variant.is_timed else 45
        session.run(variant.name, timeout_s, partial(_compare, framework, variant, speeds_alone))
    if framework.trio:
        session.run("three processes", 60, partial(_share, framework, speeds_alone))


def _compare(
    framework: Framework, variant: Variant, speeds_alone: dict[str, float], case: Case
) -> None:
    def start(**settings: object) -> Child:
        tenant = case.tenant(**settings) if settings else {}
        return case.start_job(framework.job, env={**variant.env, **tenant})

    # One after another on the card: the shim rightly warns of a process outside its table.
    bare, shimmed = start(), start(memory=QUOTA_BYTES, compute=0.5)
    limited = start(memory=QUOTA_BYTES, compute_limit=LIMIT) if variant.is_timed else None
    try:
        workloads = bare.ask(["workloads"])
        results = {name: bare.ask(["result", name]) for name in workloads}
        speeds = {name: _speed(bare, name) for name in workloads if variant.is_timed}
        bare.finish()
    except ChildError as error:
        case.record(Verdict.UNPROVEN, f"fails with no shim: {error}")
        return
    speeds_alone.update(speeds)
    baseline = Baseline(results, speeds)
    _under_a_quota(case, shimmed, baseline)
    if limited:
        for name in speeds:
            _attempt(
                case, f"{name} under a {LIMIT} limit", partial(_is_limited, limited, baseline, name)
            )
        _attempt(case, "quiet under the limit", partial(_is_quiet, limited))


def _attempt(case: Case, part: str, check: Callable[[], tuple[bool | None, str]]) -> None:
    try:
        holds, found = check()
        if holds is None:
            case.record(Verdict.UNPROVEN, found, part)
        else:
            case.judge(holds, found, part)
    except ChildError as error:
        case.judge(False, str(error), part)


def _under_a_quota(case: Case, job: Child, baseline: Baseline) -> None:
    lost_bytes = case.session.card.gauge()
    _attempt(case, "sees its quota", partial(_sees_quota, job))
    for name in baseline.results:
        _attempt(case, f"result of {name}", partial(_gives_same_result, job, baseline, name))
    for name in baseline.steps_per_s:
        _attempt(case, f"{name} alone", partial(_keeps_speed, job, baseline, name))
    _attempt(case, "quiet", partial(_is_quiet, job))
    _attempt(case, "out of memory", partial(_is_refused, job, lost_bytes))
    _attempt(case, "recovers", partial(_recovers, job, baseline))
    job.end()


def _speed(job: Child, name: str) -> float:
    return float(job.ask(["steps_per_s", name, 0.3, 1.0, 0]))


def _sees_quota(job: Child) -> tuple[bool | None, str]:
    total_bytes = job.ask(["total_bytes"])
    if total_bytes is None:
        return None, "this allocator doesn't show the card's size"
    holds = math.isclose(total_bytes, QUOTA_BYTES, abs_tol=4 * MIB)
    return holds, f"a total of {total_bytes / MIB:.0f} MiB in a quota of {QUOTA_BYTES // MIB}"


def _gives_same_result(job: Child, baseline: Baseline, name: str) -> tuple[bool, str]:
    result, expected = job.ask(["result", name]), baseline.results[name]
    holds = math.isclose(result, expected, rel_tol=RESULT_TOLERANCE)
    return holds, f"{result:.9g}; no shim: {expected:.9g}"


def _keeps_speed(job: Child, baseline: Baseline, name: str) -> tuple[bool, str]:
    speed = _speed(job, name) / baseline.steps_per_s[name]
    return speed >= LOWEST_SPEED_ALONE, f"{speed:.3f} of {baseline.steps_per_s[name]:.0f} steps/s"


def _is_limited(job: Child, baseline: Baseline, name: str) -> tuple[bool, str]:
    speed = _speed(job, name) / baseline.steps_per_s[name]
    highest = LIMIT + SPEED_TOLERANCE if name in GPU_BOUND else math.inf
    return LIMIT - SPEED_TOLERANCE <= speed <= highest, f"{speed:.3f} of its speed with no shim"


def _is_quiet(job: Child) -> tuple[bool, str]:
    # Asked first, so that a job that has died doesn't count as quiet.
    job.ask(["workloads"])
    return is_quiet(job)


def _is_refused(job: Child, lost_bytes: Callable[[], int]) -> tuple[bool, str]:
    filled: Any = job.ask(["fill", BLOCK_BYTES, QUOTA_BYTES // BLOCK_BYTES + 1])
    used_bytes, held_bytes = lost_bytes(), filled["blocks"] * BLOCK_BYTES
    holds = (
        filled["error"] is not None and QUOTA_BYTES / 2 <= held_bytes <= used_bytes <= QUOTA_BYTES
    )
    found = f"{filled['error'] or 'no error'} after {held_bytes // MIB} MiB"
    return holds, f"{found}; the card lost {used_bytes / MIB:.0f} of {QUOTA_BYTES // MIB} MiB"


def _recovers(job: Child, baseline: Baseline) -> tuple[bool, str]:
    job.ask(["release"])
    verdict = _gives_same_result(job, baseline, "matmul")
    job.finish()
    return verdict


def _share(framework: Framework, speeds_alone: Mapping[str, float], case: Case) -> None:
    if not speeds_alone:
        case.record(Verdict.UNPROVEN, "its speed alone is not known")
        return

    def parts_of_the_gpu(jobs: list[Child]) -> list[float]:
        # The first round only sets up. In the second, each runs on until all have been measured.
        for timing in ([0, 0.1, 0], [0.7, 2.5, 0.5]):
            for job, name in zip(jobs, framework.trio, strict=True):
                job.send(["steps_per_s", name, *timing])
            speeds = [job.reply() for job in jobs]
        for job in jobs:
            job.finish()
        return [
            speed / speeds_alone[name] for speed, name in zip(speeds, framework.trio, strict=True)
        ]

    bare = [case.start_job(framework.job) for _ in SHARES]
    shimmed = [case.start_job(framework.job, env=case.tenant(fraction=share)) for share in SHARES]
    without, parts = parts_of_the_gpu(bare), parts_of_the_gpu(shimmed)
    holds = all(
        abs(part - share) <= SPEED_TOLERANCE for part, share in zip(parts, SHARES, strict=True)
    )
    shown = [" / ".join(f"{part:.3f}" for part in run) for run in (SHARES, parts, without)]
    case.judge(holds, "promised {}; of their speed alone, {}; no shim: {}".format(*shown))
