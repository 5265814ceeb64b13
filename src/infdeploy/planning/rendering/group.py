"""Renders what the release of a rank has beyond an ordinary one: its `group`, arguments and variables."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from infdeploy.engines.role_parts import RankWiring
from infdeploy.formats.ninfer_nodes import Distributed, Node, Worker, ordered_nodes, ranks_on
from infdeploy.hostside.shared.addresses import authority
from infdeploy.planning.checks.ports import PORTS_PER_GROUP, named_rendezvous
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.placement.gpus import Spot
from infdeploy.planning.release import Release

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.records import Group

# Between the engines' internal ports and the kernel's own range. A prime, so that 8000 and 8100 differ.
_FIRST_PORT, _RANGES = 26000, 97
# What NInfer's examples have for an account.
_PLACEHOLDER_USER = "user"


@dataclass(frozen=True)
class Rank:
    """Is one host's part of a replica that spans hosts. It also knows where the other parts run."""

    number: int
    # All the replica's, in the order of their ranks.
    spots: Sequence[Spot]
    facts: Sequence[HostFacts]

    @property
    def _ranks(self) -> RankWiring:
        return self.spots[self.number].service.engine.ranks

    @property
    def _addresses(self) -> list[str]:
        """Returns each rank's address. A host that has none is refused later, and its name stands in until then."""
        return [facts.network.address or host for host, facts in zip(self.spots[0].nodes, self.facts, strict=True)]

    @property
    def port(self) -> int:
        head = self.spots[0]
        return named_rendezvous(head.service, head.slot) or _FIRST_PORT + head.port % _RANGES * PORTS_PER_GROUP

    def to_json(self) -> Group:
        service, token = self.spots[self.number].service, self._ranks.get("token_env")
        return {
            "hosts": list(self.spots[0].nodes),
            "rank": self.number,
            "address": self._addresses[self.number],
            "head": self._addresses[0],
            "port": self.port,
            "id": "",
            "token_env": None if token in service.secrets else token,
            "is_claim": bool(self.number and service.template.node_gpus),
            "has_launcher": service.engine.launcher is not None,
        }

    def arguments(self) -> list[str]:
        followers = self._ranks.get("follower_args", ()) if self.number else ()
        return [self._filled(word) for word in (*self._ranks.get("args", ()), *followers)]

    def env(self) -> dict[str, str]:
        own = {name: self._filled(value) for name, value in self._ranks.get("env", {}).items()}
        return {**self._socket_variables(self.number), **own}

    def config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns NInfer's settings, with the hosts and GPUs that the replica was given."""
        if "distributed" not in config:
            return config
        written: Distributed = config["distributed"]
        nodes = []
        ranks: list[Worker] = []
        for number, node in enumerate(ordered_nodes(written)):
            spot = self.spots[number]
            # A remote worker gets neither the unit's environment nor its narrowed view of the GPUs.
            sockets = {name: value for name, value in self._socket_variables(number).items() if "NCCL" in name}
            chosen = {name: spot.service.env.get(name, value) for name, value in sockets.items()}
            environment = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **chosen, **node.get("environment", {})}
            login = {"ssh": f"{self._account(node, number)}@{self._addresses[number]}"} if number else {}
            nodes.append({**node, **login, "environment": environment})
            devices = spot.gpus if number else range(len(spot.gpus))
            ranks += [
                {**rank, "device": device} for rank, device in zip(ranks_on(written, node), devices, strict=False)
            ]
        place = {"control_host": self._addresses[0], "control_port": self.port}
        ranks.sort(key=lambda rank: rank["rank"])
        return {**config, "distributed": {**written, **place, "nodes": nodes, "ranks": ranks}}

    def _account(self, node: Node, number: int) -> str:
        named = str(node["ssh"]).removeprefix("ssh://").rpartition("@")[0]
        if named and named != _PLACEHOLDER_USER:
            return named
        return self.spots[number].service.user or self.facts[number].login_user

    def _socket_variables(self, number: int) -> dict[str, str]:
        peers = [address for at, address in enumerate(self._addresses) if at != number]
        return self.facts[number].network.socket_variables(peers)

    def _filled(self, text: str) -> str:
        head = self._addresses[0]
        values = {
            "NODES": len(self.spots),
            "RANK": self.number,
            "GPUS": len(self.spots[self.number].gpus),
            "ADDRESS": self._addresses[self.number],
            "HEAD": head,
            "HEAD_PORT": self.port,
            "RENDEZVOUS": authority(head, self.port),
        }
        return re.sub(r"\$\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), text)


def group_id(releases: Iterable[Release]) -> str:
    return hashlib.sha256(" ".join(release.id for release in releases).encode()).hexdigest()[:12]


def in_group(release: Release, identity: str) -> Release:
    assert release.group
    return replace(release, group={**release.group, "id": identity}).named_by_content()
