"""Child processes that are talked to line by line, and never waited for past a deadline."""

import contextlib
import json
import os
import queue
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .product import SCRIPTS

# A process that is stuck inside the driver may outlive SIGKILL.
KILL_TIMEOUT_S = 5


class ChildError(Exception):
    """It ended early, reported an error, or ran out of time."""


class OutOfTimeError(ChildError):
    """It is still running."""

    def __init__(self) -> None:
        super().__init__("ran out of time")


class Child:
    def __init__(
        self, command: Sequence[str | Path], env: Mapping[str, str], scratch: Path, deadline: float
    ) -> None:
        """`deadline` is on the monotonic clock."""
        self.deadline = deadline
        settings = [f"{name}={value}" for name, value in env.items() if name.startswith("GPUFRAC_")]
        self.title = shlex.join([*settings, *map(str, command)])
        with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as stderr:
            self._stderr = Path(stderr.name)
            self._process = subprocess.Popen(
                command,
                env=env,
                cwd=SCRIPTS,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        self.pid = self._process.pid
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        self._lines: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        with self._stdout:
            for line in self._stdout:
                self._lines.put(line.rstrip("\n"))
        self._lines.put(None)

    def _left_s(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def _next_line(self) -> str | None:
        try:
            line = self._lines.get(timeout=self._left_s())
        except queue.Empty:
            raise OutOfTimeError from None
        if line is None:
            self._lines.put(None)
        return line

    def line(self) -> str:
        if (line := self._next_line()) is None:
            self.wait()
            raise self._ended()
        return line

    def send(self, request: object) -> None:
        # If it has gone, reading its reply says why.
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._stdin, flush=True)

    def reply(self) -> Any:
        """Reads {"Ok": value} or {"Err": why}, passing over whatever else a library prints."""
        while not (line := self.line()).startswith(('{"Ok":', '{"Err":')):
            pass
        reply = json.loads(line)
        if "Err" in reply:
            raise ChildError(reply["Err"])
        return reply["Ok"]

    def ask(self, request: object) -> Any:
        self.send(request)
        return self.reply()

    @contextlib.contextmanager
    def within(self, timeout_s: float) -> Iterator[None]:
        """Brings its deadline forward, so that one hang doesn't use up a whole case's time."""
        deadline = self.deadline
        self.deadline = min(deadline, time.monotonic() + timeout_s)
        try:
            yield
        finally:
            self.deadline = deadline

    def wait(self) -> int:
        """Closes its input and gives its exit status."""
        with contextlib.suppress(BrokenPipeError):
            self._stdin.close()
        try:
            return self._process.wait(self._left_s())
        except subprocess.TimeoutExpired:
            raise OutOfTimeError from None

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def lines(self) -> Iterator[str]:
        """The output that has not been read, as it comes."""
        return iter(self._next_line, None)

    def rest(self) -> str:
        """The output that has not been read, once it has all been written."""
        return "\n".join(self.lines())

    def finish(self) -> str:
        """Expects it to succeed, and gives the rest of its output."""
        if self.wait() != 0:
            raise self._ended()
        return self.rest()

    def _ended(self) -> ChildError:
        last_words = (self.stderr().splitlines() or ["nothing on stderr"])[-1]
        return ChildError(f"ended with status {self._process.returncode}: {last_words}")

    def stderr(self) -> str:
        return self._stderr.read_text(encoding="utf-8", errors="replace")

    def signal(self, number: int) -> None:
        """Sent to its whole group, while its PID can't have been reused."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def kill_unreaped(self) -> None:
        """Returns once it is a zombie."""
        self.signal(signal.SIGKILL)
        while not os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
            if self._left_s() == 0:
                raise ChildError("outlived SIGKILL")
            time.sleep(0.005)

    def end(self) -> None:
        """Asks first, because `gpufrac` has folders to remove."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.signal(number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(KILL_TIMEOUT_S)
