"""The checks, in their order. Each starts with two idle GPUs and no pod."""

from collections import Counter
from functools import partial
from pathlib import Path

from harness import Json, busy_parts, record, simulator, until, uses

from . import api, cluster, driver, gpus, pods
from .crowd import crowd
from .guide import guide
from .pods import Pod, claim_spec, template

# The example's templates, in an order that packs wherever the scheduler puts each.
EXAMPLE = {"large": (0.5, 39 << 10), "medium": (0.3, 23 << 10), "small": (0.2, 15 << 10)}
# Without gpufrac, some tenant of any GPU that holds a 0.2 is 0.05 off or more.
SHARE_MARGIN = 0.035
WINDOW_SECONDS = 2


def attribute(name: str) -> str:
    return f'device.attributes["{driver.NAME}"].{name}'


def await_shares(shares: dict[int, float]) -> None:
    """By PID, of the time that its GPU is busy. A window that noise spoils is taken again."""

    def hold() -> bool:
        parts, all_uses = busy_parts(gpus.MACHINE, WINDOW_SECONDS), uses(gpus.MACHINE)
        for pid, share in shares.items():
            gpu = all_uses[pid]["uuid"]
            busy = sum(parts[other] for other, use in all_uses.items() if use["uuid"] == gpu)
            assert abs(parts[pid] - share * busy) < SHARE_MARGIN * busy, (shares, parts)
        print("    shares:", ", ".join(f"{parts[p]:.3f} of {share}" for p, share in shares.items()))
        return True

    until("the shares", hold)


def publishing() -> None:
    """Each GPU is published with its memory, compute, model and UUID."""
    devices = driver.devices()
    assert sorted(devices) == sorted(record(gpus.MACHINE)["uuids"]), devices
    for device in devices.values():
        assert device["attributes"]["model"]["string"].startswith("NVIDIA H100 80GB"), device
        capacity = {name: each["value"] for name, each in device["capacity"].items()}
        assert capacity == {"memory": "81079Mi", "compute": "1"}, capacity


def privileges() -> None:
    """The driver's account can't read pods or secrets, change claims, or speak for another node."""
    pod = driver.pod()["metadata"]
    bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod["name"]}}
    account = f"{api.CORE}/namespaces/{driver.NAMESPACE}/serviceaccounts/gpufrac"
    token = api.call("POST", f"{account}/token", {"spec": bound})["status"]["token"]
    own = driver.slices()[0]["spec"]

    def is_refused(method: str, path: str, body: Json | None = None) -> bool:
        try:
            api.call(method, path, body, token)
        except OSError as error:
            return ": 403 " in str(error)
        return False

    for path in (f"{api.CORE}/pods", f"{api.CORE}/secrets", pods.CLAIMS):
        assert is_refused("GET", path), path
    assert is_refused("POST", pods.CLAIMS, pods.named("more", claim_spec({})))
    trial = partial(is_refused, "POST", f"{api.SLICES}?dryRun=All")
    until("the policy", lambda: trial(pods.named("more", own | {"nodeName": "another"})))
    assert trial(pods.named("more", own | {"driver": "another.example.com"}))
    assert not trial(pods.named("more", own))


def sharing() -> None:
    """0.2 / 0.5 / 0.3 twice over, a seventh pod, metrics, and restarts under load."""
    running: list[tuple[Pod, str]] = []
    for number in (1, 2):
        running += [(Pod.create(f"{size}-{number}", size).await_placed(), size) for size in EXAMPLE]

    def await_limits() -> None:
        totals: Counter[str] = Counter()
        for pod, size in running:
            totals[pod.await_quota(EXAMPLE[size][1])["uuid"]] += round(EXAMPLE[size][0] * 100)
        assert list(totals.values()) == [100, 100], totals
        await_shares({pod.pid: EXAMPLE[size][0] for pod, size in running})
        for pod, size in running:
            wanted = ('namespace="default"', f'pod="{pod.name}"', f" {EXAMPLE[size][1] << 20}")
            until(f"the metrics of {pod.name}", partial(has_quota_metric, wanted))

    def has_quota_metric(parts: tuple[str, ...]) -> bool:
        lines = [line for line in driver.metrics() if "tenant_memory_quota_bytes{" in line]
        return any(all(part in line for part in parts) for line in lines)

    def replace_one(name: str) -> None:
        """The newcomer waits until a pod of its size has gone."""
        old, size = running.pop()
        new = Pod.create(name, size)
        new.await_unplaceable()
        assert new.get()["status"]["phase"] == "Pending"
        old.delete()
        new.await_quota(EXAMPLE[size][1])
        assert old.name not in driver.grants()
        running.append((new, size))

    await_limits()
    replace_one("seventh")

    # A pod that was disturbed would lose its PID in the record: none of them restarts.
    grants = driver.grants()
    driver.kill("driver", "daemon")
    assert until("the daemon", driver.grants) == grants
    await_limits()
    replace_one("after-the-kill")

    grants, slices = driver.grants(), {each["metadata"]["uid"] for each in driver.slices()}
    registrations = driver.log().count("registered")
    cluster.start_kubelet()
    until("registration", lambda: driver.log().count("registered") > registrations)
    api.call("DELETE", api.SLICES)
    until("new slices", lambda: len({s["metadata"]["uid"] for s in driver.slices()} - slices) == 2)
    assert driver.grants() == grants
    replace_one("after-the-kubelet")
    await_limits()


def escapes() -> None:
    """A pod that clears its environment, or fills it with settings, is still limited."""
    # The second GPU, so that the first is there to be opened by mistake.
    uuid = record(gpus.MACHINE)["uuids"][1]
    there = f'{attribute("uuid")} == "{uuid}"'
    quarter = template("quarter", claim_spec({"compute": "0.25", "memory": "2Gi"}, selector=there))
    half = template("half", claim_spec({"compute": "0.5", "memory": "3Gi"}, selector=there))
    greed = {"FRACTION": "1", "MODE": "observe", "TENANT": "other", "DIR": "/dev/shm/other"}
    cleared = Pod.create("cleared", quarter, "clear")
    greedy = Pod.create("greedy", quarter, env={f"GPUFRAC_{k}": v for k, v in greed.items()})
    honest = Pod.create("honest", half)
    for pod, mib in ((cleared, 2048), (greedy, 2048), (honest, 3072)):
        assert pod.await_quota(mib)["uuid"] == uuid
    assert "opened 1 of 2 GPUs" in cleared.output(), cleared.output()
    await_shares({cleared.pid: 0.25, greedy.pid: 0.25, honest.pid: 0.5})


def root() -> None:
    """Root in a pod writes its own GPU's live file and nothing else, and is no administrator."""
    table = Path("/run/gpufrac")
    pair = []
    for index in (0, 1):
        spec = claim_spec({"memory": "2Gi"}, selector=f"{attribute('index')} == {index}")
        pair.append(Pod.create(f"root-{index}", template(f"gpu-{index}", spec), user=0))
    own, other = (pod.await_quota(2048)["uuid"] for pod in pair)
    until("the pod's status", lambda: "containerID" in pair[0].container())
    inside = partial(cluster.execute, pair[0].container())
    grants = driver.grants()

    for name in ("grants", "new", f"{other}.live", f"{other}.export/live"):
        assert "Read-only" in (said := inside("/sh", "-c", f": >{table}/{name}")), (name, said)
    curl = partial(inside, "/curl", "-sS", "--unix-socket", f"{table}/control.sock")
    url = "http://localhost/v1/grants"
    neighbour = grants["root-1"]["name"]
    assert neighbour in curl(url)
    for words in (
        ("-XDELETE", f"{url}/{neighbour.replace('/', '%2F')}"),
        ("-XPUT", '-d{"memory": "9GiB"}', f"{url}/more"),
    ):
        assert "can't change grants" in (said := curl(*words)), said
    assert driver.grants() == grants

    def have_rejoined() -> bool:
        return [each["used_bytes"] > 1 << 30 for each in gpus.tenants()] == [True, True]

    assert inside("/sh", "-c", f": >{table}/{own}.export/live") == ""
    until("the pod to repair its truncated file", have_rejoined)
    (table / f"{own}.live").unlink()
    until("the pod to join the new file", have_rejoined)

    administer = partial(cluster.execute, driver.containers()["daemon"], "/usr/bin/gpufrac")
    administer("set", "outsider", "--compute=0.1", "--gpu=0")
    assert None in driver.grants()
    administer("remove", "outsider")
    assert driver.grants() == grants


def parameters() -> None:
    """A claim asks for one amount, or sets a limit and a priority. Bad ones are refused."""
    first, second = (f"{attribute('index')} == {index}" for index in (0, 1))
    limits = {"computeLimit": 0.3, "priority": "high"}
    capped = Pod.create("capped", template("capped", claim_spec({"compute": "0.1"}, limits, first)))
    plain = Pod.create("plain", template("plain", claim_spec({"memory": "2G"}, None, second)))
    Pod.create("bad", template("bad", claim_spec({"memory": "1Gi"}, {"computeLimit": 30})))
    capped.await_quota(4096)
    plain.await_quota(1908)

    def limit_bites() -> bool:
        parts = busy_parts(gpus.MACHINE, WINDOW_SECONDS)
        assert 0.2 < parts[capped.pid] < 0.35 and parts[plain.pid] > 0.6, parts
        return True

    until("the limit", limit_bites)
    tenants = gpus.tenants()
    priorities = {
        each["name"].split("-")[0]: each["settings"]["priority"]["value"] for each in tenants
    }
    assert priorities == {"default/capped": "high", "default/plain": "normal"}, priorities
    reason = "bad parameters in the claim: computeLimit is 30: expected a fraction"
    until("the refusal", lambda: reason in pods.events())
    assert sorted(driver.grants()) == ["capped", "plain"]


def swappable() -> None:
    """Two swappable claims are granted one GPU, though their quotas don't fit it together."""
    first = f"{attribute('index')} == 0"
    template("lender", claim_spec({"memory": "1Mi"}, {"swap": True, "quota": "40Gi"}, first))
    names = ["lender-1", "lender-2"]
    for name in names:
        Pod.create(name, "lender")
    until("both grants", lambda: set(driver.grants()) == set(names))
    for grant in driver.grants().values():
        granted = [(each["index"], each["memory_bytes"], each["swap"]) for each in grant["gpus"]]
        assert granted == [(0, 40 << 30, True)], grant

    def offered() -> set[str]:
        return {device["capacity"]["memory"]["value"] for device in driver.devices().values()}

    until("room to be kept for the quota", lambda: offered() == {"39863Mi", "81079Mi"})
    pods.delete_all()
    until("that room to be offered again", lambda: offered() == {"81079Mi"})


def several() -> None:
    """A claim with requests on two GPUs is one tenant, with its own amounts on each."""
    requests = []
    for index, compute in enumerate(("0.4", "0.7")):
        spec = claim_spec({"compute": compute}, selector=f"{attribute('index')} == {index}")
        requests.append(spec["devices"]["requests"][0] | {"name": f"gpu-{index}"})
    both = template("both", {"devices": {"requests": requests}})
    pod = Pod.create("both", both, "clear")
    until("both GPUs to open", lambda: "opened 2 of 2 GPUs, with 4096 MiB" in pod.output())
    shares = {each["index"]: each["compute"] for each in driver.grants()["both"]["gpus"]}
    assert shares == {0: 0.4, 1: 0.7}, shares


def overbooking() -> None:
    """If the scheduler hands out room twice, the node makes the second pod wait for it."""
    first = Pod.create("first", template("hog", claim_spec({"compute": "0.7"})))
    uuid = first.await_quota(4096)["uuid"]
    allocation = api.items(pods.CLAIMS)[0]["status"]["allocation"]
    api.call("POST", pods.CLAIMS, pods.named("twice", claim_spec({"compute": "0.7"})))
    allocation["devices"]["results"][0]["shareID"] = "00000000-0000-4000-8000-000000000001"
    api.call("PATCH", f"{pods.CLAIMS}/twice/status", {"status": {"allocation": allocation}})
    second = Pod.create("second", {"resourceClaimName": "twice"})
    until("the refusal", lambda: "no room for tenant default/twice" in pods.events())
    assert list(driver.grants()) == ["first"] and list(uses(gpus.MACHINE)) == [first.pid]
    first.delete()
    assert second.await_quota(4096)["uuid"] == uuid


def orphans() -> None:
    """A grant whose claim has gone is dropped. Others stay, and an outsider's isn't offered."""
    api.call("POST", pods.CLAIMS, pods.named("shared", claim_spec({"memory": "2Gi"})))
    first = Pod.create("first", {"resourceClaimName": "shared"})
    doomed = Pod.create("doomed", "small")
    first.await_quota(2048)
    doomed.await_quota(15 << 10)
    second = Pod.create("second", {"resourceClaimName": "shared"})
    until("a pod to find its claim's memory taken", lambda: "no room" in second.output())
    gpus.gpufrac("set", "outsider", "--compute=0.1", "--gpu=0")

    # With no kubelet, nobody asks the driver to unprepare.
    cluster.stop("kubelet")
    for pod in (doomed, first):
        api.call("DELETE", f"{pods.PODS}/{pod.name}?gracePeriodSeconds=0")
    until("the sweep", lambda: set(driver.grants()) == {"second", None})
    left = [each for each in gpus.tenants() if "doomed" in each["name"]]
    assert [(each["is_granted"], each["quota_bytes"]) for each in left] == [(False, 15 << 30)]
    assert len(driver.cdi_files()) == 2, driver.cdi_files()

    def offered() -> list[str]:
        return sorted(each["capacity"]["compute"]["value"] for each in driver.devices().values())

    until("the lesser offer", lambda: offered() == ["1", "900m"])

    gpus.gpufrac("remove", "outsider")
    cluster.start_kubelet()
    until("the deleted pods to end", lambda: not uses(gpus.MACHINE))


def failure() -> None:
    """A GPU that fails is withdrawn, and comes back when it works."""
    lost, sound = record(gpus.MACHINE)["uuids"]
    simulator(gpus.MACHINE, "lose", "0")
    until("the withdrawal", lambda: list(driver.devices()) == [sound])
    most = template("most", claim_spec({"compute": "0.6"}))
    assert Pod.create("placed", most).await_quota(4096)["uuid"] == sound
    waiting = Pod.create("waiting", most)
    waiting.await_unplaceable()
    simulator(gpus.MACHINE, "find", "0")
    assert waiting.await_quota(4096)["uuid"] == lost


def mig() -> None:
    """MIG instances take their GPU's place, and pods share one like any GPU."""
    until("MIG mode", lambda: [gpus.gpufrac("mig", "enable", "--gpu=1")])
    gpus.gpufrac("mig", "create", "--gpu=1", "3g.40gb", "1g.10gb")
    gpus.generate_cdi_spec()
    whole, _, *instances = record(gpus.MACHINE)["uuids"]
    until("the instances", lambda: sorted(driver.devices()) == sorted([whole, *instances]))
    profiles = {d["attributes"]["profile"]["string"]: uuid for uuid, d in driver.devices().items()}
    assert sorted(profiles) == ["", "1g.10gb", "3g.40gb"], profiles

    there, shares = f'{attribute("profile")} == "3g.40gb"', (0.3, 0.7)
    specs = [claim_spec({"compute": str(share)}, selector=there) for share in shares]
    tenants = [Pod.create(f"mig-{n}", template(f"mig-{n}", spec)) for n, spec in enumerate(specs)]
    assert {pod.await_quota(4096)["uuid"] for pod in tenants} == {profiles["3g.40gb"]}
    await_shares({pod.pid: share for pod, share in zip(tenants, shares, strict=True)})

    pods.delete_all()
    until("MIG mode to end", lambda: [gpus.gpufrac("mig", "disable", "--gpu=1")])
    until(
        "the whole GPUs", lambda: sorted(driver.devices()) == sorted(record(gpus.MACHINE)["uuids"])
    )


def gate() -> None:
    """Where the cluster drops the capacity fields, the driver names the gate and offers nothing."""
    cluster.start_api_server(has_gate=False)
    api.call("DELETE", api.SLICES)
    advice = f"turn on the feature gate {cluster.GATE}"
    until("the driver's log", lambda: advice in driver.log())
    until("its probe to say so", lambda: advice in driver.probe())
    until("the pod to be unready", lambda: not driver.containers()["driver"]["ready"])
    assert not driver.slices()


CHECKS = [
    publishing,
    privileges,
    sharing,
    escapes,
    root,
    parameters,
    swappable,
    several,
    overbooking,
    orphans,
    failure,
    mig,
    guide,
    crowd,
    gate,
]
