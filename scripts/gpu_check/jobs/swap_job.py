"""Holds a block with known contents. With no shim, it can checkpoint and restore itself."""

import ctypes
import functools
import os
import random
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_ulong

from ..card import Card
from .driver import call, driver, kernel, launch_spin
from .serve import answer_requests

SAMPLE_BYTES = 1 << 20
SAMPLE_STRIDE = 64 << 20
LOCK_TIMEOUT_MS = 10_000
PR_SET_DUMPABLE = 4


@functools.cache
def _card() -> Card:
    return Card("libnvidia-ml.so.1")


def _from_a_thread(step: str, arguments: object = None) -> float:
    """Takes a step as the shim does, on a thread that has no context. Gives its seconds."""
    began = time.monotonic()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(call, f"cuCheckpointProcess{step}", os.getpid(), arguments).result()
    return time.monotonic() - began


class Holder:
    def __init__(self) -> None:
        self._samples: list[c_uint64] = []

    def become(self, user: int) -> None:
        """Its modules and the driver are loaded first, since that user may not reach them."""
        driver()
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
        # A change of user leaves /proc/self to root, unlike that of a process which the user starts.
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, *map(c_ulong, (1, 0, 0, 0)))

    def driver_version(self) -> int:
        version = c_int()
        call("cuDriverGetVersion", byref(version))
        return version.value

    def open(self) -> None:
        kernel()

    def hold(self, size_bytes: int) -> int:
        """Writes different bytes at intervals through a new block, and gives their checksum."""
        kernel()
        address, checksum = c_uint64(), 0
        call("cuMemAlloc_v2", byref(address), c_size_t(size_bytes))
        noise = random.randbytes(SAMPLE_BYTES - 8)
        last = size_bytes - SAMPLE_BYTES
        for offset in [*range(0, last - SAMPLE_BYTES, SAMPLE_STRIDE), last]:
            sample = offset.to_bytes(8, "little") + noise
            self._samples.append(c_uint64(address.value + offset))
            call("cuMemcpyHtoD_v2", self._samples[-1], sample, c_size_t(SAMPLE_BYTES))
            checksum = zlib.crc32(sample, checksum)
        return checksum

    def checksum(self) -> int:
        """Runs a kernel, and reads those bytes back."""
        launch_spin(1000)
        call("cuCtxSynchronize")
        sample, checksum = ctypes.create_string_buffer(SAMPLE_BYTES), 0
        for address in self._samples:
            call("cuMemcpyDtoH_v2", sample, address, c_size_t(SAMPLE_BYTES))
            checksum = zlib.crc32(sample.raw, checksum)
        return checksum

    def checkpoint(self) -> float:
        # CUcheckpointLockArgs has 64 bytes, and begins with the time-out.
        _from_a_thread("Lock", (c_uint32 * 16)(LOCK_TIMEOUT_MS))
        try:
            return _from_a_thread("Checkpoint")
        except Exception:
            # Its exit would block while it is locked.
            driver().cuCheckpointProcessUnlock(os.getpid(), None)
            raise

    def restore(self) -> float:
        """Fatal unless the card has room."""
        return _from_a_thread("Restore") + _from_a_thread("Unlock")

    def poll(self) -> int:
        """What a monitoring thread does. Gives the memory that NVML says is in use."""
        call("cuMemGetInfo_v2", byref(c_size_t()), byref(c_size_t()))
        return _card().used_bytes()

    def fork(self) -> int:
        """Gives the exit status of a child that leaves at once."""
        if (child := os.fork()) == 0:
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    answer_requests(Holder())
