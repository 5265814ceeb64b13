"""Reads a serving card, in the specification's dialect or in the registry's."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from infdeploy.documents.schema import check
from infdeploy.documents.schema_files import reference_to, resolve
from infdeploy.documents.text import quoted
from infdeploy.documents.tree import Items, Table
from infdeploy.findings import Finding, Findings, did_you_mean
from infdeploy.formats import card_measures
from infdeploy.formats.hardware import Hardware, read_hardware
from infdeploy.formats.placeholders import Placeholders, mark_home
from infdeploy.formats.template import Overrides, Requirements, Setting, Speculation, Template

_FRAMEWORK = re.compile(r"\s*([^\s<>=!~]*)\s*(.*)", re.DOTALL)
_MODEL_KEYS = ("model", "model_path", "model-path", "model_id", "model-id")
_SPECULATION_KEYS = ("speculative_decoding", "speculative_model", "num_speculative_tokens")
_NOT_FLAGS = ("engine_args", "sampling_defaults", "sampling_notes", "host", "port", *_MODEL_KEYS, *_SPECULATION_KEYS)
_WITH_PLACEHOLDERS = ("model", "serving", "speculative_decoding", "prerequisites")
_PROSE = ("description", "sampling_notes", "serve_script")


def read_serving_card(
    document: Table, placeholders: Placeholders, overrides: Overrides, findings: Findings
) -> Template | None:
    def is_left_as_written(table: Table, key: str) -> bool:
        if overrides.model and key in _MODEL_KEYS and table in (document, *_flag_tables(document)):
            return True
        return key not in _WITH_PLACEHOLDERS if table is document else key in _PROSE

    filled = _without_empty_sections(placeholders.fill(document, document.origin, is_left_as_written))
    card: Table | None = check(filled, "serving-card", findings, origin=document.origin)
    if not filled.get("benchmark") and not filled.get("benchmarks"):
        fix = "measure it, and add benchmark: {single_stream: {tok_s: ...}}"
        findings.error("no-benchmark", "a serving card needs a benchmark", fix, document.origin)
    if card is None:
        return None
    _warn_of_unknown_keys(card, findings)
    serving = Table(card.origin_of("serving"))
    for table in _flag_tables(card):
        serving.overlay(table)
    named = _FRAMEWORK.fullmatch(card["framework"])
    assert named
    versions = ",".join(filter(None, [named[2], card.get("framework_version")]))
    hardware = read_hardware(card["hardware"])
    requirements = _requirements(card, hardware, findings)
    model, is_loadable = _model(card, serving, requirements)
    notes = card.get("notes", [])
    return Template(
        origin=card.origin,
        format="serving-card",
        engine=named[1].lower(),
        engine_origin=card.origin_of("framework"),
        engine_versions=versions or None,
        engine_versions_origin=card.origin_of("framework_version" if "framework_version" in card else "framework"),
        may_need_fork=True,
        model=model,
        settings=tuple(_settings(serving)),
        speculation=_speculation(card, serving, requirements),
        bind=serving.get("host"),
        port=serving.get("port"),
        gpus=None if hardware.chip else 0,
        gpu_types=(hardware.chip,) if hardware.chip else (),
        hardware=card["hardware"],
        requirements=requirements,
        readiness={_readiness_key(key): value for key, value in card.get("readiness", {}).items()},
        sampling=card_measures.sampling(card, serving.get("sampling_defaults", {}), findings),
        transforms=tuple(card_measures.transforms(card, findings)),
        capacity=card_measures.capacity(card),
        benchmarks=card_measures.benchmarks(card),
        title=f"{card['model']} {card['variant']}",
        summary=" ".join(card.get("description", "").split()),
        notes=(notes,) if isinstance(notes, str) else tuple(map(str, notes)),
        blockers=() if is_loadable or overrides.model else (_nickname(card, model),),
    )


def _flag_tables(card: Table) -> list[Table]:
    serving = card.get("serving")
    tables = [serving, serving.get("engine_args")] if isinstance(serving, Table) else []
    return [table for table in tables if isinstance(table, Table)]


def _without_empty_sections(card: Table) -> Table:
    """Removes each heading that has every line under it commented out."""
    for table in (card, *_flag_tables(card)):
        for key in [key for key, value in table.items() if value is None and (table is card or key in _NOT_FLAGS)]:
            del table[key]
    return card


def _warn_of_unknown_keys(card: Table, findings: Findings) -> None:
    """Warns of keys that are not used. Cards in the wild carry keys of their own, so these are not errors."""
    known = resolve(reference_to("serving-card", ""))["properties"]
    sections = [(card, known), (card.get("prerequisites", Table()), known["prerequisites"]["properties"])]
    for table, keys in sections:
        for key in table:
            if key not in keys:
                fix = did_you_mean(key, keys, "remove it, or move it to the notes")
                findings.warn("unknown-key", f"unknown key {quoted(key)} is not used", fix, table.origin_of(key))


def _settings(serving: Table) -> Iterator[Setting]:
    for key, value in serving.items():
        if key not in _NOT_FLAGS:
            marked = mark_home(value) if isinstance(value, str) else value
            yield Setting(key, marked, serving.origin_of(key), serving.spellings.get(key))


def _readiness_key(key: str) -> str:
    return "timeout" if key == "ready_timeout_s" else key


def _requirements(card: Table, hardware: Hardware, findings: Findings) -> Requirements:
    needs: Table = card.get("prerequisites", Table())
    if "serve_script" in needs:
        fix = "put whatever it adds to the command under `serving`"
        findings.warn("unused-field", "serve_script is not run", fix, needs.origin_of("serve_script"))
    places, paths, repositories = needs.get("models", Items()), [], []
    for index, entry in enumerate(places):
        place = entry if isinstance(entry, str) else entry["path"]
        if place.startswith(("/", "~/")):
            paths.append(place)
        elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", place):
            repositories.append(place)
        else:
            message = f"{quoted(place)} is neither a hub id nor a full path, so it is not checked"
            findings.warn("unused-field", message, "start it with / or ~/", places.origin_of(index))
    return Requirements(
        gpus=hardware.count,
        gpu_size_gb=hardware.memory_gb,
        free_gpu_memory_gb=needs.get("gpu_memory_gb"),
        driver_version=needs.get("driver_version", "").strip(">= +") or None,
        cuda_version=needs.get("cuda_version", "").strip(">= +") or None,
        ram_gb=needs.get("ram_gb"),
        disk_gb=needs.get("disk_gb"),
        paths=tuple(paths),
        repositories=tuple(repositories),
    )


def _located(name: str, requirements: Requirements) -> str:
    """Returns the prerequisite whose last part is this nickname, or else the name itself."""
    places = (*requirements.paths, *requirements.repositories)
    return next((place for place in places if posixpath.basename(place.rstrip("/")) == name), name)


def _model(card: Table, serving: Table, requirements: Requirements) -> tuple[str, bool]:
    """Returns the weights, and whether an engine could load them by that name."""
    named = [*(str(serving[key]) for key in _MODEL_KEYS if key in serving), card["model"]]
    hub = card.get("huggingface", {})
    # A quantized card's `huggingface.model` is often the unquantized original, which would not fit.
    is_quantized = "quantization" in card or "quantization" in serving
    repositories = [hub.get("quantized_model", ""), "" if is_quantized else hub.get("model", "")]
    candidates = [*(_located(name, requirements) for name in named), *repositories]
    loadable = next((name for name in candidates if "/" in name or name.lower().endswith(".gguf")), None)
    return loadable or named[0], loadable is not None


def _nickname(card: Table, model: str) -> Finding:
    message = f"{quoted(model)} is a nickname, and the card names no model that the engine could load"
    return Finding(
        "error", "no-model", message, "set the service's `model` to a hub id or a path", card.origin_of("model")
    )


def _speculation(card: Table, serving: Table, requirements: Requirements) -> Speculation | None:
    given: dict[str, Any] = {**card.get("speculative_decoding", {}), **serving.get("speculative_decoding", {})}
    for flag, key in (("speculative_model", "draft_model"), ("num_speculative_tokens", "num_speculative_tokens")):
        if flag in serving:
            given[key] = serving[flag]
    if not given or given.pop("enabled", True) is False or given.get("method", "").lower() == "none":
        return None
    origins = [table.origin_of(key) for table in (serving, card) for key in _SPECULATION_KEYS if key in table]
    method, draft = given.pop("method", "").lower(), given.pop("draft_model", None)
    tokens = given.pop("num_speculative_tokens", given.pop("draft_tokens", None))
    return Speculation(
        origins[0],
        method=method or None,
        draft_model=draft and mark_home(_located(draft, requirements)),
        tokens=tokens,
        # The acceptance rates are for whoever watches the server.
        others={key: value for key, value in given.items() if not key.startswith(("acceptance_rate", "description"))},
    )
