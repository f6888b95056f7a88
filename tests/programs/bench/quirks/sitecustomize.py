"""Gives gpu-check's jobs the quirk that QUIRK names. Python imports this as it starts."""

import ctypes
import os
import sys

look_up = ctypes.CDLL.__getitem__


def old_driver(library, name):
    def driver_version(version):
        version._obj.value = 12040
        return 0

    return driver_version if name == "cuDriverGetVersion" else look_up(library, name)


def ungated_launch(library, name):
    """The C library's own dlsym gives the driver's function, as a private interface would."""
    if name != "cuLaunchKernel" or "gpu_check.jobs.ctypes_job" not in sys.orig_argv:
        return look_up(library, name)
    dlvsym = look_up(ctypes.CDLL(None), "dlvsym")
    dlvsym.restype = ctypes.c_void_p
    lookup_type = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
    dlsym = lookup_type(
        dlvsym(None, b"dlsym", b"GLIBC_2.34") or dlvsym(None, b"dlsym", b"GLIBC_2.2.5")
    )
    return library._FuncPtr(dlsym(library._handle, name.encode()))


ctypes.CDLL.__getitem__ = globals()[os.environ["QUIRK"]]
