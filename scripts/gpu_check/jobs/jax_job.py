"""JAX: a compiled chain of large kernels, which XLA may run as a graph, and small eager ones."""

import os
from typing import Any

import jax  # type: ignore[import-not-found, unused-ignore]
import numpy  # type: ignore[import-not-found, unused-ignore]

from .serve import Job, Step

# JAX's default: its pool takes this part of the card.
POOL_FRACTION = 0.75


def square(size: int) -> Any:
    values = numpy.random.default_rng(size).standard_normal((size, size)) / size**0.5
    return jax.device_put(values.astype(numpy.float32))


def matmul() -> Step:
    def layers(weights: Any) -> Any:
        values = weights
        for _ in range(5):
            values = jax.numpy.tanh(jax.numpy.matmul(values, weights, precision="highest"))
        return values

    compiled, weights = jax.jit(layers), square(2048)
    return lambda: compiled(weights)


def eager() -> Step:
    start = square(64)

    def step() -> Any:
        values = start
        for _ in range(10):
            values = jax.numpy.sin(values) + start
        return values

    return step


class Jax(Job):
    def total_bytes(self) -> int | None:
        """JAX shows only the size of the pool that it derived from the total."""
        pool_bytes = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        return round(pool_bytes / POOL_FRACTION) if pool_bytes > 0 else None

    def wait(self, output: Any) -> None:
        output.block_until_ready()

    def digest(self, output: Any) -> float:
        return float(numpy.abs(numpy.asarray(output, dtype=numpy.float64)).sum())

    def allocate(self, size_bytes: int) -> Any:
        return jax.numpy.zeros(size_bytes, dtype=numpy.uint8).block_until_ready()

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)


if __name__ == "__main__":
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        os.environ.pop(name, None)
    # Otherwise it would fall back on the CPU.
    jax.config.update("jax_platforms", "cuda")
    Jax({"matmul": matmul, "eager": eager}).serve()
