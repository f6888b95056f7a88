"""The card as NVML shows it from outside any tenant. Only queries are made."""

import ctypes
import os
from collections.abc import Callable

from .product import SetupError

TEXT_BYTES = 96


class _Memory(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_ulonglong) for name in ("total", "free", "used"))


class Card:
    """The first GPU in CUDA_VISIBLE_DEVICES, or else the first that nvidia-smi lists."""

    def __init__(self, library: str) -> None:
        try:
            self._nvml = ctypes.CDLL(library)
        except OSError as error:
            raise SetupError(f"no NVIDIA driver ({error}); --simulate needs none") from error
        self._call("nvmlInit_v2")
        self._handle = ctypes.c_void_p()
        wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip() or "0"
        if wanted.isdecimal():
            self._call("nvmlDeviceGetHandleByIndex_v2", int(wanted), ctypes.byref(self._handle))
        else:
            self._call("nvmlDeviceGetHandleByUUID", os.fsencode(wanted), ctypes.byref(self._handle))
        self.name = self._text("nvmlDeviceGetName", self._handle)
        self.uuid = self._text("nvmlDeviceGetUUID", self._handle)
        self.driver = self._text("nvmlSystemGetDriverVersion")

    def used_bytes(self) -> int:
        return int(self._memory().used)

    def free_bytes(self) -> int:
        return int(self._memory().free)

    def gauge(self) -> Callable[[], int]:
        """Gives what the card has lost since now."""
        before_bytes = self.used_bytes()
        return lambda: self.used_bytes() - before_bytes

    def _memory(self) -> _Memory:
        memory = _Memory()
        self._call("nvmlDeviceGetMemoryInfo", self._handle, ctypes.byref(memory))
        return memory

    def _text(self, function: str, *arguments: object) -> str:
        text = ctypes.create_string_buffer(TEXT_BYTES)
        self._call(function, *arguments, text, TEXT_BYTES)
        return text.value.decode(errors="replace")

    def _call(self, function: str, *arguments: object) -> None:
        if code := self._nvml[function](*arguments):
            raise SetupError(f"{function} returned {code}")
