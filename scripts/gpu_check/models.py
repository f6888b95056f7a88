"""Real models with random weights: alone, beside a hog, three together and under a limit.

Each is run with no shim first, and that process has ended before a tenant touches the GPU: the shim
rightly warns of a process outside its table.
"""

import contextlib
import importlib.util
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from . import promises, speeds, traces
from .child import Child, ChildError
from .frameworks import LIMIT, SHARES
from .promises import Outcome
from .report import Verdict
from .session import Case, Session
from .steps import is_quiet

SHARE, HOG_SHARE = 0.8, 0.2
TRACED_STEPS = 2
TRACE_TIMEOUT_S = 60
TRIO_TIMEOUT_S = 300
# A warm-up may take what it took alone, slowed by its share or limit, and this much more.
WARM_UP_SLACK_S = 15
# XLA's autotuner holds the GPU until the kernel to be timed is queued, and says this on giving up.
AUTOTUNER_TIMEOUT = "Delay kernel timed out"


@dataclass(frozen=True)
class Model:
    name: str
    job: str
    packages: tuple[str, ...] = ()

    @property
    def is_stand_in(self) -> bool:
        """It needs no framework, so the simulator can run it."""
        return not self.packages


Trio = tuple[Model, Model, Model]

DECODER = Model("decoder", "decoder_job", ("torch", "transformers"))
RESNET = Model("resnet", "resnet_job", ("torch", "torchvision"))
COMPILE = Model("compile", "compile_job", ("torch",))
AUTOTUNE = Model("autotune", "autotune_job", ("jax",))
STAND_IN = Model("stand-in", "stand_in_job")
TRIOS = ((DECODER, RESNET, COMPILE), (RESNET, DECODER, AUTOTUNE))
STAND_IN_TRIOS = ((STAND_IN, STAND_IN, STAND_IN),)


@dataclass(frozen=True)
class Baseline:
    """A model with no shim."""

    warm_up_s: float
    autotuner_timeouts: int
    steps_per_s: float
    # The part of the GPU's time that its kernels take, if it could be traced.
    demand: float | None
    # Against its own speed alone, and the hog's.
    speed_beside_hog: float
    hog_speed: float
    hog_demand: float


def check(model: Model, session: Session) -> None:
    if missing := _missing([model]):
        session.record(model.name, Verdict.UNPROVEN, missing)
    elif session.simulated and not model.is_stand_in:
        session.run(model.name, 180, partial(_rehearse, model))
    else:
        session.run(model.name, math.inf, partial(_check, model))


def check_trios(trios: Sequence[Trio], session: Session) -> None:
    for trio in trios:
        name = " + ".join(model.name for model in trio)
        if missing := _missing(trio):
            session.record(name, Verdict.UNPROVEN, missing)
        elif session.simulated and not all(model.is_stand_in for model in trio):
            session.record(name, Verdict.UNPROVEN, "needs a real GPU")
        else:
            session.run(name, TRIO_TIMEOUT_S, partial(_check_trio, trio))


def _missing(models: Sequence[Model]) -> str:
    packages = sorted({package for model in models for package in model.packages})
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    return f"not installed: {', '.join(missing)}" if missing else ""


def _rehearse(model: Model, case: Case) -> None:
    """Shows that the job works with the installed frameworks, before a GPU is paid for."""
    case.record(Verdict.UNPROVEN, "needs a real GPU")
    job = case.start_job(model.job, "--tiny-on-cpu")
    versions = job.ask(["versions"])
    job.ask(["warm_up"])
    (steps_per_s,) = speeds.steps_per_s(case, [job])
    _trace(case, job)
    job.finish()
    case.record(Verdict.MEASURED, f"{steps_per_s:.1f} steps/s; {versions}", "a tiny one on the CPU")


def _check(model: Model, case: Case) -> None:
    bare = case.start_job(model.job)
    shared = case.start_job(model.job, env=case.tenant(compute=SHARE))
    limited = case.start_job(model.job, env=case.tenant(compute_limit=LIMIT))
    _await_imports([shared, limited])
    try:
        baseline = _baseline(case, model, bare)
    except ChildError as error:
        case.record(Verdict.UNPROVEN, f"fails with no shim: {error}")
        return
    with case.surviving("with a share"):
        _with_a_share(case, model, shared, baseline)
    # A hog outlives a tenant that failed, and would slow the next.
    for child in case.session.children:
        if child is not limited:
            child.end()
    with case.surviving("under a limit"):
        _under_a_limit(case, limited, baseline)


def _await_imports(jobs: Sequence[Child]) -> None:
    """Imports would take the CPU from a measurement. A failure shows at the job's next request."""
    for job in jobs:
        with contextlib.suppress(ChildError):
            job.ask(["versions"])


def _baseline(case: Case, model: Model, job: Child) -> Baseline:
    versions = job.ask(["versions"])
    warm_up_s = job.ask(["warm_up"])
    timeouts = job.stderr().count(AUTOTUNER_TIMEOUT)
    (alone,) = speeds.steps_per_s(case, [job])
    found = f"{alone:.2f} steps/s after a warm-up of {warm_up_s:.1f} s; {versions}"
    case.record(Verdict.MEASURED, found, "alone with no shim")
    hog = speeds.start_hog(case)
    _, hog_alone = speeds.beside_hog(case, [], hog)
    (together,), hog_together = speeds.beside_hog(case, [job], hog)
    hog.end()
    demand = _demand(case, model, job, alone, keep=True)
    return Baseline(
        warm_up_s, timeouts, alone, demand, together / alone, hog_together / hog_alone, hog_alone
    )


def _trace(case: Case, job: Child) -> traces.Trace:
    path = case.session.scratch / "trace.json"
    try:
        with job.within(TRACE_TIMEOUT_S):
            job.ask(["trace", str(path), TRACED_STEPS])
        return traces.anonymised(json.loads(path.read_text(encoding="utf-8", errors="replace")))
    finally:
        path.unlink(missing_ok=True)


def _demand(case: Case, model: Model, job: Child, steps_per_s: float, keep: bool) -> float | None:
    """Traces the job and ends it, since a process stays slower once it has been profiled."""
    part = "trace" if keep else f"trace of {model.name}"
    try:
        trace = _trace(case, job)
    except (ChildError, OSError, ValueError) as error:
        case.record(Verdict.UNPROVEN, str(error), part)
        return None
    finally:
        job.end()
    if not (kernel_time_s := traces.kernel_time_s(trace)):
        case.record(Verdict.UNPROVEN, "the profiler saw no kernels; is CUPTI installed?", part)
        return None
    demand = min(1.0, kernel_time_s / TRACED_STEPS * steps_per_s)
    if keep:
        report_path = case.session.report_path
        path = report_path.with_name(f"{report_path.stem}-{model.name}.json.gz")
        traces.write(trace, path)
        found = f"{path.name}, {math.ceil(path.stat().st_size / 1024)} KiB"
        case.record(Verdict.MEASURED, f"{found}; its kernels take {demand:.3f} of the GPU", part)
    return demand


def _warm_up(job: Child, baseline: Baseline, fraction: float) -> float:
    with job.within(baseline.warm_up_s / (promises.SHARE_KEPT * fraction) + WARM_UP_SLACK_S):
        return float(job.ask(["warm_up"]))


def _with_a_share(case: Case, model: Model, job: Child, baseline: Baseline) -> None:
    _warm_up(job, baseline, SHARE)
    (alone,) = speeds.steps_per_s(case, [job])
    promises.judge_alone(case, alone / baseline.steps_per_s)
    hog = speeds.start_hog(case, case.tenant(compute=HOG_SHARE))
    (together,), hog_together = speeds.beside_hog(case, [job], hog)
    speed, hog_speed = together / baseline.steps_per_s, hog_together / baseline.hog_demand
    outcomes = [
        Outcome("beside a hog", SHARE, speed, baseline.speed_beside_hog, baseline.demand),
        Outcome("the hog", HOG_SHARE, hog_speed, baseline.hog_speed, baseline.hog_demand),
    ]
    promises.judge_sharing(case, outcomes)
    case.judge(*is_quiet(job), "quiet with a share")


def _under_a_limit(case: Case, job: Child, baseline: Baseline) -> None:
    warm_up_s = _warm_up(job, baseline, LIMIT)
    timeouts = job.stderr().count(AUTOTUNER_TIMEOUT)
    found = f"{warm_up_s:.1f} s; no shim: {baseline.warm_up_s:.1f} s"
    if timeouts or baseline.autotuner_timeouts:
        found += (
            f"; the autotuner timed out {timeouts} times; no shim: {baseline.autotuner_timeouts}"
        )
    case.judge(True, found, "warms up under a limit")
    (steps_per_s,) = speeds.steps_per_s(case, [job])
    promises.judge_limit(case, LIMIT, steps_per_s / baseline.steps_per_s, baseline.demand)
    case.judge(*is_quiet(job), "quiet under a limit")


def _warm_up_in_turn(jobs: Sequence[Child]) -> None:
    """An autotuner that had neighbours would choose other kernels each time."""
    for job in jobs:
        job.ask(["warm_up"])


def _check_trio(trio: Trio, case: Case) -> None:
    bare = [case.start_job(model.job) for model in trio]
    tenants = [
        case.start_job(model.job, env=case.tenant(compute=share))
        for model, share in zip(trio, SHARES, strict=True)
    ]
    _await_imports(tenants)
    try:
        _warm_up_in_turn(bare)
        alone = [speeds.steps_per_s(case, [job])[0] for job in bare]
        with_no_shim = speeds.steps_per_s(case, bare)
    except ChildError as error:
        case.record(Verdict.UNPROVEN, f"fails with no shim: {error}")
        return
    demands = [_demand(case, *member, keep=False) for member in zip(trio, bare, alone, strict=True)]
    _warm_up_in_turn(tenants)
    together = speeds.steps_per_s(case, tenants)
    outcomes = [
        Outcome(
            model.name, SHARES[i], together[i] / alone[i], with_no_shim[i] / alone[i], demands[i]
        )
        for i, model in enumerate(trio)
    ]
    promises.judge_sharing(case, outcomes)
