import json

import pytest

from tests.harness.templates import load, template_for


def custom(**block):
    return {"engine": "custom", "model": "m", "custom": {"base_command": "serve", **block}}


def test_dp_above_one_means_dp_attention(tmp_path):
    loaded = load(tmp_path, template_for("sglang", tp=8, dp=4), engine_version="0.5.6")
    assert loaded.warnings == ["dp-attention"]
    assert loaded.flags[-3:] == ["--dp-size", "4", "--enable-dp-attention"]
    assert loaded.service.gpu_count == 8


def test_dp_with_dp_attention_off_is_refused(tmp_path):
    assert load(tmp_path, template_for("sglang", dp=2, enable_dp_attention=False)).codes == ["dp-attention"]


def test_a_registry_port_is_no_tag(tmp_path):
    template = custom(image="registry.test:5000/engine")
    assert load(tmp_path, template).codes == ["image-tag"]
    assert load(tmp_path, {**template, "image_tag": "v2"}).service.image == "registry.test:5000/engine:v2"


def test_custom_arguments_split_as_in_a_shell_and_take_overrides(tmp_path):
    template = custom(args=["--greeting 'two words'", "-w 4", "--quiet"], kv_args={"--cache": True})
    loaded = load(tmp_path, template, args={"w": 2, "quiet": None, "new_flag": [1, 2]})
    wanted = ["--greeting", "two words", "-w", "2", "--cache", "true", "--new_flag", "1", "--new_flag", "2"]
    assert loaded.argv == ["serve", "--model", "m", *wanted]


def test_a_tag_keeps_its_last_zero(tmp_path):
    text = "engine: custom\nmodel: m\nimage_tag: 1.10\ncustom: {base_command: serve, image: acme/engine}\n"
    assert load(tmp_path, text).service.image == "acme/engine:1.10"


CLEAN = {**template_for("vllm", max_model_len=4096, gpu_memory_utilization=0.9), "gpu_types": ["h100"]}
PRETTY = json.dumps(CLEAN, indent=2)


@pytest.mark.parametrize(
    "saved",
    [
        PRETTY.encode("utf-8-sig"),
        PRETTY.replace("\n", "\r\n").encode("utf-16"),
        PRETTY.replace("0.9", "0.90, // tuned"),
        PRETTY.replace("4096", '"4096"').replace('"vllm",', '"vLLM",').replace("h100", "H100"),
        CLEAN,
    ],
    ids=["bom", "utf-16", "comment", "quotes-and-case", "yaml"],
)
def test_a_file_as_people_save_it_gives_the_same_service(tmp_path, saved):
    clean, loaded = load(tmp_path, PRETTY, name="clean.json"), load(tmp_path, saved, name="saved.json")
    assert (loaded.argv, loaded.template.gpu_types, loaded.findings) == (clean.argv, ("h100",), [])
