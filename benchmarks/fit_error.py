"""The error of `infdeploy fit` against logged start-ups, with each model left out of the tuning in turn.

    python benchmarks/fit_error.py [TABLE] [--rows]

docs/fit.md describes the table's columns and the method.
"""

from __future__ import annotations

import argparse
import csv
import tomllib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

from infdeploy.sizing.cards import GIB, Card
from infdeploy.sizing.config import Config
from infdeploy.sizing.estimate import Setup, estimate
from infdeploy.sizing.flags import Flags
from infdeploy.sizing.model import read_model
from infdeploy.sizing.verdict import Fit, check_fit
from infdeploy.sizing.vllm import LEAN_SAMPLER_SINCE, Tuning, Vllm, logits

Row = dict[str, str]
TABLE = Path(__file__).with_name("fit_starts.csv")
_FLAGS = {
    "tp": "--tensor-parallel-size",
    "pp": "--pipeline-parallel-size",
    "dtype": "--dtype",
    "quantization": "--quantization",
    "kv_dtype": "--kv-cache-dtype",
    "mem_fraction": "--gpu-memory-utilization",
    "max_model_len": "--max-model-len",
}


@dataclass(frozen=True)
class Start:
    """One logged start-up. Builds of one model, quantized or not, share a `family` and are left out together."""

    row: Row
    family: str
    description: dict[str, Any]

    @property
    def is_v0(self) -> bool:
        return self.row["core"] == "v0"

    @property
    def version(self) -> str:
        # The rows that give no version are from late 2024, or by their activations from before 0.17.
        return self.row["engine_version"] or ("0.6" if self.is_v0 else "0.16")

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")[:2]))

    @property
    def words(self) -> list[str]:
        return [word for column, flag in _FLAGS.items() if self.row[column] for word in (flag, self.row[column])]

    @property
    def card(self) -> Card:
        # The log has what the engine saw, and a Card has nvidia-smi's total.
        seen_mib = round(float(self.row["gpu_total_gib"]) * 1024)
        reserve_mib = seen_mib - Card(None, seen_mib, None).usable_bytes // 2**20
        return Card(self.row["gpu"], seen_mib + reserve_mib, None)

    @property
    def logged_tokens(self) -> float:
        """For mixed layers, older releases log a token count that no request can use; the concurrency is right."""
        if self.row["layers"] == "mixed":
            return float(self.row["max_concurrency"]) * int(self.row["max_model_len"])
        return float(self.row["kv_tokens"])

    def setup(self, tuning: Tuning) -> Setup:
        rules = Vllm(self.release, tuning)
        model = read_model(self.description, Config(self.description["config"], {}))
        return Setup(rules, model, rules.read_launch(Flags(self.words)), self.card)

    def error(self, tuning: Tuning) -> float:
        return (estimate(self.setup(tuning)).tokens or 0) / self.logged_tokens - 1

    def verdict(self) -> Fit:
        return check_fit("vllm", self.words, self.description, self.card, 1, engine_version=self.version)


def read_starts(path: Path = TABLE) -> list[Start]:
    """Joins each row of the table with its model's dimensions, from fit_models.toml."""
    checkpoints = {}
    for family, config in tomllib.loads(Path(__file__).with_name("fit_models.toml").read_text()).items():
        for name, checkpoint in config.pop("checkpoints").items():
            checkpoints[name.lower()] = (family, _describe(config, checkpoint))
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    return [Start(row, *checkpoints[row["model"].lower()]) for row in csv.DictReader(lines)]


def _describe(config: dict[str, Any], checkpoint: dict[str, float]) -> dict[str, Any]:
    if "gib" in checkpoint:
        size = checkpoint["gib"] * GIB
    else:
        hidden, heads = config["hidden_size"], config["num_attention_heads"] + config["num_key_value_heads"]
        layer = hidden * (2 * heads * config["head_dim"] + 3 * config["intermediate_size"])
        embeddings = hidden * config["vocab_size"] * (1 if config["tie_word_embeddings"] else 2)
        size = config["num_hidden_layers"] * layer * checkpoint.get("bits", 16) / 8 + 2 * embeddings
    quantized = {"quantization_config": {"bits": checkpoint["bits"]}} if "bits" in checkpoint else {}
    return {"config": {**config, **quantized}, "weight_bytes": int(size)}


def tune(starts: Iterable[Start]) -> Tuning:
    """Each constant is the median over models of each model's median, so that no model counts for more."""
    logged = (one for one in starts if one.row["activation_gib"] and one.row["non_torch_gib"])
    usable = [one for one in logged if not one.is_v0 and one.row["pp"] == "1"]
    lean = [one for one in usable if one.release >= LEAN_SAMPLER_SINCE]
    old = [one for one in usable if one.release < LEAN_SAMPLER_SINCE]

    def per_logit(start: Start) -> float:
        setup = start.setup(Tuning())
        return float(start.row["activation_gib"]) * GIB / logits(setup.model, setup.launch, setup.card)

    def non_torch(among: Sequence[Start], is_parallel: bool) -> float:
        chosen = [one for one in among if (one.row["tp"] != "1") == is_parallel]
        return _typical(chosen, lambda one: float(one.row["non_torch_gib"]))

    runtime = non_torch(usable, is_parallel=False)
    return Tuning(
        logit_bytes=_typical(lean, per_logit),
        old_logit_bytes=_typical(old, per_logit),
        runtime_gib=runtime,
        peers_gib=non_torch(lean, is_parallel=True) - runtime,
        old_peers_gib=non_torch(old, is_parallel=True) - runtime,
    )


def _typical(starts: Iterable[Start], measure: Callable[[Start], float]) -> float:
    by_family = defaultdict(list)
    for start in starts:
        by_family[start.family].append(measure(start))
    return median(median(values) for values in by_family.values())


def held_out_errors(starts: Sequence[Start]) -> list[tuple[Start, float]]:
    families = {start.family for start in starts}
    tunings = {family: tune(one for one in starts if one.family != family) for family in families}
    return [(start, start.error(tunings[start.family])) for start in starts if start.row["kv_tokens"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, nargs="?", default=TABLE, help="the logged start-ups, as CSV")
    parser.add_argument("--rows", action="store_true", help="print every row's error")
    options = parser.parse_args()
    try:
        starts = read_starts(options.table)
        errors = held_out_errors(starts)
    except (OSError, KeyError, ValueError) as error:
        parser.error(f"cannot use {options.table}: {error!r}")
    if options.rows:
        for start, error in errors:
            flags = " ".join(start.words)
            print(f"{error:+8.1%}  {start.row['model']} on {start.row['gpu']}, {start.version}: {flags}")

    current = [(start, abs(error)) for start, error in errors if not start.is_v0]
    families = {start.family for start, _ in current}
    worst, most = max(current, key=lambda pair: pair[1])
    by_family = mean(mean(error for start, error in current if start.family == family) for family in families)
    print(f"{len(current)} of {len(starts)} rows, {len(families)} models, each left out of the tuning in turn")
    print(f"  mean error in KV tokens: {mean(error for _, error in current):.2%} by row, {by_family:.2%} by model")
    print(f"  worst: {most:.1%}, {worst.row['model']} at TP {worst.row['tp']}")
    removed = [f"{error:+.0%}" for start, error in errors if start.is_v0]
    print(f"{len(removed)} rows apart, from vLLM's former V0 engine, which is not modelled: {', '.join(removed)}")
    print(f"{len(starts) - len(errors)} rows logged no token count")
    print("Verdicts with the shipped constants, by what happened:")
    verdicts = Counter((start.row["outcome"], _worst_finding(start.verdict())) for start in starts)
    for (outcome, verdict), count in sorted(verdicts.items()):
        print(f"  {outcome}: {count} {verdict}")
    tuned = tune(starts)
    print("Tuned on every row:", replace(tuned, **{name: round(value, 2) for name, value in vars(tuned).items()}))


def _worst_finding(fit: Fit) -> str:
    return "refused" if fit.fits is False else f"warned ({fit.findings[0].code})" if fit.findings else "passed"


if __name__ == "__main__":
    main()
