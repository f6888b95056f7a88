"""PyTorch profiler traces, cut down to what a replay needs so that they can be published."""

import gzip
import json
import math
import re
from pathlib import Path
from typing import Any

Trace = dict[str, Any]

HOST_CATEGORIES = ("cuda_runtime", "cuda_driver")
GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "cuda_sync")
# Only what is named here is kept, so whatever a later profiler adds can't leak.
ARGUMENTS = (
    *("correlation", "device", "context", "stream", "grid", "block", "bytes"),
    *("cuda_sync_kind", "event_id", "wait_on_stream"),
    *("wait_on_cuda_event_id", "wait_on_cuda_event_record_corr_id"),
)
DEVICE_PROPERTIES = ("id", "name", "totalGlobalMem", "computeMajor", "computeMinor", "numSms")
# Some compilers name a lambda's kernel by its source file.
PATH = re.compile(r"[\w.+~-]*(?:/[\w.+~@-]+){2,}")


def anonymised(trace: Trace) -> Trace:
    """Has no host name, path, process id or time of day."""
    categories = HOST_CATEGORIES + GPU_CATEGORIES
    events = [
        it for it in trace["traceEvents"] if it.get("ph") == "X" and it.get("cat") in categories
    ]
    events.sort(key=lambda event: event["ts"])
    threads: dict[object, int] = {}

    def cut_down(event: Any) -> Any:
        # For work on the GPU, these two are the device and the stream.
        pid, tid = event["pid"], event["tid"]
        if event["cat"] in HOST_CATEGORIES:
            pid, tid = 1, threads.setdefault(tid, len(threads) + 1)
        return {
            "ph": "X",
            "cat": event["cat"],
            "name": PATH.sub("PATH", event["name"]),
            "pid": pid,
            "tid": tid,
            "ts": round(event["ts"] - events[0]["ts"], 3),
            "dur": round(event["dur"], 3),
            "args": _only(ARGUMENTS, event.get("args", {})),
        }

    devices = [_only(DEVICE_PROPERTIES, device) for device in trace.get("deviceProperties", [])]
    return {
        "schemaVersion": 1,
        "deviceProperties": devices,
        "traceEvents": [*map(cut_down, events)],
    }


def _only(keys: tuple[str, ...], values: dict[str, Any]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}


def kernel_time_s(trace: Trace) -> float:
    """For how long at least one kernel was running."""
    kernels = [event for event in trace["traceEvents"] if event["cat"] == "kernel"]
    total_us, covered_until = 0.0, -math.inf
    for start, end in sorted((it["ts"], it["ts"] + it["dur"]) for it in kernels):
        total_us += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total_us / 1e6


def write(trace: Trace, path: Path) -> None:
    """The gzip header holds no file name or date either."""
    path.write_bytes(gzip.compress(json.dumps(trace, separators=(",", ":")).encode(), mtime=0))
