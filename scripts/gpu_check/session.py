"""Runs cases so that none can hang, outlive its turn or stop the others."""

import contextlib
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .card import Card
from .child import Child, ChildError
from .product import Product, SetupError
from .report import Report, Result, Verdict

MIB = 1 << 20
GIB = 1 << 30
# A case that would have less is not started.
MIN_CASE_S = 5


@dataclass
class Session:
    product: Product
    card: Card
    simulated: bool
    # For a process with no shim.
    env: Mapping[str, str]
    scratch: Path
    report: Report
    # Traces are kept beside it.
    report_path: Path
    # The benchmark's rows, if the user chose some.
    rows: str | None
    # The length of each measurement of a model or of copies.
    window_s: float
    # The current section, and when its budget ends.
    section: str = ""
    deadline: float = 0.0
    # Those of the current case, and those that may last as long as the run.
    children: list[Child] = field(default_factory=list)
    background: list[Child] = field(default_factory=list)
    # Those that may be checkpointed and would not exit. They are left alone.
    stranded: list[Child] = field(default_factory=list)

    @property
    def simulate_flag(self) -> list[str]:
        return ["--simulate"] if self.simulated else []

    def record(self, name: str, verdict: Verdict, found: str) -> None:
        self.report.add(Result(self.section, name, verdict, found))

    def run(self, name: str, timeout_s: float, body: Callable[["Case"], object]) -> None:
        now = time.monotonic()
        if self.deadline - now < MIN_CASE_S:
            self.record(name, Verdict.UNPROVEN, "no time was left")
            return
        case = Case(self, name, min(now + timeout_s, self.deadline))
        try:
            with case.surviving():
                body(case)
        finally:
            while self.children:
                child = self.children[-1]
                child.end()
                case.detail(f"stderr of {child.title}", child.stderr())
                self.children.pop()


class Case:
    """Its tenants have a table of their own, and its processes end with it."""

    def __init__(self, session: Session, name: str, deadline: float) -> None:
        self.session, self.name, self.deadline = session, name, deadline
        self.gpufrac = session.product.gpufrac
        self.table = {"GPUFRAC_DIR": str(Path(tempfile.mkdtemp(dir=session.scratch)) / "table")}

    @contextlib.contextmanager
    def surviving(self, part: str = "") -> Iterator[None]:
        """Records whatever goes wrong inside, and carries on."""
        try:
            yield
        except (ChildError, SetupError, OSError) as error:
            # A case that was cut short by its section's budget has shown nothing.
            cut_short = time.monotonic() >= self.session.deadline
            self.record(Verdict.UNPROVEN if cut_short else Verdict.FAILED, str(error), part)
        except Exception as error:  # noqa: BLE001 - a fault in one check must not stop the rest
            self.record(Verdict.FAILED, f"the check itself failed: {error!r}", part)
            self.detail("traceback", traceback.format_exc())

    def tenant(self, **settings: object) -> dict[str, str]:
        """The variables that put a process under the shim, from settings such as memory="4GiB"."""
        variables = {f"GPUFRAC_{name.upper()}": str(value) for name, value in settings.items()}
        shim = str(self.session.product.shim)
        return {**variables, "LD_PRELOAD": shim, **self.table}

    def start(self, *command: str | Path, env: Mapping[str, str] | None = None) -> Child:
        session = self.session
        child = Child(command, {**session.env, **(env or {})}, session.scratch, self.deadline)
        session.children.append(child)
        return child

    def start_job(self, job: str, *arguments: str, env: Mapping[str, str] | None = None) -> Child:
        """It imports its framework at once, but leaves the GPU alone until it is asked to work."""
        return self.start(sys.executable, "-m", f"gpu_check.jobs.{job}", *arguments, env=env)

    def record(self, verdict: Verdict, found: str, part: str = "") -> None:
        self.session.record(f"{self.name}, {part}" if part else self.name, verdict, found)

    def judge(self, holds: bool, found: str, part: str = "") -> None:
        self.record(Verdict.PASSED if holds else Verdict.FAILED, found, part)

    def detail(self, title: str, text: str) -> None:
        if text.strip():
            detail = (self.session.section, f"{self.name}, {title}", text)
            self.session.report.details.append(detail)
