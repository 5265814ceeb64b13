"""Groups servers into services. Servers that are alike become the replicas of one."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from infdeploy.findings import Findings
from infdeploy.importing.services.servers import Server, name_for
from infdeploy.importing.services.settings import Secret
from infdeploy.importing.unknowns import UNKNOWN

_ORDER = (
    *("name", "hosts", "template", "runtime", "image", "executable", "model", "replicas", "nodes", "gpus", "gpu_share"),
    *("port", "bind", "user", "args", "env", "volumes", "secrets", "api_key", "readiness"),
)

# Alike servers on one host, on ports that count up.
_Run = list[Server]


class Jinja(str):
    """Marks text that is meant to be evaluated."""


@dataclass(frozen=True)
class Imported:
    """Holds one service as it will be written: its keys, its template, and the servers that it stands for."""

    keys: dict[str, Any]
    template: dict[str, Any] | str
    servers: Sequence[Server]
    # The variables that its secrets are read from.
    variables: Sequence[str] = field(default=())


def as_services(servers: Sequence[Server], hosts: str, name: str | None, findings: Findings) -> list[Imported]:
    """Returns the services that the servers make up. Servers that are on no host yet get the pattern `hosts`."""
    groups = [group for alike in _alike(servers) for group in _across_hosts(_runs(alike))]
    names = _distinct([name or _name(group) for group in groups])
    users = Counter((one.launch.host, index) for one in servers if isinstance(one.gpus, tuple) for index in one.gpus)
    variables: dict[str, str] = {}
    return [_service(own, group, hosts, users, variables, findings) for own, group in zip(names, groups, strict=True)]


def _alike(servers: Iterable[Server]) -> Iterable[list[Server]]:
    found: dict[str, list[Server]] = {}
    for one in servers:
        secrets = {name: secret.value for name, secret in one.secrets.items()}, one.api_key and one.api_key.value
        count = len(one.gpus) if isinstance(one.gpus, tuple) else one.gpus
        found.setdefault(json.dumps([one.template, one.keys, secrets, count], sort_keys=True), []).append(one)
    return found.values()


def _runs(alike: Sequence[Server]) -> Iterator[_Run]:
    for host in dict.fromkeys(one.launch.host for one in alike):
        runs: list[_Run] = []
        for one in sorted((one for one in alike if one.launch.host == host), key=lambda one: str(one.port).zfill(5)):
            last = runs[-1][-1] if runs else None
            # A file may start the same server in two of its branches.
            if last and (last.bind, last.port) == (one.bind, one.port):
                continue
            if last and last.bind == one.bind and isinstance(last.port, int) and one.port == last.port + 1:
                runs[-1].append(one)
            else:
                runs.append([one])
        yield from runs


def _across_hosts(runs: Iterable[_Run]) -> list[list[_Run]]:
    """Groups runs on different hosts that one service can describe.

    `replicas` is spread evenly, with any extra ones on the first hosts, so the runs' lengths must follow that.
    """
    groups: list[list[_Run]] = []
    for run in runs:
        for group in groups:
            is_new_host = all(other[0].launch.host != run[0].launch.host for other in group)
            if is_new_host and len(group[0]) - 1 <= len(run) <= len(group[-1]):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _name(group: Sequence[_Run]) -> str:
    names = Counter(name_for(one) for run in group for one in run)
    first = names.most_common(1)[0][0]
    # vllm-0 and vllm-1 are replicas of vllm.
    return re.sub(r"-\d+$", "", first) if len(names) > 1 else first


def _distinct(names: Sequence[str]) -> list[str]:
    taken: list[str] = []
    for name in names:
        numbered = (f"{name[:44].rstrip('-')}-{number}" for number in itertools.count(2))
        taken.append(name if name not in taken else next(one for one in numbered if one not in (*taken, *names)))
    return taken


def _service(
    name: str,
    group: Sequence[_Run],
    hosts: str,
    users: Counter[tuple[str | None, int]],
    variables: dict[str, str],
    findings: Findings,
) -> Imported:
    first, servers = group[0][0], [one for run in group for one in run]
    own = [run[0].launch.host for run in group]
    keys = {**first.keys, "name": name, "hosts": own}
    if own == [None]:
        keys["hosts"] = hosts
    elif len(own) == 1:
        keys["hosts"] = own[0]
    keys["template"] = f"{name}.{'toml' if isinstance(first.template, str) else 'json'}"
    if first.files:
        keys["template"] = f"{name}/{next(iter(first.files))}"
    keys["replicas"] = len(servers) if len(servers) > len(group) else None
    keys["port"] = _by_host(group, "port", None)
    keys["bind"] = _by_host(group, "bind", "127.0.0.1")
    template = first.template
    if isinstance(first.gpus, tuple):
        is_named = len(servers) == len(group) and len({one.gpus for one in servers}) == 1
        keys["gpus"] = list(first.gpus) if is_named else len(first.gpus)
        sharers = max(users[one.launch.host, at] for one in servers if isinstance(one.gpus, tuple) for at in one.gpus)
        if sharers > 1:
            template = _share(keys, first, sharers, findings)
    else:
        keys["gpus"] = first.gpus

    used = []

    def reference(secret: Secret, role: str) -> dict[str, str]:
        prefixed = re.sub(r"^(?=\d)", "_", f"{name}_{role}".upper().replace("-", "_"))
        variable = secret.variable or prefixed
        # Two services may have different secrets under one name.
        variable = variable if variables.setdefault(variable, secret.value) == secret.value else prefixed
        used.append(variable)
        return {"env": variable}

    named = {key: secret for key, secret in first.secrets.items() if re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII)}
    keys["secrets"] = {key: reference(secret, key) for key, secret in named.items()} or None
    keys["api_key"] = first.api_key and reference(first.api_key, "API_KEY")
    return Imported({key: keys[key] for key in _ORDER if keys.get(key) is not None}, template, servers, used)


def _by_host(group: Sequence[_Run], key: str, default: object) -> Any:
    """Returns the value that all the hosts share, or else Jinja that looks up each host's own."""
    values = {run[0].launch.host: getattr(run[0], key) or default for run in group}
    return (
        getattr(group[0][0], key)
        if len(set(values.values())) == 1
        else Jinja(f"{{{{ {values}[inventory_hostname] }}}}")
    )


def _share(keys: dict[str, Any], server: Server, sharers: int, findings: Findings) -> dict[str, Any] | str:
    """Moves the memory fraction of servers that share a GPU into `gpu_share`. Returns the template without it."""
    template, flag = server.template, server.memory_fraction_flag or ""
    share = keys.get("args", {}).get(flag)
    keys["args"] = {name: value for name, value in keys.get("args", {}).items() if name != flag} or None
    if isinstance(template, dict) and flag.replace("-", "_") in template.get(server.engine, {}):
        block = dict(template[server.engine])
        share, template = block.pop(flag.replace("-", "_")), {**template, server.engine: block}
    if share is None or UNKNOWN.search(str(share)):
        message = f"{keys['name']} shares a GPU, and is given an even part of it"
        findings.warn("guessed", message, "correct its `gpu_share`", server.launch.origin)
        share = max(90 // sharers, 1) / 100
    keys["gpu_share"] = share
    return template
