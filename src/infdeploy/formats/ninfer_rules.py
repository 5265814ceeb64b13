"""Checks the rules of an NInfer file that a schema cannot state."""

from __future__ import annotations

import re
from collections import Counter
from fractions import Fraction
from typing import Any

from infdeploy.documents.text import quoted
from infdeploy.documents.tree import Items, Table
from infdeploy.findings import Findings
from infdeploy.formats.ninfer_fields import fields, section, value_at

_UNITS = {"bytes": {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}, "duration": {"ms": 1, "s": 1000}}
_QUANTITY = re.compile(r"([0-9]{1,30}(?:\.[0-9]{1,30})?) *([A-Za-z]*)")
_MOST_DRAFTS = {"mtp": 5, "dflash": 15, "dflash2": 15, "dspark": 15}
_CONSTRAINT_FIELDS = {
    "grammar": "grammar_file",
    "json_schema": "json_schema_file",
    "regex": "regex",
    "choice": "choices",
}
_UINT64 = 1 << 64


def check_types_are_exact(written: Any, overlay: object, checked: Any, findings: Findings) -> None:
    """Reports each value that had to be converted.

    Unlike the other formats, NInfer takes no "8" for 8 and no "true" for true.
    """
    for key, value in written.items() if isinstance(written, Table) else enumerate(written):
        over = overlay.get(str(key)) if isinstance(overlay, Table) else None
        is_replaced = isinstance(overlay, Table) and any(dotted.split(".")[0] == key for dotted in overlay)
        if is_replaced and not (isinstance(over, Table) and isinstance(value, Table)):
            continue
        if isinstance(value, Table | Items):
            check_types_are_exact(value, over, checked[key], findings)
        elif type(value) is not type(checked[key]):
            wanted = quoted(checked[key]) if isinstance(checked[key], str) else str(checked[key]).lower()
            name = quoted(key) if isinstance(key, str) else "this item"
            message = f"{name} has the wrong type, and NInfer converts nothing"
            fix = "put it in quotes" if key == "api_key" else f"write {wanted}"
            findings.error("wrong-type", message, fix, written.origin_of(key))


def check_quantities(config: Table, findings: Findings) -> None:
    for path, node in fields():
        value, words = value_at(config, path), node.get("x-words", [])
        if "x-quantity" not in node or value is None or value in words:
            continue
        units = _UNITS[node["x-quantity"]]
        smallest = next(iter(units))
        found = _QUANTITY.fullmatch(str(value))
        amount = Fraction(found[1]) * units[found[2] or smallest] if found and found[2] in ("", *units) else None
        if amount is None:
            problem = f"is {quoted(str(value))}"
            fix = f"write a number from 0 with one of the units {', '.join(units)}" + "".join(
                f", or {w}" for w in words
            )
        elif amount.denominator != 1:
            problem, fix = f"is {value}, which is no whole number of {smallest}", f"round it, or write it in {smallest}"
        elif not node["x-least"] <= amount < _UINT64:
            problem, fix = f"cannot be {value}", "make it smaller" if amount else "make it more than zero"
        else:
            continue
        origin = section(config, *path[:-1]).origin_of(path[-1])
        findings.error("bad-quantity", f"{'.'.join(path)} {problem}", fix, origin)


def check_across_fields(config: Table, engine_may_be_newer: bool, findings: Findings) -> None:
    sampling = section(config, "generation", "sampling")
    if str(sampling.get("seed")).isdigit() and int(sampling["seed"]) >= _UINT64:
        findings.error("out-of-range", "the seed does not fit in 64 bits", "lower it", sampling.origin_of("seed"))
    _check_speculation(section(config, "speculative"), engine_may_be_newer, findings)
    _check_cli(section(config, "cli"), section(config, "generation"), findings)
    if "distributed" in config:
        _check_parallelism(config["distributed"], engine_may_be_newer, findings)
        _check_nodes(config["distributed"], findings)
        _check_ranks(config["distributed"], findings)


def _refuse(findings: Findings, table: Table, key: str, message: str, fix: str) -> None:
    findings.error("conflict", message, fix, table.origin_of(key))


def _check_speculation(speculative: Table, engine_may_be_newer: bool, findings: Findings) -> None:
    backend, drafts = speculative.get("backend", "none"), speculative.get("draft_tokens", 0)
    if backend == "none":
        for key, neutral in (("draft_tokens", 0), ("proposal_head", "full")):
            if speculative.get(key, neutral) != neutral:
                message = f"speculative.{key} is {speculative[key]}, and there is no backend"
                _refuse(findings, speculative, key, message, "set speculative.backend, or remove it")
    elif backend in _MOST_DRAFTS and not 1 <= drafts <= _MOST_DRAFTS[backend]:
        report = findings.warn if engine_may_be_newer and drafts > 0 else findings.error
        message, fix = f"{backend} cannot draft {drafts} tokens", f"set draft_tokens from 1 to {_MOST_DRAFTS[backend]}"
        report("out-of-range", message, fix, speculative.origin_of("draft_tokens"))


def _check_cli(cli: Table, generation: Table, findings: Findings) -> None:
    if "prompt" in cli and "messages" in cli:
        _refuse(findings, cli, "messages", "cli.prompt and cli.messages are alternatives", "keep one of them")
    effort, thinking = cli.get("reasoning_effort", "model"), generation.get("thinking", "model")
    if effort != "model" and thinking is (effort == "none"):
        message = f"cli.reasoning_effort is {effort}, and generation.thinking is {str(thinking).lower()}"
        _refuse(findings, cli, "reasoning_effort", message, 'make one of them "model"')
    constraint = section(cli, "constraint")
    selected = constraint.get("kind", "none")
    for kind, key in _CONSTRAINT_FIELDS.items():
        if kind == selected and key not in constraint:
            _refuse(findings, constraint, "kind", f"the constraint {kind} needs {key}", "add it")
        elif kind != selected and key in constraint:
            _refuse(findings, constraint, key, f"{key} is for the constraint {kind}, not {selected}", "remove it")


def _check_parallelism(distributed: Table, engine_may_be_newer: bool, findings: Findings) -> None:
    parallel = section(distributed, "parallel")
    size = {key: parallel.get(key, 1) for key in ("tp", "ep", "adp", "dp", "pp")}
    for key in ("dp", "pp"):
        if size[key] != 1:
            report = findings.warn if engine_may_be_newer else findings.error
            message = f"distributed.parallel.{key} is {size[key]}, and NInfer's models need 1"
            report("out-of-range", message, "make it 1", parallel.origin_of(key))
    for key in ("ep", "adp"):
        if size[key] > 0 and size["tp"] % size[key]:
            _refuse(findings, parallel, key, f"{key} {size[key]} does not divide tp {size['tp']}", "make it a divisor")
    wanted, listed = size["tp"] * size["dp"] * size["pp"], len(distributed["ranks"])
    if wanted != listed:
        message = f"tp * dp * pp is {wanted}, and the number of ranks is {listed}"
        _refuse(findings, distributed, "ranks", message, "list one rank for each GPU")


def _check_nodes(distributed: Table, findings: Findings) -> None:
    coordinator, nodes = distributed.get("coordinator_node", 0), distributed["nodes"]
    uses = Counter(node["id"] for node in nodes)
    if coordinator not in uses:
        _refuse(
            findings, distributed, "coordinator_node", f"the coordinator, node {coordinator}, is not listed", "add it"
        )
    ranked = {rank["node"] for rank in distributed["ranks"]}
    for node in nodes:
        name = f"node {node['id']}"
        if uses[node["id"]] > 1:
            _refuse(findings, node, "id", f"{name} is listed twice", "give each node its own id")
        if node["id"] == coordinator and "ssh" in node:
            _refuse(findings, node, "ssh", f"{name} is the coordinator, which is not reached by ssh", "remove ssh")
        if node["id"] != coordinator and "ssh" not in node:
            _refuse(findings, node, "id", f"{name} is remote, and has no ssh", 'add ssh = "user@host"')
        if node["id"] not in ranked:
            _refuse(findings, node, "id", f"{name} has no rank", "give it one, or remove it")


def _check_ranks(distributed: Table, findings: Findings) -> None:
    ranks, nodes = distributed["ranks"], {node["id"] for node in distributed["nodes"]}
    numbers, devices = set(), set()
    for rank in ranks:
        name, device = f"rank {rank['rank']}", (rank["node"], rank.get("device", 0))
        if rank["rank"] in numbers or rank["rank"] >= len(ranks):
            _refuse(findings, rank, "rank", f"{name} is out of sequence", f"number the ranks 0 to {len(ranks) - 1}")
        if rank["node"] not in nodes:
            _refuse(findings, rank, "node", f"{name} is on node {rank['node']}, which is not listed", "add that node")
        if device in devices:
            _refuse(findings, rank, "device", f"{name} shares device {device[1]} with another", "give it its own")
        numbers.add(rank["rank"])
        devices.add(device)
