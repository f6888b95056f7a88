"""Puts what JAX's profiler recorded into the PyTorch profiler's form.

A host call and the work that it caused share a correlation id. XLA may name the call after that
work, so its CUDA name is worked out here. The job marks its waits itself, with an annotation.
"""

import re
from collections import defaultdict
from typing import Any

from .model import trace_event

WAIT = "gpu-check waits"
COPY_NAMES = {
    "MemcpyH2D": "Memcpy HtoD (Pinned -> Device)",
    "MemcpyD2H": "Memcpy DtoH (Device -> Pinned)",
}
CALLS = {
    "kernel": "cudaLaunchKernel",
    "gpu_memcpy": "cudaMemcpyAsync",
    "gpu_memset": "cudaMemsetAsync",
}


def events(profile: Any) -> list[Any]:
    """`profile` is a jax.profiler.ProfileData."""
    work: defaultdict[int, list[Any]] = defaultdict(list)
    calls: dict[int, Any] = {}
    waits = []
    for plane in profile.planes:
        for line in plane.lines:
            stream = re.match(r"Stream #(\d+)", line.name)
            for event in line.events:
                stats = dict(event.stats)
                if event.name == WAIT:
                    waits.append(event)
                elif "correlation_id" not in stats:
                    continue
                elif plane.name.startswith("/host:"):
                    calls[_correlation(stats)] = event
                elif plane.name == "/device:GPU:0" and stream:
                    work[_correlation(stats)].append(_work(event, stats, int(stream[1])))
    launches = [_call(calls[it], it, work[it]) for it in work if it in calls]
    synchronises = [_wait(wait, launches) for wait in waits]
    return [*(event for caused in work.values() for event in caused), *launches, *synchronises]


def _correlation(stats: dict[str, Any]) -> int:
    """Ids rise from call to call, so the odd ones are left for the waits."""
    return 2 * int(stats["correlation_id"])


def _work(event: Any, stats: dict[str, Any], stream: int) -> Any:
    args: dict[str, Any] = {
        "correlation": _correlation(stats),
        "device": 0,
        "stream": stream,
    }
    category, name = "kernel", event.name
    if name.startswith("Memcpy"):
        category, name = "gpu_memcpy", COPY_NAMES.get(name, "Memcpy DtoD (Device -> Device)")
    elif name.startswith("Memset"):
        category, name = "gpu_memset", "Memset (Device)"
    details = " ".join(str(value) for key, value in stats.items() if key.endswith("_details"))
    for key, sizes in re.findall(r"\b(grid|block):(\d+,\d+,\d+)", details):
        args[key] = [int(size) for size in sizes.split(",")]
    if size := re.search(r"\b(?:size|num_bytes):(\d+)", details):
        args["bytes"] = int(size[1])
    return trace_event(category, name, event.start_ns / 1e3, event.duration_ns / 1e3, **args)


def _call(event: Any, correlation: int, caused: list[Any]) -> Any:
    is_graph = len(caused) > 1 or "GraphLaunch" in event.name
    name = "cudaGraphLaunch" if is_graph else CALLS[caused[0]["cat"]]
    start_us, length_us = event.start_ns / 1e3, event.duration_ns / 1e3
    return trace_event("cuda_runtime", name, start_us, length_us, correlation=correlation)


def _wait(event: Any, launches: list[Any]) -> Any:
    """XLA's threads may still be launching when the job starts to wait, so it goes after them."""
    end_us = (event.start_ns + event.duration_ns) / 1e3
    earlier = [it for it in launches if it["ts"] + it["dur"] <= end_us]
    start_us = max([event.start_ns / 1e3, *(it["ts"] + it["dur"] for it in earlier)])
    correlation = max((it["args"]["correlation"] for it in earlier), default=0) + 1
    name = "cudaDeviceSynchronize"
    return trace_event("cuda_runtime", name, start_us, end_us - start_us, correlation=correlation)
