"""A stand-in for a framework, which the simulator can run too."""

import ctypes
from ctypes import byref, c_size_t, c_uint64
from typing import Any

from .driver import call, kernel, launch_spin
from .serve import Job, Step

OUTPUT_BYTES = 4096


class Block:
    def __init__(self, size_bytes: int) -> None:
        self.address = c_uint64()
        kernel()
        call("cuMemAlloc_v2", byref(self.address), c_size_t(size_bytes))
        call("cuMemsetD8_v2", self.address, 7, c_size_t(OUTPUT_BYTES))

    def __del__(self) -> None:
        if self.address:
            call("cuMemFree_v2", self.address)


def matmul() -> Step:
    """Takes about as long as the frameworks' workload of this name."""
    output = Block(OUTPUT_BYTES)

    def step() -> Block:
        launch_spin(400_000)
        return output

    return step


class Ctypes(Job):
    def total_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        kernel()
        call("cuMemGetInfo_v2", byref(free), byref(total))
        return total.value

    def wait(self, output: Any) -> None:
        call("cuCtxSynchronize")

    def digest(self, output: Any) -> float:
        contents = ctypes.create_string_buffer(OUTPUT_BYTES)
        call("cuMemcpyDtoH_v2", contents, output.address, c_size_t(OUTPUT_BYTES))
        return sum(contents.raw)

    def allocate(self, size_bytes: int) -> Any:
        return Block(size_bytes)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)


if __name__ == "__main__":
    Ctypes({"matmul": matmul}).serve()
