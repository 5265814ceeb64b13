"""Names many hosts in few words."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

_LAST_NUMBER = re.compile(r"(.*?)(\d{1,9})(\D*)", re.ASCII | re.DOTALL)


def fold(names: Iterable[str], most: int | None = None) -> str:
    """Lists names, with each run of numbered ones as an Ansible range such as `gpu[01:04]`.

    Beyond `most` entries it gives a count.
    """
    runs: list[list[str]] = []
    for name in sorted(set(names), key=natural_order):
        if runs and name == _successor(runs[-1][-1]):
            runs[-1].append(name)
        else:
            runs.append([name])
    pieces = list(itertools.chain.from_iterable([run] if len(run) > 2 else ([one] for one in run) for run in runs))
    rest = sum(map(len, pieces[most:])) if most else 0
    return ", ".join(map(_as_range, pieces[:most])) + (f" and {rest} more" if rest else "")


def natural_order(name: str) -> tuple[str, str, int, str]:
    found = _LAST_NUMBER.fullmatch(name)
    return (found[1], found[3], int(found[2]), name) if found else (name, "", -1, name)


def _successor(name: str) -> str | None:
    found = _LAST_NUMBER.fullmatch(name)
    return found and f"{found[1]}{int(found[2]) + 1:0{len(found[2])}}{found[3]}"


def _as_range(run: list[str]) -> str:
    first, last = _LAST_NUMBER.fullmatch(run[0]), _LAST_NUMBER.fullmatch(run[-1])
    return f"{first[1]}[{first[2]}:{last[2]}]{first[3]}" if first and last and len(run) > 1 else run[0]
