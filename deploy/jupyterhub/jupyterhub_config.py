"""Starts each notebook server under gpufrac. See docs/guides/jupyterhub.md.

Load it from the last line of the hub's own config:

    load_subconfig("/etc/gpufrac/jupyterhub/jupyterhub_config.py")
"""

import subprocess
from pathlib import Path
from typing import Any

c: Any = globals()["c"]

shim = subprocess.check_output(["gpufrac", "library-path"], text=True).rstrip("\n")

c.Spawner.environment.update(
    {
        # The server finds jupyter_server_config.py here.
        "JUPYTER_CONFIG_PATH": str(Path(__file__).absolute().parent),
        "LD_PRELOAD": shim,
        # Each kernel and terminal is given a GPU when it starts.
        "CUDA_VISIBLE_DEVICES": "",
        "GPUFRAC_TENANT": lambda spawner: f"user:{spawner.user.name}",
        # The quota while that tenant has no grant, as before the daemon has started.
        # Without it, a notebook that names a GPU itself would then run unlimited.
        "GPUFRAC_FALLBACK": "GPUFRAC_MEMORY=1MiB",
    }
)
