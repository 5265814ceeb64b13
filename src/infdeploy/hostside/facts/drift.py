"""What `drift` asks of a host."""

from __future__ import annotations

from ..shared.wire import Call, Json
from ..state.store import Store
from ..unmanaged import find
from .host import observe


def audit(call: Call, store: Store, needs: Json, nonce: str, holder: None, asked: Json) -> Json:
    """`observe`, with the servers that are not ours as `extra`."""
    return {**observe(call, store, needs, nonce), "extra": find.servers(store)}
