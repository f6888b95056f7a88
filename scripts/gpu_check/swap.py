"""Swapping, from the driver's own round trip up to two tenants that don't fit together."""

import importlib.util
import math
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import host
from .child import Child, ChildError
from .frameworks import CTYPES, CUPY, JAX, PYTORCH, RESULT_TOLERANCE, Framework, Variant
from .report import Verdict
from .session import GIB, MIB, Case, Session
from .swap_jobs import HANG_S, LEFTOVER_BYTES, RESCUE_S, HungError, swappable, unkilled

FRAMEWORKS = (PYTORCH, JAX, CUPY)
PACKAGES = tuple(framework.package for framework in FRAMEWORKS)
# Each step of these gives the same result as the last.
WORKLOADS = ("matmul", "graph")
FRAMEWORK_QUOTA_BYTES = 4 * GIB
# The CUDA version of driver 570.
FIRST_VERSION = 12080
NOT_SUPPORTED = "returned 801"
NOBODY = 65534

SMALL_BYTES = 128 * MIB
TIMED_GIB = (1, 8, 32)
TURNS_GIB = 50
MIN_TURNS_GIB = 2
# The simulator has no faster swaps to offer here, so it gets smaller ones.
SIMULATED_GIB = 2
# What the host keeps for itself, and what a process is allowed beyond its block.
HOST_MARGIN_BYTES = 2 * GIB
CONTEXT_BYTES = GIB
RESTORE_MARGIN_BYTES = 256 * MIB
# A case's time, and what each GiB adds. A swap out and in should take 0.6 s a GiB.
CASE_S = 30
FRAMEWORK_S = 90
TIMED_S_PER_GIB = 1.5
TURNS_S_PER_GIB = 2.5


def check(session: Session) -> None:
    passed: list[bool] = []
    is_root = os.geteuid() == 0
    name = f"round trip as {'root' if is_root else 'a plain user'}"
    _run(session, name, CASE_S, lambda case: passed.append(_first_trip(None, case)))
    if not any(passed):
        session.record("the rest", Verdict.UNPROVEN, "skipped, since no round trip has worked")
        return
    if is_root:
        _run(session, "round trip as a plain user", CASE_S, partial(_first_trip, NOBODY))
    else:
        session.record("round trip as root", Verdict.UNPROVEN, "needs root")

    for gib in sorted({min(gib, _largest_gib(session, 0.8, 1)) for gib in TIMED_GIB} - {0}):
        _run(session, f"{gib} GiB", CASE_S + TIMED_S_PER_GIB * gib, partial(_timed_trip, gib))
    for framework in (*FRAMEWORKS, CTYPES) if session.simulated else FRAMEWORKS:
        _check_framework(framework, session)
    _run(session, "while swapped out", CASE_S + 2 * HANG_S, _while_out)

    affordable_gib = int((_left_s(session) - CASE_S - 1) / TURNS_S_PER_GIB)
    gib = min(TURNS_GIB, _largest_gib(session, 0.65, 2), max(affordable_gib, MIN_TURNS_GIB))
    if gib < MIN_TURNS_GIB:
        session.record(
            "two tenants", Verdict.UNPROVEN, "the card or the host has too little memory"
        )
    else:
        _run(
            session,
            f"two tenants of {gib} GiB",
            CASE_S + TURNS_S_PER_GIB * gib,
            partial(_turns, gib),
        )


def _left_s(session: Session) -> float:
    return session.deadline - time.monotonic() - RESCUE_S


def _run(session: Session, name: str, timeout_s: float, body: Callable[[Case], object]) -> None:
    """A case that was cut short could leave a process checkpointed, so it needs all of its time."""
    if session.stranded:
        session.record(name, Verdict.UNPROVEN, "an earlier process may still be checkpointed")
    elif _left_s(session) < timeout_s:
        session.record(name, Verdict.UNPROVEN, "no time was left")
    else:
        session.run(name, timeout_s, body)


def _largest_gib(session: Session, part_of_card: float, processes: int) -> int:
    """What each of so many processes can hold, if all are in host memory at once."""
    host_bytes = host.free_bytes(Path(session.env.get("GPUFRAC_SYSROOT", "/"))) - HOST_MARGIN_BYTES
    on_host_bytes = host_bytes // processes - CONTEXT_BYTES
    gib = max(0, int(min(part_of_card * session.card.free_bytes(), on_host_bytes) // GIB))
    return min(gib, SIMULATED_GIB) if session.simulated else gib


def _first_trip(user: int | None, case: Case) -> bool:
    job = case.start_job("swap_job")
    if job.ask(["driver_version"]) < FIRST_VERSION:
        found = f"driver {case.session.card.driver} can't checkpoint; that needs 570 or later"
        case.record(Verdict.UNPROVEN, found)
        return False
    lost_bytes = case.session.card.gauge()
    if user is not None:
        try:
            job.ask(["become", user])
            job.ask(["open"])
        except ChildError as error:
            case.record(Verdict.UNPROVEN, f"can't use the GPU as user {user}: {error}")
            return False
    try:
        return _round_trip(case, job, SMALL_BYTES, lost_bytes)
    except ChildError as error:
        if not str(error).endswith(NOT_SUPPORTED):
            raise
        case.record(Verdict.UNPROVEN, f"the driver can't checkpoint here: {error}")
        return False


def _timed_trip(gib: int, case: Case) -> None:
    _round_trip(case, case.start_job("swap_job"), gib * GIB, case.session.card.gauge())


def _round_trip(case: Case, job: Child, size_bytes: int, lost_bytes: Callable[[], int]) -> bool:
    """With no shim, so a failure is the driver's."""
    with unkilled(case, job, rescue=lambda: None):
        written = job.ask(["hold", size_bytes])
        held_bytes = lost_bytes()
        out_s = job.ask(["checkpoint"])
        left_bytes = lost_bytes()
        # The gauge would be short if an earlier process's memory had come back meanwhile.
        needed_bytes = max(held_bytes, size_bytes + CONTEXT_BYTES) + RESTORE_MARGIN_BYTES
        if case.session.card.free_bytes() < needed_bytes:
            case.record(Verdict.UNPROVEN, "not restored, since the card no longer has room")
            return False
        in_s = job.ask(["restore"])
        is_intact = bool(job.ask(["checksum"]) == written)
        found = (
            f"out in {out_s:.2f} s, in again in {in_s:.2f} s, {_data(is_intact)}; on the card: "
            f"{held_bytes // MIB} MiB, then {left_bytes // MIB}, then {lost_bytes() // MIB}"
        )
        holds = is_intact and left_bytes < LEFTOVER_BYTES
        case.judge(holds, found)
        return holds


def _data(is_intact: bool) -> str:
    return "data intact" if is_intact else "data DAMAGED"


def _check_framework(framework: Framework, session: Session) -> None:
    if framework is not CTYPES and session.simulated:
        session.record(framework.package, Verdict.UNPROVEN, "needs a real GPU")
    elif importlib.util.find_spec(framework.package) is None:
        session.record(framework.package, Verdict.UNPROVEN, "not installed")
    else:
        for variant in framework.variants:
            name = f"{framework.package}, {variant.name}"
            _run(session, name, FRAMEWORK_S, partial(_first_calls, framework, variant))


def _first_calls(framework: Framework, variant: Variant, case: Case) -> None:
    """Does the first call after a swap-out reach the gate?"""
    quota_bytes = min(FRAMEWORK_QUOTA_BYTES, case.session.card.free_bytes() // 2 // MIB * MIB)
    with swappable(case, "framework", framework.job, variant.env, memory=quota_bytes) as tenant:

        def workload(name: str, expected: float) -> tuple[bool, str]:
            result = tenant.ask_while_out("repeat", name)
            holds = math.isclose(result, expected, rel_tol=RESULT_TOLERANCE)
            return holds, f"{result:.9g}; before the swap: {expected:.9g}"

        def allocation() -> tuple[bool, str]:
            error = tenant.ask_while_out("fill", 2 * SMALL_BYTES, 1)["error"]
            return error is None, error or "granted"

        names = [name for name in tenant.job.ask(["workloads"]) if name in WORKLOADS]
        calls: dict[str, Callable[[], tuple[bool, str]]] = {
            name: partial(workload, name, tenant.job.ask(["repeat", name])) for name in names
        }
        for name, call in {**calls, "an allocation": allocation}.items():
            _attempt(case, f"woken by {name}", call)


def _attempt(case: Case, part: str, check: Callable[[], tuple[bool, str]]) -> None:
    """Any error but a hang that was rescued ends the case, since the job's state is unknown."""
    try:
        case.judge(*check(), part)
    except HungError as error:
        case.judge(False, str(error), part)


def _while_out(case: Case) -> None:
    with swappable(case, "sleeper", "swap_job", memory=2 * GIB) as tenant:
        job = tenant.job
        written, used_bytes = job.ask(["hold", SMALL_BYTES]), job.ask(["poll"])

        def place() -> str:
            return "it stayed swapped out" if tenant.is_out() else "it was brought back"

        def poll() -> tuple[bool, str]:
            seen_bytes = tenant.ask_while_out("poll")
            found = f"{seen_bytes // MIB} MiB in use, and {used_bytes // MIB} before; {place()}"
            return tenant.is_out() and seen_bytes >= SMALL_BYTES, found

        def fork() -> tuple[bool, str]:
            status = tenant.ask_while_out("fork")
            is_out, found = tenant.is_out(), f"the child's status was {status}; {place()}"
            is_intact = tenant.ask_while_out("checksum") == written
            return status == 0 and is_out and is_intact, f"{found}; {_data(is_intact)}"

        _attempt(case, "NVML and cuMemGetInfo", poll)
        _attempt(case, "fork", fork)
        tenant.swap_out()
        began = time.monotonic()
        with case.surviving("exit"), job.within(HANG_S):
            status = job.wait()
            case.judge(
                status == 0, f"status {status} after {time.monotonic() - began:.1f} s", "exit"
            )


def _turns(gib: int, case: Case) -> None:
    """They answer in turn. Two that were always busy would take ten minutes over one round."""
    size_bytes, free_bytes = gib * GIB, case.session.card.free_bytes()
    if 2 * size_bytes < free_bytes:
        # Both would fit, so a fixed tenant has the rest of the card set aside.
        rest_mib = (free_bytes - size_bytes * 3 // 2 - CONTEXT_BYTES) // MIB
        case.start(case.gpufrac, "load", env=case.tenant(memory=f"{rest_mib}MiB")).reply()
    quota_bytes = size_bytes + CONTEXT_BYTES
    with (
        swappable(case, "first", "swap_job", memory=quota_bytes) as first,
        swappable(case, "second", "swap_job", memory=quota_bytes) as second,
    ):
        written = {tenant: tenant.job.ask(["hold", size_bytes]) for tenant in (first, second)}
        for tenant, checksum in written.items():
            began = time.monotonic()
            is_intact = tenant.job.ask(["checksum"]) == checksum
            took_s, both_bytes = time.monotonic() - began, first.on_card_bytes()
            found = (
                f"answered in {took_s:.1f} s, {_data(is_intact)}; "
                f"the two have {both_bytes // MIB} MiB on the card"
            )
            case.judge(is_intact and both_bytes < 2 * size_bytes, found, f"the {tenant.name}")
