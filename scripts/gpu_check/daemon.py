"""A private daemon, with a config that says nothing of MIG or power."""

import http.client
import json
import re
import signal
import time
from typing import Any

from .child import Child, ChildError
from .session import GIB, MIB, Case, Session
from .steps import command, is_granted, output, share

# Port 0 has the kernel choose a free one, which the daemon then logs.
CONFIG = '[metrics]\nlisten = "127.0.0.1:0"\n'
NOT_STARTED = 125
POLL_S = 0.05


class Daemon:
    """Each case has a daemon of its own, so that one that goes wrong spoils no other."""

    def __init__(self, case: Case) -> None:
        self.case = case
        # Placement must not find another GPU.
        case.table["CUDA_VISIBLE_DEVICES"] = case.session.card.uuid
        config = case.session.scratch / "daemon.toml"
        config.write_text(CONFIG, encoding="utf-8")
        self.process = case.start(case.gpufrac, "daemon", "--config", config, env=case.table)
        self.said("serving")

    def said(self, pattern: str) -> re.Match[str]:
        while not (found := re.search(pattern, self.process.stderr())):
            if self.process.has_ended() or time.monotonic() > self.case.deadline:
                raise ChildError(f"the daemon never said {pattern!r}")
            time.sleep(POLL_S)
        return found

    def run(self, *flags: str) -> Child:
        case = self.case
        return case.start(case.gpufrac, "run", *flags, "--", case.gpufrac, "load", env=case.table)

    def tenants(self, interval_ms: int) -> list[Any]:
        """Those on the card, by `status --json`."""
        status = output(self.case, "status", "--json", "--interval-ms", str(interval_ms))
        gpus = json.loads(status)["gpus"]
        ours = [gpu for gpu in gpus if gpu["uuid"] == self.case.session.card.uuid]
        return [tenant for gpu in ours for tenant in gpu["tenants"]]

    def scrape(self) -> str:
        port = int(self.said(r"metrics at http://127\.0\.0\.1:(\d+)/")[1])
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode(errors="replace")
        self.case.detail("metrics", re.sub(r"(?m)^#.*\n", "", text))
        return text


def check(session: Session) -> None:
    session.run("run", 15, _run)
    session.run("set", 15, _set)
    session.run("watching", 15, _watch)


def _run(case: Case) -> None:
    daemon = Daemon(case)
    job = daemon.run("--memory", "4GiB", "--compute", "0.3")
    total_bytes = job.reply()["memory"]["total_bytes"]
    granted = [tenant["is_granted"] for tenant in daemon.tenants(0) if tenant["processes"]]
    found = f"sees {total_bytes // MIB} MiB; tenants on the card are granted: {granted}"
    case.judge(total_bytes == 4 * GIB and granted == [True], found, "admitted and placed")
    whole = ("--fraction", "1", "--", "true")
    status, _ = command(case, "run", *whole)
    case.judge(status == NOT_STARTED, f"status {status} for the whole card", "refused")
    job.finish()
    status, _ = command(case, "run", "--wait", *whole)
    case.judge(status == 0, f"status {status} once the first job had ended", "waited for")


def _set(case: Case) -> None:
    daemon, card = Daemon(case), case.session.card
    output(case, "set", "job", "--gpu", card.uuid, "--memory", "2GiB", "--compute-limit", "0.2")
    job = daemon.run("--tenant", "job")
    job.reply()
    granted, shares = [is_granted(job, 3 * GIB)], [share(job)]
    output(case, "set", "job", "--memory", "6GiB", "--compute-limit", "0.6")
    granted.append(is_granted(job, 3 * GIB))
    shares.append(share(job))
    case.judge(granted == [False, True], f"3 GiB under 2, then under 6: {granted}", "quota")
    holds = abs(shares[0] - 0.2) < 0.05 and abs(shares[1] - 0.6) < 0.05
    case.judge(holds, f"{shares[0]:.3f} under 0.2, then {shares[1]:.3f} under 0.6", "limit")


def _watch(case: Case) -> None:
    daemon = Daemon(case)
    job = daemon.run("--memory", "4GiB", "--compute-limit", "0.4")
    job.reply()
    is_granted(job, GIB)
    received = share(job)

    def status() -> None:
        (tenant,) = daemon.tenants(700)
        used_bytes, reported = tenant["used_bytes"], tenant["received_share"]
        found = f"{used_bytes // MIB} MiB, and {reported:.3f} where kernels counted {received:.3f}"
        case.judge(GIB < used_bytes < 2 * GIB and abs(reported - received) < 0.07, found, "status")
        output(case, "status", "--interval-ms", "0")

    def metrics() -> None:
        values = dict(re.findall(r"(?m)^gpufrac_tenant_(\w+)\{.*\} (\S+)$", daemon.scrape()))
        seconds, quota = float(values["gpu_seconds_total"]), float(values["memory_quota_bytes"])
        found = f"{seconds:.2f} GPU seconds, and a quota of {quota / MIB:.0f} MiB"
        case.judge(seconds > 0 and quota == 4 * GIB, found, "metrics")

    def usage() -> None:
        daemon.process.signal(signal.SIGTERM)
        daemon.process.finish()
        (user,) = json.loads(output(case, "usage", "--json"))["users"]
        found = f"{user['gpu_hours'] * 3600:.2f} GPU seconds, peak {user['peak_bytes'] // MIB} MiB"
        case.judge(user["gpu_hours"] > 0 and GIB < user["peak_bytes"] < 2 * GIB, found, "usage")

    for part in (status, metrics, usage):
        with case.surviving(part.__name__):
            part()
