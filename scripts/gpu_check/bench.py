"""The sections that run `gpufrac bench`."""

import json
import signal
import threading
import time
from functools import partial
from typing import Any

from .report import Verdict
from .session import Case, Session

# These also run with no shim, to show what the shim changes. Other rows do only if they need to.
COMPARED_ROWS = ("shares-unlike", "synchronous", "bound-hog", "latency-high")
# `gpufrac bench` is interrupted this long before its time is up, and prints the rows it has.
WIND_DOWN_S = 4
VERDICTS = {"met": Verdict.PASSED, "measured": Verdict.MEASURED}


def timings(session: Session) -> None:
    def measure(case: Case) -> None:
        command = case.start(case.gpufrac, "bench", "--timings", "--json", *session.simulate_flag)
        output = json.loads(command.finish())
        if not session.simulated and output["gpu"] is None:
            case.judge(False, command.stderr())
            return
        for reading in output["timings"]:
            if reading["value"] is None:
                session.record(reading["name"], Verdict.UNPROVEN, str(reading["error"]))
            else:
                found = f"{reading['value']:.2f} {reading['unit']}"
                session.record(reading["name"], Verdict.MEASURED, found)

    session.run("the driver's figures", 30, measure)


def check(session: Session) -> None:
    names: list[str] = []

    def list_rows(case: Case) -> None:
        only = ["--only", session.rows] if session.rows else []
        rows = json.loads(case.start(case.gpufrac, "bench", "--list", "--json", *only).finish())
        is_wanted = session.simulated or session.rows
        names.extend(row["name"] for row in rows if is_wanted or not row["needs_simulator"])

    session.run("list of rows", 10, list_rows)
    if compared := [name for name in names if name in COMPARED_ROWS]:
        session.run("rows beside no shim", 60, partial(_run_rows, compared, "2", []))
    if others := [name for name in names if name not in COMPARED_ROWS]:
        session.run("other rows", 240, partial(_run_rows, others, "1.5", ["--skip-baseline"]))


def _run_rows(names: list[str], seconds: str, flags: list[str], case: Case) -> None:
    session = case.session
    flags = [*flags, *session.simulate_flag, "--only", ",".join(names)]
    command = case.start(case.gpufrac, "bench", "--json", "--seconds", seconds, *flags)
    left_s = case.deadline - time.monotonic() - WIND_DOWN_S
    interrupter = threading.Timer(left_s, command.signal, [signal.SIGINT])
    interrupter.start()
    try:
        command.wait()
    finally:
        interrupter.cancel()
    rows = {row["name"]: row for row in json.loads(command.rest() or command.finish())["rows"]}
    for name, row in rows.items():
        ours = row["results"][-1]
        verdict = VERDICTS.get(ours["verdict"], Verdict.FAILED)
        found = [_describe(ours), *(f"no shim: {_describe(cell)}" for cell in row["results"][:-1])]
        if row["simulated"] and not session.simulated:
            verdict, found = Verdict.UNPROVEN, ["ran only on the simulator", *found]
        session.record(name, verdict, "; ".join(found))
        case.detail(f"stderr in {name}", "\n".join(ours["stderr"]))
    if unfinished := [name for name in names if name not in rows]:
        case.record(Verdict.UNPROVEN, f"no time was left for {', '.join(unfinished)}")


def _describe(cell: Any) -> str:
    if cell["error"]:
        return str(cell["error"])
    figures = []
    for figure in cell["figures"]:
        signs = {"at_least": "≥", "at_most": "≤"}
        bounds = [
            f"{sign} {figure[key]:g}" for key, sign in signs.items() if figure[key] is not None
        ]
        value = "unknown" if figure["value"] is None else f"{figure['value']:.3f}"
        figures.append(f"{figure['name']} {value}" + (f" ({', '.join(bounds)})" if bounds else ""))
    if cell["shares"]:
        figures.append("shares " + " / ".join(f"{share:.3f}" for share in cell["shares"]))
    return ", ".join(figures)
