import contextlib
import json
import sys

from tests.harness.project import CHECKOUT, read_until

FIRST, SECOND = "1" * 40, "2" * 40
# Enough of a real model's shape to be sized: 8 heads, and 2,048 positions.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 1000,
    "max_position_embeddings": 2048,
    "torch_dtype": "bfloat16",
}


def safetensors(size, filler=b"ab"):
    header = json.dumps({"w": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + filler * (size // 2)


class Hub:
    def __init__(self, folder, address):
        self.folder, self.url = folder, f"http://{address}:8900"
        folder.mkdir()

    def publish(self, repo, commit=FIRST, token=None, config=None, **files):
        """Moves the repository's main branch to this commit."""
        listed = {
            "config.json": json.dumps({**CONFIG, **(config or {})}).encode(),
            "model.safetensors": safetensors(1 << 20),
            **files,
        }
        for name, content in listed.items():
            path = self.folder / repo / commit / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content) if isinstance(content, bytes) else path.symlink_to(content)
        (self.folder / repo / "main").write_text(commit)
        if token:
            (self.folder / repo / "token").write_text(token)

    def requests(self):
        """Those since the last call."""
        log = self.folder / "requests"
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return [json.loads(line) for line in lines]


@contextlib.contextmanager
def running_hub(lab, folder, address):
    """On the operator's loopback, it is out of the hosts' reach."""
    hub = Hub(folder, address)
    with lab.popen(
        [sys.executable, CHECKOUT / "tests/harness/standins/hub.py", address, 8900, folder], stderr=None
    ) as process:
        try:
            read_until(process.stdout, "listening")
            yield hub
        finally:
            process.kill()
