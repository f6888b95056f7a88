"""Images made from this machine's own files, since the cluster reaches no registry."""

import hashlib
import io
import json
import re
import tarfile
from pathlib import Path

from harness import REPOSITORY, TARGET, WORK, run, until

from .cluster import SANDBOX_IMAGE

TENANT_IMAGE = "localhost/tenant:test"
SHIM = TARGET / "release/libgpufrac.so"


def system_libraries(*programs: Path) -> dict[str, Path]:
    paths = re.findall(r"(/\S+) \(0x", run("ldd", *programs))
    return {path: Path(path) for path in paths if "libcuda" not in path}


def archive(files: dict[str, bytes]) -> bytes:
    whole = io.BytesIO()
    with tarfile.open(fileobj=whole, mode="w") as tar:
        for name, contents in files.items():
            entry = tarfile.TarInfo(name.lstrip("/"))
            entry.size, entry.mode = len(contents), 0o755
            tar.addfile(entry, io.BytesIO(contents))
    return whole.getvalue()


def load(name: str, command: list[str], files: dict[str, Path]) -> None:
    layer = archive({inside: outside.read_bytes() for inside, outside in files.items()})
    config = {
        "os": "linux",
        "architecture": run("dpkg", "--print-architecture").strip(),
        "config": {"Entrypoint": command},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    parts = {"config.json": json.dumps(config), "manifest.json": json.dumps(manifest)}
    path = WORK / "image.tar"
    path.write_bytes(archive({"layer.tar": layer} | {k: v.encode() for k, v in parts.items()}))
    until("containerd", lambda: run("ctr", "--namespace=k8s.io", "images", "import", path))


def load_sandbox() -> None:
    sleep = Path("/bin/sleep")
    load(SANDBOX_IMAGE, ["/sleep", "infinity"], {"/sleep": sleep} | system_libraries(sleep))


def load_driver(name: str) -> None:
    """Has the files that kubernetes/Containerfile gives, in the same places."""
    driver, gpufrac = WORK / "gpufrac-kubernetes", TARGET / "release/gpufrac"
    run("strip", "-o", driver, TARGET / "debug/gpufrac-kubernetes")
    files = {f"/usr/bin/{program.name}": program for program in (driver, gpufrac)}
    files |= {"/usr/lib/libgpufrac.so": SHIM} | system_libraries(driver, gpufrac, SHIM)
    load(name, [], files)


def load_tenant(cuda: Path) -> None:
    """Has a few programs and their libraries, and nothing of gpufrac's or NVIDIA's."""
    tenant, headers = WORK / "tenant", REPOSITORY / "tests/programs"
    source = Path(__file__).with_name("tenant.c")
    run("cc", "-Wall", "-Werror", f"-I{headers}", source, cuda, "-o", tenant)
    files = {"/tenant": tenant, "/sh": Path("/bin/sh"), "/curl": Path("/usr/bin/curl")}
    load(TENANT_IMAGE, ["/tenant"], files | system_libraries(*files.values(), SHIM))
