import json

import gguf
import numpy
import pytest

from infdeploy.hostside.downloads.model_files import describe_path, describe_repository
from infdeploy.hostside.shared.wire import HostError
from infdeploy.sizing.cards import card_for
from infdeploy.sizing.verdict import check_fit
from tests.harness.sizing import DENSE, GIB, indexed_model, safetensors


def write_gguf(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(4)
    writer.add_context_length(2048)
    writer.add_embedding_length(256)
    writer.add_head_count(8)
    writer.add_head_count_kv(2)
    # Long enough that the header takes more than one read.
    writer.add_token_list([f"token {index}" for index in range(70_000)])
    for index in range(3):
        writer.add_tensor(f"blk.{index}.attn_q.weight", numpy.zeros((256, 256), numpy.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def refusal(path):
    with pytest.raises(HostError) as caught:
        describe_path(path)
    return caught.value


class FolderHub:
    def __init__(self, folder):
        self.folder, self.bytes_read = folder, 0
        files = [{"path": path.name, "size": path.stat().st_size} for path in folder.iterdir()]
        self.listing = {"commit": "c", "files": files}

    def read(self, repo, commit, path, limit):
        data = (self.folder / path).read_bytes()[:limit]
        self.bytes_read += len(data)
        return data


def test_an_index_is_enough(tmp_path):
    description = describe_path(indexed_model(tmp_path, gib=3, id2label={str(n): "label" for n in range(5000)}))
    assert description["weight_bytes"] == 3 * GIB
    assert description["config"] == {**DENSE, "id2label": None}


def test_a_repository_is_described_as_its_folder_is_without_reading_weights(tmp_path):
    indexed_model(tmp_path)
    shard = safetensors("F32", 1 << 20)
    for name in ("model-00001-of-00004.safetensors", "consolidated.safetensors", "pytorch_model.bin"):
        (tmp_path / name).write_bytes(shard)
    hub = FolderHub(tmp_path)
    description = describe_repository(hub, "a/b", hub.listing)
    assert description == describe_path(tmp_path) == json.loads(json.dumps(description))
    assert (description["weight_bytes"], description["stored_dtype"]) == (len(shard), "F32")
    assert hub.bytes_read < 2000


def test_mistral_format(tmp_path):
    (tmp_path / "params.json").write_text('{"dim": 64, "n_layers": 2}')
    (tmp_path / "consolidated.safetensors").write_bytes(safetensors())
    assert describe_path(tmp_path)["config"] == {"hidden_size": 64, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", b'{"hidden_size": ', "not valid JSON"),
        ("config.json", b"\xff\xfe\xfd", "not valid JSON"),
        ("config.json", b"[" * 100_000, "not valid JSON"),
        ("config.json", b"[]", "no JSON object"),
        ("model.safetensors.index.json", b'{"weight_map": {"w": "gone"}}', "no total_size"),
        ("model.safetensors", safetensors()[:-1], "ends before"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files_are_named(tmp_path, name, content, words):
    (indexed_model(tmp_path) / name).write_bytes(content)
    error = refusal(tmp_path)
    assert error.code == "model-damaged"
    assert name in error.message and words in error.message


def test_missing_and_empty(tmp_path):
    assert refusal(tmp_path / "nothing").code == "model-missing"
    assert refusal(tmp_path).code == "model-incomplete"


def test_a_gguf_is_sized_from_its_header(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    description = describe_path(path)
    assert (description["weight_bytes"], description["config"]["vocab_size"]) == (path.stat().st_size, 70_000)
    result = check_fit("vllm", [], description, card_for("l4"), 1)
    assert result.context == 2048
    assert result.kv_gib * GIB / result.kv_tokens == pytest.approx(4 * 2 * 64 * 2, rel=0.01)


def test_gguf_parts_are_summed_and_all_needed(tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=1)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    assert describe_path(parts[1])["weight_bytes"] == sum(part.stat().st_size for part in parts)
    parts[2].unlink()
    assert parts[2].name in refusal(parts[0]).message


@pytest.mark.parametrize("length", [0, 3, 20, 100, 1_200_000, -1000])
def test_a_truncated_gguf_is_refused(tmp_path, length):
    path = write_gguf(tmp_path / "m.gguf")
    path.write_bytes(path.read_bytes()[:length])
    assert refusal(path).code == "model-damaged"


def test_one_of_several_ggufs_has_to_be_named(tmp_path):
    wanted = write_gguf(tmp_path / "m-Q4_K_M.gguf")
    (tmp_path / "m-Q8_0.gguf").write_bytes(b"other")
    hub = FolderHub(tmp_path)
    assert refusal(tmp_path).code == "model-ambiguous"
    assert describe_repository(hub, "a/b", hub.listing, "q4_k_m") == describe_path(wanted)
