"""Reads NInfer's [distributed] table as a list of hosts: the coordinator first, then the others as listed."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any


def ordered_nodes(distributed: Mapping[str, Any]) -> list[Any]:
    return sorted(distributed["nodes"], key=lambda node: node["id"] != distributed.get("coordinator_node", 0))


def ranks_on(distributed: Mapping[str, Any], node: Mapping[str, Any]) -> list[Any]:
    return sorted((one for one in distributed["ranks"] if one["node"] == node["id"]), key=_device)


def template_fields(distributed: Mapping[str, Any]) -> dict[str, Any]:
    nodes = ordered_nodes(distributed)
    return {
        "nodes": len(nodes),
        "node_gpus": tuple(tuple(map(_device, ranks_on(distributed, node))) for node in nodes),
        "node_addresses": tuple(node.get("ssh", distributed["control_host"]).rpartition("@")[2] for node in nodes),
        "rendezvous_port": distributed.get("control_port") or None,
        "shutdown_seconds": _seconds(distributed.get("shutdown_timeout", "30s")),
    }


def _device(rank: Mapping[str, Any]) -> int:
    return int(rank.get("device", 0))


def _seconds(duration: int | str) -> int:
    """Converts a duration to seconds. It returns 0 for an invalid one, which has been reported already."""
    found = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]{1,30})?) *(ms|s|)", str(duration))
    return math.ceil(float(found[1]) / (1 if found[2] == "s" else 1000)) if found else 0
