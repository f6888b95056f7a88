"""The driver API through ctypes: a stand-in for a framework, which the simulator can run too."""

import ctypes
import functools
from ctypes import CDLL, addressof, byref, c_size_t, c_uint64, c_void_p
from typing import Any

from .serve import Job, Step

OUT_OF_MEMORY = 2
OUTPUT_BYTES = 4096
# Spins by the clock, passing over the time for which it is preempted.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry gpufrac_spin(.param .u64 ns)
{
    .reg .pred %p;
    .reg .s64 %left, %before, %now, %step;
    ld.param.u64 %left, [ns];
    mov.u64 %before, %globaltimer;
SPIN:
    mov.u64 %now, %globaltimer;
    sub.s64 %step, %now, %before;
    mov.s64 %before, %now;
    setp.lt.s64 %p, %step, 10000;
    @%p sub.s64 %left, %left, %step;
    setp.gt.s64 %p, %left, 0;
    @%p bra SPIN;
    ret;
}
"""


@functools.cache
def driver() -> CDLL:
    return CDLL("libcuda.so.1")


def call(function: str, *arguments: object) -> None:
    if code := getattr(driver(), function)(*arguments):
        raise (MemoryError if code == OUT_OF_MEMORY else RuntimeError)(
            f"{function} returned {code}"
        )


@functools.cache
def kernel() -> c_void_p:
    """Also makes the context."""
    context, module, function = c_void_p(), c_void_p(), c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", byref(module), PTX)
    call("cuModuleGetFunction", byref(function), module, b"gpufrac_spin")
    return function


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
    output, length_ns = Block(OUTPUT_BYTES), c_uint64(400_000)

    def step() -> Block:
        parameters = (c_void_p * 1)(addressof(length_ns))
        call("cuLaunchKernel", kernel(), 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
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
