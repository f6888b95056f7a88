"""The node's simulated GPUs, set up as NVIDIA's driver and container toolkit would be."""

import json
import os
from pathlib import Path

from harness import TARGET, Json, record, run, simulator, write

# Where the daemon's container sees it too.
MACHINE = Path("/var/lib/gpufrac/simulator")
LIBRARY_DIR = Path("/var/lib/nvidia")
LIBRARIES = {
    "libcuda.so.1": "libgpufrac_sim_cuda.so",
    "libnvidia-ml.so.1": "libgpufrac_sim_nvml.so",
}
CDI_DIR = Path("/var/run/cdi")


def gpufrac(*words: str) -> str:
    """The command, as an administrator runs it on the node."""
    return run("env", f"LD_LIBRARY_PATH={LIBRARY_DIR}", TARGET / "release/gpufrac", *words)


def create(count: int) -> None:
    os.environ["GPUFRAC_SIM_DIR"] = str(MACHINE)
    simulator(MACHINE, "create", f"{count}xH100")
    (MACHINE / "machine").chmod(0o666)
    LIBRARY_DIR.mkdir()
    for name, built in LIBRARIES.items():
        (LIBRARY_DIR / name).write_bytes((TARGET / "release" / built).read_bytes())
    generate_cdi_spec()


def generate_cdi_spec() -> None:
    """Like `nvidia-ctk cdi generate`, with a variable in place of each device node."""
    places = {LIBRARY_DIR / name: f"/usr/lib/{name}" for name in LIBRARIES} | {
        MACHINE: str(MACHINE)
    }
    mounts = [
        {"hostPath": str(outside), "containerPath": inside, "options": ["bind"]}
        for outside, inside in places.items()
    ]
    spec = {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [
            {"name": uuid, "containerEdits": {"env": [f"CUDA_VISIBLE_DEVICES={uuid}"]}}
            for uuid in record(MACHINE)["uuids"]
        ],
        "containerEdits": {"env": [f"GPUFRAC_SIM_DIR={MACHINE}"], "mounts": mounts},
    }
    write(CDI_DIR / "nvidia.new", json.dumps(spec)).replace(CDI_DIR / "nvidia.json")


def tenants() -> list[Json]:
    status = json.loads(gpufrac("status", "--json"))
    return [tenant for gpu in status["gpus"] for tenant in gpu["tenants"]]
