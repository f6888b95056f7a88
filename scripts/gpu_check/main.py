"""Checks gpufrac on this machine's GPU, and writes one Markdown report.

Each section can be run apart, and ends within 8 minutes. The check changes none of the card's
settings, and expects to have the card to itself. The exit status is 1 if a case failed, and 2 if
nothing could be checked.
"""

import argparse
import contextlib
import math
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from . import product
from .card import Card
from .child import Child
from .product import Product, SetupError
from .report import Report, Result, Verdict
from .sections import SECTIONS
from .session import MIB, Session

# This long after a section's budget, the run is ended even if this process is stuck in the driver.
WATCHDOG_GRACE_S = 20
OPEN_CARD_S = 60
# With fewer, work in the background would disturb the measurements.
SPARE_CORES = 8


def _sections(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in SECTIONS]:
        raise argparse.ArgumentTypeError(
            f"no section {unknown[0]!r}; there are {', '.join(SECTIONS)}"
        )
    return names


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return number


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("--report", type=Path, default="gpu-check.md", metavar="FILE", help="default: %(default)s")
    add("--list", action="store_true", help="list the sections and their budgets, and run nothing")
    add("--only", type=_sections, metavar="SECTION,...", help="only these sections")
    add("--minutes", type=_positive, default=math.inf, help="a budget for the whole run")
    window = "the length of each measurement of a model or of copies; default: %(default)s"
    add("--seconds", type=_positive, default=5, help=window)
    add("--rows", metavar="NAME,...", help="only these rows of `gpufrac bench`")
    add("--simulate", action="store_true", help="run what can run on the simulated GPU")
    add("--built", type=Path, metavar="DIR", help="use this target/release, and don't run cargo")
    add("--pack", type=Path, metavar="FILE.tar.gz", help="write a prebuilt bundle, and run nothing")
    return parser.parse_args()


def main() -> int:
    began, arguments = time.monotonic(), _arguments()
    if arguments.list:
        for name, section in SECTIONS.items():
            print(f"{name:12}{section.budget_s:4} s  {section.about}")
        return 0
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
    for name in ("GPUFRAC_SIM_DIR", "GPUFRAC_SYSROOT", "LD_LIBRARY_PATH"):
        os.environ[name] = str(driver)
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


def _import_ahead(wanted: list[str], session: Session) -> None:
    """A first import from a cold disk can take a minute, which earlier sections can hide."""
    if session.simulated or (os.cpu_count() or 1) < SPARE_CORES:
        return
    for package in {package for name in wanted[1:] for package in SECTIONS[name].packages}:
        command = [sys.executable, "-c", f"import {package}"]
        session.background.append(Child(command, session.env, session.scratch, session.deadline))


def _check(arguments: argparse.Namespace, built: Product, scratch: Path, began: float) -> int:
    report = Report()
    sessions: list[Session] = []

    def save() -> None:
        report.took_s = time.monotonic() - began
        arguments.report.write_text(report.markdown(), encoding="utf-8")

    def publish() -> None:
        save()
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

    @contextlib.contextmanager
    def budget(budget_s: float) -> Iterator[float]:
        """Gives the deadline, and ends the run if the body is stuck beyond it."""
        now = time.monotonic()
        deadline = min(now + budget_s, began + arguments.minutes * 60)
        watchdog = threading.Timer(max(0, deadline - now) + WATCHDOG_GRACE_S, give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            yield deadline
        finally:
            watchdog.cancel()

    with budget(OPEN_CARD_S):
        card, env = _open_card(built, arguments.simulate, scratch)
    report.heading = (
        f"{'SIMULATED' if arguments.simulate else 'Real'} GPU: {card.name}, driver {card.driver}, "
        f"{os.cpu_count()} cores, Python {platform.python_version()}, {time.strftime('%Y-%m-%d')}."
    )
    print(report.heading, flush=True)
    session = Session(
        product=built,
        card=card,
        simulated=arguments.simulate,
        env=env,
        scratch=scratch,
        report=report,
        report_path=arguments.report,
        rows=arguments.rows,
        window_s=arguments.seconds,
    )
    sessions.append(session)
    usual = [name for name, it in SECTIONS.items() if arguments.simulate or not it.is_stand_in]
    wanted = [name for name in SECTIONS if name in (arguments.only or usual)]
    try:
        _import_ahead(wanted, session)
        for session.section in wanted:
            print(f"== {session.section}, at {time.monotonic() - began:.0f} s", flush=True)
            section = SECTIONS[session.section]
            with budget(section.budget_s) as session.deadline:
                section.run(session)
            # A run that is killed outright still leaves what it had found.
            save()
    except KeyboardInterrupt:
        session.record("the rest", Verdict.UNPROVEN, "interrupted")
        raise
    finally:
        for child in session.background:
            child.end()
        publish()
    return int(report.has_failures())
