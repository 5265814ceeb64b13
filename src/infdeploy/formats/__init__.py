"""Reads templates. Every format yields the same `Template`, and nothing after this knows which it was."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from infdeploy.documents.reading import parse_document, read_text
from infdeploy.documents.toml_syntax import TomlTable, opens_like_toml, parse_toml
from infdeploy.documents.tree import Table
from infdeploy.findings import BadInput, Findings, Origin
from infdeploy.formats.json_template import read_json_template
from infdeploy.formats.placeholders import Lookup, Placeholders
from infdeploy.formats.template import Overrides, Setting, Template

__all__ = ["Overrides", "Setting", "Template", "read_template", "read_template_document"]

_CARD_KEYS = ("framework", "hardware", "variant", "benchmark", "benchmarks")


def read_template_document(path: Path, findings: Findings) -> Any:
    """Reads a TOML, JSON or YAML file. Its name counts only in choosing which syntax error to show."""
    text = read_text(path)
    if opens_like_toml(text):
        return parse_toml(text, path)
    try:
        return parse_document(text, path, findings)
    except BadInput as error:
        if path.suffix.lower() != ".toml" or error.findings[0].code != "syntax" or text.lstrip().startswith("```"):
            raise
    return parse_toml(text, path)


def read_template(
    document: object, origin: Origin, lookup: Lookup, findings: Findings, overrides: Overrides | None = None
) -> Template | None:
    """Reads a template of any format, or returns None if it has errors. `lookup` gives the text for `${NAME}`."""
    if not isinstance(document, Table):
        findings.error("not-a-template", "a template is a mapping", 'start from {"engine": ..., "model": ...}', origin)
        return None
    errors_before, overrides = findings.errors_reported, overrides or Overrides()
    engine, model = document.get("engine"), document.get("model")
    if _is_recipe(document):
        from infdeploy.formats.recipes.reading import read_recipe

        template = read_recipe(document, lookup, overrides, findings)
    elif isinstance(document, TomlTable) or isinstance(engine, Table) or (isinstance(model, Table) and "path" in model):
        from infdeploy.formats.ninfer import read_ninfer

        template = read_ninfer(document, overrides, findings)
    elif "servingcard" in document or (engine is None and any(key in document for key in _CARD_KEYS)):
        from infdeploy.formats.serving_card import read_serving_card

        template = read_serving_card(document, Placeholders(lookup, findings), overrides, findings)
    elif "cluster" in document or str(engine).lower() == "vllm_openai" or (isinstance(model, Table) and not engine):
        from infdeploy.formats.inference_yaml import read_inference_yaml

        template = read_inference_yaml(document, overrides, findings)
    else:
        template = read_json_template(document, Placeholders(lookup, findings), findings)
    return template if findings.errors_reported == errors_before else None


def _is_recipe(document: Table) -> bool:
    model = document.get("model")
    if isinstance(document, TomlTable) or not {"engine", "cluster", "servingcard"}.isdisjoint(document):
        return False
    has_recipe_model = isinstance(model, Table) and not {"min_vllm_version", "base_args"}.isdisjoint(model)
    return has_recipe_model or "variants" in document or {"meta", "model"} <= document.keys()
