"""`include/gpufrac.h`, for ctypes."""

import ctypes
import enum
from typing import Literal

Priority = Literal["low", "normal", "high"]
Cause = Literal["quota", "subtenant", "grants", "card", "unknown"]
Source = Literal["grant", "file", "environment"]


class Status(enum.IntEnum):
    OK = 0
    UNMANAGED = 1
    NO_DEVICE = 2


class Struct(ctypes.Structure):
    """`struct gpufrac_info`. A shim that is older leaves the fields at its end zero."""

    _fields_ = (
        ("size", ctypes.c_uint64),
        ("card_bytes", ctypes.c_uint64),
        ("quota_bytes", ctypes.c_uint64),
        ("used_bytes", ctypes.c_uint64),
        ("process_bytes", ctypes.c_uint64),
        ("refusals", ctypes.c_uint64),
        ("gpu_time_ns", ctypes.c_uint64),
        ("throttled_ns", ctypes.c_uint64),
        ("share", ctypes.c_double),
        ("limit", ctypes.c_double),
        ("priority", ctypes.c_int32),
        ("is_observing", ctypes.c_int32),
        ("tenant", ctypes.c_char * 136),
        ("is_swappable", ctypes.c_int32),
        ("is_swapped_out", ctypes.c_int32),
        ("swapped_out_bytes", ctypes.c_uint64),
        ("swap_outs", ctypes.c_uint64),
        ("swap_ins", ctypes.c_uint64),
        ("swap_time_ns", ctypes.c_uint64),
        ("refusal_cause", ctypes.c_int32),
        ("refusal_source", ctypes.c_int32),
        ("refusal_bytes", ctypes.c_uint64),
        ("refusal_used_bytes", ctypes.c_uint64),
        ("refusal_limit_bytes", ctypes.c_uint64),
    )


# Its enums, by number.
PRIORITIES: dict[int, Priority] = {-1: "low", 0: "normal", 1: "high"}
REFUSAL_UNKNOWN = 0
REFUSAL_NONE = 1
CAUSES: dict[int, Cause] = {2: "quota", 3: "subtenant", 4: "grants", 5: "card"}
SOURCES: dict[int, Source] = {1: "grant", 2: "file", 3: "environment"}
