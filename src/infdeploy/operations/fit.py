"""`fit` tells whether a model fits a GPU, and with how much KV cache. It reads metadata and changes nothing."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infdeploy.documents.reading import read_document
from infdeploy.documents.tree import Items, Table
from infdeploy.findings import NOWHERE, BadInput, Finding, Findings, InfdeployError, Origin, bad_input, did_you_mean
from infdeploy.hostside.clients import Hub, Patience, describe_path, describe_repository
from infdeploy.hostside.shared.wire import HostError
from infdeploy.operations.reports.results import OnEvent, Report, ignore
from infdeploy.operations.sizing.server import Server
from infdeploy.project import places
from infdeploy.project.extra_vars import read_extra_vars
from infdeploy.project.fleet import Fleet
from infdeploy.project.model.service import Service
from infdeploy.project.recipes.gpus import gpus_like
from infdeploy.project.recipes.parallelism import sized_for
from infdeploy.project.services import ServiceReader
from infdeploy.project.variables import Variables
from infdeploy.sizing import SIZED_ENGINES, rule_of_thumb
from infdeploy.sizing.cards import KNOWN_CARDS, Card, card_for
from infdeploy.sizing.flags import Flags
from infdeploy.sizing.verdict import Fit, check_fit

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.supplies import ModelDescription


# This command shows no progress, so a long wait would look like a hang.
_PATIENCE_SECONDS = 15
_HUB_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)


@dataclass(frozen=True)
class FitReport(Report):
    fit: Fit = field(default_factory=lambda: Fit(None))
    model: str = ""
    engine: str | None = None
    gpu: str | None = None
    gpus: int = 1
    # Only from a parameter count: what each GPU needs before any KV cache.
    min_vram_gb: int | None = None
    # Of a service. Where its hosts differ, `host` is the one with the least to spare.
    service: str | None = None
    host: str | None = None

    def to_json(self) -> dict[str, Any]:
        sizes = {key: value for key, value in asdict(self.fit).items() if key != "findings"}
        return {**{key: value for key, value in super().to_json().items() if key != "fit"}, **sizes}


def fit(
    template: str | Path | None = None,
    *,
    gpu: str | None = None,
    memory_gb: float | None = None,
    model: str | Path | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    context: int | None = None,
    kv_dtype: str | None = None,
    fraction: float | None = None,
    params: str | float | None = None,
    precision: str | None = None,
    recipe: Mapping[str, object] | None = None,
    extra_vars: Mapping[str, object] | Sequence[str] = (),
    fleet: Fleet | None = None,
    on_event: OnEvent = ignore,
) -> FitReport:
    """Sizes a template, a `fleet`'s service, a `model` (a hub id, a folder or a GGUF file) or a count of `params`.

    With a `fleet` and no `gpu`, it asks the hosts for their GPUs and for what their engines have logged.
    """
    card = _card(gpu, memory_gb)
    overrides = {"tp": tp, "pp": pp, "context": context, "kv_dtype": kv_dtype, "fraction": fraction}
    if any(size is not None and size < 1 for size in (tp, pp, context)) or not (fraction is None or 0 < fraction <= 1):
        raise bad_input("usage", "a size is out of range", "give --fraction above 0 and up to 1, and counts from 1")
    if params is not None:
        if template or fleet or model or engine or engine_version or context or kv_dtype or fraction:
            raise bad_input(
                "usage", "--params knows nothing of a model's layers", "give it only --precision, --tp, --pp and --gpu"
            )
        return _from_parameters(params, precision or "fp16", card, (tp or 1) * (pp or 1))
    if precision or not (template or model or fleet) or (template and fleet):
        message = "fit needs a template, an inventory, --model, or --params with --precision"
        raise bad_input("usage", message, "give one of the four")
    if card is None and fleet is None:
        raise bad_input("usage", "fit needs to know the GPU", "add --gpu, such as --gpu h100")
    if engine and (template or fleet or engine not in SIZED_ENGINES):
        fix = "a template names its own" if template or fleet else did_you_mean(engine, SIZED_ENGINES)
        raise bad_input("usage", f"--engine {engine} cannot be used", fix)

    if recipe and not template:
        raise bad_input("usage", "--variant, --with and --without are for a template", "set the service's `recipe`")

    findings = Findings()

    def on_card(service: Service, origin: Origin) -> Service:
        """Reads a recipe for the card that is named, with the least parallelism that works on it."""
        assert card
        place = NOWHERE if model else origin
        return sized_for(service, card, overrides, lambda read: _describe(str(model or read.model), "main", place))

    if fleet:
        servers = _read_service(fleet, on_card if card else None, model is None, on_event)
    elif template and card:
        service, origin = _read_template(template, extra_vars, card, recipe, findings)
        servers = [Server.of(on_card(service, origin), origin)]
    else:
        servers = [Server(engine or "vllm", "")]
    reports = [_size(server.overridden(overrides), card, model, engine_version) for server in servers]
    report = min(reports, key=lambda one: ((False, None, True).index(one.fit.fits), one.fit.full_requests or 0))
    findings.extend(report.findings)
    return replace(report, findings=tuple(findings))


def _size(server: Server, card: Card | None, model: str | Path | None, engine_version: str | None) -> FitReport:
    card = card or server.card
    assert card
    if model:
        description: ModelDescription | None = _describe(str(model), "main", NOWHERE)
    elif server.host:
        description = server.description
    else:
        description = _describe(server.model, Flags(server.words).text("revision") or "main", server.origin)
    sized = check_fit(
        server.engine,
        server.words,
        description,
        card,
        server.gpus,
        engine_version=engine_version or server.version,
        env=server.env,
        measurements=server.measurements,
    )
    return FitReport(
        tuple(replace(finding, origin=server.origin) for finding in sized.findings),
        fit=sized,
        model=str(model or server.model),
        engine=server.engine,
        gpu=card.name,
        gpus=server.gpus,
        service=server.service,
        host=server.host,
    )


def _read_service(
    fleet: Fleet, on_card: Callable[[Service, Origin], Service] | None, describes: bool, on_event: OnEvent
) -> list[Server]:
    # Sizing a template is spared the planner and SSH.
    from infdeploy.operations.sizing import services

    return services.from_files(fleet, on_card) if on_card else services.from_hosts(fleet, describes, on_event)


def _card(gpu: str | None, memory_gb: float | None) -> Card | None:
    if memory_gb is not None and not 1 <= memory_gb < 1e5:
        raise bad_input("usage", f"--memory-gb is {memory_gb}", "give one GPU's memory, such as 24")
    if not gpu and not memory_gb:
        return None
    card = card_for(gpu or f"{memory_gb:g} GB GPU", memory_gb)
    if card is None:
        names = [str(known).lower().replace(" ", "-") for known in KNOWN_CARDS]
        fix = did_you_mean(str(gpu), names, "known: " + ", ".join(names))
        raise bad_input("unknown-gpu", f'the memory of a "{gpu}" is not known, and --memory-gb is not given', fix)
    return card


def _from_parameters(params: str | float, precision: str, card: Card | None, gpus: int) -> FitReport:
    weights = rule_of_thumb.weight_bytes(params, precision)
    sized = rule_of_thumb.rough_fit(weights, card, gpus)
    return FitReport(
        sized.findings,
        fit=sized,
        model=f"{params} parameters in {precision}",
        gpu=card.name if card else None,
        gpus=gpus,
        min_vram_gb=rule_of_thumb.least_memory_gb(weights, gpus),
    )


def _read_template(
    name: str | Path,
    extra_vars: Mapping[str, object] | Sequence[str],
    card: Card,
    recipe: Mapping[str, object] | None,
    findings: Findings,
) -> tuple[Service, Origin]:
    folders = [places.project_folder(Path(name)), Path.cwd()]
    path = places.find_template(str(name), NOWHERE, folders)
    variables = Variables(None, None, Table(), read_extra_vars(extra_vars, findings))
    keys = {"recipe": recipe} if recipe else {}
    service = ServiceReader(folders, findings).read_template_alone(path, variables.text, gpus_like(card), **keys)
    findings.raise_errors()
    if service is None:
        raise BadInput(findings)
    _warn_of_args(path, folders, findings)
    return service, Origin(path)


def _warn_of_args(template: Path, folders: Sequence[Path], findings: Findings) -> None:
    """Says so if the project's playbook runs this template with flags of its own, which are not sized."""
    playbook = places.default_playbook(folders)
    services = None
    # A fault in the playbook is no concern of a template's size.
    with contextlib.suppress(BadInput):
        services = playbook and read_document(playbook, Findings())
    for keys in services if isinstance(services, Items) else ():
        if isinstance(keys, Table) and keys.get("args") and Path(str(keys.get("template"))).name == template.name:
            message = f"the service {keys.get('name')} runs this template with `args`, which are left out here"
            fix = f"size the service itself: infdeploy fit -i INVENTORY -s {keys.get('name')}"
            findings.warn("args-left-out", message, fix, keys.origin_of("args"))


def _describe(model: str, revision: str, origin: Origin) -> ModelDescription:
    path, hub_id = places.beside(origin, model), _HUB_ID.fullmatch(model)
    try:
        if os.path.exists(path) or not hub_id or model.endswith(".gguf"):
            return describe_path(path)
        hub = Hub.from_environment(os.environ, Patience(longest=_PATIENCE_SECONDS))
        return describe_repository(hub, hub_id[1], hub.listing(hub_id[1], revision), hub_id[2])
    except HostError as error:
        fixes = {
            "model-missing": "give a copy on this machine, or its hub id, with --model",
            "gated-model": "set HF_TOKEN to a token that has access, or give a local copy with --model",
        }
        finding = Finding("error", error.code, error.message, fixes.get(error.code, error.fix), origin)
        if error.code.startswith("model-") or error.code == "unknown-model":
            raise BadInput([finding]) from None
        raise InfdeployError([finding]) from None
