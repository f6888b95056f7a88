"""Submitting jobs as their users, and reading what they print."""

import json
from dataclasses import dataclass
from pathlib import Path

from harness import Json, run, until

from .cluster import PLAIN, Node, await_idle
from .machine import HOMES, USERS

# Takes all the memory and time that it can, until it is cancelled.
GREEDY = "work 999 100 600"
# Takes all the memory that it can, and exits. It needs no PATH.
PROBE = "/usr/local/bin/work 999 100 0"


def as_user(user: str, *command: str) -> str:
    ids = [f"--reuid={USERS[user]}", f"--regid={USERS[user]}", "--clear-groups"]
    return run("setpriv", *ids, "env", f"--chdir={HOMES / user}", *command)


def reports_in(output: str) -> list[Json]:
    """What each `work` has said."""
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


@dataclass
class Job:
    id: int
    output: Path

    @property
    def tenant(self) -> str:
        return f"slurm:{self.id}"

    def reports(self, count: int) -> list[Json]:
        def all_said() -> list[Json]:
            text = self.output.read_text()
            assert len(reports_in(text)) >= count, text
            return reports_in(text)

        return until(f"job {self.id}'s programs", all_said, pause=0.05)

    def report(self) -> Json:
        return self.reports(1)[0]

    def field(self, name: str) -> str:
        return run("squeue", "-h", "--states=all", f"--job={self.id}", f"--Format={name}").strip()

    def finish(self) -> str:
        """Waits for it to succeed, and returns its output."""
        until(f"job {self.id}", lambda: self.field("State") in ("COMPLETED", "FAILED"), pause=0.05)
        assert self.field("State") == "COMPLETED", self.output.read_text()
        return self.output.read_text()

    def cancel(self) -> None:
        run("scancel", str(self.id))
        until(f"job {self.id} to end", lambda: self.field("State") == "CANCELLED", pause=0.05)


def submit(script: str, *flags: str, user: str = "alice", node: Node | None = PLAIN) -> Job:
    where = [f"--nodelist={node.name}"] if node else []
    words = ["--parsable", "--open-mode=append", *where, *flags, "--wrap", script]
    id = int(as_user(user, "sbatch", *words))
    return Job(id, HOMES / user / f"slurm-{id}.out")


def cancel_all() -> None:
    run("scancel", "--partition=all")
    until("the jobs to end", lambda: not run("squeue", "-h"), pause=0.05)
    await_idle()
