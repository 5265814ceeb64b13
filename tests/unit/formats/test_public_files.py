"""The specifications' examples and other people's files, which stay outside the project."""

import re
import shlex

import pytest

import infdeploy
from infdeploy.formats.ninfer_fields import fields, flag_fields
from tests.harness.templates import SHARED, json_examples, load, needs_shared, specification, template_for

pytestmark = needs_shared

FOLDERS = ("json-template", "serving-card", "ninfer-toml", "inference-yaml")
SAMPLES = sorted(path for folder in FOLDERS for path in (SHARED / "samples" / folder).glob("*"))
# A service has keys of its own for these flags.
SERVICE_KEYS = ("host", "port", "api-key", "model-path")
REASONS = {
    "doc__invalid-1": "needs a benchmark",
    "doc__invalid-2": 'missing key "hardware"',
    "doc__invalid-3": 'missing key "author"',
    "doc__invalid-4": '"hardware" must be text',
    "doc__invalid-5": 'missing key "framework"',
    "old__llm_qwen_tensor_parallel": "names vllm",
    "predict__minimal_echo": "/predict",
}


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_a_sample_loads_or_is_refused_for_its_reason(path):
    if path.stem in REASONS:
        with pytest.raises(infdeploy.BadInput, match=REASONS[path.stem]):
            infdeploy.validate(path)
    else:
        assert infdeploy.validate(path, extra_vars={"MODEL_DIR": "/models"}).ok


def test_every_json_example_loads(tmp_path):
    examples = json_examples()
    assert len(examples) == 9
    assert [load(tmp_path, example).errors for example in examples] == [[]] * 9


def test_every_json_field_reaches_the_command(tmp_path):
    text = specification("000")
    for engine, start, end in (("sglang", "SGLang Fields", "vLLM Fields"), ("vllm", "vLLM Fields", "Custom Engine F")):
        examples = re.findall(r'Example: "(\w+)": ("[^"]*"|[\w.]+)', text[text.index(start) : text.index(end)])
        assert len(examples) >= 16
        for key, value in examples:
            written = f'{{"engine": "{engine}", "model": "a/b", "{engine}": {{"{key}": {value}}}}}'
            # DP attention needs GPUs to split.
            loaded = load(tmp_path, written, args={"tp": 4} if key == "dp" else {})
            assert loaded.argv != load(tmp_path, template_for(engine)).argv or "flag-dropped" in loaded.warnings, key


def test_the_job_in_its_specification_loads(tmp_path):
    job = re.search(r"engine: vllm_openai.*?max_ongoing_requests: 32", specification("004"), re.DOTALL)[0]
    assert load(tmp_path, job).template.requirements.free_gpu_memory_gb == 22


def test_every_ninfer_field_and_flag_is_known():
    rows = re.findall(r"^\| `(\w+\.[\w.]+)(?:\[\]\.\w+)?` \| (?:`--([\w-]+))?", specification("001"), re.MULTILINE)
    assert len(rows) > 70
    assert {name for name, _ in rows} <= {".".join(path) for path, _ in fields()}
    servers = {flag: name for name, flag in rows if flag and not name.startswith("cli.")}
    ours = {flag: ".".join(path) for flag, path in flag_fields().items()}
    assert servers.items() - ours.items() == {(flag, f"server.{flag.replace('-', '_')}") for flag in SERVICE_KEYS[:3]}


@pytest.mark.parametrize("version", ["0.5.23", "1.0.1"])
def test_every_sglang_argument_is_typed(tmp_path, version):
    arguments = re.findall(r"^([a-z][a-z0-9-]+)\n\n(bool|int|float|string|array)\b", specification("002"), re.MULTILINE)
    assert len(arguments) > 70
    for name, kind in arguments:
        if kind in ("string", "array"):
            loaded = load(tmp_path, template_for("sglang"), args={name: "word"}, engine_version=version)
            assert loaded.codes in ([["reserved-flag"]] if name in SERVICE_KEYS else [[], ["bad-flag-value"]]), name
        elif name not in SERVICE_KEYS:
            good = {"bool": True, "int": 1, "float": 0.5}[kind]
            keys = {"template": template_for("sglang"), "engine_version": version}
            assert load(tmp_path, args={name: good}, **keys).errors == [], name
            refused = load(tmp_path, args={name: "several"}, **keys)
            assert "bad-flag" in refused.codes or "flag-dropped" in refused.warnings, name


def test_every_sglang_example_is_expressible(tmp_path):
    commands = re.findall(r"^sglang serve (.*?[^\\])$", specification("002"), re.MULTILINE | re.DOTALL)
    assert len(commands) == 9
    for command in commands:
        parts = [shlex.split(part) for part in command.replace("\\\n", " ").split("--")[1:]]
        args = {name: value[0] if value else True for name, *value in parts if name not in SERVICE_KEYS}
        flags = " ".join(load(tmp_path, template_for("sglang"), args=args).flags)
        assert all(f"--{name}" in flags for name in args), command
