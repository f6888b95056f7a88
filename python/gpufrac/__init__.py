"""Read this program's own GPU quota, share and usage under gpufrac."""

from __future__ import annotations

import ctypes
import operator
import os
import sys

from . import _abi
from ._abi import Cause, Priority, Source
from ._info import Info, Refusal, read_info

__all__ = [
    "Cause",
    "Error",
    "Info",
    "NoDeviceError",
    "NotInitializedError",
    "Priority",
    "Refusal",
    "Source",
    "query",
]

_NOT_INITIALIZED = (
    "CUDA is not initialized in this process: use it first, as with torch.cuda.init(). "
    "A child that was forked after that can't use CUDA at all, so spawn it instead"
)


class Error(RuntimeError):
    """The shim is loaded, but can't answer."""


class NotInitializedError(Error):
    """This process hasn't initialized CUDA, or was forked from one that had."""


class NoDeviceError(Error):
    """There is no such GPU, or this tenant may not use it."""


def query(device: int = 0) -> Info | None:
    """Describe this process's tenant on the GPU with CUDA ordinal `device`.

    Returns None if the shim isn't loaded, or if nothing asks it for a tenant or a limit.
    It doesn't initialize CUDA, create a context or bring back a process that is swapped
    out. It reads files, so keep it out of hot loops.
    """
    device = operator.index(device)
    if sys.platform != "linux":
        return None
    ask = getattr(ctypes.CDLL(None), "gpufrac_query_sized", None)
    if ask is None:
        return None
    # The first call to the shim fixes its settings, which a script may have yet to set.
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        raise NotInitializedError(_NOT_INITIALIZED) from None

    # ctypes would wrap a larger number round to some other GPU's.
    ordinal = ctypes.c_int(device if 0 <= device < 2**31 else -1)
    found = _abi.Struct()
    status = ask(ordinal, ctypes.byref(found), ctypes.c_size_t(ctypes.sizeof(found)))
    if status == _abi.Status.OK:
        return read_info(found)
    if status == _abi.Status.UNMANAGED:
        return None
    if status == _abi.Status.NO_DEVICE:
        raise _explain_no_device(driver, device)
    raise Error(
        "a GPUFRAC_* setting is bad, or gpufrac's table can't be read; "
        "a line on this process's stderr says which"
    )


def _explain_no_device(driver: ctypes.CDLL, device: int) -> Error:
    count = ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return NotInitializedError(_NOT_INITIALIZED)
    if 0 <= device < count.value:
        return NoDeviceError(
            f"this tenant may not use GPU {device}: "
            "its settings or its grant name other GPUs only"
        )
    return NoDeviceError(f"there is no GPU {device}: this process sees {count.value}")
