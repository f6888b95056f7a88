"""Evaluates each line of its input as a notebook would, and prints the value or the error."""

import ctypes
import os
import sys

import gpufrac


def cuda():
    return ctypes.CDLL("libcuda.so.1")


def open_gpu():
    context = ctypes.c_void_p()
    status = cuda().cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    return status or cuda().cuCtxSetCurrent(context)


def alloc(mib):
    block = ctypes.c_uint64()
    return cuda().cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(mib << 20))


def show(line):
    try:
        print(eval(line), flush=True)
    except (gpufrac.Error, TypeError, AttributeError) as error:
        print(f"{type(error).__name__}: {error}", flush=True)


for line in sys.stdin:
    if not line.startswith("fork "):
        show(line)
    elif os.fork() == 0:
        show(line.removeprefix("fork "))
        os._exit(0)
    else:
        assert os.wait()[1] == 0
