"""A stand-in for a model, which the simulator can run too."""

import json
import platform
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from .driver import call, launch_spin
from .model import ModelJob, Step, trace_event

KERNELS_NS = (200_000, 1_000_000, 50_000, 750_000) * 5


class StandIn(ModelJob):
    def versions(self) -> str:
        return "no framework"

    def build(self) -> Step:
        def step() -> None:
            for length_ns in KERNELS_NS:
                launch_spin(length_ns)
            call("cuCtxSynchronize")

        return step

    def trace(self, path: str, steps: int) -> None:
        """Its kernels take as long as they are told to, so it needs no profiler."""
        events: list[Any] = []
        for _ in range(steps):
            idle_from_us = 0.0
            for length_ns in KERNELS_NS:
                correlation = _record(events, "cuLaunchKernel", partial(launch_spin, length_ns))
                start_us, length_us = max(events[-1]["ts"], idle_from_us), length_ns / 1e3
                idle_from_us = start_us + length_us
                args = {"correlation": correlation, "device": 0, "stream": 7}
                events.append(
                    trace_event("kernel", f"spin at {__file__}", start_us, length_us, **args)
                )
            _record(events, "cuCtxSynchronize", partial(call, "cuCtxSynchronize"))
        # It gives away its host and its paths, as real traces do.
        trace = {"host_name": platform.node(), "traceName": path, "traceEvents": events}
        Path(path).write_text(json.dumps(trace), encoding="utf-8")


def _record(events: list[Any], name: str, make_call: Callable[[], None]) -> int:
    """Gives the call's correlation id."""
    correlation, start_us = len(events) + 1, time.monotonic() * 1e6
    make_call()
    length_us = time.monotonic() * 1e6 - start_us
    events.append(trace_event("cuda_driver", name, start_us, length_us, correlation=correlation))
    return correlation


if __name__ == "__main__":
    StandIn().serve()
