"""What `drift` asks of a host."""

from __future__ import annotations

from . import discovery
from .calls import Call, Json
from .observe import observe
from .store import Store


def audit(call: Call, store: Store, needs: Json, nonce: str, holder: None, asked: Json) -> Json:
    """`observe`, with the servers that are not ours as `extra`."""
    return {**observe(call, store, needs, nonce), "extra": discovery.servers(store)}
