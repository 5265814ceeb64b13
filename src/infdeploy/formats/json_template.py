"""Reads the JSON template, which has common fields and a block for the engine."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator

from infdeploy.documents.schema import check
from infdeploy.documents.tree import Table
from infdeploy.findings import Findings, Origin
from infdeploy.formats.placeholders import Placeholders
from infdeploy.formats.template import Setting, Template, flag_key

_BLOCKS = ("vllm", "sglang", "custom")
_COMMON_SETTINGS = (
    "trust_remote_code",
    "quantization",
    "load_format",
    "model_loader_extra_config",
    "seed",
    "tokenizer",
)
# Every other field is its flag, with hyphens.
_FLAGS = {
    "sglang": {
        "tp": "tp-size",
        "dp": "dp-size",
        "ep": "ep-size",
        "pipeline_parallel_size": "pp-size",
        "seed": "random-seed",
        "tokenizer": "tokenizer-path",
    }
}
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*")


def read_json_template(document: Table, placeholders: Placeholders, findings: Findings) -> Template | None:
    def filled_later_or_prose(table: Table, key: str) -> bool:
        if table is document:
            return key in ("name", "explanation", "short_explanation")
        # These are split first, so that a value with spaces stays one argument.
        return table is document.get("custom") and key in ("base_command", "args")

    filled = placeholders.fill(document, document.origin, filled_later_or_prose)
    fields: Table | None = check(filled, "json-template", findings, origin=document.origin)
    if fields is None:
        return None
    engine = fields["engine"].strip().lower()
    _check_blocks(fields, engine, findings)
    block: Table = fields[engine] if engine in _BLOCKS and engine in fields else Table(fields.origin)
    if engine == "custom":
        if not block:
            return None
        command = tuple(_split(block["base_command"], block.origin_of("base_command"), placeholders, findings))
        if not command:
            findings.error("no-command", "base_command is empty", "name the program", block.origin_of("base_command"))
        settings = list(_custom_settings(block, placeholders, findings))
    else:
        command = None
        settings = [*_settings(fields, engine, _COMMON_SETTINGS), *_settings(block, engine, tuple(block))]
        if engine == "sglang":
            settings += _dp_attention(block, findings)
    return Template(
        origin=fields.origin,
        engine=engine,
        engine_origin=fields.origin_of("engine"),
        model=fields["model"],
        settings=tuple(settings),
        command=command,
        model_flag=block.get("model_flag", "--model") if engine == "custom" else None,
        image=block.get("image"),
        image_tag=fields.get("image_tag"),
        port=fields.get("port"),
        gpu_types=tuple(name.lower() for name in fields.get("gpu_types", ())),
        title=fields.get("name", ""),
        summary=fields.get("short_explanation", ""),
        explanation=fields.get("explanation", ""),
        model_mode=fields.get("model_mode"),
    )


def _check_blocks(fields: Table, engine: str, findings: Findings) -> None:
    for block in _BLOCKS:
        if block != engine and fields.get(block) and engine in _BLOCKS:
            message = f'the "{block}" block does not apply to the engine "{engine}"'
            findings.error("wrong-block", message, "remove it, or change the engine", fields.origin_of(block))
    if "host" in fields:
        findings.warn("unused-field", '"host" is not used', "set the service's `bind`", fields.origin_of("host"))
    if engine != "custom":
        return
    if "custom" not in fields:
        fix = 'add "custom": {"base_command": ...}'
        findings.error("no-command", "a custom engine needs its command", fix, fields.origin_of("engine"))
    for key in _COMMON_SETTINGS:
        if fields.get(key):
            message = f'"{key}" is not passed to a custom engine'
            findings.warn("unused-field", message, "add the engine's own flag to custom.args", fields.origin_of(key))


def _settings(table: Table, engine: str, keys: tuple[str, ...]) -> Iterator[Setting]:
    for key in keys:
        if table.get(key, {}) != {}:
            flag = _FLAGS.get(engine, {}).get(key, flag_key(key))
            yield Setting(flag, table[key], table.origin_of(key))


def _dp_attention(block: Table, findings: Findings) -> list[Setting]:
    """Switches DP attention on where `dp` needs it.

    In this format `dp` is DP attention. Without the switch, SGLang would want `dp` times the GPUs.
    """
    origin = block.origin_of("dp")
    if block.get("dp", 1) == 1 or block.get("enable_dp_attention"):
        return []
    if "enable_dp_attention" in block:
        fix = "set it to true, or remove dp and raise the service's `replicas`"
        findings.error("dp-attention", "dp above 1 needs enable_dp_attention, which is false", fix, origin)
        return []
    findings.warn("dp-attention", "dp above 1 switches DP attention on", 'add "enable_dp_attention": true', origin)
    return [Setting("enable-dp-attention", True, origin)]


def _custom_settings(block: Table, placeholders: Placeholders, findings: Findings) -> Iterator[Setting]:
    """Yields each flag with the words that follow it, so that a service's `args` can replace or remove it."""
    groups: list[tuple[Origin, list[str]]] = []
    for index, item in enumerate(block.get("args", ())):
        origin = block["args"].origin_of(index)
        for word in _split(item, origin, placeholders, findings):
            if _FLAG.match(word) or not groups:
                groups.append((origin, []))
            groups[-1][1].append(word)
    for origin, words in groups:
        flag = _FLAG.match(words[0])
        yield Setting(flag[0] if flag else "", words[1:], origin, words=tuple(words))
    pairs: Table = block.get("kv_args", Table())
    for flag_name, value in pairs.items():
        # Here a boolean is the flag's value, not a switch.
        text = str(value).lower() if isinstance(value, bool) else value
        yield Setting(flag_name, text, pairs.origin_of(flag_name), pairs.spellings.get(flag_name))


def _split(text: str, origin: Origin, placeholders: Placeholders, findings: Findings) -> list[str]:
    try:
        return [placeholders.fill_text(word, origin) for word in shlex.split(text)]
    except ValueError as error:
        message = f"cannot split {text!r} into arguments: {str(error).lower()}"
        findings.error("bad-quoting", message, "quote it as you would in a shell", origin)
        return []
