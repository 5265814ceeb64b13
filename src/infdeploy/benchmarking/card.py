"""Writes a serving card for what was measured, with the settings that the replica really runs."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TYPE_CHECKING

from infdeploy.benchmarking.figures import CONFIDENCE, Level, SingleStream, peak_of
from infdeploy.engines.dialects import dialect_of, parse_version
from infdeploy.engines.roles import Engine, Engines
from infdeploy.findings import NOWHERE, Findings, bad_input
from infdeploy.hostside.clients import WARMUPS
from infdeploy.hostside.shared.layout import BY_HAND
from infdeploy.hostside.shared.likely_secrets import is_secret_name
from infdeploy.hostside.shared.server_commands import CUSTOM, recognise
from infdeploy.importing.services.flags import read_arguments, typed
from infdeploy.importing.services.writing import as_yaml
from infdeploy.planning.facts.host import HostFacts
from infdeploy.planning.release import Release
from infdeploy.project.model.service import Service

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.bench import Measurement


HEADING = "# Measured by `infdeploy bench`."


@dataclass(frozen=True)
class Subject:
    """Describes the server that is measured."""

    model: str
    variant: str
    framework: str
    version: str | None
    hardware: str
    where: str
    serving: Mapping[str, object] = field(default_factory=dict)
    hardware_details: Mapping[str, object] = field(default_factory=dict)
    # What a service has to add to the card, to run the same thing.
    notes: Sequence[str] = ()


def engine_of(service: Service, release: Release, engines: Engines) -> tuple[Engine, Sequence[str]]:
    """Returns the engine that a release runs, and its arguments. Raises `BadInput` if no card can start it."""
    if service.template.config is not None or service.template.format == "inference-yaml" or release.runtime == BY_HAND:
        message = f"a serving card cannot hold the settings of {service.name}, which are not flags"
        raise bad_input("no-card", message, "measure it without -o")
    known = recognise(release.argv)
    # A custom template may run an engine that has a role.
    engine = engines.get(known.engine, NOWHERE, Findings()) if known and service.engine.name == CUSTOM else None
    own = len(service.template.command or service.engine.command)
    return engine or service.engine, release.argv[known.arguments if known else own :]


def subject_of(
    service: Service, release: Release, facts: HostFacts, engines: Engines, measured: Measurement
) -> Subject:
    engine, words = engine_of(service, release, engines)
    number = release_number(measured["version"]) if measured["engine"] == engine.name else None
    if not number and engine.command:
        number = facts.engine_versions.get(service.name) or service.command.engine_version
    arguments = read_arguments(words, dialect_of(engine, parse_version(number or "")))
    own_model_flag = (service.template.model_flag or "").lstrip("-")
    model = arguments.take(engine.hub_model_flag, engine.model_flag, own_model_flag) or next(
        iter(arguments.operands), None
    )
    arguments.take(engine.host_flag, engine.port_flag, "host", "port", "node-rank", "master-addr", "master-port")
    arguments.take("dist-init-addr", *engine.args, engine.api_key.get("config_flag") if release.api_key else None)
    serving = {_key(name): typed(value) for name, value in arguments.flags.items() if not is_secret_name(name)}
    gpus = [gpu for gpu in facts.gpus or () if gpu.index in release.gpus]
    details: dict[str, object] = {"cpu": measured["processor"], "cpu_cores": facts.machine.cores}
    details["ram_gb"] = facts.machine.ram_mib and round(facts.machine.ram_mib / 1024)
    hardware = "cpu-" + _slug(re.sub(r"\((R|TM)\)|\bCPU\b|Processor|@.*|\d+-Core", "", measured["processor"] or ""))
    if gpus:
        details |= {"gpu": gpus[0].name, "gpu_count": len(gpus), "memory_gb": round((gpus[0].memory_mib or 0) / 1024)}
        details |= {"driver_version": facts.driver_version, "cuda_version": facts.cuda_version}
        hardware = "nvidia-" + _slug(gpus[0].name or "").removeprefix("nvidia-")
        if len(gpus) > 1:
            hardware += f"-{len(gpus)}x"
    return Subject(
        model if isinstance(model, str) else service.model,
        service.name,
        engine.name,
        number,
        hardware.strip("-"),
        "on the server's own host",
        serving,
        {key: value for key, value in details.items() if value},
        _notes(service, release, measured["version"]),
    )


def release_number(said: str | None) -> str | None:
    """Reads the version that a server reports.

    llama.cpp says b9222-4f0e43d, or b0 or b1 if it was built without its history.
    """
    number = parse_version(re.sub(r"^(b\d+)-.*", r"\1", said or ""))
    return str(number) if number and number.release not in ((0,), (1,)) else None


def card_text(subject: Subject, single: SingleStream, levels: Sequence[Level], author: str) -> str:
    peak = peak_of(levels)
    single_stream = {key: value for key, value in vars(single).items() if value is not None and key != "runs"}
    parallel = {"peak_tok_s": peak.tok_s, "concurrency": peak.concurrency, "peak_tok_s_interval": peak.tok_s_interval}
    sweep = [
        {
            "concurrency": one.concurrency,
            "tok_s": one.tok_s,
            "ttft_ms": one.ttft_ms,
            "p99_latency_ms": one.p99_latency_ms,
        }
        for one in levels
    ]
    card = {
        "servingcard": "1.0",
        "model": _literal(subject.model),
        "variant": subject.variant,
        "hardware": subject.hardware,
        "framework": subject.framework,
        "framework_version": subject.version,
        "author": author,
        "created": time.strftime("%Y-%m-%d", time.gmtime()),
        "method": "manual",
        "method_detail": f"streamed requests, timed {subject.where}",
        "hardware_details": dict(subject.hardware_details),
        "serving": _literal(dict(subject.serving)),
        "benchmark": {
            "single_stream": single_stream,
            "parallel": {**{key: value for key, value in parallel.items() if value}, "sweep": sweep},
            "methodology": {
                "tool": f"infdeploy bench {version('infdeploy')}",
                "prompt_distribution": "random words, no two prompts with the same start",
                "warmup_requests": WARMUPS,
                "num_runs": single.runs,
                "confidence_interval": CONFIDENCE,
                "token_counts": "the server's usage" if single.input_tokens else "streamed pieces",
            },
        },
        "notes": list(subject.notes),
    }
    return f"{HEADING}\n{as_yaml({key: value for key, value in card.items() if value})}"


def _notes(service: Service, release: Release, told_version: str | None) -> list[str]:
    notes = [f"It ran in the image {service.image}." if service.image else f"It ran as {release.argv[0]} on the host."]
    if service.env:
        notes.append(f"It had the variables {', '.join(service.env)}, which a card cannot set.")
    if service.volumes:
        notes.append(f"It had the volumes {', '.join(service.volumes)}.")
    if told_version:
        notes.append(f"The engine says it is {told_version}.")
    return notes


def _key(flag: str) -> str:
    name, dot, keys = flag.partition(".")
    return flag if flag.startswith("-") else name.replace("-", "_") + dot + keys


def _slug(name: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", name.lower()))


def _literal(value: object) -> object:
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("${", "$${") if isinstance(value, str) else value
