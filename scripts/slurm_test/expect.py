"""What the checks expect of a job, by the simulator's own record."""

from harness import busy_parts, until, uses

from .cluster import PLAIN, Node
from .jobs import Job

H100_MIB, A100_MIB = 81_079, 81_440
SHARE_MARGIN = 0.02
WINDOW_SECONDS = 4


def sees(job: Job, mib: float, count: int = 1) -> None:
    """Each of its programs sees a GPU of that size."""
    seen = [report.get("sees_mib", -9) for report in job.reports(count)]
    assert all(abs(each - mib) <= 2 for each in seen), (mib, job.output.read_text())


def is_full(job: Job, mib: float, count: int = 1, node: Node = PLAIN) -> None:
    """Its greedy programs have taken that much between them, to within one of their blocks."""
    sees(job, mib, count)
    held = sum(uses(node.machine)[it["pid"]]["peak_bytes"] for it in job.reports(count)) / 2**20
    assert mib - 1024 < held <= mib, (mib, held)


def gpu_of(job: Job, node: Node = PLAIN) -> str:
    pid = job.report()["pid"]
    return str(uses(node.machine)[pid]["uuid"])


def shares(*wanted: tuple[Job, float], node: Node = PLAIN) -> None:
    """Of the time on the clock. A window that noise spoils is taken again."""
    pids = [job.report()["pid"] for job, _ in wanted]

    def hold() -> bool:
        parts = busy_parts(node.machine, WINDOW_SECONDS)
        got = [(parts[pid], share) for pid, (_, share) in zip(pids, wanted, strict=True)]
        print("    shares:", ", ".join(f"{part:.3f} of {share}" for part, share in got))
        return all(abs(part - share) < SHARE_MARGIN for part, share in got)

    until("the shares", hold)
