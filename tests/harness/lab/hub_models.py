"""Small real models for the real engines, each pinned to a commit and to the hash of its weights."""

import os
from dataclasses import dataclass
from pathlib import Path

from scripts.real_engines.installing import check_hash


@dataclass(frozen=True)
class HubModel:
    repository: str
    commit: str
    weights_sha256: str

    def download(self):
        """Its files, by name. Only the first call on a machine asks the hub."""
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        from huggingface_hub import hf_hub_download

        names = [*_COMMON_FILES, *_OWN_FILES[self.repository]]
        files = {name: Path(hf_hub_download(self.repository, name, revision=self.commit)) for name in names}
        check_hash(files["model.safetensors"], self.weights_sha256)
        return files


CHAT = HubModel(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
)
EMBEDDER = HubModel(
    "sentence-transformers/all-MiniLM-L6-v2",
    "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db",
)
RERANKER = HubModel(
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "233902d25c440f23af6f7d6e94d2946bac0bee0a",
    "821d1aa69520101d6e0737f78a042ae25b19e5cb9160701909d10434f4aeb0ae",
)
ALL = (CHAT, EMBEDDER, RERANKER)

_COMMON_FILES = [
    "config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
_OWN_FILES = {
    CHAT.repository: ["generation_config.json", "merges.txt", "vocab.json"],
    EMBEDDER.repository: ["1_Pooling/config.json", "modules.json", "sentence_bert_config.json", "vocab.txt"],
    RERANKER.repository: ["vocab.txt"],
}
