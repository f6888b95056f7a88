"""The commands that someone who runs a machine uses. None changes the card's settings."""

import json
import time
from functools import partial

from .report import Verdict
from .session import GIB, MIB, Case, Session
from .steps import command, is_granted, output, share

# The most that a context is known to cost.
CONTEXT_BYTES = 700 * MIB
ADVISED_S = 2
ADVISED_SHAPE = {
    "length": {"fixed": {"ns": 5_000_000}},
    "grid": 1,
    "wait": {"each": "stream"},
    "rest": {"sleep": {"ns": 15_000_000}},
}


def demo(session: Session) -> None:
    def play(case: Case) -> None:
        began = time.monotonic()
        output = case.start(case.gpufrac, "demo", *session.simulate_flag).finish()
        case.detail("output", output)
        received = [line.strip() for line in output.splitlines() if "received:" in line]
        found = "; ".join([f"took {time.monotonic() - began:.0f} s", *received])
        case.judge(("SIMULATED" in output) == session.simulated, found)

    session.run("gpufrac demo", 40, play)


def doctor(session: Session) -> None:
    def examine(case: Case) -> None:
        _, text = command(case, "doctor", "--json")
        for check in json.loads(text)["checks"]:
            found = "; ".join(filter(None, [check["found"], check["advice"]]))
            verdicts = {"ok": Verdict.PASSED, "failed": Verdict.FAILED}
            case.record(verdicts.get(check["verdict"], Verdict.UNPROVEN), found, check["name"])

    session.run("gpufrac doctor", 20, examine)


def advise(session: Session) -> None:
    def size(case: Case) -> None:
        job: list[str] = [str(case.gpufrac), "load", json.dumps(ADVISED_SHAPE)]
        # With --json the job answers on stderr, so its requests go through a shell.
        fill = json.dumps({"fill": {"block_bytes": 2 * GIB, "max_blocks": 1}})
        requests = f"""printf '%s\\n' '{fill}' '"free"' '"go"'"""
        # Its first line says that it has its context, however long that took.
        script = f"""mkfifo "$0"; ({requests}; read -r _; sleep {ADVISED_S}; echo '"progress"'; """
        script += """exec >&-; cat >&2) <"$0" | "$@" >"$0" """
        fifo = str(session.scratch / "advised")
        advice = json.loads(output(case, "advise", "--json", "--", "sh", "-c", script, fifo, *job))
        (gpu,) = advice["gpus"]
        holds = 2 * GIB < gpu["peak_bytes"] < 2 * GIB + CONTEXT_BYTES
        found = f"{gpu['peak_bytes'] / MIB:.0f} MiB, for a context and a brief 2048 MiB"
        case.judge(holds, found, "peak")
        progress = [
            line for line in session.children[-1].stderr().splitlines() if "work_ns" in line
        ]
        work_s = json.loads(progress[-1])["Ok"]["work_ns"] / 1e9
        found = f"{gpu['gpu_seconds']:.3f} s, where the kernels counted {work_s:.3f} s"
        case.judge(abs(gpu["gpu_seconds"] - work_s) < 0.2 * work_s, found, "GPU time")
        found = f"fraction {advice['recommended']['fraction']}, profile {advice['profile']}"
        case.judge(advice["should_share"] and not advice["preallocates"], found, "advice")

    session.run("gpufrac advise", 15, size)


def profile(session: Session) -> None:
    def hold(case: Case) -> None:
        words = ["run", "--profile", "H100-80:1g.10gb", "--"]
        load = case.start(case.gpufrac, *words, case.gpufrac, "load", env=case.table)
        total_bytes = load.reply()["memory"]["total_bytes"]
        granted = [is_granted(load, 8 * GIB), is_granted(load, 2 * GIB)]
        found = f"sees {total_bytes // MIB} MiB; 8 GiB and 2 more were granted: {granted}"
        case.judge(total_bytes == 9984 * MIB and granted == [True, False], found, "memory")
        received = share(load)
        found = f"{received:.3f}, for 16 of 132 multiprocessors"
        case.judge(abs(received - 16 / 132) < 0.03, found, "time")

    def name(case: Case) -> None:
        load = case.start(case.gpufrac, "load", env=case.tenant(profile="1g.10gb"))
        total_bytes = load.reply()["memory"]["total_bytes"]
        case.judge(9 * GIB < total_bytes <= 10 * GIB, f"sees {total_bytes // MIB} MiB")

    session.run("H100-80:1g.10gb", 15, hold)
    session.run("this card's 1g.10gb", 10, name)


def hardware(session: Session) -> None:
    def show(words: list[str], case: Case) -> None:
        text = output(case, *words)
        json.loads(output(case, *words, "--json"))
        case.judge(bool(text.strip()), f"lines printed: {len(text.splitlines())}")

    # With no further argument, these only read.
    for words in (["mig", "list"], ["mig", "profiles"], ["power"]):
        session.run(f"gpufrac {' '.join(words)}", 10, partial(show, words))
