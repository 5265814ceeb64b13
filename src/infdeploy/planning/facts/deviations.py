"""Lists the ways in which a host says that a replica or a gateway is not as it was deployed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

OF_FILES = ("edited", "deleted", "permissions")
OF_PROCESSES = ("arguments", "environment", "image", "model")


@dataclass(frozen=True)
class Deviation:
    """Is one difference between what was deployed and what a host has now."""

    kind: str
    # A path, or words such as "the command".
    subject: str
    expected: str
    actual: str
    diff: str = ""

    @property
    def reason(self) -> str:
        if self.kind in OF_FILES:
            return f"{self.subject} was changed by hand"
        return f"{self.subject} is set aside" if self.kind == "override" else f"{self.subject} is not as deployed"


def overrides(deviations: Iterable[Deviation]) -> tuple[str, ...]:
    return tuple(one.subject for one in deviations if one.kind == "override")


def to_repair(deviations: Iterable[Deviation], force: bool) -> list[Deviation]:
    """Returns the deviations that `up` repairs.

    An override is somebody else's, and no restart undoes what a drop-in does to the process.
    """
    found = list(deviations)
    has_drop_in = any(path.endswith(".conf") for path in overrides(found))
    return [one for one in found if force or not (one.kind == "override" or (has_drop_in and one.kind in OF_PROCESSES))]
