"""Checks of what administrators and users are told."""

import json
import re
import subprocess
import time
from urllib.request import urlopen

from harness import REPOSITORY, run, until

from . import cluster
from .cluster import MIXED, PLAIN
from .jobs import PROBE, submit
from .machine import HOMES

METRICS = "http://127.0.0.1:9747/metrics"
GUIDE = REPOSITORY / "docs/guides/slurm.md"


def report() -> None:
    """A batch job's output ends with what it used, and what it should ask for."""
    steps = "srun work 2 10 1; srun work 13 10 4; srun work 1 10 1"
    cases = [
        (submit(steps, "--gres=shard:6"), "13.5", "ask for --gres=shard:2."),
        (submit("work 3 30 6", "--gres=gpu:1"), "3.5", "would fit in --gres=shard:1,"),
        (submit(PROBE, "--gres=shard:1"), "7.5", "at least --gres=shard:2."),
        (submit(f"GPUFRAC_MEMORY=2G {PROBE}", "--gres=shard:1"), "1.5", "not by Slurm"),
        (submit("gpufrac slurm report", "--gres=shard:1"), "0 B", "no advice"),
    ]
    for job, peak, advice in cases:
        output = " ".join(job.finish().split())
        assert output.count("gpufrac: what job") == 1, output
        assert f"peak memory {peak}" in output and advice in output, output
    assert "gpufrac" not in submit("true").finish()
    # The block that the card refused is no part of the peak.
    output = submit(PROBE, "--gres=gpu:1").finish()
    assert "peak memory  78.5" in output and "gpufrac: tenant" not in output, output

    # A job inherits its submitter's step and shards, and the node fills in its file's name.
    flags = "-W --nodelist=mixed --gres=gpu:whole:1 -o %N-%4J.log"
    submit(f"srun sbatch {flags} --wrap 'work 10 10 1'", "--gres=shard:1").finish()
    output = next((HOMES / "alice").glob("*.log")).read_text()
    assert "ask for --gres=shard:2." in output, output


def await_metric(text: str) -> None:
    until(text, lambda: text in urlopen(METRICS).read().decode())


def usage() -> None:
    """Metrics and `usage` have the job and account, and `usage` names small whole-GPU jobs."""
    PLAIN.start_daemon()
    small = submit("work 3 10 600", "--gres=gpu:1", "--account=physics")
    part = submit("work 3 10 600", "--gres=shard:2", "--account==biology", user="bob")
    for job, account in [(small, "physics"), (part, "=biology")]:
        await_metric(f'slurm_account="{account}",slurm_job_id="{job.id}"')

    MIXED.start_daemon()
    scripts = ["sleep 600", "work 3 100 600", "LD_PRELOAD= work 3 10 600"]
    unused, busy, unseen = (submit(it, "--gres=gpu:1", node=MIXED) for it in scripts)
    busy.report(), unseen.report()
    time.sleep(8)
    for job in (small, part, unused, busy, unseen):
        job.cancel()

    def verdicts() -> bool:
        jobs = [job for node in (PLAIN, MIXED) for job in node.json("usage")["slurm_jobs"]]
        found = {job["job_id"]: job["should_share"] for job in jobs if job["job_id"] >= small.id}
        others = dict.fromkeys([part.id, busy.id, unseen.id], False)
        assert found == {small.id: True, unused.id: True} | others, jobs
        return True

    until("the record", verdicts)
    text = PLAIN.run("gpufrac", "usage", "--by", "account")
    assert re.search(
        rf"under half the memory.*^{small.id} +alice +physics ", text, re.DOTALL | re.MULTILINE
    ), text
    assert f'{part.id},"bob","\'=biology",2,' in PLAIN.run("gpufrac", "usage", "--by=job", "--csv")


def guide() -> None:
    """The manual's guide shows what the commands print, but for the figures."""
    printed = [PLAIN.run("gpufrac", "slurm", "setup")]
    run("gpufrac", "preload", "enable")
    printed.append(submit("work 13 15 2", "--gres=shard:3").finish())
    printed.append(PLAIN.run("gpufrac", "doctor"))
    blocks = re.findall(r"(?ms)^```(?:console|text)\n(?:root# .*?\n)?(.*?)^```$", GUIDE.read_text())
    assert len(blocks) == len(printed), blocks
    for block in blocks:
        shown = re.sub(r"[\d.]*\d", r"[\\d.]+", re.escape(block).replace("\\.", "."))
        assert any(re.search(shown, text) for text in printed), (block, printed)


def doctor() -> None:
    """`doctor` says which hook is missing."""
    cluster.restart(cluster.hooks()[0])
    submit("true").finish()
    said = subprocess.run(
        [*PLAIN.enter, "gpufrac", "doctor", "--json"], capture_output=True, check=False
    )
    found = {check["name"]: check for check in json.loads(said.stdout)["checks"]}["slurm"]
    assert said.returncode == 1 and found["found"].startswith("no TaskProlog runs"), found
