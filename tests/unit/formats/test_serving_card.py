import json

import pytest

import infdeploy
from infdeploy.formats.hardware import Hardware, read_hardware
from infdeploy.formats.placeholders import HOME_MARK
from infdeploy.formats.template import Capacity, Requirements, Sampling
from tests.harness.project import service
from tests.harness.templates import card, load

EAGLE = {"method": "eagle3", "draft_model": "acme/draft", "num_speculative_tokens": 3}


def test_both_dialects_give_the_same_command(tmp_path):
    flags = {"max_model_len": 4096, "enable_prefix_caching": False}
    flat = card(framework_version=">=0.8", serving={**flags, "speculative_decoding": EAGLE})
    nested = card(
        servingcard="0.1",
        model="nickname",
        framework="vLLM>=0.8",
        speculative_decoding={"method": "eagle3", "draft_model": "acme/draft", "draft_tokens": 3},
        serving={"engine_args": {"model": "acme/model", **flags}, "sampling_notes": ["none"]},
    )
    first, second = load(tmp_path, flat), load(tmp_path, nested)
    assert first.argv == second.argv
    assert first.findings == second.findings == []
    assert first.flags[2:] == ["--max-model-len", "4096", "--no-enable-prefix-caching"]
    wanted = {"method": "eagle3", "model": "acme/draft", "num_speculative_tokens": 3}
    assert json.loads(first.value("--speculative-config")) == wanted


@pytest.mark.parametrize("key", list(card()))
def test_each_required_field_is_enforced(tmp_path, key):
    (error,) = load(tmp_path, card(**{key: None})).errors
    assert key in error.message


@pytest.mark.parametrize("benchmark", [{"parallel": {"peak_tok_s": 9}}, {"single_stream": {"tok_s": 0}}])
def test_a_benchmark_needs_its_single_stream_speed(tmp_path, benchmark):
    assert load(tmp_path, card(benchmark=benchmark)).errors


def test_verified_results_come_before_claims(tmp_path):
    results = [{"status": "claim", "tok_s": 90}, {"status": "verified", "tok_s": 9, "peak_concurrency": 4}]
    benchmarks = load(tmp_path, card(benchmark=None, benchmarks=results)).template.benchmarks
    assert [(one.tok_s, one.concurrency) for one in benchmarks] == [(9, 4), (90, None)]


@pytest.mark.parametrize(
    ("framework", "speculation", "flags"),
    [
        (
            "SGLang",
            EAGLE,
            "--enable-metrics --speculative-algorithm EAGLE3 --speculative-draft-model-path acme/draft "
            "--speculative-num-steps 3 --speculative-num-draft-tokens 4 --speculative-eagle-topk 1",
        ),
        (
            "llamacpp",
            {"draft_model": "/m/d.gguf", "draft_tokens": 5},
            "--metrics --spec-type draft-simple --model-draft /m/d.gguf --spec-draft-n-max 5",
        ),
        ("TGI", {"method": "ngram", "num_speculative_tokens": 2}, "--shard-uds-path /tmp/tgi-8000 --speculate 2"),
    ],
)
def test_speculation_becomes_each_engines_flags(tmp_path, framework, speculation, flags):
    assert load(tmp_path, card(framework=framework, speculative_decoding=speculation)).flags == flags.split()


def test_speculation_that_the_engine_lacks_is_not_dropped(tmp_path):
    assert load(tmp_path, card(framework="tgi", speculative_decoding=EAGLE)).codes == ["bad-speculation"]


def test_a_draft_models_nickname_is_found_among_the_prerequisites(tmp_path):
    needs = {"models": [{"path": "~/models/head"}]}
    loaded = load(tmp_path, card(speculative_decoding={**EAGLE, "draft_model": "head"}, prerequisites=needs))
    assert json.loads(loaded.value("--speculative-config"))["model"] == f"{HOME_MARK}/models/head"


@pytest.mark.parametrize(
    ("wanted", "keys", "errors", "warnings"),
    [
        (">=0.30", {}, [], []),
        (">=0.30", {"engine_version": "0.13.0"}, ["wrong-version"], []),
        ("<0.20", {"image": "vllm/vllm-openai:v0.35.0"}, ["wrong-version"], []),
        ("0.13.0", {}, [], ["wrong-version"]),
        (">=0.30", {"executable": "/opt/vllm"}, [], ["version-unknown"]),
        ("recent", {}, ["bad-version"], []),
    ],
)
def test_the_framework_version_is_held_against_the_engine(tmp_path, wanted, keys, errors, warnings):
    loaded = load(tmp_path, card(framework_version=wanted), **keys)
    assert (loaded.codes, loaded.warnings) == (errors, warnings)


def test_llama_cpp_takes_a_file_or_a_repository_and_an_image_for_its_hardware(tmp_path):
    on_gpus = load(tmp_path, card(framework="llama.cpp>=b9000", hardware="nvidia-l4-2x", model="acme/x-GGUF:Q8_0"))
    assert on_gpus.argv[:3] == ["/app/llama-server", "--hf-repo", "acme/x-GGUF:Q8_0"]
    assert (on_gpus.service.gpu_count, on_gpus.service.image[-17:]) == (2, "server-cuda-b9222")
    on_cpu = load(tmp_path, card(framework="llama.cpp", hardware="intel-xeon", model="weights/x.gguf"))
    assert on_cpu.argv[1:3] == ["--model", "weights/x.gguf"]
    assert (on_cpu.service.gpu_count, on_cpu.service.image[-13:]) == (0, ":server-b9222")


def test_tgi_has_its_own_names_and_valued_switch(tmp_path):
    loaded = load(tmp_path, card(framework="tgi", serving={"num_shard": 2, "sharded": True}), api_key={"env": "K"})
    assert loaded.argv[1:5] == ["--model-id", "acme/model", "--hostname", "127.0.0.1"]
    assert (loaded.value("--sharded"), loaded.service.gpu_count, loaded.warnings) == ("true", 2, ["key-exposed"])


def test_what_placement_and_probes_need_is_kept(tmp_path):
    loaded = load(
        tmp_path,
        card(
            hardware="nvidia-a100-80g-4x",
            capacity={"max_concurrent": 6, "context_limit": 9000},
            prerequisites={"models": ["acme/draft", "/data/x"], "gpu_memory_gb": 70, "cuda_version": 12.4},
            readiness={"warmup_requests": 7, "ready_timeout_s": 90},
            sampling={"temperature": {"min": 0.3, "default": 0.6}, "top_p": "unsupported"},
        ),
        readiness={"warmup_prompt": "Hi"},
    )
    assert loaded.template.gpu_types == ("a100",)
    assert loaded.template.capacity == Capacity(6, 9000)
    assert loaded.template.requirements == Requirements(
        4, 80, 70, cuda_version="12.4", paths=("/data/x",), repositories=("acme/draft",)
    )
    assert loaded.template.sampling == Sampling({"temperature": 0.6}, {"temperature": 0.3})
    probe = loaded.service.probe
    assert (probe.warmup_requests, probe.timeout, probe.warmup_prompt) == (7, 90, "Hi")


@pytest.mark.parametrize(
    ("slug", "hardware"),
    [
        ("NVIDIA GB10", Hardware("gb10")),
        ("nvidia-geforce-rtx-4090-24gb", Hardware("rtx4090", 24)),
        ("8x-nvidia-h100-sxm5", Hardware("h100", None, 8)),
        ("nvidia-rtx6000-ada", Hardware("rtx6000-ada")),
        ("cpu-arm64", Hardware()),
    ],
)
def test_hardware_names(slug, hardware):
    assert read_hardware(slug) == hardware


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"transforms": [{"type": "regex_strip", "pattern": "("}]}, "bad-transform"),
        ({"sampling": {"temperature": {"min": 1, "max": 0}}}, "bad-range"),
        ({"framework": "tensorrt"}, "unknown-engine"),
        ({"serving": {"api_key": "hush"}}, "reserved-flag"),
        ({"serving": {"model": "${DIR}/x"}}, "unfilled-placeholder"),
    ],
)
def test_bad_cards_are_refused_at_their_line(tmp_path, fields, code):
    (error,) = load(tmp_path, card(**fields)).errors
    assert (error.code, error.origin.file.name) == (code, "template.yaml")
    assert error.origin.line > 1


def test_a_services_model_makes_the_cards_placeholder_needless(tmp_path):
    assert load(tmp_path, card(serving={"model": "${DIR}/x"}), model="/m/x").argv[2] == "/m/x"


def test_a_nickname_warns_in_command_and_stops_a_deployment(offline):
    path = offline.write("templates/card.yaml", card(model="nickname"))
    assert [(one.severity, one.code) for one in infdeploy.command(path).findings] == [("warning", "no-model")]
    offline.playbook(service(template="card.yaml"))
    refused = offline.report("up", status=2)
    assert refused.codes == ["no-model"]
    assert "`model`" in refused.json["findings"][0]["fix"]
    offline.playbook(service(template="card.yaml", model="acme/model"))
    assert infdeploy.validate(infdeploy.Fleet("prod.yml")).ok


def test_a_card_for_a_fork_is_valid_but_runs_only_on_the_fork(offline):
    path = offline.write("card.yaml", card(serving={"kv_cache_dtype": "homemade"}))
    assert [one.code for one in infdeploy.validate(path).findings] == ["bad-flag-value"]
    with pytest.raises(infdeploy.BadInput, match=r"0\.35\.0\+custom"):
        infdeploy.command(path)
    assert "homemade" in infdeploy.command(path, "0.35.0+custom").argv
