"""What gpu-check asks of a job that repeats one step."""

import abc
import sys
import time
from collections.abc import Callable
from typing import Any

from .serve import answer_requests

# Launches some work and waits for it. The wait is the one that such a program makes anyway.
Step = Callable[[], object]

# Compiling, autotuning and recording a graph each take a step.
WARM_UP_STEPS = 3
# A rehearsal, for a machine with the frameworks and no GPU.
TINY_ON_CPU = "--tiny-on-cpu" in sys.argv


def run_until(step: Step, end: float) -> list[float]:
    """Gives the start, and the end of each step, on the monotonic clock."""
    boundaries = [time.monotonic()]
    while boundaries[-1] < end:
        step()
        boundaries.append(time.monotonic())
    return boundaries


def trace_event(category: str, name: str, start_us: float, length_us: float, **args: Any) -> Any:
    """In the PyTorch profiler's form, for a job that it can't record."""
    place = {"pid": args.get("device", 1), "tid": args.get("stream", 1)}
    when = {"ts": start_us, "dur": length_us}
    return {"ph": "X", "cat": category, "name": name, **place, **when, "args": args}


class ModelJob(abc.ABC):
    """Nothing may touch the GPU before `warm_up`."""

    step: Step

    @abc.abstractmethod
    def versions(self) -> str:
        """Of its frameworks, for the report."""

    @abc.abstractmethod
    def build(self) -> Step:
        """Makes the model from random weights. Nothing is downloaded."""

    @abc.abstractmethod
    def trace(self, path: str, steps: int) -> None:
        """Writes a trace of so many steps, in the PyTorch profiler's form."""

    def warm_up(self) -> float:
        """Gives the seconds that it took."""
        began = time.monotonic()
        self.step = self.build()
        for _ in range(WARM_UP_STEPS):
            self.step()
        return time.monotonic() - began

    def run_until(self, end: float) -> list[float]:
        return run_until(self.step, end)

    def serve(self) -> None:
        answer_requests(self)
