"""JAX in training. XLA first times candidate kernels for each convolution and matrix product."""

import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import jax  # type: ignore[import-not-found, unused-ignore]
import numpy  # type: ignore[import-not-found, unused-ignore]

from . import xla_trace
from .model import TINY_ON_CPU, ModelJob, Step

BATCH, PIXELS = (2, 8) if TINY_ON_CPU else (256, 64)
# No two layers have one shape, so each is tuned anew.
CHANNELS = (4, 8) if TINY_ON_CPU else (32, 128, 256, 512)
WIDTHS = (16, 8) if TINY_ON_CPU else (2048, 1024, 512)
BATCHES_PER_STEP = 8


def loss(weights: Any, images: Any) -> Any:
    filters, matrices = weights
    values, layout = images, ("NHWC", "HWIO", "NHWC")
    for it in filters:
        values = jax.lax.conv_general_dilated(values, it, (2, 2), "SAME", dimension_numbers=layout)
        values = jax.nn.relu(values)
    for it in matrices:
        values = jax.nn.gelu(values @ it)
    return jax.numpy.square(values.astype("float32") - 1).mean()


def train(weights: Any, images: Any) -> Any:
    value, gradients = jax.value_and_grad(loss)(weights, images)
    return jax.tree_util.tree_map(lambda old, by: old - 1e-3 * by, weights, gradients), value


class Autotuned(ModelJob):
    def versions(self) -> str:
        return f"jax {jax.__version__}"

    def build(self) -> Step:
        generator = numpy.random.default_rng(0)

        def random(*shape: int, scale: float = 0.02) -> Any:
            values = generator.standard_normal(shape, dtype=numpy.float32) * scale
            return jax.device_put(values.astype(jax.numpy.bfloat16))

        images = random(BATCH, PIXELS, PIXELS, CHANNELS[0], scale=1)
        weights = (
            [random(3, 3, *sizes) for sizes in itertools.pairwise(CHANNELS)],
            [random(*sizes) for sizes in itertools.pairwise((CHANNELS[-1], *WIDTHS))],
        )
        compiled = jax.jit(train)

        def step() -> object:
            nonlocal weights
            for _ in range(BATCHES_PER_STEP):
                weights, value = compiled(weights, images)
            with jax.profiler.TraceAnnotation(xla_trace.WAIT):
                return value.block_until_ready()

        return step

    def trace(self, path: str, steps: int) -> None:
        options = jax.profiler.ProfileOptions()
        # Recording Python's calls would stretch the host's gaps, which a replay keeps.
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                for _ in range(steps):
                    self.step()
            (recorded,) = Path(folder).rglob("*.xplane.pb")
            events = xla_trace.events(jax.profiler.ProfileData.from_file(str(recorded)))
        devices = [{"id": 0, "name": jax.devices()[0].device_kind}]
        trace = {"deviceProperties": devices, "traceEvents": events}
        Path(path).write_text(json.dumps(trace), encoding="utf-8")


if __name__ == "__main__":
    # By default it takes most of the card, and its neighbours need some.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # Every process has to autotune for itself.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_platforms", "cpu" if TINY_ON_CPU else "cuda")
    Autotuned().serve()
