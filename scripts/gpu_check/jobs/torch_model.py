"""What the PyTorch models have in common."""

from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .model import TINY_ON_CPU, ModelJob

DEVICE = "cpu" if TINY_ON_CPU else "cuda"


def half_precision() -> Any:
    """Cards before Ampere only emulate bfloat16."""
    if TINY_ON_CPU:
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16


class TorchModel(ModelJob):
    def versions(self) -> str:
        return f"torch {torch.__version__}"

    def warm_up(self) -> float:
        torch.manual_seed(0)
        return super().warm_up()

    def trace(self, path: str, steps: int) -> None:
        profiler = torch.profiler
        # Recording PyTorch's operators too would stretch the host's gaps, which a replay keeps.
        activity = profiler.ProfilerActivity.CPU if TINY_ON_CPU else profiler.ProfilerActivity.CUDA
        with profiler.profile(
            activities=[activity],
            schedule=profiler.schedule(wait=0, warmup=1, active=steps, repeat=1),
            on_trace_ready=lambda recorded: recorded.export_chrome_trace(path),
            # These say which stream each wait is for.
            experimental_config=profiler._ExperimentalConfig(enable_cuda_sync_events=True),
        ) as recording:
            for _ in range(1 + steps):
                self.step()
                recording.step()
