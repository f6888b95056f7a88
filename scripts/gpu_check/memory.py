"""Quotas, judged from outside by what the card loses."""

import shutil
from functools import partial
from pathlib import Path

from .child import Child
from .report import Verdict
from .session import GIB, MIB, Case, Session
from .steps import is_granted

QUOTA_BYTES = 4 * GIB
# Awkward for each kind of rounding: a little over whole pages, and a third of one.
SIZES_BYTES = (64 * MIB + 1, 3 * MIB + 1, 700_000)
# The refused request may have needed this much more than it asked for, as a pool rounds it.
ROUNDING_BYTES = 64 * MIB
OUT_OF_MEMORY = 2


def quotas(session: Session) -> None:
    runs: list[tuple[Path, str]] = []

    def list_paths(case: Case) -> None:
        program = session.product.fill_quota(session.scratch)
        runs.extend((program, path) for path in case.start(program).finish().split())

    session.run("list of paths", 30, list_paths)
    for program, path in runs:
        session.run(f"fill by {path}", 20, partial(_fill, program, path))
    session.run("kill -9", 20, _kill)


def _fill(program: Path, path: str, case: Case) -> None:
    lost_bytes = case.session.card.gauge()
    filler = case.start(program, path, *map(str, SIZES_BYTES), env=case.tenant(memory=QUOTA_BYTES))
    said = filler.line()
    used_bytes = lost_bytes()
    filler.finish()
    figures = {name: int(value) for name, value in (word.split("=") for word in said.split())}
    lowest_bytes = QUOTA_BYTES - figures["refused"] - ROUNDING_BYTES
    holds = figures["status"] == OUT_OF_MEMORY and lowest_bytes <= used_bytes <= QUOTA_BYTES
    case.judge(holds, f"the card lost {used_bytes / MIB:.1f} of {QUOTA_BYTES // MIB} MiB; {said}")


def _load(case: Case, tenant: str) -> Child:
    load = case.start(case.gpufrac, "load", env=case.tenant(memory=QUOTA_BYTES, tenant=tenant))
    load.reply()
    return load


def _kill(case: Case) -> None:
    victim, sibling = _load(case, "family"), _load(case, "family")
    granted = [is_granted(victim, 2 * GIB), is_granted(sibling, 2 * GIB)]
    victim.kill_unreaped()
    granted.append(is_granted(sibling, 2 * GIB))
    first, before, after = ("granted" if answer else "refused" for answer in granted)
    found = f"2 GiB was {first}; a sibling's was {before} before the kill, and {after} after it"
    case.judge(granted == [True, False, True], found)


def nvidia_smi(session: Session) -> None:
    def look(case: Case) -> None:
        program = shutil.which("nvidia-smi")
        if session.simulated or program is None:
            case.record(
                Verdict.UNPROVEN, "needs a real GPU" if session.simulated else "not installed"
            )
            return
        held = [
            is_granted(_load(case, "watched"), GIB),
            is_granted(_load(case, "other"), 2 * GIB),
        ]
        env = case.tenant(memory=QUOTA_BYTES, tenant="watched")
        query = ["--query-gpu=memory.total,memory.used", "--format=csv,noheader,nounits"]
        answer = case.start(program, "-i", session.card.uuid, *query, env=env).finish()
        total_mib, used_mib = map(int, answer.split(","))
        holds = all(held) and total_mib * MIB == QUOTA_BYTES and GIB < used_mib * MIB < 2 * GIB
        case.judge(
            holds, f"{used_mib} of {total_mib} MiB, for 1 GiB and a context in a 4 GiB quota"
        )
        case.detail("output", case.start(program, env=env).finish())

    session.run("inside a tenant", 20, look)
