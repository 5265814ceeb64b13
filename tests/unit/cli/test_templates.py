"""`infdeploy command` and `infdeploy templates`, as they are typed."""

import shlex

import infdeploy
from tests.harness.templates import card, template_for


def run(project, *words, status=0):
    outcome = project.execute(["infdeploy", *words])
    assert outcome.status == status, outcome.output
    return outcome


def names(**filters):
    return [entry.name for entry in infdeploy.search_templates(**filters).templates]


def test_a_shell_reads_the_line_back_as_the_arguments(offline):
    name = 'it\'s $HOME; `x`\n"y"'
    offline.write("a.yaml", {**template_for("vllm", served_model_name=name, swap_space=4), "model": "${DIR}/m"})
    arguments = ("command", "a.yaml", "-e", "DIR=/data")
    report, printed = run(offline, *arguments, "--json").json, run(offline, *arguments)
    assert shlex.split(printed.stdout) == report["argv"]
    assert report["argv"][:3] + report["argv"][-1:] == ["vllm", "serve", "/data/m", name]
    facts = [report[key] for key in ("engine", "engine_version", "image", "gpus", "env")]
    assert facts == ["vllm", "0.35.0", "vllm/vllm-openai:v0.35.0", 1, {}]
    assert "a.yaml:7" in printed.stderr
    assert run(offline, *arguments, "--strict", status=2).stdout == ""
    older = run(offline, *arguments, "--engine-version", "0.13", "--json").json
    assert (older["argv"][-2:], older["image"]) == (["--swap-space", "4"], "vllm/vllm-openai:v0.13.0")


def test_a_custom_engine_gets_its_address_from_the_environment(offline):
    assert run(offline, "command", "smollm2-135m-transformers.json").stdout.startswith("HOST=127.0.0.1 PORT=8000 tr")


def test_the_catalogue_spans_the_formats_and_loads_without_a_doubt(offline):
    report = infdeploy.search_templates()
    assert len(report.templates) >= 12
    assert {entry.format for entry in report.templates} == {"json", "serving-card", "ninfer-toml", "inference-yaml"}
    checked = infdeploy.validate(*(entry.name for entry in report.templates))
    assert [finding.code for finding in (*report.findings, *checked.findings)] == []


def test_search_by_words_model_engine_and_hardware(offline):
    assert names(model="llama3.1", engine="vLLM") == ["llama-3.1-70b-vllm.json"]
    assert names(words=["coder", "sglang"], hardware="NVIDIA-H100") == ["qwen3-coder-30b-fp8-sglang.json"]
    assert names(hardware="cpu") == ["smollm2-135m-llama.cpp-cpu.yaml", "smollm2-135m-transformers.json"]
    assert run(offline, "templates", "search", "no-such-model").stdout == "No template matches.\n"


def test_a_projects_templates_come_first_and_a_broken_one_only_warns(offline):
    offline.write("templates/qwen3-8b-vllm.json", {"engine": "vllm", "model": "${DIR}/mine"})
    offline.write("templates/broken.yaml", "engine: [")
    listed = run(offline, "templates", "list")
    (row,) = (line for line in listed.stdout.splitlines() if line.startswith("qwen3-8b-vllm.json"))
    assert "${DIR}/mine" in row
    assert "broken.yaml is not listed" in listed.stderr


def test_benchmarks_are_shown_side_by_side(offline):
    offline.write("templates/slow.yaml", card())
    offline.write("templates/fast.yaml", card(benchmark=None, benchmarks=[{"tok_s": 7}, {"tok_s": 8.25}]))
    lines = run(offline, "templates", "info", "slow", "fast.yaml").stdout.splitlines()
    assert next(line for line in lines if "one stream" in line).split()[-3:] == ["1.5", "7", "8.25"]
    assert run(offline, "templates", "info", "slwo.yaml", "--json", status=2).codes == ["no-such-template"]
