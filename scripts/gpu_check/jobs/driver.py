"""The driver API through ctypes, which the simulator can run too."""

import functools
from ctypes import CDLL, addressof, byref, c_uint64, c_void_p

OUT_OF_MEMORY = 2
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
def make_context() -> None:
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)


@functools.cache
def kernel() -> c_void_p:
    """Also makes the context."""
    module, function = c_void_p(), c_void_p()
    make_context()
    call("cuModuleLoadData", byref(module), PTX)
    call("cuModuleGetFunction", byref(function), module, b"gpufrac_spin")
    return function


def launch_spin(length_ns: int) -> None:
    argument = c_uint64(length_ns)
    parameters = (c_void_p * 1)(addressof(argument))
    call("cuLaunchKernel", kernel(), 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
