"""CuPy: large kernels, small eager ones and a captured graph."""

from typing import Any

import cupy  # type: ignore[import-not-found, unused-ignore]
import numpy  # type: ignore[import-not-found, unused-ignore]

from .serve import Job, Step


def square(size: int) -> Any:
    values = numpy.random.default_rng(size).standard_normal((size, size)) / size**0.5
    return cupy.asarray(values.astype(numpy.float32))


def matmul() -> Step:
    weights = square(2048)
    return lambda: cupy.tanh(weights @ weights)


def eager() -> Step:
    start = square(64)

    def step() -> Any:
        values = start
        for _ in range(20):
            values = cupy.sin(values) + start
        return values

    return step


def graph() -> Step:
    start = square(4096)
    output = cupy.empty_like(start)

    def layers() -> None:
        """CuPy can't capture cuBLAS calls."""
        cupy.sin(start, out=output)
        for _ in range(10):
            cupy.add(output, start, out=output)

    # Compiles the kernels, which can't be done during a capture.
    layers()
    cupy.cuda.Device().synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        layers()
        captured = stream.end_capture()

    def step(_inputs: Any = start) -> Any:
        """The default argument keeps alive what the graph reads."""
        captured.launch(stream)
        return output

    return step


class Cupy(Job):
    def total_bytes(self) -> int:
        return int(cupy.cuda.runtime.memGetInfo()[1])

    def wait(self, output: Any) -> None:
        cupy.cuda.Device().synchronize()

    def digest(self, output: Any) -> float:
        return float(numpy.abs(output.get().astype(numpy.float64)).sum())

    def allocate(self, size_bytes: int) -> Any:
        return cupy.zeros(size_bytes, dtype=numpy.uint8)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, cupy.cuda.memory.OutOfMemoryError)


if __name__ == "__main__":
    Cupy({"matmul": matmul, "eager": eager, "graph": graph}).serve()
