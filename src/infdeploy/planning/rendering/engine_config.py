"""Renders the settings file of an engine that has one. The host adds the API key, which is no part of a release."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Callable, Mapping
from typing import Any

from infdeploy.documents.toml_syntax import toml_text
from infdeploy.project.model.service import Service


def render_config(
    service: Service, config: Mapping[str, object] | None, model_path: str, on_host: Callable[[str], str]
) -> str | None:
    if config is None:
        return None

    def filled(value: object) -> Any:
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        if value == service.model:
            return model_path
        return on_host(value) if isinstance(value, str) else value

    key_table = service.engine.api_key.get("config_key", "").rpartition(".")[0]
    tables = filled({**({key_table: {}} if key_table else {}), **config})
    return f"# Written by infdeploy. The next `infdeploy up` replaces it.\n{toml_text(tables)}"


def flat_settings(config: str) -> dict[str, str]:
    return _flat(tomllib.loads(config), "")


def _flat(table: Mapping[str, object], prefix: str) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = json.dumps(value, default=str)
    return flat
