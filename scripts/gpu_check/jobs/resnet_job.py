"""ResNet-50 in training: forked loaders, copies from pinned memory, and a host that runs ahead."""

import sys

import torch  # type: ignore[import-not-found, unused-ignore]
import torchvision  # type: ignore[import-not-found, unused-ignore]

from .model import TINY_ON_CPU, Step
from .torch_model import DEVICE, TorchModel, half_precision

BATCH, PIXELS, WORKERS = (2, 32, 1) if TINY_ON_CPU else (128, 224, 3)
CLASSES = 1000
# The loss is read after this many, as a program that logs it does.
BATCHES_PER_STEP = 3


class ResNet(TorchModel):
    def versions(self) -> str:
        return f"{super().versions()}, torchvision {torchvision.__version__}"

    def build(self) -> Step:
        model = torchvision.models.resnet50(weights=None)
        model = model.to(DEVICE, memory_format=torch.channels_last)
        optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
        data, precision = torch.utils.data, half_precision()
        examples = data.TensorDataset(
            torch.randint(256, (4 * BATCH, PIXELS, PIXELS, 3), dtype=torch.uint8),
            torch.randint(CLASSES, (4 * BATCH,)),
        )
        endless = data.RandomSampler(examples, replacement=True, num_samples=sys.maxsize)
        loader = data.DataLoader(
            examples, BATCH, sampler=endless, num_workers=WORKERS, pin_memory=not TINY_ON_CPU
        )
        batches = iter(loader)

        def step() -> object:
            for _ in range(BATCHES_PER_STEP):
                images, labels = (it.to(DEVICE, non_blocking=True) for it in next(batches))
                optimiser.zero_grad()
                with torch.autocast(DEVICE, precision, enabled=not TINY_ON_CPU):
                    scores = model(images.permute(0, 3, 1, 2) / 255)
                    loss = torch.nn.functional.cross_entropy(scores, labels)
                loss.backward()
                optimiser.step()
            return loss.item()

        return step


if __name__ == "__main__":
    ResNet().serve()
