"""The private cluster's API server, as its administrator."""

import functools
import http.client
import json
import secrets
import ssl
import threading
from typing import Any

from harness import WORK, Json

TOKEN = secrets.token_hex(16)
CERTIFICATE = WORK / "certificates/apiserver.crt"
# The first address of the service range too, so that pods find it as they do in any cluster.
ADDRESS = "127.0.0.1"

CORE = "/api/v1"
RESOURCES = "/apis/resource.k8s.io/v1"
SLICES = f"{RESOURCES}/resourceslices"


@functools.cache
def connection_of(_thread: int) -> http.client.HTTPSConnection:
    """It connects again after it has been closed."""
    trust = ssl.create_default_context(cafile=CERTIFICATE)
    return http.client.HTTPSConnection(ADDRESS, context=trust, timeout=60)


def call(method: str, path: str, body: Json | None = None, token: str = TOKEN) -> Any:
    connection = connection_of(threading.get_ident())
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {token}", "Content-Type": kind}
    try:
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        answer = response.read().decode()
    except OSError:
        connection.close()
        raise
    if response.status >= 300:
        raise OSError(f"{method} {path}: {response.status} {answer:.500}")
    return json.loads(answer) if answer.startswith("{") else answer


def items(path: str) -> list[Json]:
    return list(call("GET", path)["items"])
