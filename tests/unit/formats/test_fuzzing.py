"""Whatever a file holds, a reader gives a template or findings, and never raises."""

import copy
import tomllib

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from infdeploy.documents.toml_syntax import toml_text
from tests.harness import effort
from tests.harness.recipes import recipe
from tests.harness.templates import card, load, template_for
from tests.unit.formats.test_inference_yaml import job, load_job
from tests.unit.formats.test_ninfer import CLUSTER, MODEL

quickly = settings(
    max_examples=effort.examples(60),
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)

WORDS = st.sampled_from(["", "auto", "none", "-1", "1e9", "8GiB", "${X}", "~/x", "(", "a.b", "unsupported"])
SCALARS = WORDS | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(WORDS, SCALARS, max_size=2)
NINFER = (
    MODEL + '[engine]\ncontext_capacity = "1GiB"\ndevice = 1\n[speculative]\nbackend = "mtp"\ndraft_tokens = 2\n'
    '[server]\nhost = "::1"\napi_key = "k"\n[logging]\nrequest_jsonl = "a"\n[generation.sampling]\nseed = 1\n' + CLUSTER
)
DOCUMENTS = {
    "json": template_for("sglang", tp=2, dp=2, enable_dp_attention=True, kv_cache_dtype="fp8"),
    "card": card(
        serving={"engine_args": {"model": "a/b", "quantization": "bf16", "seed": 1}, "sampling_defaults": {"top_p": 1}},
        speculative_decoding={"method": "mtp", "draft_tokens": 1},
        sampling={"temperature": {"min": 0}},
        transforms=[{"type": "regex_replace", "pattern": "a", "replacement": "b"}],
        prerequisites={"models": [{"path": "/a"}], "cuda_version": "12"},
        benchmarks=[{"tok_s": 1, "status": "claim"}],
        huggingface={"model": "a/b"},
        notes=["a"],
    ),
    "job": {**job({"tensor_parallel_size": 1}, mode="data_parallel"), "requirements": ["a"]},
    "ninfer": tomllib.loads(NINFER),
    "recipe": recipe(dependencies=[{"command": "a", "brand": "AMD"}], model={"docker_image": {"nvidia": "a/b:1"}}),
}


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


def assert_is_settled(loaded):
    assert (loaded.service is None) == bool(loaded.errors)
    assert all(finding.fix and finding.origin.file for finding in loaded.errors)


@pytest.mark.parametrize("kind", DOCUMENTS)
@quickly
@given(st.data())
def test_any_value_in_any_place(tmp_path, kind, data):
    document = copy.deepcopy(DOCUMENTS[kind])
    holder, key = data.draw(st.sampled_from(list(places(document))))
    holder[key] = data.draw(VALUES)
    assert_is_settled(load(tmp_path, toml_text(document) if kind == "ninfer" else document))


@pytest.mark.parametrize("kind", DOCUMENTS)
@quickly
@given(st.data())
def test_any_damage_to_the_text(tmp_path, kind, data):
    text = (NINFER if kind == "ninfer" else yaml.safe_dump(DOCUMENTS[kind])).encode()
    start = data.draw(st.integers(0, len(text)))
    damaged = text[:start] + data.draw(st.binary(max_size=3)) + text[start + data.draw(st.integers(0, 9)) :]
    assert_is_settled(load(tmp_path, damaged))


FLAGS = ["tp", "dp", "enable-dp-attention", "quantization", "max-context", "spec", "x", "-z"]
FLAGS += ["speculative-model", "speculative-config.model"]


@pytest.mark.parametrize("template", [template_for("vllm"), template_for("sglang"), card(framework="tgi"), MODEL])
@quickly
@given(st.dictionaries(st.sampled_from(FLAGS), VALUES, max_size=3))
def test_any_arguments(tmp_path, template, args):
    assert_is_settled(load(tmp_path, template, args=args))


@quickly
@given(st.dictionaries(st.sampled_from(["model", "model.path", "engine", "engine.device.x", "server", ""]), VALUES))
def test_any_config(tmp_path, config):
    assert_is_settled(load(tmp_path, NINFER, config=config))


@pytest.mark.parametrize("text", ["a = " + "[" * 5000 + "]" * 5000, "a" + ".a" * 50_000 + " = 1"], ids=["list", "key"])
def test_deep_toml_is_refused(tmp_path, text):
    assert load(tmp_path, text).codes == ["too-deep"]


def test_a_deep_module_is_refused(tmp_path):
    assert load_job(tmp_path, job(), "app = " + "1+" * 100_000 + "1").codes == ["too-deep"]
