"""Checks the package against the header that its argument names."""

import ctypes
import dataclasses
import re
import sys
from pathlib import Path

import gpufrac
from gpufrac import _abi

TYPES = {
    "uint64_t": ctypes.c_uint64,
    "int32_t": ctypes.c_int32,
    "double": ctypes.c_double,
    "char": ctypes.c_char,
}

header = re.sub(r"/\*.*?\*/", "", Path(sys.argv[1]).read_text(), flags=re.DOTALL)


def body(name):
    return header.split(name + " {")[1].split("}")[0]


def enum(name, prefix):
    pairs = re.findall(rf"GPUFRAC_{prefix}(\w+) = (-?\d+)", body(f"enum gpufrac_{name}"))
    return {int(number): word.lower() for word, number in pairs}


fields = []
for line in body("struct gpufrac_info").split(";")[:-1]:
    kind, name, count = re.fullmatch(r"\s*(\w+) (\w+)(?:\[(\d+)\])?", line).groups()
    fields.append((name, TYPES[kind] * int(count) if count else TYPES[kind]))
assert fields == list(_abi.Struct._fields_), fields

offered = {field.name for field in dataclasses.fields(gpufrac.Info)} - {"last_refusal"}
assert offered == {name for name, _ in fields[1:] if not name.startswith("refusal_")}

assert all(enum("status", "")[it] == it.name.lower() for it in _abi.Status)
assert enum("priority", "") == _abi.PRIORITIES
assert enum("source", "SOURCE_") == {0: "none", **_abi.SOURCES}
no_cause = {_abi.REFUSAL_UNKNOWN: "unknown", _abi.REFUSAL_NONE: "none"}
assert enum("refusal", "REFUSAL_") == {**no_cause, **_abi.CAUSES}
