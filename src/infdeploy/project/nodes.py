"""Reads and checks a service's `nodes`, which are the hosts that one replica spans."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from infdeploy.documents.tree import Table
from infdeploy.engines.roles import Engine
from infdeploy.findings import Findings, did_you_mean
from infdeploy.formats import Template
from infdeploy.formats.template import flag_key
from infdeploy.project.model.host import Host
from infdeploy.project.model.service import Nodes, Service


def read_nodes(keys: Table, template: Template, engine: Engine, findings: Findings) -> Nodes | None:
    """Reads `nodes`. Returns None for a replica that is an ordinary server on one host."""

    def refuse(message: str, fix: str, key: str = "nodes") -> None:
        findings.error("bad-nodes", message, fix, keys.origin_of(key))

    given, sets = keys.get("nodes") or _flagged_count(keys, template, engine) or template.nodes, []
    if isinstance(given, list):
        sets = [tuple(one) for one in (given if isinstance(given[0], list) else [given])]
    count = len(sets[0]) if sets else given
    if any(len(set(one)) != count or len(one) != count for one in sets):
        refuse(f"each list in `nodes` needs {count} different hosts", "give them one length, and repeat no host")
    if engine.ranks.get("counted_by_template") and count != template.nodes:
        refuse(f"`nodes` gives {count}, and the template is for {template.nodes}", "make them agree")
    elif count > 1 and not engine.ranks:
        refuse(f"{engine.title} cannot span hosts", "remove `nodes`, or add `ranks` to its role")
    elif count > 1 or sets or "launcher" in engine.ranks:
        return Nodes(count, tuple(sets), keys.get("rendezvous_port", template.rendezvous_port))
    elif "rendezvous_port" in keys:
        refuse("`rendezvous_port` is for a replica that spans hosts", "set `nodes`, or remove it", "rendezvous_port")
    return None


def _flagged_count(keys: Table, template: Template, engine: Engine) -> int | None:
    """Returns the number of nodes that the engine's own flag gives, unless the ranks are wired up by hand."""
    flags = {setting.key: setting.value for setting in template.settings}
    flags |= {flag_key(flag): value for flag, value in keys.get("args", {}).items()}
    wiring = {flag_key(word) for word in engine.ranks.get("args", ()) if word.startswith("--")}
    count = str(flags.get(engine.nodes_flag or ""))
    is_count = count.isascii() and count.isdigit() and len(count) < 5
    return int(count) if is_count and wiring.isdisjoint(flags) and "config" not in flags else None


def check_nodes(keys: Table, service: Service, findings: Findings) -> None:
    def refuse(key: str, message: str, fix: str, code: str = "conflicting-keys") -> None:
        findings.error(code, message, fix, service.origins.get(key) or service.origin_of("nodes"))

    if not service.nodes:
        return
    ranks, words = service.engine.ranks, service.command.words
    for flag in {*ranks.get("args", ()), *ranks.get("follower_args", ())}.intersection(words):
        if flag.startswith("--"):
            fix = "remove it; `rendezvous_port` sets the port where the ranks meet"
            refuse("args", f"with `nodes`, {flag} is set by infdeploy", fix, "reserved-flag")
    for flag, value in ranks.get("refused", {}).items():
        if (f"--{flag}", value) in itertools.pairwise(words) or (value == "*" and f"--{flag}" in words):
            written = f"--{flag} {value}".removesuffix(" *")
            refuse("args", f"with `nodes`, {service.engine.title} refuses {written}", "remove it", "bad-flag")
    if service.gpu_share:
        refuse("gpu_share", "a replica that spans hosts takes whole GPUs", "remove `gpu_share`")
    if ranks.get("token_env") in service.env:
        refuse("env", f"{ranks['token_env']} is generated for each start", "remove it, or move it to `secrets`")
    if service.template.node_gpus and service.image:
        message = "the coordinator starts its workers with the host's ssh, which an image does not have"
        refuse("image", message, "set `executable` instead")
    if service.template.node_gpus and "gpus" in keys and service.gpu_count != len(service.template.node_gpus[0]):
        refuse("gpus", "`gpus` and the template's ranks differ in number", "remove `gpus`")
    if service.template.packages and not service.install:
        message = f"`requirements` go only into what `install` builds, so {service.name} is taken to have them"
        findings.warn("not-installed", message, "see that it has, or use `install`", service.origin_of("template"))


def with_named_nodes(on_hosts: dict[str, Service], hosts: Mapping[str, Host], findings: Findings) -> dict[str, Service]:
    """Checks the hosts that `nodes` names, or finds them from the template's addresses. Returns the services."""
    service = next(iter(on_hosts.values()), None)
    if not service or not service.nodes:
        return on_hosts
    for name in {name for one in service.nodes.sets for name in one} - on_hosts.keys():
        message = f'`nodes` names "{name}", which is not among the `hosts` of {service.name}'
        findings.error("bad-nodes", message, did_you_mean(name, on_hosts), service.origin_of("nodes"))
    known = {address: name for name in on_hosts for address in (hosts[name].login.address, hosts[name].address, name)}
    found = tuple(known.get(address, "") for address in service.template.node_addresses)
    if "nodes" in service.origins or not found or "" in found or len(set(found)) < len(found):
        return on_hosts
    nodes = replace(service.nodes, sets=(found,))
    return {name: replace(one, nodes=nodes) for name, one in on_hosts.items()}
