"""Reads what a serving card says of the running server: its speed, its limits, and the quirks of its answers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from infdeploy.documents.text import quoted
from infdeploy.documents.tree import Table
from infdeploy.findings import Findings, did_you_mean
from infdeploy.formats.template import Benchmark, Capacity, Sampling

# Every engine takes these two; some refuse a request with a parameter that they do not know.
_SENT = ("temperature", "top_p")
_TEXT_TRANSFORMS = ("regex_strip", "regex_replace")
# Checks read an answer's text, and call no tools.
_TOOL_TRANSFORMS = ("coerce_float_to_int", "json_repair")


def capacity(card: Table) -> Capacity:
    tested = card.get("capacity", {})
    return Capacity(tested.get("max_concurrent"), tested.get("context_limit"))


def benchmarks(card: Table) -> tuple[Benchmark, ...]:
    entries: list[Mapping[str, Any]] = sorted(card.get("benchmarks", ()), key=lambda one: one.get("status") == "claim")
    if own := card.get("benchmark"):
        figures = {**own.get("latency", {}), **own.get("parallel", {}), **own["single_stream"]}
        # The registry's cards repeat their own result in the list.
        repeat = next((one for one in entries if one["tok_s"] == figures["tok_s"]), {})
        first = {"author": card["author"], "date": card["created"], **repeat, **figures}
        entries = [first, *(one for one in entries if one is not repeat)]
    return tuple(
        Benchmark(
            tok_s=one["tok_s"],
            concurrency=one.get("peak_concurrency", one.get("concurrency")),
            **{key: one.get(key) for key in ("ttft_ms", "peak_tok_s", "author", "date", "status")},
        )
        for one in entries
    )


def sampling(card: Table, defaults: Mapping[str, Any], findings: Findings) -> Sampling:
    limits: Table = card.get("sampling", Table())
    ordinary = {name: defaults[name] for name in _SENT if name in defaults}
    greedy = {"temperature": 0}
    for name, limit in limits.items():
        if limit == "unsupported":
            ordinary.pop(name, None)
            greedy.pop(name, None)
        elif not isinstance(limit, str):
            bounds = limit if isinstance(limit, Table) else {"default": limit}
            ordered = [bounds[key] for key in ("min", "default", "max") if key in bounds]
            if ordered != sorted(ordered):
                message = f"the range of {quoted(name)} is not in order"
                findings.error("bad-range", message, "make min <= default <= max", limits.origin_of(name))
            if name in _SENT and "default" in bounds:
                ordinary[name] = bounds["default"]
            if name in greedy:
                greedy[name] = max(bounds.get("min", 0), 0)
    return Sampling(ordinary, greedy)


def transforms(card: Table, findings: Findings) -> Iterator[tuple[str, str]]:
    for transform in card.get("transforms", ()):
        kind = transform["type"].lower()
        if kind in _TOOL_TRANSFORMS or transform.get("scope", "").startswith("tool_call"):
            continue
        if kind not in _TEXT_TRANSFORMS:
            fix = did_you_mean(kind, _TEXT_TRANSFORMS, "write `checks` that pass without it")
            message = f"the transform {quoted(kind)} is not applied before checks"
            findings.warn("unknown-transform", message, fix, transform.origin_of("type"))
            continue
        replacement = transform.get("replacement", "") if kind == "regex_replace" else ""
        try:
            re.sub(transform["pattern"], replacement, "")
        except KeyError:
            findings.error("missing-key", f'{kind} needs a "pattern"', "add it", transform.origin_of("type"))
        except (re.error, OverflowError, IndexError, RecursionError) as error:
            message = f"the pattern is no regular expression: {error}"
            fix = "put a backslash before any of ( [ * + ?"
            findings.error("bad-transform", message, fix, transform.origin_of("pattern"))
        else:
            yield transform["pattern"], replacement
