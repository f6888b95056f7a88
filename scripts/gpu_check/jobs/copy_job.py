"""Makes one kind of copy or memset over and over, and launches no kernel."""

import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p

from .driver import call, make_context
from .model import run_until
from .serve import answer_requests

CALLS_PER_STEP = 8


class Copier:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._call: tuple[str, object, object, c_size_t]

    def prepare(self, size_bytes: int) -> int:
        """Gives the bytes that a step writes."""
        size, pinned, source, target = c_size_t(size_bytes), c_void_p(), c_uint64(), c_uint64()
        make_context()
        call("cuMemAllocHost_v2", byref(pinned), size)
        call("cuMemAlloc_v2", byref(source), size)
        call("cuMemAlloc_v2", byref(target), size)
        calls: dict[str, tuple[str, object, object, c_size_t]] = {
            "host-to-device": ("cuMemcpyHtoDAsync_v2", target, pinned, size),
            "device-to-host": ("cuMemcpyDtoHAsync_v2", pinned, source, size),
            "device-to-device": ("cuMemcpyDtoDAsync_v2", target, source, size),
            "memset": ("cuMemsetD8Async", target, 0, size),
        }
        self._call = calls[self._kind]
        self._step()
        return CALLS_PER_STEP * size_bytes

    def _step(self) -> None:
        for _ in range(CALLS_PER_STEP):
            call(*self._call, None)
        call("cuCtxSynchronize")

    def run_until(self, end: float) -> list[float]:
        return run_until(self._step, end)


if __name__ == "__main__":
    answer_requests(Copier(sys.argv[1]))
