"""Makes a notebook server start its kernels and terminals through gpufrac_jupyter."""

import sys
from pathlib import Path
from typing import Any

c: Any = globals()["c"]

sys.path.append(str(Path(__file__).parent))

c.MappingKernelManager.kernel_manager_class = "gpufrac_jupyter.KernelManager"
c.TerminalsExtensionApp.terminal_manager_class = "gpufrac_jupyter.TerminalManager"
