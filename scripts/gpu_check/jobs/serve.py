"""Answers gpu-check's requests, one JSON list a line, for any framework."""

import abc
import gc
import json
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

# Launches some work without waiting, and returns its output.
Step = Callable[[], Any]

STEPS_PER_WAIT = 10


class Job(abc.ABC):
    """Nothing may touch the GPU before the first request."""

    def __init__(self, workloads: Mapping[str, Callable[[], Step]]) -> None:
        self._workloads = workloads
        self._timed_steps: dict[str, Step] = {}
        self._kept_steps: dict[str, Step] = {}
        self._blocks: list[Any] = []

    @abc.abstractmethod
    def total_bytes(self) -> int | None:
        """The card's size, as the framework sees it."""

    @abc.abstractmethod
    def wait(self, output: Any) -> None: ...

    @abc.abstractmethod
    def digest(self, output: Any) -> float:
        """The sum of its absolute values."""

    @abc.abstractmethod
    def allocate(self, size_bytes: int) -> Any:
        """A block that has been written to."""

    @abc.abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool:
        """Whether it is the error that the framework raises when a whole card is full."""

    def workloads(self) -> list[str]:
        return list(self._workloads)

    def result(self, name: str) -> float:
        step = self._workloads[name]()
        for _ in range(3):
            output = step()
        self.wait(output)
        return self.digest(output)

    def repeat(self, name: str) -> float:
        """The result of one step, whose inputs and graph stay on the GPU for the next time."""
        if name not in self._kept_steps:
            self._kept_steps[name] = self._workloads[name]()
        output = self._kept_steps[name]()
        self.wait(output)
        return self.digest(output)

    def steps_per_s(self, name: str, before_s: float, measured_s: float, after_s: float) -> float:
        if name not in self._timed_steps:
            self._timed_steps[name] = self._workloads[name]()
            self.wait(self._timed_steps[name]())
        self._run(name, before_s)
        began = time.monotonic()
        steps = self._run(name, measured_s)
        speed = steps / (time.monotonic() - began)
        self._run(name, after_s)
        return speed

    def _run(self, name: str, length_s: float) -> int:
        step, steps, end = self._timed_steps[name], 0, time.monotonic() + length_s
        while time.monotonic() < end:
            for _ in range(STEPS_PER_WAIT):
                output = step()
            self.wait(output)
            steps += STEPS_PER_WAIT
        return steps

    def fill(self, block_bytes: int, max_blocks: int) -> dict[str, object]:
        self._timed_steps.clear()
        gc.collect()
        try:
            while len(self._blocks) < max_blocks:
                self._blocks.append(self.allocate(block_bytes))
        except Exception as error:
            if not self.is_out_of_memory(error):
                raise
            return {"blocks": len(self._blocks), "error": type(error).__name__}
        return {"blocks": len(self._blocks), "error": None}

    def release(self) -> None:
        self._blocks.clear()
        gc.collect()

    def serve(self) -> None:
        answer_requests(self)


def answer_requests(job: object) -> None:
    """A request is the name of one of the job's methods, and its arguments."""
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            reply = {"Ok": getattr(job, name)(*arguments)}
        except Exception as error:  # noqa: BLE001 - reported, and later requests may still work
            traceback.print_exc()
            reply = {"Err": f"{type(error).__name__}: {error}"[:300]}
        # On a line of its own, whatever a library has left unfinished.
        print(f"\n{json.dumps(reply)}", flush=True)
