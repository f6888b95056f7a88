"""Checks gpufrac on this machine's GPU, within 8 minutes, and writes one Markdown report.

It changes none of the card's settings, and expects to have the card to itself. The exit status is
1 if a case failed, and 2 if nothing could be checked.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import bench, daemon, frameworks, memory, operating, product
from .card import Card
from .product import Product, SetupError
from .report import Report, Result, Verdict
from .session import MIB, Session

# No case runs past the first. The second ends the run even if this process is stuck in the driver.
CASES_END_S = 450
WATCHDOG_S = 470
# With fewer, work in the background would disturb the measurements.
SPARE_CORES = 8

# The benchmark comes last, because it can stop after any row when time runs out.
SECTIONS: dict[str, Callable[[Session], None]] = {
    "timings": bench.timings,
    "demo": operating.demo,
    "memory": memory.quotas,
    "nvidia-smi": memory.nvidia_smi,
    "doctor": operating.doctor,
    "advise": operating.advise,
    "daemon": daemon.check,
    "profile": operating.profile,
    "hardware": operating.hardware,
    **{name: partial(frameworks.check, it) for name, it in frameworks.BY_SECTION.items()},
    "bench": bench.check,
}


def _sections(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in SECTIONS]:
        raise argparse.ArgumentTypeError(
            f"no section {unknown[0]!r}; there are {', '.join(SECTIONS)}"
        )
    return names


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("--report", type=Path, default="gpu-check.md", metavar="FILE", help="default: %(default)s")
    add("--only", type=_sections, metavar="SECTION,...", help=f"some of: {', '.join(SECTIONS)}")
    add("--rows", metavar="NAME,...", help="only these rows of `gpufrac bench`")
    add("--simulate", action="store_true", help="run what can run on the simulated GPU")
    add("--built", type=Path, metavar="DIR", help="use this target/release, and don't run cargo")
    add("--pack", type=Path, metavar="FILE.tar.gz", help="write a prebuilt bundle, and run nothing")
    return parser.parse_args()


def main() -> int:
    began, arguments = time.monotonic(), _arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        built = product.find(arguments.built)
        if arguments.pack:
            product.pack(built, arguments.pack)
            print(f"{arguments.pack}: {arguments.pack.stat().st_size / MIB:.1f} MiB")
            print("Unpack it on the machine with the GPU, and run gpu-check/gpu-check.")
            return 0
        # A path that can't be written should cost no run.
        arguments.report.open("a").close()
        with tempfile.TemporaryDirectory(prefix="gpu-check-", dir="/dev/shm") as scratch:
            return _check(arguments, built, Path(scratch), began)
    except (SetupError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _open_card(built: Product, simulated: bool, scratch: Path) -> tuple[Card, dict[str, str]]:
    """The card, and the environment of a process that uses it with no shim."""
    # A shim that the caller preloads reads these at our first NVML call.
    for name in [name for name in os.environ if name.startswith(("GPUFRAC_", "LD_PRELOAD"))]:
        del os.environ[name]
    if not simulated:
        card = Card("libnvidia-ml.so.1")
        return card, {**os.environ, "CUDA_VISIBLE_DEVICES": card.uuid}
    driver = scratch / "driver"
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(GPUFRAC_SIM_DIR=str(driver), LD_LIBRARY_PATH=str(driver))
    command: list[str | Path] = [
        built.gpufrac,
        "run",
        "--simulate",
        "--fraction",
        "1",
        "--",
        "true",
    ]
    made = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if made.returncode != 0:
        raise SetupError(f"no simulated GPU: {made.stderr.strip()}")
    return Card(str(driver / "libnvidia-ml.so.1")), dict(os.environ)


def _check(arguments: argparse.Namespace, built: Product, scratch: Path, began: float) -> int:
    report = Report()
    sessions: list[Session] = []

    def publish() -> None:
        report.heading += f" Took {time.monotonic() - began:.0f} s."
        arguments.report.write_text(report.markdown(), encoding="utf-8")
        print(f"\n{report.summary()}\nThe report is in {arguments.report}", flush=True)

    def give_up() -> None:
        try:
            for session in sessions:
                for child in session.children + session.background:
                    child.signal(signal.SIGKILL)
            report.add(Result("gpu-check", "the run", Verdict.FAILED, "stuck, and was ended"))
            publish()
        finally:
            os._exit(1)

    watchdog = threading.Timer(began + WATCHDOG_S - time.monotonic(), give_up)
    watchdog.daemon = True
    watchdog.start()

    card, env = _open_card(built, arguments.simulate, scratch)
    report.heading = (
        f"{'SIMULATED' if arguments.simulate else 'Real'} GPU: {card.name}, driver {card.driver}, "
        f"{os.cpu_count()} cores, Python {platform.python_version()}, {time.strftime('%Y-%m-%d')}."
    )
    print(report.heading, flush=True)
    deadline = began + CASES_END_S
    session = Session(
        built, card, arguments.simulate, env, scratch, deadline, report, arguments.rows
    )
    sessions.append(session)
    # On a real GPU the frameworks cover all that their stand-in would.
    wanted = arguments.only or [name for name in SECTIONS if arguments.simulate or name != "ctypes"]
    try:
        for name, framework in frameworks.BY_SECTION.items():
            if name in wanted and (os.cpu_count() or 1) >= SPARE_CORES:
                frameworks.import_ahead(framework, session)
        for session.section in (name for name in SECTIONS if name in wanted):
            print(f"== {session.section}, at {time.monotonic() - began:.0f} s", flush=True)
            SECTIONS[session.section](session)
    except KeyboardInterrupt:
        session.record("the rest", Verdict.UNPROVEN, "interrupted")
        raise
    finally:
        for child in session.background:
            child.end()
        watchdog.cancel()
        publish()
    return int(report.has_failures())
