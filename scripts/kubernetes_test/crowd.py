"""The stock scheduler on a larger cluster, whose other nodes exist only in the API server."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import Json, until

from . import api, driver, pods

NODES, CLAIMS = 50, 500
NAMESPACE = "crowd"
PODS = f"{api.CORE}/namespaces/{NAMESPACE}/pods"
CLAIMS_PATH = f"{api.RESOURCES}/namespaces/{NAMESPACE}/resourceclaims"
CAPACITY = {"compute": 1000, "memory": 81079}


def add_node(name: str, slices: list[Json]) -> None:
    """With copies of the slices that the driver published."""
    node = {"metadata": {"name": name, "labels": {NAMESPACE: "yes"}}}
    api.call("POST", f"{api.CORE}/nodes", node | {"status": {"allocatable": {"pods": "110"}}})
    for number, each in enumerate(slices):
        pool = each["spec"]["pool"] | {"name": f"{name}/{number}"}
        spec = each["spec"] | {"nodeName": name, "pool": pool}
        api.call("POST", api.SLICES, pods.named(f"{name}-{number}", spec))


def add_claim(name: str, asked: dict[str, int]) -> None:
    amounts = {"compute": f"{asked['compute']}m", "memory": f"{asked['memory']}Mi"}
    api.call("POST", CLAIMS_PATH, pods.named(name, pods.claim_spec(amounts)))


def schedule(name: str) -> None:
    """Waits for the verdict. The scheduler of 1.34.3 can miss an allocation that it is still
    storing, so pods that arrive together now and then overcommit a device: see `overbooking`."""
    spec = pods.pod_spec({"resourceClaimName": name}, {}) | {"nodeSelector": {NAMESPACE: "yes"}}
    api.call("POST", PODS, pods.named(name, spec))

    def has_verdict() -> bool:
        pod = api.call("GET", f"{PODS}/{name}")
        return "nodeName" in pod["spec"] or pods.is_unplaceable(pod)

    until(f"a verdict on {name}", has_verdict, pause=0.02)


def crowd() -> None:
    """With 50 more nodes and 500 claims, which ask for too much, no device is overcommitted."""
    api.call("POST", f"{api.CORE}/namespaces", {"metadata": {"name": NAMESPACE}})
    until("its account", lambda: api.items(f"{api.CORE}/namespaces/{NAMESPACE}/serviceaccounts"))
    dice, slices = random.Random(0), driver.slices()
    asks = {
        f"claim-{n}": {
            "compute": dice.choice([50, 100, 200, 300, 500]),
            "memory": dice.choice([2, 8, 15, 23, 39]) << 10,
        }
        for n in range(CLAIMS)
    }
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_node, [f"node-{n}" for n in range(NODES)], [slices] * NODES))
        list(pool.map(add_claim, asks, asks.values()))
    for name in asks:
        schedule(name)

    # By what was asked, and not by the scheduler's own account of it.
    taken: dict[str, Counter[str]] = {}
    placed = 0
    for claim in api.items(CLAIMS_PATH):
        for result in claim["status"].get("allocation", {}).get("devices", {}).get("results", []):
            taken.setdefault(result["pool"], Counter()).update(asks[claim["metadata"]["name"]])
            placed += 1
    for device, total in taken.items():
        assert all(total[name] <= most for name, most in CAPACITY.items()), (device, total)
    print(f"    {placed} of {CLAIMS} claims placed on {len(taken)} devices")
    assert len(taken) == NODES * len(slices) and CLAIMS * 0.6 < placed < CLAIMS
