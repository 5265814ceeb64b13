"""Reads NInfer's [distributed] table as a list of hosts: the coordinator first, then the others as listed."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict


class Node(TypedDict):
    """Is one `[[distributed.nodes]]`."""

    id: int
    worker: str
    artifact: str
    ssh: NotRequired[str]
    environment: NotRequired[Mapping[str, str]]


class Worker(TypedDict):
    """Is one `[[distributed.ranks]]`, which is a process on one GPU of a node."""

    rank: int
    node: int
    device: NotRequired[int]


class Distributed(TypedDict):
    """Holds the keys of `[distributed]` that infdeploy reads. `schemas/ninfer.schema.json` has them all."""

    nodes: Sequence[Node]
    ranks: Sequence[Worker]
    control_host: str
    control_port: NotRequired[int]
    coordinator_node: NotRequired[int]
    shutdown_timeout: NotRequired[int | str]


def ordered_nodes(distributed: Distributed) -> list[Node]:
    return sorted(distributed["nodes"], key=lambda node: node["id"] != distributed.get("coordinator_node", 0))


def ranks_on(distributed: Distributed, node: Node) -> list[Worker]:
    return sorted((one for one in distributed["ranks"] if one["node"] == node["id"]), key=_device)


def template_fields(distributed: Distributed) -> dict[str, Any]:
    nodes = ordered_nodes(distributed)
    return {
        "nodes": len(nodes),
        "node_gpus": tuple(tuple(map(_device, ranks_on(distributed, node))) for node in nodes),
        "node_addresses": tuple(node.get("ssh", distributed["control_host"]).rpartition("@")[2] for node in nodes),
        "rendezvous_port": distributed.get("control_port") or None,
        "shutdown_seconds": _seconds(distributed.get("shutdown_timeout", "30s")),
    }


def _device(rank: Worker) -> int:
    return int(rank.get("device", 0))


def _seconds(duration: int | str) -> int:
    """Converts a duration to seconds. It returns 0 for an invalid one, which has been reported already."""
    found = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]{1,30})?) *(ms|s|)", str(duration))
    return math.ceil(float(found[1]) / (1 if found[2] == "s" else 1000)) if found else 0
