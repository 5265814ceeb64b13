"""Chooses a recipe's tensor parallelism by sizing its model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from infdeploy.findings import Findings
from infdeploy.formats.template import HostGpus
from infdeploy.project.model.service import Service
from infdeploy.project.recipes.gpus import gpus_like
from infdeploy.sizing.cards import Card
from infdeploy.sizing.engines import rules_for
from infdeploy.sizing.verdict import check_fit

if TYPE_CHECKING:
    from infdeploy.hostside.shared.shapes.supplies import ModelDescription


def sized_for(
    service: Service,
    card: Card,
    options: Mapping[str, float | str | None],
    describe: Callable[[Service], ModelDescription],
) -> Service:
    """Returns a recipe's service on as few of these cards as work, with `fit`'s options. Another stays as it is."""
    splitting, rules = service.template.splitting, rules_for(service.engine.name)
    if not (service.rereading and splitting and rules):
        return service
    gpus, size = gpus_like(card), None
    read = service.rereading.service_for(gpus, None, Findings()) or service
    if splitting.sizes and not options.get("tp"):
        words = [word for key, value in options.items() if value for word in (rules.flag_names[key], str(value))]
        size = least_that_fits(read, gpus, card, describe(read), further_words=words)
    return service.rereading.service_for(gpus, size, Findings()) or read


def least_that_fits(
    service: Service,
    gpus: HostGpus,
    card: Card,
    description: ModelDescription | None,
    preferred: int | None = None,
    further_words: Sequence[str] = (),
) -> int:
    """Returns the first of the recipe's sizes that fits with room to spare, after `preferred`.

    `service` has been read for `gpus`. Where no size is sure to fit, the recipe's own figure for memory decides among
    those that may.
    """
    splitting, rereading = service.template.splitting, service.rereading
    assert splitting and rereading
    unjudged, short_of_memory = [], []
    for size in dict.fromkeys([preferred, *splitting.sizes] if preferred else splitting.sizes):
        trial = rereading.service_for(gpus, size, Findings())
        if trial is None:
            continue
        words, version = (*trial.command.words, *further_words), trial.command.engine_version
        fit = check_fit("vllm", words, description, card, trial.gpu_count, engine_version=version, env=trial.server_env)
        errors = {finding.code for finding in fit.findings if finding.severity == "error"}
        if errors - {"does-not-fit"}:
            # Such as attention heads that do not divide by it.
            continue
        if errors or any(finding.code == "tight-fit" for finding in fit.findings):
            short_of_memory.append(size)
        elif fit.fits:
            return size
        else:
            unjudged.append(size)
    if not unjudged:
        return max(short_of_memory, default=splitting.size)
    return min((size for size in unjudged if size >= splitting.size), default=max(unjudged))
