"""Turns a template's speculative decoding into the flags that a role names for it."""

from __future__ import annotations

from typing import Any

from infdeploy.documents.text import quoted
from infdeploy.engines.roles import Engine
from infdeploy.findings import Findings, did_you_mean
from infdeploy.formats.template import Setting, Speculation


def speculation_settings(engine: Engine, wanted: Speculation | None, findings: Findings) -> list[Setting]:
    if wanted is None:
        return []
    flags, origin = engine.speculation, wanted.origin
    methods = flags.get("methods")
    method = wanted.method or ("draft_model" if methods and wanted.draft_model else None)
    if method and methods and method not in methods:
        message = f"infdeploy knows no speculative method {quoted(method)} for {engine.title}"
        findings.error("bad-speculation", message, did_you_mean(method, methods), origin)
        return []
    parts = (
        (flags.get("method"), methods[method] if methods and method else method),
        (flags.get("draft_model"), wanted.draft_model),
        (flags.get("tokens"), wanted.tokens),
        (flags.get("verified_tokens"), wanted.tokens and wanted.tokens + 1),
    )
    values: dict[str, object] = {flag: value for flag, value in parts if flag and value}
    if wanted.tokens:
        values.update(flags.get("with_tokens", {}))
    essential = {"draft_model": wanted.draft_model, "tokens": wanted.tokens}
    unplaced = [part for part, value in essential.items() if value and part not in flags]
    if "others_into" in flags:
        values |= {f"{flags['others_into']}.{key}": value for key, value in wanted.others.items()}
    else:
        unplaced += wanted.others
    if unplaced or not values:
        message = f"{engine.title} has no flag for speculative_decoding's {', '.join(unplaced) or 'method alone'}"
        findings.error("bad-speculation", message, "write the engine's own flags under `serving`", origin)
    merged: dict[str, Any] = {}
    for name, value in values.items():
        flag, _, key = name.partition(".")
        merged[flag] = {**merged.get(flag, {}), key: value} if key else value
    return [Setting(flag, value, origin) for flag, value in merged.items()]
