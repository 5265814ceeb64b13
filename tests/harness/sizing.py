import json
import struct

from infdeploy.sizing.cards import card_for
from infdeploy.sizing.verdict import check_fit

GIB = 1 << 30
# The dimensions of Llama 3.1 8B: 128 KiB of cache for each token.
DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
DENSE_GIB = 14.96


def fit(flags="", gpu="h100", engine="vllm", version="0.19.0", gib=DENSE_GIB, env=None, **config):
    description = {"config": {**DENSE, **config}, "weight_bytes": int(gib * GIB)}
    return check_fit(engine, flags.split(), description, card_for(gpu), 1, engine_version=version, env=env)


def said(result):
    return [(finding.severity, finding.code) for finding in result.findings]


def safetensors(dtype="BF16", size=4096):
    header = json.dumps({"w": {"dtype": dtype, "shape": [size // 2], "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(size)


def indexed_model(folder, gib=DENSE_GIB, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**DENSE, **config}))
    index = {"metadata": {"total_size": int(gib * GIB)}, "weight_map": {"w": "model-00001-of-00004.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
