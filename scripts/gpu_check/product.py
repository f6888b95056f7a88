"""The built files: from a bundle, from a folder, or built here."""

import shutil
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent.parent
REPOSITORY = SCRIPTS.parent
PREBUILT = SCRIPTS / "prebuilt"
SIMULATED_CUDA = "libgpufrac_sim_cuda.so"
BUILT_FILES = ("gpufrac", "libgpufrac.so", SIMULATED_CUDA, "libgpufrac_sim_nvml.so")
BUILD_TIMEOUT_S = 300


class SetupError(Exception):
    """Nothing can be checked."""


@dataclass(frozen=True)
class Product:
    folder: Path

    @property
    def gpufrac(self) -> Path:
        return self.folder / "gpufrac"

    @property
    def shim(self) -> Path:
        return self.folder / "libgpufrac.so"

    def fill_quota(self, scratch: Path) -> Path:
        """The program that fills a quota by each path, compiled into `scratch` if need be."""
        if PREBUILT.is_dir():
            return PREBUILT / "fill_quota"
        program, sources = scratch / "fill_quota", REPOSITORY / "tests" / "programs"
        # The simulated driver has the real one's soname, so the program runs on either.
        inputs = [sources / "fill_quota.c", self.folder / SIMULATED_CUDA]
        _build(["cc", "-std=gnu11", "-O1", "-pthread", "-o", program, *inputs, "-ldl"])
        return program


def _build(command: list[str | Path]) -> None:
    try:
        subprocess.run(command, cwd=REPOSITORY, check=True, timeout=BUILD_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError) as error:
        raise SetupError(f"{command[0]} could not build the check: {error}") from error


def find(built: Path | None) -> Product:
    folder = built or PREBUILT
    if built is None and not PREBUILT.is_dir():
        folder = REPOSITORY / "target" / "release"
        _build(["cargo", "build", "--release", "--target-dir", folder.parent])
    for name in BUILT_FILES:
        if not (folder / name).is_file():
            raise SetupError(f"{folder / name} is missing; `cargo build --release` builds it")
    return Product(folder.resolve())


def pack(product: Product, archive: Path) -> None:
    """Writes a bundle that unpacks to one folder, gpu-check/, and needs only Python."""
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        scratch = Path(name)
        binaries = [*(product.folder / file for file in BUILT_FILES), product.fill_quota(scratch)]
        sources = [SCRIPTS / "gpu-check", *sorted((SCRIPTS / "gpu_check").rglob("*.py"))]
        draft = scratch / "bundle.tar.gz"
        with tarfile.open(draft, "w:gz", dereference=True) as bundle:
            for source in sources:
                bundle.add(source, f"gpu-check/{source.relative_to(SCRIPTS)}")
            for binary in binaries:
                bundle.add(binary, f"gpu-check/{PREBUILT.name}/{binary.name}")
        shutil.copyfile(draft, archive)
