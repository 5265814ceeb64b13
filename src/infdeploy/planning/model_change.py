"""Tells an edit that names another model from one that serves the same model in another way."""

from __future__ import annotations

import re

from infdeploy.engines.model_names import NAME_FLAGS, flag_values
from infdeploy.planning.release import Release
from infdeploy.planning.rendering.engine_config import flat_settings
from infdeploy.planning.steps import Step


def changes_model(step: Step) -> bool:
    """Tells whether the files name another model than the replica runs. Another commit of it is the same model."""
    if not step.spec or not step.release or not step.deployed or not step.old_release:
        return False
    if _loads(step.release, step.spec.model):
        return not _loads(step.old_release, step.spec.model)
    # A custom command need not mention its model.
    return not step.deployed.probe or step.deployed.probe["model"] != step.spec.probe.model


def _loads(release: Release, model: str) -> bool:
    """Tells whether a release mentions the model, other than as a name for clients to send."""
    words = [*release.argv, *release.env.values(), *flat_settings(release.config or "").values()]
    start = r"(?<![\w./-])" if not model.startswith("~") else ""
    mention = re.compile(rf"{start}{re.escape(model.removeprefix('~').rstrip('/'))}/?(?![\w./:-])")
    names = [name for flag in NAME_FLAGS for name in flag_values(release.argv, flag)]
    return sum(bool(mention.search(word)) for word in words) > sum(bool(mention.search(name)) for name in names)
