"""PyTorch: large kernels, small eager ones, a CUDA graph and a training step."""

from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .serve import Job, Step


def square(size: int) -> Any:
    torch.manual_seed(size)
    return (torch.randn(size, size) / size**0.5).cuda()


def matmul() -> Step:
    weights = square(2048)
    return lambda: torch.tanh(weights @ weights)


def eager() -> Step:
    start = square(64)

    def step() -> Any:
        values = start
        for _ in range(20):
            values = torch.sin(values) + start
        return values

    return step


def graph() -> Step:
    weights = square(1024)

    def layers() -> Any:
        values = weights
        for _ in range(10):
            values = torch.tanh(values @ weights)
        return values

    # cuBLAS must have set itself up before a capture.
    layers()
    torch.cuda.synchronize()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        output = layers()

    def step(_inputs: Any = weights) -> Any:
        """The default argument keeps alive what the graph reads."""
        captured.replay()
        return output

    return step


def train() -> Step:
    inputs = square(1024)
    labels = (torch.arange(1024) % 10).cuda()
    layer, relu = torch.nn.Linear, torch.nn.ReLU
    model = torch.nn.Sequential(
        layer(1024, 2048), relu(), layer(2048, 2048), relu(), layer(2048, 10)
    )
    optimiser = torch.optim.SGD(model.cuda().parameters(), lr=0.01, momentum=0.9)

    def step() -> Any:
        optimiser.zero_grad()
        scores = model(inputs)
        torch.nn.functional.cross_entropy(scores, labels).backward()
        optimiser.step()
        return scores.detach()

    return step


class Torch(Job):
    def total_bytes(self) -> int:
        """It asks in two ways, and the larger answer is the one that would do harm."""
        return int(
            max(torch.cuda.mem_get_info()[1], torch.cuda.get_device_properties(0).total_memory)
        )

    def wait(self, output: Any) -> None:
        torch.cuda.synchronize()

    def digest(self, output: Any) -> float:
        return float(output.double().abs().sum())

    def allocate(self, size_bytes: int) -> Any:
        return torch.zeros(size_bytes, dtype=torch.uint8, device="cuda")

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.cuda.OutOfMemoryError)


if __name__ == "__main__":
    Torch({"matmul": matmul, "eager": eager, "graph": graph, "train": train}).serve()
