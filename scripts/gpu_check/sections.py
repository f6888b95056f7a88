"""The sections, in the order in which they run, and the time that each may take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from . import bench, copies, daemon, frameworks, memory, models, operating, swap
from .session import Session

# With the watchdog's grace, this keeps a section under 8 minutes.
MAX_BUDGET_S = 450


@dataclass(frozen=True)
class Section:
    run: Callable[[Session], None]
    budget_s: int
    about: str
    # What its jobs import.
    packages: tuple[str, ...] = ()
    # By default it runs only on the simulator. On a real GPU, frameworks cover all that it would.
    is_stand_in: bool = False


def _framework(framework: frameworks.Framework, budget_s: int, name: str) -> Section:
    run, about = partial(frameworks.check, framework), f"{name} under a quota, a share and a limit"
    return Section(run, budget_s, about, (framework.package,), framework is frameworks.CTYPES)


def _model(model: models.Model, about: str) -> Section:
    return Section(
        partial(models.check, model), MAX_BUDGET_S, about, model.packages, model.is_stand_in
    )


def _trios(trios: tuple[models.Trio, ...], about: str) -> Section:
    members = [model for trio in trios for model in trio]
    packages = tuple(package for model in members for package in model.packages)
    run = partial(models.check_trios, trios)
    return Section(run, MAX_BUDGET_S, about, packages, members[0].is_stand_in)


SECTIONS = {
    "timings": Section(bench.timings, 40, "what the driver's calls, slices and switches take"),
    "demo": Section(operating.demo, 50, "gpufrac demo"),
    "memory": Section(memory.quotas, 400, "a quota, filled by every path"),
    "nvidia-smi": Section(memory.nvidia_smi, 30, "nvidia-smi inside a tenant"),
    "doctor": Section(operating.doctor, 30, "gpufrac doctor"),
    "advise": Section(operating.advise, 30, "gpufrac advise"),
    "daemon": Section(daemon.check, 60, "a private daemon"),
    "profile": Section(operating.profile, 40, "MIG-shaped slices without MIG"),
    "hardware": Section(operating.hardware, 40, "reading MIG and power settings"),
    "pytorch": _framework(frameworks.PYTORCH, 300, "PyTorch"),
    "jax": _framework(frameworks.JAX, 180, "JAX"),
    "cupy": _framework(frameworks.CUPY, 140, "CuPy"),
    "ctypes": _framework(frameworks.CTYPES, 200, "a stand-in for a framework"),
    "bench": Section(bench.check, 330, "the rows of gpufrac bench"),
    "copies": Section(copies.check, 240, "what copies and memsets take from a neighbour"),
    "decoder": _model(models.DECODER, "a transformers decoder, generating with a KV cache"),
    "resnet": _model(models.RESNET, "ResNet-50, training from a pinned-memory loader"),
    "compile": _model(models.COMPILE, "an encoder under torch.compile, with CUDA graphs"),
    "autotune": _model(models.AUTOTUNE, "JAX, autotuning and then training"),
    "together": _trios(models.TRIOS, "three of those models at 0.2 / 0.5 / 0.3"),
    "stand-in": _model(models.STAND_IN, "a stand-in for a model"),
    "stand-ins": _trios(models.STAND_IN_TRIOS, "three stand-ins at 0.2 / 0.5 / 0.3"),
    # Last, since a checkpoint that goes wrong may leave the card unusable.
    "swap": Section(swap.check, MAX_BUDGET_S, "swapping to host memory and back", swap.PACKAGES),
}
