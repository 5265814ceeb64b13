"""Before anything stops: the hosts of each replica that is to change reach each other."""

from __future__ import annotations

import contextlib
import secrets
import tomllib
from collections.abc import Sequence
from typing import Any

from infdeploy.formats.ninfer_nodes import ordered_nodes
from infdeploy.hostside import calls
from infdeploy.operations.session.parallel import by_item, in_parallel
from infdeploy.operations.session.session import Session
from infdeploy.planning.steps import Step
from infdeploy.ssh.errors import HostFailure


def check_peers(session: Session, steps: Sequence[Step]) -> None:
    groups: dict[tuple[str, int, tuple[str, ...]], list[Step]] = {}
    for step in steps:
        if step.action != "none" and step.release and step.release.group and session.facts[step.host].network.address:
            groups.setdefault((step.service, step.slot, step.release.nodes), []).append(step)
    whole = [ranks for (_, _, hosts), ranks in groups.items() if len(ranks) == len(hosts)]
    in_parallel(lambda ranks: _check(session, ranks), whole, session.fleet.forks)


def _check(session: Session, ranks: Sequence[Step]) -> None:
    def ask(step: Step, call: str, **arguments: Any) -> Any:
        try:
            return session.call(step.host, step.name, getattr(calls, call), **arguments)
        except HostFailure as failure:
            session.findings.extend([failure.at(f"{step.host}: {step.service}")])
            return None

    def listen(step: Step) -> list[dict[str, Any]]:
        assert step.release and step.release.group
        own = {"token": tokens[step], "address": step.release.group["address"]}
        reply = ask(
            step, "await_peers", **own, rendezvous=None if step.release.is_follower else step.release.group["port"]
        )
        return [{**own, "host": step.host, "port": port} for port in reply["ports"]] if reply else []

    def stop_listening(step: Step) -> None:
        with contextlib.suppress(HostFailure):
            session.call(step.host, step.name, calls.stop_awaiting, token=tokens[step])

    tokens = {step: secrets.token_hex(8) for step in ranks}
    places = by_item(listen, ranks)
    peers = [place for own in places.values() for place in own]
    in_parallel(lambda step: ask(step, "reach_peers", peers=[one for one in peers if one["host"] != step.host]), ranks)
    in_parallel(stop_listening, (step for step in ranks if places[step]))
    for step in ranks:
        if step.spec and step.spec.template.node_gpus and step.release and step.release.config:
            listed = ordered_nodes(tomllib.loads(step.release.config)["distributed"])
            nodes = [{**node, "host": host} for node, host in zip(listed, step.release.nodes, strict=True)]
            ask(step, "check_workers", account=step.release.account, nodes=nodes)
