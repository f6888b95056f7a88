"""Tenants' claims and pods."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

from harness import REPOSITORY, Json, run, until, uses

from . import api, driver, gpus
from .cluster import NODE
from .images import TENANT_IMAGE

NAMESPACE = "default"
PODS = f"{api.CORE}/namespaces/{NAMESPACE}/pods"
CLAIMS = f"{api.RESOURCES}/namespaces/{NAMESPACE}/resourceclaims"
TEMPLATES = f"{api.RESOURCES}/namespaces/{NAMESPACE}/resourceclaimtemplates"
NOBODY = 65534

pids = itertools.count(100)


def add_example_templates() -> None:
    """The example's pods need an image from a registry, so the API server only checks those."""
    example = f"--filename={REPOSITORY}/deploy/kubernetes/example.yaml"
    checked = ("kubectl", "apply", example, "--dry-run=server", "--output=json")
    for each in json.loads(until("the example to pass", lambda: run(*checked)))["items"]:
        if each["kind"] == "ResourceClaimTemplate":
            api.call("POST", TEMPLATES, named(each["metadata"]["name"], each["spec"]))


def named(name: str, spec: Json) -> Json:
    return {"metadata": {"name": name}, "spec": spec}


def claim_spec(amounts: Json, parameters: Json | None = None, selector: str = "true") -> Json:
    request = {
        "deviceClassName": driver.NAME,
        "capacity": {"requests": amounts},
        "selectors": [{"cel": {"expression": selector}}],
    }
    config = [{"opaque": {"driver": driver.NAME, "parameters": parameters}}] if parameters else []
    return {"devices": {"requests": [{"name": "gpu", "exactly": request}], "config": config}}


def template(name: str, spec: Json) -> str:
    api.call("POST", TEMPLATES, named(name, {"spec": spec}))
    return name


def pod_spec(claim: Json, container: Json) -> Json:
    ours = {"name": "main", "image": TENANT_IMAGE, "resources": {"claims": [{"name": "gpu"}]}}
    return {
        "resourceClaims": [{"name": "gpu"} | claim],
        "containers": [ours | container],
        "securityContext": {"runAsUser": NOBODY},
        "automountServiceAccountToken": False,
        "hostNetwork": True,
        "restartPolicy": "Never",
        "tolerations": [{"operator": "Exists"}],
    }


@dataclass
class Pod:
    name: str
    pid: int

    @staticmethod
    def create(
        name: str, claim: str | Json, *words: str, env: Json | None = None, user: int = NOBODY
    ) -> "Pod":
        """`claim` is a template's name, or a reference to a claim."""
        pod = Pod(name, next(pids))
        variables = [{"name": key, "value": value} for key, value in (env or {}).items()]
        spec = pod_spec(
            {"resourceClaimTemplateName": claim} if isinstance(claim, str) else claim,
            {
                "args": [str(pod.pid), *words],
                "env": variables,
                "securityContext": {"runAsUser": user},
            },
        )
        api.call(
            "POST", PODS, named(name, spec | {"nodeSelector": {"kubernetes.io/hostname": NODE}})
        )
        return pod

    def get(self) -> Json:
        return dict(api.call("GET", f"{PODS}/{self.name}"))

    def await_placed(self) -> "Pod":
        until(f"{self.name} to be placed", lambda: self.get()["spec"].get("nodeName"))
        return self

    def await_unplaceable(self) -> None:
        until(f"{self.name} to find no room", lambda: is_unplaceable(self.get()))

    def container(self) -> Json:
        return dict(
            until(f"{self.name} to run", lambda: self.get()["status"].get("containerStatuses"))[0]
        )

    def output(self) -> str:
        logs = Path("/var/log/pods").glob(f"{NAMESPACE}_{self.name}_*/main/*.log")
        return "".join(log.read_text() for log in logs)

    def await_quota(self, mib: int) -> Json:
        """Checks what it sees, and what it got by the simulator's record, which it returns."""
        until(f"{self.name} to fill its quota", lambda: "opened" in self.output())
        assert f"with {mib} MiB" in self.output(), self.output()
        use = uses(gpus.MACHINE)[self.pid]
        assert mib - 1024 <= use["peak_bytes"] >> 20 <= mib, (self, use)
        return use

    def delete(self) -> None:
        api.call("DELETE", f"{PODS}/{self.name}")


def is_unplaceable(pod: Json) -> bool:
    return any(
        "cannot allocate" in c.get("message", "") for c in pod["status"].get("conditions", [])
    )


def events() -> str:
    return "\n".join(e["message"] for e in api.items(f"{api.CORE}/namespaces/{NAMESPACE}/events"))


def delete_all() -> None:
    api.call("DELETE", PODS)
    api.call("DELETE", CLAIMS)
    until("the pods and claims to go", lambda: not api.items(PODS) and not api.items(CLAIMS))
    until("their grants to go", lambda: not driver.grants())
    assert not driver.cdi_files(), driver.cdi_files()
