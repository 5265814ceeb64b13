"""One request through a gateway, as a client would make it."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ..probing.server import NotYet, Server
from ..shared.wire import Call, HostError, Json
from ..state.store import Store
from .proxy import gateway_of

if TYPE_CHECKING:
    from ..shared.records import StoredProbe


def try_gateway(call: Call, store: Store, name: str, probe: StoredProbe, model: str) -> Json:
    gateway = gateway_of(store, (store.find_gateway(name) or {}))
    probe = {**(probe.get("pairing") or {}).get("probe", probe), "request_timeout": probe["request_timeout"]}
    probe = {**probe, "health_endpoint": "/health", "warmup_max_tokens": 1}
    server = Server(gateway.record["release"], probe, next(iter(gateway.record["keys"]), None))
    began = time.monotonic()
    try:
        if probe["task"] != "none":
            server.warm_up(model)
        elif (status := server.health()) != 200:
            raise NotYet(f"/health answers {status or 'nothing'}")
    except (HostError, NotYet) as error:
        return {"problem": gateway.redactor()(str(error))}
    return {"problem": None, "latency_ms": (time.monotonic() - began) * 1000}
