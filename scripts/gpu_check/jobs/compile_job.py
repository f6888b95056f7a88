"""An encoder under torch.compile: generated kernels, replayed as a CUDA graph."""

import torch  # type: ignore[import-not-found, unused-ignore]

from .model import TINY_ON_CPU, Step
from .torch_model import DEVICE, TorchModel, half_precision

LAYERS, WIDTH, HEADS = (1, 32, 2) if TINY_ON_CPU else (6, 1024, 16)
BATCH, TOKENS = (2, 8) if TINY_ON_CPU else (16, 512)
BATCHES_PER_STEP = 8


class Compiled(TorchModel):
    def build(self) -> Step:
        # The fast path is one prebuilt operator, which would leave the compiler nothing to do.
        torch.backends.mha.set_fastpath_enabled(False)
        placed = {"device": DEVICE, "dtype": half_precision()}
        layers = [
            torch.nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, activation="gelu", batch_first=True, **placed
            )
            for _ in range(LAYERS)
        ]
        encoder = torch.nn.Sequential(*layers).eval()
        compiled = torch.compile(encoder, mode="reduce-overhead", fullgraph=True)
        inputs = torch.randn(BATCH, TOKENS, WIDTH, **placed)

        def step() -> object:
            with torch.no_grad():
                for _ in range(BATCHES_PER_STEP):
                    # Lets the graph overwrite its last output.
                    torch.compiler.cudagraph_mark_step_begin()
                    outputs = compiled(inputs)
                return outputs[0, 0, 0].item()

        return step


if __name__ == "__main__":
    Compiled().serve()
