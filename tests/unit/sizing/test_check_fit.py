import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infdeploy.sizing.cards import Card, card_for
from infdeploy.sizing.verdict import check_fit
from tests.harness import effort
from tests.harness.sizing import DENSE, GIB, fit, said

NO_ROOM, TIGHT, UNCHECKED = ("error", "does-not-fit"), ("warning", "tight-fit"), ("warning", "fit-unchecked")
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
EXPERTS = {"num_local_experts": 64, "moe_intermediate_size": 2048}


def token_kib(result):
    return pytest.approx(result.kv_gib * GIB / result.kv_tokens / 1024, rel=0.005)


def test_matches_a_logged_start():
    result = fit("--max-model-len 8192 --gpu-memory-utilization 0.95")
    assert (result.fits, result.findings) == (True, ())
    assert result.kv_tokens == pytest.approx(476016, rel=0.01)
    assert result.full_requests == pytest.approx(58.11, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "config", "kib"),
    [
        ("", {}, 128),
        ("--tensor-parallel-size 4", {}, 32),
        ("--tensor-parallel-size 16", {}, 16),
        ("--pipeline-parallel-size=2", {}, 64),
        ("--kv-cache-dtype fp8", {}, 64),
        ("--dtype float32", {}, 256),
        ("", {"quantization_config": {"kv_cache_quant_algo": "FP8"}}, 64),
        ("", {"head_dim": 256}, 256),
        ("", {"num_key_value_heads": None}, 512),
        ("", LATENT, 36),
        ("--tensor-parallel-size 8", LATENT, 36),
        ("--tensor-parallel-size 8 --decode-context-parallel-size 4", LATENT, 9),
        ("--kv-cache-dtype fp8", {**LATENT, "index_head_dim": 128}, 32 * (656 + 132) / 1024),
        ("", {"sliding_window": 1024, "use_sliding_window": False}, 128),
    ],
)
def test_size_of_a_token(flags, config, kib):
    assert token_kib(fit(f"--max-model-len 32768 {flags}", **config)) == kib


def test_windowed_layers_hold_a_window_and_a_batch():
    mixed = {"sliding_window": 1024, "layer_types": ["sliding_attention", "full_attention"] * 16}
    assert token_kib(fit("--max-num-batched-tokens 7168", **mixed)) == 64 + 64 * 8192 / 131072
    assert token_kib(fit("--disable-hybrid-kv-cache-manager", **mixed)) == 128


def test_linear_layers_hold_a_state_for_each_request():
    linear = {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    result = fit("--max-model-len 1088", full_attention_interval=4, **linear)
    # A state of just over 1 MiB makes a block 272 tokens. A request has four, and one for each three groups of states.
    assert token_kib(result) == 32 * (4 + 3) / 4


@pytest.mark.parametrize(
    ("flags", "config", "gib"),
    [
        ("--tensor-parallel-size 2", {}, 7.48),
        ("--pipeline-parallel-size 4", {}, 4.26),
        ("--quantization fp8", {}, 8.49),
        ("--quantization fp8", {"quantization_config": {"quant_method": "fp8"}}, 14.96),
        ("--cpu-offload-gb 4", {}, 10.96),
        ("--data-parallel-size 4", {}, 14.96),
        ("", {"torch_dtype": "float32"}, 7.48),
    ],
)
def test_weights_on_each_gpu(flags, config, gib):
    assert fit(flags, **config).weights_gib == pytest.approx(gib, rel=0.01)


def test_data_parallel_ranks_share_experts():
    assert said(fit(gib=100, **EXPERTS)) == [NO_ROOM]
    assert 25 < fit("--data-parallel-size 4 --enable-expert-parallel", gib=100, **EXPERTS).weights_gib < 30


@pytest.mark.parametrize(("version", "fraction"), [("0.19.1", 0.9), ("v0.33.0", 0.92), ("0.34.0", 1), (None, 1)])
def test_default_fraction_follows_the_release(version, fraction):
    assert fit(version=version).memory_fraction == fraction


def test_every_remedy_works():
    flags = "--max-model-len 65536"
    result = fit(flags, "rtx4090")
    assert (result.fits, said(result)) == (False, [NO_ROOM])
    fix = result.findings[0].fix
    changes = re.findall(r"--[\w-]+ [\w.]+", fix)
    assert [change.split()[0] for change in changes] == [
        "--max-model-len",
        "--kv-cache-dtype",
        "--tensor-parallel-size",
    ]
    for change in changes:
        assert fit(f"{flags} {change}", "rtx4090").findings == ()
    assert fit(flags, re.search(r"GPU \((.*)\)", fix)[1]).findings == ()


def test_close_calls_only_warn():
    tokens = fit(gpu="rtx4090").kv_tokens
    under, over = (fit(f"--max-model-len {tokens + more}", "rtx4090") for more in (-200, 200))
    assert (under.fits, said(under)) == (over.fits, said(over)) == (None, [TIGHT])
    assert "may not fit" in under.findings[0].message and "probably does not fit" in over.findings[0].message


def test_it_fits_only_if_the_whole_range_does():
    sized = fit(gpu="rtx4090")
    least, most = sized.kv_tokens_range
    assert least < sized.kv_tokens < most and sized.kv_gib_range[0] < sized.kv_gib < sized.kv_gib_range[1]
    assert [fit(f"--max-model-len {least + more}", "rtx4090").fits for more in (-32, 32)] == [True, None]


@pytest.mark.parametrize(
    "flags",
    [
        "--cpu-offload-gb 14",
        "--max-model-len auto",
        "--max-model-len -1",
        "--offload-group-size 4",
        "--num-gpu-blocks-override 9000",
        "--config more.yaml",
        "--quantization something_new",
        "--max-model-len 32K",
        '--hf-overrides {"max_position_embeddings":8192}',
        "--hf-overrides.max_position_embeddings 8192",
    ],
)
def test_flags_that_may_make_room_lift_the_error(flags):
    assert fit(gpu="rtx4090").fits is False
    assert fit(flags, "rtx4090").fits is not False


def test_a_stated_cache_size_is_held_against_the_card_and_the_context():
    assert fit("--kv-cache-memory-bytes 20G --gpu-memory-utilization 0.1").kv_tokens == 20 * 8192
    assert said(fit("--kv-cache-memory-bytes 70G")) == [NO_ROOM]
    assert said(fit("--kv-cache-memory-bytes 1G")) == [NO_ROOM]


def test_sglang_starts_with_a_cache_shorter_than_the_context():
    result = fit("--mem-fraction-static 0.85", "rtx4090", "sglang")
    assert (result.fits, said(result)) == (True, [("warning", "short-cache")])
    assert said(fit("--mem-fraction-static 0.5", "rtx4090", "sglang")) == [NO_ROOM]
    assert fit("--max-total-tokens 200000", engine="sglang").kv_tokens == 200000


@pytest.mark.parametrize("flags", ["--dp-size 4 --enable-dp-attention", "--attn-dp-size 4"])
def test_sglang_attention_groups_keep_their_own_heads(flags):
    assert token_kib(fit(f"--tp-size 8 {flags}", engine="sglang")) == 64
    assert said(fit(f"--tp-size 8 {flags}", engine="sglang", num_attention_heads=28, num_key_value_heads=4)) == []


@pytest.mark.parametrize(("size", "heads", "kv_heads"), [(3, 32, 8), (8, 28, 4), (4, 40, 10), (6, 48, 4)])
def test_heads_must_divide(size, heads, kv_heads):
    result = fit(f"--tensor-parallel-size {size}", num_attention_heads=heads, num_key_value_heads=kv_heads)
    assert (result.fits, said(result)) == (False, [("error", "tp-heads")])
    assert result.findings[0].fix.startswith("use one of 1, 2")


def test_context_limit():
    flags, too_long = "--max-model-len 100000", "context-too-long"
    short = {"max_position_embeddings": 32768}
    yarn = {**short, "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}}
    assert said(fit(flags, **short)) == [("error", too_long)]
    assert said(fit("--context-length 100000", engine="sglang", **short)) == [("error", too_long)]
    assert said(fit(flags, rope_scaling={"rope_type": "llama3", "factor": 8}, **short)) == [("error", too_long)]
    assert said(fit(flags, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}, **short)) == []
    assert said(fit(flags + ' --rope-scaling {"type":"linear","factor":4}', **short)) == []
    assert said(fit(flags, **yarn)) == []
    assert said(fit(flags, version="0.35.0", **yarn)) == [("warning", too_long)]


@pytest.mark.parametrize(
    ("version", "env", "severity"),
    [
        ("0.4.10.post2", {}, "warning"),
        ("0.5.0rc2", {}, "warning"),
        ("0.4.10.post2", {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "0"}, "error"),
        ("0.5.1", {}, "error"),
    ],
)
def test_old_sglang_only_warns_of_a_long_context(version, env, severity):
    result = fit("--context-length 100000", engine="sglang", version=version, env=env, max_position_embeddings=32768)
    assert said(result) == [(severity, "context-too-long")]


def test_dtype_on_old_cards():
    short, refused = "--max-model-len 4096", [("error", "dtype-unsupported")]
    too_old = [("warning", "old-gpu")]
    assert said(fit(f"{short} --dtype bfloat16", "v100")) == refused
    assert said(fit(short, "v100")) == []
    assert said(fit(short, "v100", version="0.35.0")) == too_old
    assert said(fit("--context-length 4096", "v100", "sglang")) == refused + too_old
    assert said(fit("--dtype half", model_type="gemma2")) == refused
    assert said(fit(short, "v100", quantization_config={"quant_method": "awq"})) == [("warning", "dtype-unsupported")]


@pytest.mark.parametrize(
    "case",
    [
        {"engine": "custom"},
        {"version": "0.6.4"},
        {"compress_ratios": [4, 128]},
        {"layer_types": ["retention"] * 32},
        {"mamba_d_state": 16},
        {"num_hidden_layers": "many"},
        {"num_attention_heads": None},
        {"flags": "--kv-cache-dtype turboquant_k8v4"},
        {"flags": "--max-model-len lots"},
    ],
)
def test_what_cannot_be_sized_is_unchecked(case):
    result = fit(**case)
    assert (result.fits, said(result)) == (None, [UNCHECKED])


def test_weights_alone_can_rule_out_an_unknown_layout():
    assert said(fit(gib=200, compress_ratios=[4])) == [NO_ROOM]
    assert said(fit(gib=200, engram_layers=[1])) == [UNCHECKED]


def test_heads_are_checked_on_a_card_of_unknown_size():
    description = {"config": DENSE, "weight_bytes": GIB}
    result = check_fit("vllm", ["--tensor-parallel-size", "3"], description, Card(None, None, None), 3)
    assert said(result) == [("error", "tp-heads"), UNCHECKED]


def test_an_encoder_has_no_cache():
    result = fit(gpu="t4", gib=1, model_type="xlm-roberta", architectures=["XLMRobertaModel"])
    assert (result.fits, result.kv_gib, result.kv_tokens, result.findings) == (True, 0, None, ())


def test_unified_memory_needs_a_fraction():
    assert said(fit(gpu="gb10", version=None)) == [("warning", "unified-memory")]
    assert said(fit("--gpu-memory-utilization 0.7", "gb10")) == []


@pytest.mark.parametrize(
    ("name", "memory_gb", "mib"),
    [
        ("h100", None, 81559),
        ("NVIDIA H100 80GB HBM3", None, 81559),
        ("h100-nvl", None, 95830),
        ("a100", None, 81920),
        ("NVIDIA A100-SXM4-40GB", None, 40960),
        ("a100", 40, 40960),
        ("l40s", 48, 46068),
        ("l4", None, 23034),
        ("rtx6000-pro", None, 97887),
        ("4090", None, 24564),
        ("4090", 48, 49152),
        ("mi300x", 192, 196608),
        ("mi300x", None, None),
        ("NVIDIA GH200 480GB", None, 97871),
        ("NVIDIA GH200 120GB", None, 97871),
        ("NVIDIA GH200 144G HBM3e", None, 146831),
        ("NVIDIA H20", None, 97871),
        ("NVIDIA H20-3e", None, 143771),
        ("NVIDIA H100 PCIe", None, 81559),
        ("Tesla V100-SXM2-16GB", None, 16384),
        ("NVIDIA RTX 6000 Ada Generation", None, 49140),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", None, 97887),
        ("dgx-spark", None, 122570),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None, 10240),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None, None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 16, 16384),
        ("NVIDIA GeForce RTX 5090 D v2", None, None),
        ("NVIDIA RTX PRO 6000D", None, None),
        ("NVIDIA A40-8Q", None, None),
    ],
)
def test_card_names(name, memory_gb, mib):
    card = card_for(name, memory_gb)
    assert (card and card.total_mib) == mib


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 10**13) | st.integers(0, 70) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["factor", "type"]), inner),
    max_leaves=3,
)
KEYS = [
    *DENSE,
    *LATENT,
    *EXPERTS,
    *("text_config", "layer_types", "sliding_window", "rope_scaling", "quantization_config", "num_kv_shared_layers"),
    *("full_attention_interval", "layers_block_type", "first_k_dense_replace", "head_dim", "max_window_layers"),
    *("compress_ratios", "block_configs", "vision_config", "hybrid_layer_pattern", "linear_attn_config"),
    *("sparse_attention_config", "num_nextn_predict_layers", "rope_parameters", "hybrid_override_pattern"),
]
FLAGS = ["--tp-size", "--tensor-parallel-size", "--pp-size", "--max-model-len", "--gpu-memory-utilization"]
FLAGS += ["--mem-fraction-static", "--attn-dp-size", "--hf-overrides", "--kv-cache-memory-bytes", "--max-total-tokens"]
FLAGS += ["--speculative-config", "--limit-mm-per-prompt", "--max-num-seqs", "--block-size", "--compilation-config"]


@settings(max_examples=effort.examples(400), derandomize=True, deadline=None)
@given(
    st.dictionaries(st.sampled_from(KEYS), JUNK, max_size=3),
    st.dictionaries(st.sampled_from(FLAGS), JUNK, max_size=2),
    st.sampled_from(["vllm", "sglang"]),
)
def test_any_config_gets_a_verdict_that_agrees_with_its_findings(config, flags, engine):
    words = [str(word) for pair in flags.items() for word in pair]
    result = check_fit(engine, words, {"config": {**DENSE, **config}, "weight_bytes": 15 * GIB}, card_for("l4"), 1)
    assert (result.fits is False) == any(finding.severity == "error" for finding in result.findings)
    assert result.fits or result.findings
