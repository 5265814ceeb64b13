"""Checks a value against one of the JSON Schemas in `schemas/`.

Two keywords are ours: `x-fix` is the fix for a node's violations, and `x-secret` keeps its values out of messages.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from infdeploy.documents.normalising import Normaliser
from infdeploy.documents.schema_files import reference_to, resolve, validator_for
from infdeploy.documents.violations import Explainer
from infdeploy.findings import NOWHERE, Findings, Origin


def check(
    value: object,
    schema_name: str,
    findings: Findings,
    *,
    origin: Origin = NOWHERE,
    pointer: str = "",
    skip: Callable[[Any], bool] | None = None,
) -> Any | None:
    """Returns a copy of `value` with the types that the schema wants, or None after reporting every violation.

    `origin` places a value that has none of its own. Values that satisfy `skip` are neither changed nor reported.
    """
    reference = reference_to(schema_name, pointer)
    skip = skip or (lambda _: False)
    normaliser = Normaliser(skip)
    copy = normaliser.copy(value, resolve(reference), origin)
    violations = Explainer(normaliser.places, skip).explain(validator_for(reference).iter_errors(copy))
    errors = sorted(
        dict.fromkeys([*normaliser.errors, *violations]),
        key=lambda error: (str(error.origin.file), error.origin.line or 0),
    )
    findings.extend(errors)
    return None if errors else copy
