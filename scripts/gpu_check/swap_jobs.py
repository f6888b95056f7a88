"""Jobs that may be checkpointed. Killing one could hang the host, so they are never signalled."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .child import Child, ChildError, OutOfTimeError
from .report import Verdict
from .session import MIB, Case
from .steps import command

# For bringing a job back and letting it exit, after its case has ended.
RESCUE_S = 45
# A call that takes this long, beyond three times its swap-out, has hung.
HANG_S = 8
# Long enough for a background thread to bring a process back, if it is going to.
SETTLE_S = 0.3
# Less than any context takes.
LEFTOVER_BYTES = 64 * MIB


@contextlib.contextmanager
def unkilled(case: Case, child: Child, rescue: Callable[[], object]) -> Iterator[None]:
    """Afterwards it exits by itself, or is left running and named in the report."""
    session = case.session
    session.children.remove(child)
    try:
        yield
    finally:
        child.deadline = case.deadline = min(time.monotonic() + RESCUE_S, session.deadline)
        try:
            if not child.has_ended():
                rescue()
            child.wait()
            session.children.append(child)
        except OutOfTimeError:
            session.stranded.append(child)
            found = f"process {child.pid} didn't exit, and was left running: it may be checkpointed"
            case.record(Verdict.FAILED, found, "exit")
            case.detail(f"stderr of {child.title}", child.stderr())


class Swappable:
    """A job that is a swappable tenant. Nothing else may take or free memory on the card."""

    def __init__(self, case: Case, name: str, job: Child) -> None:
        self.case, self.name, self.job = case, name, job
        self.on_card_bytes = case.session.card.gauge()
        self._hang_s = float(HANG_S)

    def is_out(self) -> bool:
        return self.on_card_bytes() < LEFTOVER_BYTES

    def swap_out(self) -> None:
        _, text = command(self.case, "swap-out", self.name, "--json", "--timeout", "30s")
        if not text:
            raise ChildError("gpufrac swap-out failed; see its stderr")
        report = json.loads(text)
        if not report["is_done"]:
            why = ", ".join(it["obstacle"] or it["outcome"] for it in report["processes"])
            raise ChildError(f"it stayed resident: {why}")
        self._hang_s = HANG_S + 3 * report["seconds"]
        time.sleep(SETTLE_S)
        if not self.is_out():
            held_mib = self.on_card_bytes() // MIB
            raise ChildError(f"it didn't stay swapped out: it has {held_mib} MiB on the card")

    def swap_in(self) -> None:
        # The shim checks for room.
        command(self.case, "swap-in", self.name, "--timeout", f"{RESCUE_S - 5}s")

    def ask_while_out(self, *request: object) -> Any:
        """A call that misses the gate blocks in the driver, and nothing asks for its memory back."""
        self.swap_out()
        try:
            with self.job.within(self._hang_s):
                return self.job.ask(request)
        except OutOfTimeError:
            where = "swapped out" if self.is_out() else "back on the card"
        self.swap_in()
        found = f"it hung for {self._hang_s:.0f} s, {where}; after gpufrac swap-in, it"
        try:
            with self.job.within(self._hang_s):
                self.job.reply()
        except OutOfTimeError:
            raise ChildError(f"{found} still gave no answer") from None
        raise HungError(f"{found} answered")


class HungError(ChildError):
    """The job hung, and has been rescued. It can go on."""


@contextlib.contextmanager
def swappable(
    case: Case, name: str, job: str, env: Mapping[str, str] | None = None, **settings: object
) -> Iterator[Swappable]:
    variables = {**(env or {}), **case.tenant(swap="on", tenant=name, **settings)}
    tenant = Swappable(case, name, case.start_job(job, env=variables))
    with unkilled(case, tenant.job, tenant.swap_in):
        yield tenant
