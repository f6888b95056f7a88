"""Gives each kernel and terminal of a notebook server a GPU that has room."""

# Jupyter need not be installed where this file is checked.
# mypy: disable-error-code="import-not-found"
# mypy: allow-subclassing-any

import os
import re
import subprocess
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from jupyter_server.services.kernels.kernelmanager import ServerKernelManager
from jupyter_server_terminals import terminalmanager

VISIBLE = "CUDA_VISIBLE_DEVICES"
NOTICE = "JUPYTER_GPU_NOTICE"
# `pick` gives up on a silent daemon much sooner, so only a hung driver takes this long.
PICK_TIMEOUT_SECONDS = 20

# The daemon can't know the GPU of a kernel that has yet to use it.
kernel_gpus: "WeakKeyDictionary[KernelManager, str]" = WeakKeyDictionary()


class NoGpu(Exception):
    """Says why, in words for the user."""


def pick() -> str:
    """Blocks the server, so that kernels that start together see each other's GPU."""
    command = ["gpufrac", "pick", "--need-tenant"]
    taken = [gpu for kernel, gpu in kernel_gpus.items() if kernel.has_kernel]
    if taken:
        command += ["--prefer", taken[-1]]
    try:
        picked = subprocess.run(
            command,
            check=False,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=PICK_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoGpu(f"gpufrac: {error}") from error
    if picked.returncode != 0:
        raise NoGpu(picked.stderr.strip())
    return picked.stdout.strip()


def keep_shim(env: dict[str, str]) -> None:
    """A kernelspec that sets LD_PRELOAD has replaced the server's list."""
    lists = env.get("LD_PRELOAD", ""), os.environ.get("LD_PRELOAD", "")
    libraries = re.findall("[^: ]+", ":".join(lists))
    env["LD_PRELOAD"] = ":".join(dict.fromkeys(libraries))


class KernelManager(ServerKernelManager):
    async def _async_launch_kernel(self, kernel_cmd: list[str], **kw: Any) -> None:
        """Runs at every start and restart, whatever the kernelspec."""
        env = kw["env"]
        keep_shim(env)
        kernel_gpus.pop(self, None)
        try:
            if VISIBLE not in self.kernel_spec.env:
                env[VISIBLE] = kernel_gpus[self] = pick()
        except NoGpu as why:
            notice = f"{why}\nThis kernel has no GPU. Restart it to try again."
            self.log.warning("%s", notice)
            env.update({VISIBLE: "", NOTICE: notice})
            env.setdefault("PYTHONSTARTUP", str(Path(__file__).with_name("notice.py")))
        await super()._async_launch_kernel(kernel_cmd, **kw)


class TerminalManager(terminalmanager.TerminalManager):
    def new_terminal(self, **kwargs: Any) -> Any:
        shell = kwargs.get("shell_command") or self.shell_command
        try:
            gpu = pick()
        except NoGpu as why:
            gpu = ""
            notice = f"{why}\nThis terminal has no GPU. Open another to try again."
            shell = ["sh", "-c", 'printf "%s\\n" "$0"; exec "$@"', notice, *shell]
        env = {**kwargs.get("extra_env", {}), VISIBLE: gpu}
        kwargs.update(shell_command=shell, extra_env=env)
        return super().new_terminal(**kwargs)
