"""SmolLM2 as a GGUF file, converted with numpy alone because llama.cpp's converter needs torch."""

import json
import os
from pathlib import Path

from tests.harness.lab import cache

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
GGUF = "opt/models/smollm2.gguf"


def build():
    """A layer for the hosts that holds the model at /opt/models."""
    return cache.built("model", Path(__file__).read_text(), lambda layer: convert(download(), layer / GGUF))


def download():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    return {name: Path(hf_hub_download(REPOSITORY, name)) for name in FILES}


def convert(files, target, quantization="Q8_0"):
    """Eight bits halve the file and speed up generation on a CPU, and the answers stay right."""
    import gguf

    config = json.loads(files["config.json"].read_bytes())
    target.parent.mkdir(parents=True)
    writer = gguf.GGUFWriter(target, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, config, files)
    _add_weights(writer, config, files["model.safetensors"], quantization)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer, config):
    writer.add_name(REPOSITORY.split("/")[1])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_tokenizer(writer, config, files):
    from gguf import TokenType

    tokenizer = json.loads(files["tokenizer.json"].read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if token in special else TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads(files["tokenizer_config.json"].read_bytes())["chat_template"])


def _add_weights(writer, config, path, quantization):
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    kind = gguf.GGMLQuantizationType[quantization]
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization}"])
    for source, weights in _read_bfloat16(path):
        name = names.get_name(source, try_suffixes=[".weight"])
        if count := heads.get(source.split(".")[-2]):
            weights = _interleave_rotary_halves(weights, count)
        if weights.ndim == 1:
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)


def _interleave_rotary_halves(weights, heads):
    """Hugging Face pairs row i of a head with row i + half; llama.cpp pairs neighbours."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def _read_bfloat16(path):
    import numpy

    data = memoryview(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = json.loads(bytes(data[8:start]))
    tensors.pop("__metadata__", None)
    for name, tensor in tensors.items():
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{name} is {tensor['dtype']}; only BF16 is supported")
        first, last = tensor["data_offsets"]
        # A bfloat16 is the upper half of a float32.
        bits = numpy.frombuffer(data[start + first : start + last], "<u2").astype(numpy.uint32) << 16
        yield name, bits.view(numpy.float32).reshape(tensor["shape"])
